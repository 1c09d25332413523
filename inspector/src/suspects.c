/* SPDX-License-Identifier: MIT */
#include "cgroups.h"
#include "descriptors.h"
#include "suspects.h"

uint64_t xf_file_of(struct xf_walk *w, uint64_t sock)
{
    uint64_t socket = xf_get64(w, sock, XF_SOCK_SOCKET);

    return socket ? xf_get64(w, socket, XF_SOCKET_FILE) : 0;
}

uint64_t xf_holder_of_fit(struct xf_walk *w, struct xf_fit *fit)
{
    uint64_t file;

    if (fit->holder || !(file = xf_file_of(w, fit->sock)))
        return fit->holder;
    fit->holder = xf_holder_of(w, file);
    /* The socket may have been closed, and its file's memory reused by whoever was found. */
    if (xf_file_of(w, fit->sock) != file)
        xf_tear(w);
    return fit->holder;
}

static void add(struct xf_suspects *suspects, const struct xf_task *task, uint64_t process,
                uint64_t cgroup)
{
    struct xf_lookup *lookup = suspects->lookup;

    if (!lookup->suspect_count) {
        suspects->process = process;
        suspects->uid = task->uid;
        suspects->cgroup = cgroup;
    } else if (suspects->wants_other_users && task->uid == suspects->uid) {
        return;
    }
    suspects->process = suspects->process == process ? process : 0;
    suspects->cgroup = suspects->cgroup == cgroup ? cgroup : 0;
    suspects->has_several_users |= task->uid != suspects->uid;
    for (uint32_t i = 0; i < lookup->suspect_count; i++)
        if (lookup->suspects[i].pid == task->pid && lookup->suspects[i].uid == task->uid)
            return;
    if (lookup->suspect_count < XF_MAX_FITS)
        lookup->suspects[lookup->suspect_count++] = *task;
    else
        suspects->is_open = true;
}

void xf_suspect_process(struct xf_walk *w, struct xf_suspects *suspects, uint64_t process)
{
    struct xf_task task;

    xf_read_task(w, process, &task);
    add(suspects, &task, process, xf_cgroup_of(w, process));
}

void xf_suspect_user(struct xf_suspects *suspects, uint32_t uid, uint64_t cgroup)
{
    add(suspects, &(struct xf_task){.uid = uid}, 0, cgroup);
}

/* SCTP and DCCP send again by themselves, while their process sleeps. */
static bool could_send(struct xf_walk *w, const struct xf_suspects *suspects, uint64_t process)
{
    uint8_t proto = suspects->lookup->inside.proto;

    return suspects->are_idle || proto == XF_SCTP || proto == XF_DCCP || xf_is_active(w, process);
}

static void suspect_other_holder(struct xf_walk *w, uint64_t process, void *suspects)
{
    xf_suspect_process(w, suspects, process);
}

static void suspect_fit(struct xf_walk *w, struct xf_suspects *suspects, struct xf_fit *fit)
{
    uint64_t holder = xf_holder_of_fit(w, fit), file;

    if (!holder) {
        xf_suspect_user(suspects, xf_get32(w, fit->sock, XF_SOCK_UID),
                        xf_cgroup_of_socket(w, fit->sock));
    } else if (could_send(w, suspects, holder)) {
        xf_suspect_process(w, suspects, holder);
    } else if ((file = xf_file_of(w, fit->sock))) {
        xf_each_other_holder(w, file, holder, suspect_other_holder, suspects);
        if (xf_file_of(w, fit->sock) != file)
            xf_tear(w);
    }
}

/* More sockets than a lookup can note. */
struct crowd {
    struct xf_suspects *suspects;
    enum xf_closeness closeness;
};

static bool is_in_crowd(struct xf_walk *w, const struct crowd *crowd, uint64_t sock,
                        enum xf_socket_kind kind)
{
    return xf_closeness(w, &crowd->suspects->lookup->inside, sock, kind) >= crowd->closeness;
}

static void suspect_crowds_holder(struct xf_walk *w, uint64_t process, uint64_t file, uint64_t sock,
                                  void *context)
{
    const struct crowd *crowd = context;

    (void)file;
    if (is_in_crowd(w, crowd, sock, xf_kind_of(w, sock)))
        xf_suspect_process(w, crowd->suspects, process);
}

/* Any of the sockets may be one that no process holds, so each one's user is a suspect too. Root is
 * spared that, as servers bind their ports before they become another user. */
static void suspect_crowds_user(struct xf_walk *w, uint64_t sock, enum xf_socket_kind kind,
                                void *context)
{
    const struct crowd *crowd = context;
    const struct xf_lookup *lookup = crowd->suspects->lookup;
    uint32_t uid = xf_get32(w, sock, XF_SOCK_UID);

    for (uint32_t i = 0; i < lookup->suspect_count; i++)
        if (lookup->suspects[i].uid == uid)
            return;
    if (uid && is_in_crowd(w, crowd, sock, kind))
        xf_suspect_user(crowd->suspects, uid, xf_cgroup_of_socket(w, sock));
}

/* One pass over the processes, where a search for each socket's holder would run out of steps. */
static void suspect_crowd(struct xf_walk *w, struct crowd *crowd)
{
    struct xf_list processes = xf_processes(w, XF_FORWARDS);

    for (uint64_t process; (process = xf_next(w, &processes));)
        if (xf_pid(w, process) != 1 && could_send(w, crowd->suspects, process))
            xf_each_socket_of(w, process, suspect_crowds_holder, crowd);
    if (crowd->suspects->lookup->suspect_count || crowd->suspects->are_idle)
        xf_each_datagram_socket(w, &crowd->suspects->lookup->inside, suspect_crowds_user, crowd);
    if (!crowd->suspects->wants_other_users)
        crowd->suspects->process = 0;
}

static void suspect_all(struct xf_walk *w, struct xf_suspects *suspects, struct xf_fits *fits,
                        enum xf_closeness closeness)
{
    if (fits->count > XF_MAX_FITS)
        suspect_crowd(w, &(struct crowd){suspects, closeness});
    else
        for (uint32_t i = 0; i < fits->count; i++)
            suspect_fit(w, suspects, &fits->fit[i]);
}

void xf_suspect_holders(struct xf_walk *w, struct xf_suspects *suspects, struct xf_fits *fits,
                        enum xf_closeness closeness)
{
    suspect_all(w, suspects, fits, closeness);
    if (!suspects->lookup->suspect_count) {
        suspects->are_idle = true;
        suspect_all(w, suspects, fits, closeness);
    }
}
