/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* A small array in front of the flow table lets busy flows skip the hash lookup, which costs more
 * than all else that such a packet needs. An entry is trusted for 15 packets. New rules, the
 * agent's next tick, many new flows, and a SYN, FIN or reset end that sooner. */
#pragma once

#include "key.h"
#include "maps.h"

#define SHORTCUT_PACKETS 15
/* No shortcut outlasts so many new flows. The lookup that follows keeps its own among the latest.
 */
#define SHORTCUT_NEW_FLOWS (XF_FLOWS / 16)

/* A flow's place among the shortcuts, and the stamp that a valid one has now. New rules, new flags
 * and the next epoch each change that. */
struct shortcut_slot {
    struct xf_shortcut *shortcut;
    __u64 stamp;
};

static __always_inline struct shortcut_slot shortcut_slot_of(const struct xf_control *control,
                                                             const struct xf_key *key)
{
    struct xf_shortcuts *all = only_entry(&shortcuts);
    const aliasing_u64 *words = WORDS(key);
    __u64 seed = control->seed, hash;

    if (!all)
        return (struct shortcut_slot){};
    hash = (words[SRC_SECOND] + words[DST_FIRST] + control->flags) * seed;
    hash = (hash + words[SRC_FIRST] + words[DST_SECOND] + words[PORTS_AND_PROTO]) * seed;
    /* The hash keeps the stamp from fitting a key that two racing queues have mixed. */
    return (struct shortcut_slot){&all->of[(hash >> 56) % SHORTCUTS],
                                  hash ^ ((__u64)control->generation << 32 |
                                          (control->epoch + all->new_flows / SHORTCUT_NEW_FLOWS))};
}

static __always_inline void add_flow(const struct xf_key *key, const struct xf_flow *flow,
                                     __u64 flags)
{
    struct xf_shortcuts *all = only_entry(&shortcuts);

    bpf_map_update_elem(&xf_flows, key, flow, flags);
    if (all)
        all->new_flows++;
}

static __always_inline const struct xf_shortcut *use_shortcut(struct shortcut_slot slot,
                                                              const struct xf_key *key)
{
    struct xf_shortcut *shortcut = slot.shortcut;
    __u64 difference = 0;
    __u32 left;

    if (!shortcut || shortcut->stamp != slot.stamp)
        return NULL;
    REPEAT (i, KEY_WORDS)
        difference |= WORDS(&shortcut->key)[i] ^ WORDS(key)[i];
    left = shortcut->packets_left;
    if (difference || !left)
        return NULL;
    shortcut->packets_left = left - 1;
    return shortcut;
}

static __always_inline void set_shortcut(struct shortcut_slot slot, const struct xf_key *key,
                                         bool unasked)
{
    if (slot.shortcut)
        *slot.shortcut = (struct xf_shortcut){*key, slot.stamp, SHORTCUT_PACKETS, unasked};
}

static __always_inline void clear_shortcut(struct shortcut_slot slot)
{
    if (slot.shortcut && slot.shortcut->stamp == slot.stamp)
        slot.shortcut->packets_left = 0;
}
