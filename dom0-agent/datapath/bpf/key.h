/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Fills in a flow's key. It is written a word at a time, as the CPU stalls on reading a word that
 * has just been written in parts. */
#pragma once

#include <stdbool.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "shared.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a word's first field is its low end");

enum key_word {
    SRC_FIRST,
    SRC_SECOND,
    DST_FIRST,
    DST_SECOND,
    PORTS_AND_PROTO,
    KEY_WORDS,
};

/* The key must be aligned for this. */
typedef __u64 __attribute__((may_alias)) aliasing_u64;
#define WORDS(key) ((aliasing_u64 *)(key))

/* The key must be zeroed. */
static __always_inline void take_ipv4(struct xf_key *key, const struct iphdr *ip)
{
    WORDS(key)[SRC_SECOND] = (__u64)ip->saddr << 32 | bpf_htonl(0xffff);
    WORDS(key)[DST_SECOND] = (__u64)ip->daddr << 32 | bpf_htonl(0xffff);
    key->proto = ip->protocol;
}

static __always_inline bool is_mapped(const __u32 address[4])
{
    return !(address[0] | address[1]) && address[2] == bpf_htonl(0xffff);
}

/* Fails for an address that would pass for IPv4's. */
static __always_inline bool take_ipv6(struct xf_key *key, const struct ipv6hdr *ip)
{
    __builtin_memcpy(key->src, &ip->saddr, sizeof(key->src));
    __builtin_memcpy(key->dst, &ip->daddr, sizeof(key->dst));
    key->proto = ip->nexthdr;
    return !is_mapped(key->src) && !is_mapped(key->dst);
}

static __always_inline void set_ports(struct xf_key *key, __u16 src_port, __u16 dst_port)
{
    WORDS(key)[PORTS_AND_PROTO] = (__u64)key->proto << 32 | (__u32)dst_port << 16 | src_port;
}

static __always_inline void take_ports(struct xf_key *key, const __be16 ports[2])
{
    set_ports(key, bpf_ntohs(ports[0]), bpf_ntohs(ports[1]));
}

static __always_inline void reverse(struct xf_key *key)
{
    __u64 first = WORDS(key)[SRC_FIRST], second = WORDS(key)[SRC_SECOND];

    WORDS(key)[SRC_FIRST] = WORDS(key)[DST_FIRST];
    WORDS(key)[SRC_SECOND] = WORDS(key)[DST_SECOND];
    WORDS(key)[DST_FIRST] = first;
    WORDS(key)[DST_SECOND] = second;
    set_ports(key, key->dst_port, key->src_port);
}
