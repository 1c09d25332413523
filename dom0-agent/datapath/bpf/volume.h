/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Counts what goes to each address unasked, so that the agent's work does not grow with a flood.
 *
 * Nothing here is atomic. Two queues that race lose a count, which only delays a finding.
 */
#pragma once

#include "hash.h"
#include "parse.h"
#include "pattern.h"
#include "sample.h"

static __always_inline struct xf_volume *volume_of(__u64 dst_first, __u64 dst_second, __u32 proto)
{
    const struct xf_control *control = only_entry(&xf_control);
    struct xf_volumes *volumes = only_entry(&xf_volumes);

    if (!control || !volumes)
        return NULL;
    /* The guest does not know the seed, so it cannot choose addresses that share a slot. */
    return &volumes->by_address[((dst_first * control->seed + dst_second + proto) * control->seed >>
                                 56) %
                                VOLUME_SLOTS];
}

static __always_inline bool is_for(const struct xf_volume *volume, __u64 dst_first,
                                   __u64 dst_second, __u32 proto)
{
    return !((volume->dst_first ^ dst_first) | (volume->dst_second ^ dst_second) |
             (volume->proto ^ proto));
}

static __always_inline void report_volume(struct xf_volume *volume, __u32 dst_port)
{
    __u64 now = bpf_ktime_get_ns();
    struct xf_observation observation = {
        .time_ns = now,
        .key.dst = {volume->dst_first >> 32, volume->dst_first, volume->dst_second >> 32,
                    volume->dst_second},
        .key.dst_port = dst_port,
        .key.proto = volume->proto,
        .happening = XF_VOLUME,
        .value = volume->sent,
        .heard = volume->heard,
    };

    if (now - volume->reported_ns < XF_VOLUME_EVERY_MS * 1000000ULL ||
        bpf_ringbuf_output(&xf_observations, &observation, sizeof(observation), BPF_RB_NO_WAKEUP))
        return;
    volume->reported_ns = now;
    volume->sent = volume->heard = 0;
}

/* How many packets the wire gets for this one. Later fragments have no sender, so the first stands
 * for them where it tells their size. */
static __always_inline __u32 packets_of(struct __sk_buff *skb, const struct packet *packet)
{
    __u32 segment = skb->gso_size;

    if (packet->fragmented && packet->key.proto == IPPROTO_UDP)
        return (sequence_number(skb, packet) >> 16) / XF_FRAGMENT_BYTES + 1;
    return segment ? skb->len / segment + 1 : 1;
}

/* `service` is the protocol above the port. */
__noinline int xf_count_sent(__u64 dst_first, __u64 dst_second, __u32 service, __u32 packets)
{
    __u32 proto = service >> 16, dst_port = service & 0xffff, before;
    struct xf_volume *volume = volume_of(dst_first, dst_second, proto);
    const struct xf_control *control = only_entry(&xf_control);

    if (!volume || !control)
        return 0;
    if (!is_for(volume, dst_first, dst_second, proto)) {
        /* Of addresses that share a slot, the one with most of the packets ends up with it. */
        if (volume->sent > packets) {
            volume->sent -= packets;
            return 0;
        }
        volume->dst_first = dst_first;
        volume->dst_second = dst_second;
        volume->proto = proto;
        volume->sent = volume->heard = 0;
    }
    before = volume->sent;
    volume->sent = before + packets;
    if ((before + packets) / XF_VOLUME_STEP != before / XF_VOLUME_STEP)
        report_volume(volume, dst_port);
    if (control->sampled.count && is_picked(control->floods_one_in / packets ?: 1) &&
        xf_fit(SAMPLED, dst_first, dst_second, proto, dst_port))
        ask_for_sample(XF_FIELDS,
                       control->floods_one_in > packets ? control->floods_one_in : packets, false);
    return 0;
}

/* Signs that the peer takes part. */
__noinline int xf_count_heard(__u64 dst_first, __u64 dst_second, __u32 proto, __u32 signs)
{
    struct xf_volume *volume = volume_of(dst_first, dst_second, proto);

    if (volume && is_for(volume, dst_first, dst_second, proto) && volume->heard < 1U << 31)
        volume->heard += signs;
    return 0;
}

/* Whether the agent has heard of enough attempts on this destination in this epoch. */
__noinline int xf_is_repeat(__u32 destination, __u32 epoch)
{
    struct xf_volumes *volumes = only_entry(&xf_volumes);
    __u32 tag = mix(destination, epoch) & ~0xffU, *slot;

    if (!volumes)
        return false;
    slot = &volumes->attempts[destination % ATTEMPT_SLOTS];
    if ((*slot & ~0xffU) != tag)
        *slot = tag;
    if ((*slot & 0xff) >= XF_ATTEMPTS_PER_EPOCH)
        return true;
    ++*slot;
    return false;
}
