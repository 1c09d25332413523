/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Decides which packets may still be held when the agent is behind.
 *
 * Headers do not say who sent a packet, so each kind gets a longer or shorter queue by how likely
 * it is to be a blocked attacker's. The attack's excess is dropped here and leaves room for others.
 */
#pragma once

#include "maps.h"
#include "parse.h"

/* The backlog up to which a packet is held. A flow that is under way may fill the whole queue. */
#define ROOM_FOR_ATTACKED 64
#define ROOM_FOR_FAMILIAR_ATTACKED 256
#define ROOM_FOR_RETRY 512
#define ROOM_FOR_OTHERS 768
#define ROOM_FOR_FAMILIAR 896

static __always_inline __u32 mix(__u32 hash, __u32 word)
{
    hash = (hash ^ word) * 0x9e3779b1;
    return hash ^ hash >> 15;
}

static __always_inline __u32 destination_hash(const struct xf_key *key)
{
    __u32 hash = key->proto << 16 | key->dst_port;

    REPEAT (i, 4)
        hash = mix(mix(hash, 0), key->dst[i]);
    return hash;
}

static __noinline void remember_answer(const struct xf_key *key)
{
    struct xf_memory *memory = only_entry(&xf_memory);
    __u32 hash = destination_hash(key);

    if (memory)
        memory->answered[hash % ANSWERED_SLOTS] = hash;
}

enum fit {
    NO_FIT,
    WIDE,
    /* The pattern names a whole destination, or a source port. */
    EXACT,
};

/* Goes by the first pattern that fits. Not static, so that the verifier checks it once. */
__noinline int xf_fit(__u32 is_attacked, __u64 dst_first, __u64 dst_second, __u32 proto,
                      __u32 ports)
{
    const struct xf_control *control = only_entry(&xf_control);
    const struct xf_patterns *patterns;

    if (!control)
        return NO_FIT;
    patterns = is_attacked ? &control->attacked : &control->watched;
    REPEAT (i, XF_MAX_PATTERNS) {
        const struct xf_pattern *pattern = &patterns->list[i];
        __u32 host = (pattern->dst[0] ^ dst_first >> 32) | (pattern->dst[1] ^ dst_first) |
                     (pattern->dst[2] ^ dst_second >> 32) | (pattern->dst[3] ^ dst_second);
        /* Masks, and not branches, each of which would double the verifier's work. */
        __u32 difference = (host & pattern->dst_mask) | (pattern->proto ^ proto) |
                           ((pattern->dst_port ^ ports) & pattern->dst_port_mask) |
                           ((pattern->src_port ^ ports >> 16) & pattern->src_port_mask);

        if (i >= patterns->count)
            break;
        if (!difference)
            return pattern->dst_mask & pattern->dst_port_mask || pattern->src_port_mask ? EXACT
                                                                                        : WIDE;
    }
    return NO_FIT;
}

enum patterns {
    WATCHED,
    ATTACKED
};

static __always_inline enum fit fit(enum patterns patterns, const struct xf_key *key)
{
    return xf_fit(patterns == ATTACKED, (__u64)key->dst[0] << 32 | key->dst[1],
                  (__u64)key->dst[2] << 32 | key->dst[3], key->proto,
                  (__u32)key->src_port << 16 | key->dst_port);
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
    if (backlog < ROOM_FOR_ATTACKED || kind == LATER_FRAGMENT || kind == DHCP)
        return true;
    flow = kind == OPENING ? NULL : bpf_map_lookup_elem(&xf_flows, &packet->key);
    if (flow && !flow->denied_by)
        return true;
    memory = only_entry(&xf_memory);
    if (!memory)
        return false;
    attacked = fit(ATTACKED, &packet->key);
    hash = destination_hash(&packet->key);
    is_familiar = memory->answered[hash % ANSWERED_SLOTS] == hash;
    if (attacked == NO_FIT)
        return backlog < (is_familiar ? ROOM_FOR_FAMILIAR : ROOM_FOR_OTHERS);
    if (attacked == WIDE && is_familiar && backlog < ROOM_FOR_FAMILIAR_ATTACKED)
        return true;
    return is_retry(skb, packet, memory) && backlog < ROOM_FOR_RETRY;
}
