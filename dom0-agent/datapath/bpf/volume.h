/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Counts what goes to each network, and the signs that it takes part, so that the agent's work does
 * not grow with a flood. A network is a /24 or a /64.
 *
 * Nothing here is atomic. Two queues that race lose a count, which only delays a finding.
 */
#pragma once

#include "hash.h"
#include "parse.h"
#include "pattern.h"
#include "sample.h"

/* One argument carries all three. */
#define SERVICE(traffic, key) ((traffic) << 24 | (key)->proto << 16 | (key)->dst_port)
#define TRAFFIC_OF(service) ((service) >> 24)
#define PROTO_OF(service) ((service) >> 16 & 0xff)
#define PORT_OF(service) ((service)&0xffff)

static __always_inline __u64 network_half(__u64 dst_first, __u64 dst_second)
{
    return dst_first ? 0 : dst_second & ~(__u64)bpf_htonl(0xff);
}

static __always_inline struct xf_volume *volume_of(__u64 first, __u64 second, __u32 service)
{
    const struct xf_control *control = only_entry(&xf_control);
    struct xf_volumes *all = only_entry(&volumes);

    if (!control || !all)
        return NULL;
    /* The guest does not know the seed, so it cannot choose networks that share a slot. */
    return &all->by_network[(first * control->seed + second + ((__u64)(service >> 16) << 48)) *
                                control->seed >>
                            (64 - VOLUME_BITS)];
}

static __always_inline bool is_for(const struct xf_volume *volume, __u64 first, __u64 second,
                                   __u32 service)
{
    return !((volume->network_first ^ first) | (volume->network_second ^ second) |
             (volume->proto ^ PROTO_OF(service)) | (volume->counts.traffic ^ TRAFFIC_OF(service)));
}

static __always_inline void start_over(struct xf_volume *volume, __u32 service)
{
    volume->sent = volume->heard = 0;
    volume->counts = (struct xf_volume_counts){.traffic = TRAFFIC_OF(service)};
}

static __always_inline void report_volume(struct xf_volume *volume, __u64 dst_second, __u32 service)
{
    __u64 now = bpf_ktime_get_ns();
    struct xf_observation *observation;

    if (now - volume->reported_ns < XF_VOLUME_EVERY_MS * 1000000ULL ||
        !(observation = bpf_ringbuf_reserve(&xf_observations, sizeof(*observation), 0)))
        return;
    *observation = (struct xf_observation){
        .time_ns = now,
        .key.dst = {volume->network_first >> 32, volume->network_first, dst_second >> 32,
                    dst_second},
        .key.dst_port = PORT_OF(service),
        .key.proto = volume->proto,
        .happening = XF_VOLUME,
        .value = volume->sent,
        .heard = volume->heard,
    };
    __builtin_memcpy(observation->key.src, &volume->counts, sizeof(volume->counts));
    bpf_ringbuf_submit(observation, BPF_RB_NO_WAKEUP);
    volume->reported_ns = now;
    start_over(volume, service);
}

/* What the wire gets for a packet. */
struct size {
    __u32 packets, bytes;
};

/* Later fragments have no sender, so the first stands for them where it tells their size. */
static __always_inline struct size size_of(struct __sk_buff *skb, const struct packet *packet)
{
    __u32 segment = skb->gso_size, bytes = ip_bytes(skb, packet), stated;

    if (!packet->fragmented || packet->key.proto != IPPROTO_UDP)
        return (struct size){segment ? skb->len / segment + 1 : 1, bytes};
    stated = sequence_number(skb, packet) >> 16;
    return (struct size){stated / XF_FRAGMENT_BYTES + 1, stated > bytes ? stated : bytes};
}

__noinline int xf_count_sent(__u64 dst_first, __u64 dst_second, __u32 service, __u32 packets,
                             __u32 bytes)
{
    __u64 network = network_half(dst_first, dst_second);
    struct xf_volume *volume = volume_of(dst_first, network, service);
    const struct xf_control *control = only_entry(&xf_control);
    __u32 before;

    if (!volume || !control)
        return 0;
    if (!is_for(volume, dst_first, network, service)) {
        /* Of networks that share a slot, the one with most of the packets ends up with it. */
        if (volume->sent > packets) {
            volume->sent -= packets;
            return 0;
        }
        volume->network_first = dst_first;
        volume->network_second = network;
        volume->proto = PROTO_OF(service);
        start_over(volume, service);
    }
    before = volume->sent;
    volume->sent = before + packets;
    volume->counts.bytes += bytes;
    if ((before + packets) / XF_VOLUME_STEP != before / XF_VOLUME_STEP)
        report_volume(volume, dst_second, service);
    if (control->sampled.count && is_picked(control->floods_one_in / packets ?: 1) &&
        xf_fit(SAMPLED, dst_first, network, service >> 16, 0))
        ask_for_sample(XF_FIELDS,
                       control->floods_one_in > packets ? control->floods_one_in : packets,
                       TRAFFIC_OF(service));
    return 0;
}

/* Among the signs: the packet answers a request of the guest's. */
#define ANSWERS (1U << 31)

/* Signs that the peer takes part. */
__noinline int xf_count_heard(__u64 dst_first, __u64 dst_second, __u32 service, __u32 signs,
                              __u32 bytes)
{
    __u64 network = network_half(dst_first, dst_second);
    struct xf_volume *volume = volume_of(dst_first, network, service);

    if (!volume || !is_for(volume, dst_first, network, service) ||
        (volume->heard | volume->counts.heard_bytes) >> 31)
        return 0;
    volume->heard += signs & ~ANSWERS;
    volume->counts.answered += signs / ANSWERS;
    volume->counts.heard_bytes += bytes;
    return 0;
}

static __always_inline void count_heard(const struct xf_key *key, enum xf_traffic traffic,
                                        __u32 signs, __u32 bytes)
{
    xf_count_heard(DST_HALVES(key), SERVICE(traffic, key), signs, bytes);
}

/* Whether the destination has not been denied lately. A retry looks unlike a scan by that. */
static __always_inline bool is_novel(const struct xf_key *key)
{
    struct xf_volumes *all = only_entry(&volumes);
    __u64 hash = (WORDS(key)[DST_FIRST] * XF_FLOW_SPREAD + WORDS(key)[DST_SECOND]) ^ key->dst_port;
    __u32 *slot;

    hash = (hash ^ hash >> 32) * XF_FLOW_SPREAD;
    if (!all || *(slot = &all->denied[hash >> (64 - DENIED_BITS)]) == (__u32)(hash >> 16))
        return false;
    *slot = hash >> 16;
    return true;
}

/* Whether the agent has heard of enough attempts on this destination in this epoch. */
__noinline int xf_is_repeat(__u32 destination, __u32 epoch)
{
    struct xf_volumes *all = only_entry(&volumes);
    __u32 tag = mix(destination, epoch) & ~0xffU, *slot;

    if (!all)
        return false;
    slot = &all->attempts[destination % ATTEMPT_SLOTS];
    if ((*slot & ~0xffU) != tag)
        *slot = tag;
    if ((*slot & 0xff) >= XF_ATTEMPTS_PER_EPOCH)
        return true;
    ++*slot;
    return false;
}
