/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Tells the agent of a packet that passes, so that it can find the sender of a flow under way.
 *
 * Samples are asked for deep among the calls, where the stack has no room left for the probe. So
 * they are noted there, and taken later. */
#pragma once

#include "probe/holder.h"

/* At random: the first packet after a pause would mostly be a steady bystander's. */
static __always_inline bool is_picked(__u32 one_in)
{
    return one_in && bpf_get_prandom_u32() % one_in == 0;
}

static __always_inline void ask_for_sample(__u64 field, __u32 value, __u32 detail)
{
    struct scratch *s = only_entry(&scratch);

    if (!s)
        return;
    s->sampled_fields |= 1 << field;
    s->sampled_values[field % SAMPLED_VALUES] = (__u64)detail << 32 | value;
}

__noinline int xf_take_sample(struct __sk_buff *skb, __u64 field)
{
    struct scratch *s = only_entry(&scratch);
    struct xf_sample *sample;
    __u64 size = skb->len;

    if (!s || !(s->sampled_fields >> field & 1))
        return 0;
    s->sampled_fields ^= 1 << field;
    sample = bpf_ringbuf_reserve(&samples, sizeof(*sample), 0);
    if (!sample)
        return 0;
    _Static_assert(sizeof(sample->finding) == sizeof(s->finding), "a sample has room for it");
    if (s->stage == COMPLETE)
        __builtin_memcpy(sample->finding, &s->finding, sizeof(sample->finding));
    else
        __builtin_memset(sample->finding, 0, sizeof(sample->finding));
    sample->time_ns = bpf_ktime_get_ns();
    sample->frame_bytes = size;
    sample->field = field;
    sample->value = s->sampled_values[field % SAMPLED_VALUES];
    sample->detail = s->sampled_values[field % SAMPLED_VALUES] >> 32;
    /* The verifier wants to see both bounds of the size on the register that is passed. */
    size = size < XF_SAMPLE_BYTES ? size - 1 : XF_SAMPLE_BYTES - 1;
    barrier_var(size);
    size = (size & (XF_SAMPLE_BYTES - 1)) + 1;
    bpf_skb_load_bytes(skb, 0, sample->frame, size);
    bpf_ringbuf_submit(sample, BPF_RB_FORCE_WAKEUP);
    return 0;
}

__noinline int xf_take_samples(struct __sk_buff *skb)
{
    REPEAT (field, XF_FIELDS + 1)
        xf_take_sample(skb, field);
    return 0;
}

static __always_inline void take_samples(struct __sk_buff *skb)
{
    const struct scratch *s = only_entry(&scratch);

    if (s && s->sampled_fields) {
        probe(skb);
        xf_take_samples(skb);
    }
}
