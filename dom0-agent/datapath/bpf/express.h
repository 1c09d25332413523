/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Lets a flow that has just passed by its cached verdict send a few more packets on it. A lookup in
 * xf_flows costs more than all else that such a packet needs. */
#pragma once

#include "key.h"
#include "maps.h"

#define EXPRESS_PACKETS 15
/* No ticket outlasts so many new flows. The lookup that follows keeps its own among the latest. */
#define NEW_FLOWS_A_TICKET (XF_FLOWS / 16)

/* A flow's place among the tickets, and the stamp that a valid one has now. New rules, new flags
 * and the next epoch each change that. */
struct express {
    struct xf_ticket *ticket;
    __u64 stamp;
};

static __always_inline struct express express_of(const struct xf_control *control,
                                                 const struct xf_key *key)
{
    struct xf_tickets *all = only_entry(&tickets);
    const aliasing_u64 *words = WORDS(key);
    __u64 seed = control->seed, hash;

    if (!all)
        return (struct express){};
    hash = (words[SRC_SECOND] + words[DST_FIRST] + control->flags) * seed;
    hash = (hash + words[SRC_FIRST] + words[DST_SECOND] + words[PORTS_AND_PROTO]) * seed;
    /* The hash keeps the stamp from fitting a key that two racing queues have mixed. */
    return (struct express){&all->of[(hash >> 56) % TICKETS],
                            hash ^ ((__u64)control->generation << 32 |
                                    (control->epoch + all->new_flows / NEW_FLOWS_A_TICKET))};
}

static __always_inline void add_flow(const struct xf_key *key, const struct xf_flow *flow,
                                     __u64 flags)
{
    struct xf_tickets *all = only_entry(&tickets);

    bpf_map_update_elem(&xf_flows, key, flow, flags);
    if (all)
        all->new_flows++;
}

static __always_inline const struct xf_ticket *use_ticket(struct express express,
                                                          const struct xf_key *key)
{
    struct xf_ticket *ticket = express.ticket;
    __u64 difference = 0;
    __u32 left;

    if (!ticket || ticket->stamp != express.stamp)
        return NULL;
    REPEAT (i, KEY_WORDS)
        difference |= WORDS(&ticket->key)[i] ^ WORDS(key)[i];
    left = ticket->packets_left;
    if (difference || !left)
        return NULL;
    ticket->packets_left = left - 1;
    return ticket;
}

static __always_inline void give_ticket(struct express express, const struct xf_key *key,
                                        bool unasked)
{
    if (express.ticket)
        *express.ticket = (struct xf_ticket){*key, express.stamp, EXPRESS_PACKETS, unasked};
}

static __always_inline void void_ticket(struct express express)
{
    if (express.ticket && express.ticket->stamp == express.stamp)
        express.ticket->packets_left = 0;
}
