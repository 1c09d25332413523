/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Hashes for the tables in which a newer entry takes an older one's slot. */
#pragma once

#include "maps.h"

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

/* A function that is not static takes no pointer before Linux 5.12, so addresses go in halves. */
#define DST_HALVES(key)                                                                            \
    (__u64)(key)->dst[0] << 32 | (key)->dst[1], (__u64)(key)->dst[2] << 32 | (key)->dst[3]
