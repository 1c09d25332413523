/* SPDX-License-Identifier: MIT */
/* From the socket that the probe has found to its sender. By now the socket may have been closed
 * and its process may have gone. The packet is then its user's, and never a later owner's. */
#include "descriptors.h"
#include "process.h"
#include "suspects.h"

struct probed {
    const uint32_t *field;
    const struct xf_finding *finding;
};

static bool has_same_holder(struct xf_walk *w, const struct xf_finding *finding)
{
    bool is_same = finding->process && xf_is_listed(w, finding->process) &&
                   xf_pid(w, finding->process) == finding->pid &&
                   xf_get32(w, finding->process, XF_TASK_START) == finding->start_ns &&
                   xf_youngest_thread(w, finding->process);

    return !xf_mend(w) && is_same;
}

static bool is_open(struct xf_walk *w, struct probed probed)
{
    uint64_t socket = xf_get64(w, probed.finding->sock, XF_SOCK_SOCKET);
    uint64_t file = socket ? xf_get64(w, socket, XF_SOCKET_FILE) : 0;
    bool is_same = probed.finding->inode && socket && (!file || xf_references(w, file) > 0) &&
                   xf_load32(w, socket + probed.field[XF_SOCKET_INODE]) == probed.finding->inode;

    return !xf_mend(w) && is_same;
}

static void read_cgroup(struct xf_walk *w, struct probed probed, char *path)
{
    uint64_t cgroup = probed.finding->cgroup;

    path[0] = 0;
    if (!cgroup)
        return;
    xf_cgroup_path(w, cgroup, path);
    if (xf_load32(w, cgroup + probed.field[XF_CGROUP_SERIAL]) != probed.finding->cgroup_serial)
        path[0] = 0;
    xf_mend(w);
}

static void name_holder(struct xf_walk *w, struct probed probed, struct xf_lookup *lookup)
{
    lookup->kind = probed.finding->is_raw ? XF_SENDER_RAW : XF_SENDER_PROCESS;
    xf_describe(w, probed.finding->process, lookup);
    /* A process that exits leaves its cgroup before it leaves the list. */
    lookup->task.uid = probed.finding->uid;
    if (w->status == XF_OK)
        read_cgroup(w, probed, lookup->cgroup);
}

/* nmap opens a raw socket for each IPv6 packet, and is known by the others that it keeps. */
static bool names_telltale(struct xf_walk *w, const struct xf_finding *finding,
                           struct xf_lookup *lookup)
{
    xf_search_raw_tables(w, lookup);
    xf_conclude(w, lookup);
    if (lookup->kind != XF_SENDER_RAW || lookup->task.uid != finding->uid)
        return false;
    for (uint32_t i = 0; i < lookup->raw.count && i < XF_MAX_FITS; i++)
        if (lookup->raw.fit[i].role == XF_ROLE_TELLTALE && lookup->raw.fit[i].holder &&
            xf_pid(w, lookup->raw.fit[i].holder) == lookup->task.pid)
            return true;
    return false;
}

static void name_user(struct xf_walk *w, struct probed probed, struct xf_lookup *lookup)
{
    xf_reset(lookup);
    lookup->kind = XF_SENDER_USER;
    lookup->transient = true;
    lookup->doubt = XF_DOUBT_NO_SOCKET;
    lookup->task.uid = probed.finding->uid;
    read_cgroup(w, probed, lookup->cgroup);
}

static void name_closed(struct xf_walk *w, struct probed probed, struct xf_lookup *lookup)
{
    if (probed.finding->is_raw && names_telltale(w, probed.finding, lookup))
        return;
    xf_mend(w);
    name_user(w, probed, lookup);
    if (lookup->flow.flags & XF_FLOW_SYN && !probed.finding->is_raw)
        lookup->doubt = XF_DOUBT_ABANDONED;
}

static void try_once(struct xf_walk *w, struct probed probed, struct xf_lookup *lookup)
{
    const struct xf_finding *finding = probed.finding;

    xf_reset(lookup);
    if (has_same_holder(w, finding)) {
        name_holder(w, probed, lookup);
    } else if (!finding->process && is_open(w, probed)) {
        xf_conclude_from(w, lookup, finding->sock, finding->is_raw);
        if (w->status == XF_OK && !is_open(w, probed))
            xf_tear(w);
    } else {
        name_closed(w, probed, lookup);
    }
}

void xf_find_probed_sender(const struct xf_guest *guest, const uint32_t *field,
                           const struct xf_finding *finding, struct xf_lookup *lookup)
{
    struct xf_walk w;
    int left = XF_TRIES;

    do {
        xf_walk_begin(&w, guest);
        try_once(&w, (struct probed){field, finding}, lookup);
    } while (w.status == XF_TORN && --left);
    /* A user must gain nothing by making the search for a holder fail. Root's sockets say too
     * little, as servers open theirs before they become another user. */
    if (w.status != XF_OK && finding->uid) {
        xf_walk_begin(&w, guest);
        name_user(&w, (struct probed){field, finding}, lookup);
    } else if (w.status != XF_OK) {
        xf_give_up(lookup, w.status);
    }
    lookup->accepted = finding->is_accepted && !(lookup->flow.flags & XF_FLOW_SYN);
}
