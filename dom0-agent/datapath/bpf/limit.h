/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Holds packets and new flows to their limits. src/buckets.rs makes the buckets. */
#pragma once

#include "flows.h"
#include "probe/memory.h"
#include "volume.h"

#define BUCKET_MASK ((1U << XF_BUCKET_BITS) - 1)
/* So that its cost cannot overflow. */
#define MAX_SEGMENTS 2048
#define MAX_DATAGRAM_BYTES 65536

static __always_inline __u32 bucket_for(const struct consulted *consulted, enum xf_unit unit)
{
    return consulted->tightest[unit] & BUCKET_MASK;
}

/* What a flow that no rule allows or denies keeps as its verdict. */
static __always_inline __u64 limits_on_packets(const struct consulted *consulted)
{
    __u64 both = (__u64)bucket_for(consulted, XF_IN_BITS) << XF_BUCKET_BITS |
                 bucket_for(consulted, XF_IN_PACKETS);

    return both ? XF_LIMITED | both : 0;
}

/* Returns the limit's rule if it has no room. A packet may take more than there is, or one that is
 * larger than the burst would never pass. It may even if `debt` has been taken so already. */
__noinline __u64 xf_spend(__u32 number, __u64 amount, __u64 debt)
{
    struct xf_bucket *bucket = number ? bpf_map_lookup_elem(&xf_buckets, &number) : NULL;
    __u64 now;

    if (!bucket)
        return 0;
    now = bpf_ktime_get_ns();
    if (bucket->full_ns > now + bucket->burst_ns + (debt * bucket->cost >> XF_COST_SHIFT))
        return bucket->rule;
    if (bucket->full_ns < now)
        bucket->full_ns = now;
    __sync_fetch_and_add(&bucket->full_ns, amount * bucket->cost >> XF_COST_SHIFT);
    return 0;
}

/* The same for the scratch's packet, which opens a flow. A SYN that is sent again has paid. */
__noinline __u64 xf_spend_flow(void)
{
    const struct scratch *s = only_entry(&scratch);
    const struct xf_flow *flow = s ? find_flow(&s->packet.key) : NULL;

    if (!s || (flow && flow->awaits_answer))
        return 0;
    return xf_spend(bucket_for(&s->consulted, XF_IN_FLOWS), 1, 0);
}

/* A later fragment may go into debt, as its datagram would be lost with it. */
static __always_inline __u64 spend_packets(__u64 limited, struct size size, bool is_later_fragment)
{
    __u64 debt = is_later_fragment * MAX_DATAGRAM_BYTES;

    return xf_spend(limited & BUCKET_MASK,
                    size.packets < MAX_SEGMENTS ? size.packets : MAX_SEGMENTS,
                    debt / XF_FRAGMENT_BYTES)
               ?: xf_spend(limited >> XF_BUCKET_BITS & BUCKET_MASK, size.bytes, debt);
}

/* Hands the limits of a first fragment on to the later ones, which follow it at once. UDP's first
 * tells the whole length, and pays for all. */
static __always_inline void share_limits(const struct packet *packet, struct consulted *consulted)
{
    struct xf_recent *recent = only_entry(&xf_recent);
    __u64 slot = packet->fragment_id * 0x9e3779b1U >> 26;
    struct xf_fragmented *first;

    barrier_var(slot);
    if (!recent)
        return;
    first = &recent->fragmented[slot % FRAGMENTED_SLOTS];
    if (packet->transport_offset) {
        first->id = packet->fragment_id;
        first->limited = packet->key.proto == IPPROTO_UDP ? 0 : consulted->limited;
    } else if (first->id == packet->fragment_id) {
        consulted->limited = first->limited;
    }
}
