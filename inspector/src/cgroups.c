/* SPDX-License-Identifier: MIT */
#include "cgroups.h"
#include "process.h"

static bool is_root(const struct xf_walk *w, uint64_t cgroup)
{
    return cgroup && cgroup == w->symbol[XF_ROOT_CGROUP];
}

static uint64_t in_systemds_hierarchy(struct xf_walk *w, uint64_t set)
{
    struct xf_list links = xf_list(w, xf_at(w, set, XF_CSS_SET_LINKS), XF_LINK_NODE, XF_FORWARDS);
    uint64_t link;

    for (uint32_t i = 0; i < XF_MAX_HIERARCHIES && (link = xf_next(w, &links)); i++) {
        uint64_t cgroup = xf_get64(w, link, XF_LINK_CGROUP);

        if (xf_get64(w, xf_get64(w, cgroup, XF_CGROUP_HIERARCHY), XF_HIERARCHY_NAME) == XF_SYSTEMD)
            return cgroup;
    }
    return 0;
}

uint64_t xf_cgroup_of(struct xf_walk *w, uint64_t process)
{
    uint64_t set, cgroup;

    if (!xf_has(w, XF_TASK_CGROUPS))
        return 0;
    set = xf_get64(w, xf_youngest_thread(w, process), XF_TASK_CGROUPS);
    cgroup = xf_get64(w, set, XF_CSS_SET_CGROUP);
    return (is_root(w, cgroup) ? in_systemds_hierarchy(w, set) : 0) ?: cgroup;
}

uint64_t xf_cgroup_of_socket(struct xf_walk *w, uint64_t sock)
{
    uint64_t cgroup = xf_has(w, XF_SOCK_CGROUP) ? xf_get64(w, sock, XF_SOCK_CGROUP) : 0;

    /* Before Linux 5.15 the word has two flag bits, and holds class ids instead if the first is
     * set. */
    return cgroup & 1 ? 0 : cgroup & ~3ULL;
}

enum xf_cgroups xf_cgroups_in_use(const struct xf_guest *guest)
{
    struct xf_list processes;
    enum xf_cgroups found;
    struct xf_walk w;
    uint64_t set;

    xf_walk_begin(&w, guest);
    if (!xf_has(&w, XF_TASK_CGROUPS))
        return XF_NO_CGROUPS;
    processes = xf_processes(&w, XF_FORWARDS);
    set = xf_get64(&w, xf_next(&w, &processes), XF_TASK_CGROUPS);
    /* Where systemd uses both versions, it has left the root of each. */
    if (is_root(&w, xf_get64(&w, set, XF_CSS_SET_CGROUP)) && in_systemds_hierarchy(&w, set))
        found = XF_CGROUPS_1;
    else if (xf_get32(&w, w.symbol[XF_ROOT_CGROUP], XF_CGROUP_DESCENDANTS))
        found = XF_CGROUPS_2;
    else
        found = XF_NO_CGROUPS;
    return w.status == XF_OK ? found : XF_UNKNOWN_CGROUPS;
}
