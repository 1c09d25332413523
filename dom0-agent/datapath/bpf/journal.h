/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Reports the flows that start without the agent having seen them. It is never woken for these, so
 * however many there are, it reads one ring's worth in a tick. */
#pragma once

#include <stdbool.h>

#include "maps.h"

static __noinline void journal(const struct xf_control *control, struct xf_counters *counters,
                               const struct xf_key *key, __u64 denied_by)
{
    bool is_observed = control->stance & XF_OBSERVE;
    struct xf_flow_start *start;

    if (!(control->stance & XF_JOURNAL))
        return;
    /* Flows that left matter more than a flood that did not. */
    if (denied_by && !is_observed &&
        bpf_ringbuf_query(&xf_flow_starts, BPF_RB_AVAIL_DATA) >= FLOW_START_BYTES / 2)
        return;
    start = bpf_ringbuf_reserve(&xf_flow_starts, sizeof(*start), 0);
    if (!start) {
        counters->lost_flows++;
        return;
    }
    start->time_ns = (bpf_ktime_get_ns() & ~1ULL) | is_observed;
    start->key = *key;
    start->denied_by = denied_by;
    bpf_ringbuf_submit(start, BPF_RB_NO_WAKEUP);
}
