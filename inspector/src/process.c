/* SPDX-License-Identifier: MIT */
#include "cgroups.h"
#include "process.h"

#define TASK_RUNNING 0
/* The first byte of a queued rwlock that a writer holds. */
#define RWLOCK_WRITTEN 0xff
/* Far longer than a packet takes from send() to its lookup. */
#define ACTIVE_NS 2000000000LL

bool xf_is_listed(struct xf_walk *w, uint64_t process)
{
    uint64_t node = xf_at(w, process, XF_TASK_TASKS);
    bool listed = xf_load64(w, xf_load64(w, node + XF_BACKWARDS)) == node;

    return !xf_mend(w) && listed;
}

bool xf_is_active(struct xf_walk *w, uint64_t process)
{
    struct xf_list threads = xf_threads(w, process, XF_FORWARDS);

    if (!xf_has(w, XF_TASK_CFS_RQ))
        return true;
    for (uint64_t thread; (thread = xf_next(w, &threads));) {
        /* Each CPU has its own clock, so take that of the CPU that the thread last ran on. */
        uint64_t rq = xf_get64(w, xf_get64(w, thread, XF_TASK_CFS_RQ), XF_CFS_RQ_RQ);
        uint64_t now = xf_get64(w, rq, XF_RQ_CLOCK);

        if (xf_get32(w, thread, XF_TASK_STATE) == TASK_RUNNING ||
            (int64_t)(now - xf_get64(w, thread, XF_TASK_LAST_RAN)) < ACTIVE_NS)
            return true;
    }
    return false;
}

void xf_read_task(struct xf_walk *w, uint64_t process, struct xf_task *task)
{
    task->start_ns = xf_get64(w, process, XF_TASK_START);
    task->pid = xf_pid(w, process);
    task->uid = xf_uid(w, process);
    xf_read(w, xf_at(w, process, XF_TASK_COMM), task->comm, XF_COMM_BYTES);
    task->comm[XF_COMM_BYTES - 1] = 0;
}

/* A process can exit or start another program meanwhile, and is no less the sender for that. */
static void read_program(struct xf_walk *w, uint64_t process, struct xf_lookup *lookup)
{
    uint64_t leaders = xf_get64(w, process, XF_TASK_MM);
    uint64_t mm = leaders ?: xf_get64(w, xf_youngest_thread(w, process), XF_TASK_MM);
    uint64_t program = xf_get64(w, mm, XF_MM_EXE);

    lookup->image = xf_image(program, xf_get64(w, mm, XF_MM_ARG_START));
    xf_file_path(w, program, lookup->executable);
    if (xf_mend(w))
        lookup->image = 0;
}

void xf_describe(struct xf_walk *w, uint64_t process, struct xf_lookup *lookup)
{
    uint64_t parent = process;

    xf_read_task(w, process, &lookup->task);
    lookup->parent_count = 0;
    while (lookup->parent_count < XF_MAX_PARENTS && xf_step(w)) {
        parent = xf_get64(w, xf_get64(w, parent, XF_TASK_PARENT), XF_TASK_LEADER);
        if (parent == w->symbol[XF_INIT_TASK])
            break;
        xf_read_task(w, parent, &lookup->parents[lookup->parent_count++]);
    }
    if (xf_has(w, XF_TASK_CGROUPS))
        xf_cgroup_path(w, xf_cgroup_of(w, process), lookup->cgroup);
    if (w->status == XF_OK)
        read_program(w, process, lookup);
    /* Its memory may have gone to another process meanwhile. */
    if (w->status == XF_OK && (!xf_is_listed(w, process) || xf_pid(w, process) != lookup->task.pid))
        xf_tear(w);
}

bool xf_processes_are_locked(const struct xf_guest *guest)
{
    struct xf_walk w;

    xf_walk_begin(&w, guest);
    return xf_load8(&w, w.symbol[XF_TASKLIST_LOCK]) == RWLOCK_WRITTEN;
}

enum xf_status xf_list_processes(const struct xf_guest *guest,
                                 void (*report)(void *context, const struct xf_task *process),
                                 void *context)
{
    struct xf_walk w;
    struct xf_list processes;

    xf_walk_begin(&w, guest);
    processes = xf_processes(&w, XF_FORWARDS);
    for (uint64_t process; (process = xf_next(&w, &processes));) {
        struct xf_task task;

        xf_read_task(&w, process, &task);
        report(context, &task);
    }
    return w.status;
}

enum xf_status xf_find_process(const struct xf_guest *guest, uint32_t pid, struct xf_lookup *found)
{
    struct xf_walk w;
    struct xf_list processes;

    xf_walk_begin(&w, guest);
    found->kind = XF_SENDER_PROCESS;
    found->cgroup[0] = 0;
    processes = xf_processes(&w, XF_BACKWARDS);
    for (uint64_t process; (process = xf_next(&w, &processes));) {
        if (xf_pid(&w, process) == pid) {
            xf_describe(&w, process, found);
            return w.status;
        }
    }
    return w.status == XF_OK ? XF_NO_SUCH_PROCESS : w.status;
}
