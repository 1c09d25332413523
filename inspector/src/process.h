/* SPDX-License-Identifier: MIT */
/* Processes, each known by the address of its leader's task_struct. */
#ifndef XF_PROCESS_H
#define XF_PROCESS_H

#include "walk.h"

/* The kernel keeps this list in order of birth. */
static inline struct xf_list xf_processes(const struct xf_walk *w, enum xf_order order)
{
    return xf_list(w, xf_at(w, w->symbol[XF_INIT_TASK], XF_TASK_TASKS), XF_TASK_TASKS, order);
}

static inline struct xf_list xf_threads(struct xf_walk *w, uint64_t process, enum xf_order order)
{
    uint64_t signal = xf_get64(w, process, XF_TASK_SIGNAL);

    return xf_list(w, xf_at(w, signal, XF_SIGNAL_THREADS), XF_TASK_THREAD_NODE, order);
}

/* For what a leader that has exited no longer has: its memory, and its place in a cgroup. */
static inline uint64_t xf_youngest_thread(struct xf_walk *w, uint64_t process)
{
    struct xf_list threads = xf_threads(w, process, XF_BACKWARDS);

    return xf_next(w, &threads);
}

static inline uint32_t xf_pid(struct xf_walk *w, uint64_t process)
{
    return xf_get32(w, process, XF_TASK_TGID);
}

static inline uint32_t xf_uid(struct xf_walk *w, uint64_t process)
{
    return xf_get32(w, xf_get64(w, process, XF_TASK_CRED), XF_CRED_UID);
}

bool xf_is_listed(struct xf_walk *w, uint64_t process);
/* False only if the process has certainly not run lately. */
bool xf_is_active(struct xf_walk *w, uint64_t process);
void xf_read_task(struct xf_walk *w, uint64_t process, struct xf_task *task);
/* Fills in the lookup's task, parents, cgroup and program. */
void xf_describe(struct xf_walk *w, uint64_t process, struct xf_lookup *lookup);

/* Both write XF_PATH_BYTES at most, by leaving out the lowest levels, and "" if the walk fails. */
void xf_cgroup_path(struct xf_walk *w, uint64_t cgroup, char *path);
void xf_file_path(struct xf_walk *w, uint64_t file, char *path);

#endif
