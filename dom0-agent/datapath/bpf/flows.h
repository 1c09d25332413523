/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The table of flows. A flow's hash picks a set, and a tag tells the set's entries apart. That
 * takes half the time and memory of the kernel's own hash map. src/flow_table.rs does the same from
 * outside.
 *
 * Nothing is locked. Whoever writes an entry reads it back, and drops one that a race has mixed. */
#pragma once

#include "key.h"
#include "maps.h"

/* The guest and its peers do not know the secret, so they cannot aim at one set. */
static __always_inline __u64 flow_hash(const struct xf_flow_table *table, const struct xf_key *key)
{
    __u64 sum = 0;

    REPEAT (i, KEY_WORDS) {
        __u64 word = WORDS(key)[i] + table->secret[i];

        sum += (word >> 32) * (__u32)word;
    }
    return (sum ^ sum >> 32) * XF_FLOW_SPREAD;
}

static __always_inline struct xf_flow_set *set_of(struct xf_flow_table *table, __u64 hash)
{
    return &table->sets[hash >> (64 - XF_FLOW_SET_BITS)];
}

/* An empty entry's is 0. */
static __always_inline __u32 tag_of(__u64 hash)
{
    return hash >> 16 | 1;
}

/* The first way that has the tag, or else 0. A branch for each would multiply the verifier's work.
 */
static __always_inline __u64 way_with(const struct xf_flow_set *set, __u32 tag)
{
    __u64 matches = 0;

    REPEAT (i, XF_FLOW_WAYS) {
        __u64 less_one = (__u64)(set->tags[i] ^ tag) - 1;

        barrier_var(less_one);
        matches |= less_one >> 32 & 1 << 4 * i;
    }
    /* The lowest bit shifts the digit of its own way to the top. */
    return (__u32)((matches & -matches) * 0x01234567) >> 28 & (XF_FLOW_WAYS - 1);
}

static __always_inline bool is_same_key(const struct xf_key *one, const struct xf_key *other)
{
    __u64 difference = 0;

    REPEAT (i, KEY_WORDS)
        difference |= WORDS(one)[i] ^ WORDS(other)[i];
    return !difference;
}

static __always_inline struct xf_flow *find_flow(const struct xf_key *key)
{
    struct xf_flow_table *table = only_entry(&xf_flow_table);
    struct xf_flow_set *set;
    __u64 hash, way;
    __u8 *hint;

    if (!table)
        return NULL;
    hash = flow_hash(table, key);
    set = set_of(table, hash);
    hint = &set->hints[(hash >> 32) % XF_FLOW_HINTS];
    way = *hint % XF_FLOW_WAYS;
    if (__builtin_expect(set->tags[way] != tag_of(hash), 0)) {
        way = way_with(set, tag_of(hash));
        if (set->tags[way] != tag_of(hash))
            return NULL;
        *hint = way;
    }
    if (!is_same_key(&set->ways[way].key, key))
        return NULL;
    set->ways[way].flow.used = table->clock;
    return &set->ways[way].flow;
}

/* Another CPU can use an entry after the clock has been read here. It must not look the oldest. */
#define CLOCK_SLACK 256

/* The way that has the flow already, or an empty one, or the oldest. */
__noinline int xf_way_for(__u64 hash)
{
    struct xf_flow_table *table = only_entry(&xf_flow_table);
    const struct xf_flow_set *set;
    __u64 oldest = 0;

    if (!table)
        return 0;
    set = set_of(table, hash);
    REPEAT (i, XF_FLOW_WAYS)
        if (set->tags[i] == tag_of(hash))
            return i;
    /* Or the tags would be kept on the stack, which has no room here. */
    asm volatile("" ::: "memory");
    REPEAT (i, XF_FLOW_WAYS)
        if (!set->tags[i])
            return i;
    REPEAT (i, XF_FLOW_WAYS) {
        const struct xf_flow *flow = &set->ways[i].flow;
        __u64 age = table->clock + CLOCK_SLACK - flow->used;

        age = age << (flow->generation ? 0 : XF_UNJUDGED_AGE_SHIFT) << 8 | i;
        oldest = age > oldest ? age : oldest;
    }
    return oldest;
}

static __noinline void add_flow(const struct xf_key *key, const struct xf_flow *flow)
{
    struct xf_flow_table *table = only_entry(&xf_flow_table);
    struct xf_flow_entry *entry;
    struct xf_flow_set *set;
    __u64 hash, way, difference = 0;

    if (!table)
        return;
    hash = flow_hash(table, key);
    set = set_of(table, hash);
    way = xf_way_for(hash) & (XF_FLOW_WAYS - 1);
    entry = &set->ways[way];
    set->tags[way] = 0;
    asm volatile("" ::: "memory");
    REPEAT (i, KEY_WORDS)
        WORDS(&entry->key)[i] = WORDS(key)[i];
    entry->flow = *flow;
    entry->flow.used = table->clock;
    asm volatile("" ::: "memory");
    set->tags[way] = tag_of(hash);
    /* It is a fence too. */
    __sync_fetch_and_add(&table->clock, 1);
    difference = (entry->flow.verdict ^ flow->verdict) | (entry->flow.opener ^ flow->opener) |
                 (entry->flow.generation ^ flow->generation) | (entry->flow.socket ^ flow->socket);
    if (difference || !is_same_key(&entry->key, key))
        set->tags[way] = 0;
}

/* Two queues that race can each have added it. */
__noinline int xf_remove_flow(__u64 hash)
{
    struct xf_flow_table *table = only_entry(&xf_flow_table);

    REPEAT (i, XF_FLOW_WAYS)
        if (table && set_of(table, hash)->tags[i] == tag_of(hash))
            set_of(table, hash)->tags[i] = 0;
    return 0;
}

static __always_inline void remove_flow(const struct xf_key *key)
{
    const struct xf_flow_table *table = only_entry(&xf_flow_table);

    if (table)
        xf_remove_flow(flow_hash(table, key));
}
