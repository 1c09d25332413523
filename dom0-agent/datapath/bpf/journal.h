/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Reports the flows that start without the agent having seen them. It is never woken for these, so
 * however many there are, it reads one ring's worth in a tick. */
#pragma once

#include <stdbool.h>

#include "maps.h"

static __noinline void journal(const struct xf_control *control, struct xf_counters *counters,
                               const struct xf_key *key, __u64 denied_by)
{
    bool is_observed = control->flags & XF_OBSERVE;
    struct xf_flow_start *start;

    if (!(control->flags & XF_JOURNAL))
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

/* A verdict that needs no recheck has this bit in its last epoch, which puts that far ahead. The
 * bits below it say when the flow was last reported. */
#define LASTING 0x80000000U
#define REPORT_EVERY_EPOCHS 60

static __always_inline __u32 reported_now(const struct xf_control *control)
{
    return control->flags & XF_JOURNAL ? LASTING | control->epoch : ~0U;
}

/* Datagram flows have no end, and their ports are used again, so one that goes on is reported about
 * once a minute. One that the agent rechecks is reported by the agent. */
static __always_inline bool is_due_again(const struct xf_control *control,
                                         const struct xf_flow *flow)
{
    if (flow->last_epoch < LASTING)
        return flow->generation != control->generation;
    return reported_now(control) - flow->last_epoch >= REPORT_EVERY_EPOCHS;
}
