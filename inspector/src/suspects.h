/* SPDX-License-Identifier: MIT */
/* Everyone who could have sent a packet that several sockets or holders fit, and what they share.
 */
#ifndef XF_SUSPECTS_H
#define XF_SUSPECTS_H

#include "socket.h"

/* The list itself is the lookup's. Start with only `lookup` set. */
struct xf_suspects {
    struct xf_lookup *lookup;
    /* The only suspect, if that is a process. */
    uint64_t process;
    /* The first suspect's, and the cgroup only if all have it. */
    uint64_t cgroup;
    uint32_t uid;
    bool has_several_users;
    /* None could have sent it. They stand in for a child that has, and has closed its copy. */
    bool are_idle;
    /* There are more than the list holds. */
    bool is_open;
    /* Those of the first one's user are passed over. */
    bool wants_other_users;
};

/* 0 if no process holds the socket. The result is kept in `fit`. */
uint64_t xf_holder_of_fit(struct xf_walk *w, struct xf_fit *fit);
uint64_t xf_file_of(struct xf_walk *w, uint64_t sock);

void xf_suspect_process(struct xf_walk *w, struct xf_suspects *suspects, uint64_t process);
void xf_suspect_user(struct xf_suspects *suspects, uint32_t uid, uint64_t cgroup);
/* Those who could have sent through `fits`: the sockets that are at least that close to the flow.
 * If that leaves no suspect at all, their idle holders. */
void xf_suspect_holders(struct xf_walk *w, struct xf_suspects *suspects, struct xf_fits *fits,
                        enum xf_closeness closeness);

#endif
