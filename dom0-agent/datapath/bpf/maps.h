/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Each port has its own instance of every map, so one guest cannot crowd out another. */
#pragma once

#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

#include "shared.h"
#include "unroll.h"

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(map_flags, BPF_F_MMAPABLE);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, struct xf_control);
} xf_control SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, struct xf_counters);
} xf_counters SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_LRU_HASH);
    __uint(max_entries, XF_FLOWS);
    __type(key, struct xf_key);
    __type(value, struct xf_flow);
} xf_flows SEC(".maps");

/* The guest's latest attempts, again. A flood from outside can flush xf_flows, and the guest would
 * pass for a scanner if the answers that it gets were then missed. */
struct {
    __uint(type, BPF_MAP_TYPE_LRU_HASH);
    __uint(max_entries, 2048);
    __type(key, struct xf_key);
    __type(value, __u8);
} xf_attempts SEC(".maps");

/* The action taken on a datagram's first fragment. The key has the IP id in place of the ports. */
struct {
    __uint(type, BPF_MAP_TYPE_LRU_HASH);
    __uint(max_entries, 1024);
    __type(key, struct xf_key);
    __type(value, int);
} xf_fragments SEC(".maps");

struct xf_cells {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(map_flags, BPF_F_INNER_MAP);
    __uint(max_entries, 1);
    __uint(key_size, sizeof(__u32));
    __uint(value_size, sizeof(struct xf_cell));
};

/* The classifier is replaced whole, so a packet sees either the old rules or the new. */
struct {
    __uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
    __uint(max_entries, 1);
    __type(key, __u32);
    __array(values, struct xf_cells);
} xf_classifier SEC(".maps");

/* Hits by rule id, since the agent last collected them. */
struct {
    __uint(type, BPF_MAP_TYPE_LRU_HASH);
    __uint(max_entries, 1024);
    __type(key, __u64);
    __type(value, __u64);
} xf_hits SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 128 * 1024);
} xf_observations SEC(".maps");

/* The device that takes held packets. It goes with the agent, and the kernel then empties this
 * map, so a dead agent is noticed at once. */
struct {
    __uint(type, BPF_MAP_TYPE_DEVMAP);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, __u32);
} xf_hold_device SEC(".maps");

static __always_inline void *only_entry(void *map)
{
    __u32 zero = 0;

    return bpf_map_lookup_elem(map, &zero);
}
