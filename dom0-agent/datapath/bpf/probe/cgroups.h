/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Finds a sender's cgroup, as the inspector's cgroups.h describes it. */
#pragma once

#include "memory.h"

/* Takes a task's set of cgroups. Returns 0 if there is no such hierarchy. */
__noinline __u64 xf_in_systemds_hierarchy(__u64 set)
{
    __u64 head, node, cgroup, hierarchy;
    struct walk w;

    if (!resume(&w))
        return 0;
    node = head = set + FIELD(&w, XF_CSS_SET_LINKS);
    /* With one link there is only version 2. The guest seldom touches links, so their pages may
     * not be present. */
    if (LOAD(&w, 64, head) == LOAD(&w, 64, head + BACKWARDS))
        return 0;
    REPEAT (i, XF_MAX_HIERARCHIES) {
        if ((node = LOAD(&w, 64, node)) == head)
            break;
        cgroup = GET(&w, 64, node - FIELD(&w, XF_LINK_NODE), XF_LINK_CGROUP);
        hierarchy = GET(&w, 64, cgroup, XF_CGROUP_HIERARCHY);
        if (GET(&w, 64, hierarchy, XF_HIERARCHY_NAME) == XF_SYSTEMD)
            return cgroup;
    }
    return 0;
}

static __always_inline __u64 cgroup_of_thread(const struct walk *w, __u64 thread)
{
    __u64 set = GET(w, 64, thread, XF_TASK_CGROUPS), cgroup = GET(w, 64, set, XF_CSS_SET_CGROUP);

    if (!cgroup || cgroup != SYMBOL(w, XF_ROOT_CGROUP))
        return cgroup;
    return xf_in_systemds_hierarchy(set) ?: cgroup;
}

static __always_inline __u64 cgroup_of_socket(const struct walk *w, __u64 sock)
{
    __u64 cgroup = HAS(w, XF_SOCK_CGROUP) ? GET(w, 64, sock, XF_SOCK_CGROUP) : 0;

    /* Before Linux 5.15 the word has two flag bits, and holds class ids instead if the first is
     * set. */
    return cgroup & 1 ? 0 : cgroup & ~3ULL;
}
