/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Matches packets against the lists of patterns that the agent keeps in the control page. */
#pragma once

#include "hash.h"

enum patterns {
    WATCHED,
    ATTACKED,
    SAMPLED,
};

enum fit {
    NO_FIT,
    WIDE,
    /* The pattern names a whole destination, or a source port. */
    EXACT,
};

/* Goes by the first pattern that fits. Not static, so that the verifier checks it once. */
__noinline int xf_fit(__u32 which, __u64 dst_first, __u64 dst_second, __u32 shape, __u32 ports)
{
    const struct xf_control *control = only_entry(&xf_control);
    const struct xf_patterns *patterns;

    if (!control)
        return NO_FIT;
    patterns = which == WATCHED    ? &control->watched
               : which == ATTACKED ? &control->attacked
                                   : &control->sampled;
    REPEAT (i, XF_MAX_PATTERNS) {
        const struct xf_pattern *pattern = &patterns->list[i];
        __u32 host = (pattern->dst[0] ^ dst_first >> 32) | (pattern->dst[1] ^ dst_first) |
                     (pattern->dst[2] ^ dst_second >> 32) | (pattern->dst[3] ^ dst_second);
        /* Masks, and not branches, each of which would double the verifier's work. */
        __u32 difference = (host & pattern->dst_mask) |
                           ((pattern->shape ^ shape) & pattern->shape_mask) |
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

/* Only attacks are told by their length, so for other lists it may be 0. */
static __always_inline enum fit fit(enum patterns which, const struct xf_key *key, __u32 ip_bytes)
{
    return xf_fit(which, DST_HALVES(key), ip_bytes << 8 | key->proto,
                  (__u32)key->src_port << 16 | key->dst_port);
}
