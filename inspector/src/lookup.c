/* SPDX-License-Identifier: MIT */
/* The order of a sender lookup: search, undo NAT if need be, conclude, and retry if overtaken. */
#include "socket.h"

static void forget_fits(struct xf_lookup *lookup)
{
    lookup->closeness = XF_UNRELATED;
    lookup->ordinary.count = lookup->raw.count = 0;
}

static void reset(struct xf_lookup *lookup)
{
    lookup->inside = lookup->flow;
    lookup->kind = XF_SENDER_UNKNOWN;
    lookup->accepted = lookup->transient = false;
    lookup->cgroup[0] = 0;
    lookup->parent_count = lookup->candidate_count = 0;
    forget_fits(lookup);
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
        !xf_undo_nat(w, &lookup->inside))
        return false;
    forget_fits(lookup);
    return true;
}

static void by_tables(struct xf_walk *w, struct xf_lookup *lookup)
{
    search_tables(w, lookup);
    if (undo_nat(w, lookup))
        search_tables(w, lookup);
    if (xf_may_be_raw(lookup))
        xf_search_raw_tables(w, lookup);
    xf_conclude(w, lookup);
    lookup->done = w->status == XF_OK;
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
        } else if (!lookup->ordinary.count && !lookup->raw.count &&
                   !xf_undo_nat(w, &lookup->inside)) {
            lookup->kind = XF_SENDER_OTHER;
        } else {
            /* A socket that was skipped may fit as well, or better. */
            reset(lookup);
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
        /* A socket that no process holds is in the tables alone. */
        if (!lookup->ordinary.count)
            search_tables(w, lookup);
        xf_conclude(w, lookup);
        lookup->done = w->status == XF_OK;
    }
}

enum xf_status xf_find_senders(const struct xf_guest *guest, enum xf_method method,
                               const struct xf_filter *filter, struct xf_lookup *lookups,
                               uint32_t count)
{
    enum xf_status status;
    struct xf_walk w;

    xf_walk_begin(&w, guest);
    status = w.status;
    for (uint32_t i = 0; i < count; i++)
        lookups[i].done = false;

    for (int tries = 0; tries < XF_TRIES && w.status == XF_OK; tries++) {
        for (uint32_t i = 0; i < count; i++)
            if (!lookups[i].done)
                reset(&lookups[i]);
        status = XF_OK;
        if (method == XF_BY_TABLES) {
            for (uint32_t i = 0; i < count && w.status == XF_OK; i++) {
                if (!lookups[i].done)
                    by_tables(&w, &lookups[i]);
                if (xf_mend(&w))
                    status = XF_TORN;
            }
        } else if (!filter || by_filtered_traversal(&w, filter, lookups, count)) {
            by_traversal(&w, lookups, count);
        }
        if (w.status != XF_OK)
            status = w.status;
        if (status == XF_OK)
            break;
        xf_mend(&w);
    }

    for (uint32_t i = 0; i < count; i++) {
        if (lookups[i].done)
            continue;
        reset(&lookups[i]);
        lookups[i].doubt = status == XF_TOO_MANY_STEPS ? XF_DOUBT_TOO_MANY_STEPS : XF_DOUBT_TORN;
    }
    return status;
}
