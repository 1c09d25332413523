/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Decides which packets may still be held when the agent is behind.
 *
 * Headers do not say who sent a packet, so each kind gets a longer or shorter queue by how likely
 * it is to be a blocked attacker's. The attack's excess is dropped here and leaves room for others.
 */
#pragma once

#include "flows.h"
#include "parse.h"
#include "pattern.h"
#include "port.h"

/* The backlog up to which a packet is held. A flow that is under way may fill the whole queue. */
#define ROOM_FOR_ATTACKED 64
#define ROOM_FOR_FAMILIAR_ATTACKED 256
#define ROOM_FOR_RETRY 512
#define ROOM_FOR_OTHERS 768
#define ROOM_FOR_FAMILIAR 896

/* However much room there is, an attack's packets are held only so often, after a burst. Bystanders
 * are likelier to fit a wide pattern. */
#define EXACT_EVERY_NS 1000000
#define WIDE_EVERY_NS 100000
#define BURST_NS (ROOM_FOR_ATTACKED * EXACT_EVERY_NS)

static __noinline void remember_answer(const struct xf_key *key)
{
    struct xf_memory *memory = only_entry(&xf_memory);
    __u32 hash = destination_hash(key);

    if (memory)
        memory->answered[hash % ANSWERED_SLOTS] = hash;
}

__noinline int xf_take_token(__u32 is_retry, __u32 attacked)
{
    struct xf_control *control = only_entry(&xf_control);
    __u64 now = bpf_ktime_get_ns(), *due;

    if (!control)
        return false;
    due = is_retry ? &control->throttled_ns[1] : &control->throttled_ns[0];
    if (*due > now + BURST_NS)
        return false;
    *due = (*due > now ? *due : now) + (attacked == EXACT ? EXACT_EVERY_NS : WIDE_EVERY_NS);
    return true;
}

/* It has more options than the segment size. Every process's connect() makes the same SYN, so a
 * throttle would cost bystanders theirs. */
static __always_inline bool may_be_connect(struct __sk_buff *skb, const struct packet *packet)
{
    __u8 words;

    return packet->key.proto == IPPROTO_TCP &&
           !bpf_skb_load_bytes(skb, packet->transport_offset + 12, &words, 1) && words >> 4 > 6;
}

/* Whether the same packet was shed before. A flood moves on, and a real client tries again. */
static __always_inline bool is_retry(struct __sk_buff *skb, const struct packet *packet,
                                     struct xf_memory *memory)
{
    __u32 sequence = sequence_number(skb, packet), hash;
    __u16 *slot, tag;

    hash = mix(mix(destination_hash(&packet->key), packet->key.src_port), sequence);
    slot = &memory->shed[hash % SHED_SLOTS];
    tag = hash >> 16 | 1;
    if (*slot == tag)
        return true;
    *slot = tag;
    return false;
}

static __noinline bool has_room(struct __sk_buff *skb, const struct xf_control *control,
                                const struct packet *packet, enum kind kind)
{
    __s64 backlog = control->queued - control->served;
    struct xf_memory *memory;
    struct xf_flow *flow;
    enum fit attacked;
    bool is_familiar;
    __u32 hash;

    /* A later fragment is here only because its first was given room. */
    if ((backlog < ROOM_FOR_ATTACKED && !control->attacked.count) || kind == LATER_FRAGMENT ||
        kind == DHCP)
        return true;
    flow = kind == OPENING ? NULL : find_flow(&packet->key);
    if (flow && !denier(flow->verdict))
        return true;
    memory = only_entry(&xf_memory);
    if (!memory)
        return false;
    attacked = fit(ATTACKED, &packet->key, ip_bytes(skb, packet));
    hash = destination_hash(&packet->key);
    is_familiar = memory->answered[hash % ANSWERED_SLOTS] == hash;
    if (attacked == NO_FIT)
        return backlog < (is_familiar ? ROOM_FOR_FAMILIAR : ROOM_FOR_OTHERS);
    if (attacked == WIDE && is_familiar && backlog < ROOM_FOR_FAMILIAR_ATTACKED)
        return true;
    if (backlog < ROOM_FOR_ATTACKED &&
        (may_be_connect(skb, packet) || xf_take_token(false, attacked)))
        return true;
    return is_retry(skb, packet, memory) && backlog < ROOM_FOR_RETRY && xf_take_token(true, WIDE);
}
