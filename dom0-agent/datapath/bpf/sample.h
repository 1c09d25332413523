/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Tells the agent of a packet that passes, so that it can find the sender of a flow under way. */
#pragma once

#include <stdbool.h>

#include "maps.h"

/* At random: the first packet after a pause would mostly be a steady bystander's. */
static __always_inline bool is_picked(__u32 one_in)
{
    return one_in && bpf_get_prandom_u32() % one_in == 0;
}

__noinline int xf_take_sample(struct __sk_buff *skb, __u32 field, __u32 value, __u32 in_flow)
{
    struct xf_sample *sample = bpf_ringbuf_reserve(&xf_samples, sizeof(*sample), 0);
    __u64 size = skb->len;

    if (!sample)
        return 0;
    sample->time_ns = bpf_ktime_get_ns();
    sample->frame_bytes = size;
    sample->field = field;
    sample->value = value;
    sample->in_flow = in_flow;
    /* The verifier wants to see both bounds of the size on the register that is passed. */
    size = size < XF_SAMPLE_BYTES ? size - 1 : XF_SAMPLE_BYTES - 1;
    barrier_var(size);
    size = (size & (XF_SAMPLE_BYTES - 1)) + 1;
    bpf_skb_load_bytes(skb, 0, sample->frame, size);
    bpf_ringbuf_submit(sample, BPF_RB_FORCE_WAKEUP);
    return 0;
}
