/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* What the programs and the agent share. The Rust types are generated from this file.
 * Maps outlive the agent, so a change to any layout here needs a new XF_LAYOUT_VERSION. */
#pragma once

#include <linux/types.h>

#define XF_LAYOUT_VERSION 1

#define XF_MAX_VLAN_TAGS 2
#define XF_MAX_EXTENSION_HEADERS 8
/* A classifier lookup searches the addresses, then the rules of up to this many nested networks. */
#define XF_MAX_NESTING 8
#define XF_SEARCH_STEPS 22
#define XF_MAX_WATCHES 8
#define XF_FLOWS 16384

/* Addresses are in network order, IPv4 as ::ffff:a.b.c.d. Ports are in host order. The source is
 * always the guest's side. */
struct xf_key {
    __u32 src[4];
    __u32 dst[4];
    __u16 src_port;
    __u16 dst_port;
    __u32 proto;
};

enum xf_opener {
    XF_OPENER_UNKNOWN,
    XF_OPENER_GUEST,
    XF_OPENER_PEER,
};

enum xf_situation {
    XF_INITIATED,
    XF_ACCEPTED,
    XF_ESSENTIAL,
    /* A TCP flow whose opening was not seen. */
    XF_UNDETERMINED,
};

/* Flags have a byte each because the two directions write them without a lock. */
struct xf_flow {
    /* The deny rule that decided the flow, or 0 if it passes. */
    __u64 denied_by;
    /* The verdict holds for this generation of the rules, up to this epoch, in this situation. */
    __u32 generation;
    __u32 last_epoch;
    /* Datagrams that the guest may still send as replies. */
    __u16 credit;
    __u8 situation;
    __u8 opener;
    __u8 awaits_answer;
    __u8 guest_fin;
    __u8 peer_fin;
    __u8 unused;
};

enum xf_aim {
    XF_AIM_HOST,
    XF_AIM_PORT,
    XF_AIM_ANYWHERE,
};

/* A symptom under inspection. Attempts that fit it are held. */
struct xf_watch {
    __u32 dst[4];
    __u16 dst_port;
    __u8 proto;
    __u8 aim;
};

struct xf_control {
    /* Counts from 1, and changes with the rules. */
    __u32 generation;
    /* The agent's coarse clock. It stands still while the agent is away, so verdicts stay. */
    __u32 epoch;
    __u32 has_rules;
    __u32 has_deny;
    /* Past this CLOCK_MONOTONIC time the agent counts as hung, and nothing is held. */
    __u64 alive_until_ns;
    /* Attempts minus answers, and its value when the agent last caught up. */
    __u64 unanswered;
    __u64 reviewed;
    /* When the first packet was held since the agent last cleared this. */
    __u64 held_since_ns;
    __u32 watch_count;
    struct xf_watch watches[XF_MAX_WATCHES];
    __u32 unused;
};

/* A classifier outcome is a rule's id above these flags. */
#define XF_ALLOW 1
#define XF_DENY 2
#define XF_ALLOW_BY_SENDER 4
#define XF_DENY_BY_SENDER 8
#define XF_RULE_SHIFT 8

/* One interval of a sorted list; it ends where the next begins. `next` is the list to search
 * afterwards. Cell 0 points at the list of addresses. Every other list is keyed by
 * situation << 24 | protocol << 16 | port. */
struct xf_cell {
    __u64 start_high;
    __u64 start_low;
    __u64 outcome;
    __u32 next_first;
    __u32 next_count;
};

enum xf_happening {
    XF_ATTEMPT,
    XF_ANSWERED,
    XF_REFUSED,
};

struct xf_observation {
    __u64 time_ns;
    struct xf_key key;
    __u64 happening;
};

struct xf_counters {
    __u64 packets;
    __u64 dropped;
    __u64 held;
    __u64 cache_hits;
    __u64 malformed;
    __u64 lost_observations;
    /* Packets that needed the agent while it was dead or hung. */
    __u64 unattended;
};
