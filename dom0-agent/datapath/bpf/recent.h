/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Remembers a small value for each of the latest few thousand keys.
 *
 * An entry is one word, the key's hash above the value, so it is never read half written. A full
 * bucket loses its oldest. */
#pragma once

#include "key.h"
#include "maps.h"

#define RECENT_VALUE 0xffULL
#define NOT_RECENT 0

static __always_inline __u64 recent_tag(const struct xf_key *key)
{
    __u64 hash = 0;

    REPEAT (i, KEY_WORDS) {
        hash = (hash ^ WORDS(key)[i]) * 0x9e3779b97f4a7c15;
        hash ^= hash >> 29;
    }
    return hash & ~RECENT_VALUE;
}

static __always_inline __u64 *recent_bucket(__u32 table, __u64 tag)
{
    struct xf_recent *recent = only_entry(&xf_recent);
    __u64 index = table * RECENT_BUCKETS + (tag >> 32) % RECENT_BUCKETS;

    /* The verifier wants to see the bound on the register that is used. */
    barrier_var(index);
    return recent && index < RECENT_TABLES * RECENT_BUCKETS ? recent->of[index] : NULL;
}

/* These two are not static, so that the verifier checks them once. */
__noinline int xf_recall(__u32 table, __u64 tag)
{
    const volatile __u64 *bucket = recent_bucket(table, tag);

    REPEAT (i, RECENT_WAYS) {
        __u64 entry = bucket ? bucket[i] : 0;

        if ((entry & ~RECENT_VALUE) == tag)
            return entry & RECENT_VALUE;
    }
    return NOT_RECENT;
}

/* NOT_RECENT forgets the key. */
__noinline int xf_remember(__u32 table, __u64 tag, __u32 value)
{
    volatile __u64 *bucket = recent_bucket(table, tag);
    __u64 carried = tag | (value & RECENT_VALUE);

    if (!bucket)
        return 0;
    REPEAT (i, RECENT_WAYS) {
        if ((bucket[i] & ~RECENT_VALUE) == tag) {
            bucket[i] = carried;
            return 0;
        }
    }
    REPEAT (i, RECENT_WAYS) {
        __u64 older = bucket[i];

        if (!(carried & RECENT_VALUE))
            break;
        bucket[i] = carried;
        carried = older;
    }
    return 0;
}
