/* SPDX-License-Identifier: MIT */
/* A made-up kernel with one sender. Every object takes a page, and every field has its own offset.
 */
#pragma once

#include "xf_inspector.h"

#define SAMPLE_OBJECTS 48
#define SAMPLE_BYTES (SAMPLE_OBJECTS * 4096)
#define SAMPLE_BASE 0xffff888000000000
#define SAMPLE_PID 77
#define SAMPLE_UID 501
/* TCP, unconnected UDP, TCP behind NAT, and raw ICMP. */
#define SAMPLE_FLOWS 4

struct sample {
    _Alignas(8) uint8_t ram[SAMPLE_BYTES];
    struct xf_profile profile;
    struct xf_flow flows[SAMPLE_FLOWS];
    uint32_t used;
    uint64_t init, sender, sender_table, cgroup_node;
};

static inline uint64_t sample_object(uint64_t number)
{
    return SAMPLE_BASE + number % SAMPLE_OBJECTS * 4096;
}

static inline uint64_t sample_member(uint64_t object, enum xf_field field)
{
    return object + 16 * (field + 1);
}

void sample_set(struct sample *s, uint64_t object, enum xf_field field, uint64_t value);
void sample_build(struct sample *s);
