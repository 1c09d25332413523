/* SPDX-License-Identifier: MIT */
/* A process's cgroup is the one of version 2. Where that is the root, it is the one in systemd's
 * hierarchy of version 1, which has the same paths. A socket has only the first kind. */
#ifndef XF_CGROUPS_H
#define XF_CGROUPS_H

#include "walk.h"

/* Both give 0 if there is none. */
uint64_t xf_cgroup_of(struct xf_walk *w, uint64_t process);
uint64_t xf_cgroup_of_socket(struct xf_walk *w, uint64_t sock);

#endif
