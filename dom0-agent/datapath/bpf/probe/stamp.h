/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Sends the agent what the probe has found of a packet that is held. */
#pragma once

#include "holder.h"

/* Pinned, as a new agent takes the held packets a moment before it replaces the programs. */
struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 64 * 1024);
} xf_findings SEC(".maps");

#define NOT_STAMPED (1ULL << 32)

/* Returns the bytes that the stamp has replaced. */
__noinline __u64 xf_stamp(struct __sk_buff *skb)
{
    struct xf_stamped *record;
    struct walk w;
    __u32 original;

    if (!resume(&w) || w.scratch->stage != COMPLETE)
        return NOT_STAMPED;
    record = bpf_ringbuf_reserve(&xf_findings, sizeof(*record), 0);
    if (!record)
        return NOT_STAMPED;
    /* An atomic add returns nothing before Linux 5.12, so two CPUs may read the same count. */
    __sync_fetch_and_add(&w.probe->stamps, 1);
    record->stamp = w.probe->stamps << 16 | (__u8)bpf_get_smp_processor_id() << 8 | XF_STAMPED;
    record->finding = w.scratch->finding;
    if (bpf_skb_load_bytes(skb, XF_STAMP_OFFSET, &original, sizeof(original)) ||
        bpf_skb_store_bytes(skb, XF_STAMP_OFFSET, &record->stamp, sizeof(record->stamp), 0)) {
        bpf_ringbuf_discard(record, BPF_RB_NO_WAKEUP);
        return NOT_STAMPED;
    }
    record->original = original;
    bpf_ringbuf_submit(record, BPF_RB_NO_WAKEUP);
    return original;
}

static __always_inline void unstamp(struct __sk_buff *skb, __u64 original)
{
    if (original != NOT_STAMPED)
        bpf_skb_store_bytes(skb, XF_STAMP_OFFSET, &original, sizeof(__u32), 0);
}
