/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Searches the table that src/classifier compiles from a guest's rules: sorted lists of addresses,
 * and then of ports. A list of more than 16 has a guide that goes straight to the right stretch, so
 * a search grows little with the rules. */
#pragma once

#include <stdbool.h>
#include <bpf/bpf_endian.h>

#include "maps.h"

static __always_inline bool starts_by(const struct xf_cell *cell, __u64 high, __u64 low)
{
    return cell->start_high < high || (cell->start_high == high && cell->start_low <= low);
}

/* A key outside the slots belongs to the nearest. Slots that are narrower than the low half of a
 * key all lie within one high half. */
static __always_inline __u32 slot_of(const struct xf_cell *guide, __u64 high, __u64 low)
{
    __u64 bits = guide->outcome - XF_GUIDE, last = guide->next_count - 1, slot = last;

    if (!starts_by(guide, high, low))
        return 0;
    if (bits >= 64)
        slot = (high - guide->start_high) >> (bits - 64);
    else if (high == guide->start_high)
        slot = (low - guide->start_low) >> bits;
    return slot < last ? slot : last;
}

/* The part of a long list that covers the key. */
static __always_inline const struct xf_cell *narrow(void *cells, const struct xf_cell *list,
                                                    __u64 high, __u64 low)
{
    __u32 at = list->next_first + list->next_count;

    REPEAT (level, XF_GUIDE_LEVELS + 1) {
        const struct xf_cell *cell = bpf_map_lookup_elem(cells, &at);

        if (!cell || !cell->outcome)
            return cell;
        at = cell->next_first + slot_of(cell, high, low);
    }
    return NULL;
}

static __noinline const struct xf_cell *search(void *cells, const struct xf_cell *list, __u64 high,
                                               __u64 low)
{
    const struct xf_cell *found;
    __u32 first, count;

    if (list->next_count > XF_SHORT_LIST && !(list = narrow(cells, list, high, low)))
        return NULL;
    /* Not NULL, which would double the verifier's work. */
    found = list;
    first = list->next_first;
    count = list->next_count;
    REPEAT (i, XF_SEARCH_STEPS) {
        __u32 half = count / 2, middle = first + half;
        const struct xf_cell *cell;

        if (!half)
            break;
        cell = bpf_map_lookup_elem(cells, &middle);
        if (!cell)
            return NULL;
        if (starts_by(cell, high, low)) {
            first += half;
            found = cell;
        }
        count -= half;
    }
    return found == list ? bpf_map_lookup_elem(cells, &first) : found;
}

/* Not static, so that the verifier checks it once and not at every call. */
__noinline __u64 xf_classify(__u64 high, __u64 low, __u32 service)
{
    void *cells = only_entry(&xf_classifier);
    const struct xf_cell *cell = cells ? only_entry(cells) : NULL;
    __u64 outcome = 0;

    REPEAT (level, XF_MAX_NESTING + 1) {
        cell = cell && cell->next_count ? search(cells, cell, high, low) : NULL;
        if (!cell)
            break;
        if (cell->outcome & XF_ALLOW)
            return cell->outcome;
        /* The first deny keeps its id; the rest only add flags. */
        outcome |= cell->outcome & (outcome & XF_DENY ? (1 << XF_RULE_SHIFT) - 1 : ~0ULL);
        high = 0;
        low = service;
    }
    return outcome;
}

static __always_inline __u64 classify(const struct xf_key *key, enum xf_situation situation)
{
    __u64 high = (__u64)bpf_ntohl(key->dst[0]) << 32 | bpf_ntohl(key->dst[1]);
    __u64 low = (__u64)bpf_ntohl(key->dst[2]) << 32 | bpf_ntohl(key->dst[3]);

    return xf_classify(high, low, situation << 24 | key->proto << 16 | key->dst_port);
}
