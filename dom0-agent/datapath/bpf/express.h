/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Lets a flow that has just passed by its cached verdict send a few more packets on it. A lookup in
 * xf_flows costs more than all else that such a packet needs. */
#pragma once

#include "key.h"
#include "maps.h"

/* The lookup after so many keeps the flow among the latest in xf_flows. */
#define EXPRESS_PACKETS 15

/* A flow's place among the tickets, and the stamp that a valid one has now. New rules, a new
 * stance and the next epoch each change that. */
struct express {
    struct xf_ticket *ticket;
    __u64 stamp;
};

static __always_inline struct express express_of(const struct xf_control *control,
                                                 const struct xf_key *key)
{
    struct xf_tickets *all = only_entry(&tickets);
    const aliasing_u64 *words = WORDS(key);
    __u64 seed = control->seed;
    __u64 destination = words[DST_FIRST] * seed + words[DST_SECOND];
    __u64 hash = (destination + words[PORTS_AND_PROTO] + control->stance) * seed;

    /* With the hash in it, the stamp fits no key that two racing queues have mixed. */
    return (struct express){all ? &all->of[(hash >> 56) % TICKETS] : NULL,
                            hash ^ ((__u64)control->generation << 32 | control->epoch)};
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
