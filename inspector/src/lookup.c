/* SPDX-License-Identifier: MIT */
/* The order of a sender lookup: search, undo NAT if need be, conclude, and retry if overtaken.
 *
 * By default the socket is found in the guest's own hash tables, and then its holder, among recent
 * senders and the youngest processes first. The traversal instead visits every socket of every
 * process, once for a whole batch of packets. These checks keep either from naming the wrong one:
 *
 * - A SYN must carry its socket's sequence number. So it is never taken for a listener's, nor for
 *   that of a later socket with the same addresses and ports.
 * - A UDP or ping socket fits only if its network namespace has the packet's source address, and
 *   its holder is active.
 * - A packet whose checksum was left to the device cannot be from a raw socket.
 * - A packet socket with a filter or a receive ring is taken for a sniffer. Its holder is named
 *   only for TCP that Linux would not send, or if it also has a raw socket that can only send.
 * - After naming a sender, the socket and the process are read again. If the guest has changed
 *   them the lookup starts over, the last time by traversal. */
#include "socket.h"

static void forget_fits(struct xf_lookup *lookup)
{
    lookup->closeness = XF_UNRELATED;
    lookup->ordinary.count = lookup->rivals.count = lookup->raw.count = 0;
}

void xf_reset(struct xf_lookup *lookup)
{
    lookup->inside = lookup->flow;
    lookup->kind = XF_SENDER_UNKNOWN;
    lookup->doubt = XF_DOUBT_NO_SOCKET;
    lookup->accepted = lookup->transient = lookup->evades_tracker = false;
    lookup->rebindable = 0;
    lookup->cgroup[0] = lookup->executable[0] = 0;
    lookup->image = 0;
    lookup->parent_count = lookup->candidate_count = lookup->suspect_count = 0;
    forget_fits(lookup);
}

void xf_give_up(struct xf_lookup *lookup, enum xf_status status)
{
    xf_reset(lookup);
    lookup->doubt = status == XF_TOO_MANY_STEPS ? XF_DOUBT_TOO_MANY_STEPS : XF_DOUBT_TORN;
}

static void search_tables(struct xf_walk *w, struct xf_lookup *lookup)
{
    if (lookup->flow.flags & XF_FLOW_ONLY_RAW)
        return;
    if (lookup->flow.proto == XF_TCP)
        xf_search_tcp_table(w, lookup);
    else
        xf_search_datagram_tables(w, lookup);
}

/* Searching the connection tracker is slow. It is skipped where a socket fits by its port and the
 * guest is no router, as no other sender can then have been translated to that port. */
static bool undo_nat(struct xf_walk *w, struct xf_lookup *lookup)
{
    if (xf_is_connected(lookup) ||
        (lookup->ordinary.count && !xf_forwards(w, &lookup->flow.tuple.src)) ||
        !xf_undo_nat(w, lookup))
        return false;
    forget_fits(lookup);
    return true;
}

static void search_one(struct xf_walk *w, struct xf_lookup *lookup)
{
    if (xf_can_search_tables(w, lookup->flow.proto) || lookup->flow.flags & XF_FLOW_ONLY_RAW)
        search_tables(w, lookup);
    else
        xf_traverse(w, NULL, lookup, 1);
}

/* Each flow has steps of its own, so that one sender cannot use up another's. */
static enum xf_status by_tables(struct xf_walk *w, struct xf_lookup *lookup)
{
    xf_walk_begin(w, w->guest);
    search_one(w, lookup);
    if (undo_nat(w, lookup))
        search_one(w, lookup);
    if (xf_may_be_raw(lookup))
        xf_search_raw_tables(w, lookup);
    xf_conclude(w, lookup);
    lookup->done = w->status != XF_TORN;
    if (w->status == XF_TOO_MANY_STEPS)
        xf_give_up(lookup, w->status);
    return w->status;
}

/* A socket that no process holds is in the tables alone. If they cannot be read, do without. */
static void add_unheld(struct xf_walk *w, struct xf_lookup *lookup)
{
    if (w->status != XF_OK || (lookup->flow.proto == XF_TCP && lookup->ordinary.count))
        return;
    search_tables(w, lookup);
    xf_mend(w);
}

/* Whether a flow that none of the filter's processes has a socket for may still concern a rule. */
static bool is_unheld_or_abandoned(struct xf_walk *w, const struct xf_filter *filter,
                                   struct xf_lookup *lookup)
{
    bool is_syn = lookup->flow.flags & XF_FLOW_SYN;

    if (filter->uid_count || is_syn)
        add_unheld(w, lookup);
    for (uint32_t i = 0; i < filter->uid_count && lookup->ordinary.count; i++)
        if (xf_get32(w, lookup->ordinary.fit[0].sock, XF_SOCK_UID) == filter->uids[i])
            return true;
    return is_syn && !lookup->ordinary.count;
}

/* Returns whether any lookup is left for a traversal of all processes. */
static bool by_filtered_traversal(struct xf_walk *w, const struct xf_filter *filter,
                                  struct xf_lookup *lookups, uint32_t count)
{
    bool any_left = false;

    xf_traverse(w, filter, lookups, count);
    for (struct xf_lookup *lookup = lookups; lookup < lookups + count && w->status == XF_OK;
         lookup++) {
        if (lookup->done)
            continue;
        if (lookup->flow.proto == XF_TCP && xf_is_connected(lookup)) {
            xf_conclude(w, lookup);
        } else if (!lookup->ordinary.count && !lookup->rivals.count && !lookup->raw.count &&
                   !is_unheld_or_abandoned(w, filter, lookup) && !xf_undo_nat(w, lookup)) {
            lookup->kind = XF_SENDER_OTHER;
        } else {
            /* A socket that was skipped may fit as well, or better. */
            xf_reset(lookup);
            any_left = true;
            continue;
        }
        lookup->done = w->status == XF_OK;
    }
    return any_left;
}

static void by_traversal(struct xf_walk *w, struct xf_lookup *lookups, uint32_t count)
{
    xf_traverse(w, NULL, lookups, count);
    for (struct xf_lookup *lookup = lookups; lookup < lookups + count && w->status == XF_OK;
         lookup++) {
        if (lookup->done)
            continue;
        if (undo_nat(w, lookup))
            xf_traverse(w, NULL, lookup, 1);
        add_unheld(w, lookup);
        xf_conclude(w, lookup);
        lookup->done = w->status == XF_OK;
    }
}

/* One try at every lookup that is not done. Returns whether another is called for. */
static bool try_all(struct xf_walk *w, enum xf_method method, const struct xf_filter *filter,
                    struct xf_lookup *lookups, uint32_t count)
{
    bool torn = false;

    for (uint32_t i = 0; i < count; i++) {
        if (lookups[i].done)
            continue;
        xf_reset(&lookups[i]);
        if (method == XF_BY_TABLES)
            torn |= by_tables(w, &lookups[i]) == XF_TORN;
    }
    if (method == XF_BY_TABLES) {
        xf_walk_begin(w, w->guest);
        return torn;
    }
    if (!filter || by_filtered_traversal(w, filter, lookups, count))
        by_traversal(w, lookups, count);
    return xf_mend(w);
}

enum xf_status xf_find_senders(const struct xf_guest *guest, enum xf_method method,
                               const struct xf_filter *filter, struct xf_lookup *lookups,
                               uint32_t count)
{
    struct xf_walk w;
    bool again;

    xf_walk_begin(&w, guest);
    for (uint32_t i = 0; i < count; i++)
        lookups[i].done = false;
    again = w.status == XF_OK;
    /* Tables that keep failing to read leave the traversal, which does not depend on them. */
    for (int left = XF_TRIES; left && again; left--)
        again = try_all(&w, left > 1 ? method : XF_BY_TRAVERSAL, filter, lookups, count);
    for (uint32_t i = 0; i < count; i++)
        if (!lookups[i].done)
            xf_give_up(&lookups[i], w.status);
    return w.status == XF_WRONG_VERSION ? w.status : XF_OK;
}
