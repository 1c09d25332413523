/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Resets the header fields that can carry data unseen. Checksums are amended and not recomputed, so
 * an offloaded one stays offloaded and a wrong one stays wrong. */
#pragma once

#include "maps.h"
#include "parse.h"

#define USUAL_HOPS 64
#define IP_RESERVED_FLAG 0x8000
#define TCP_RESERVED_BITS 0x0e00
/* With these clear in the handshake, neither side expects ECN to work. */
#define TCP_ECN_FLAGS 0x01c0

static __always_inline __u32 class_bits(__u32 what)
{
    return (what & XF_SCRUB_DSCP ? 0xfc : 0) | (what & XF_SCRUB_ECN ? 0x03 : 0);
}

/* On the link, neighbour discovery and VRRP must come with 255, and group reports with 1. Any other
 * group is kept from routers by a 1. */
static __always_inline __u32 scrubbed_hops(__u32 what, __u32 hops, bool is_for_the_link,
                                           bool is_for_a_group)
{
    if (!(what & XF_SCRUB_TTL))
        return hops;
    if (is_for_the_link)
        return hops == 255 ? 255 : 1;
    return is_for_a_group && hops <= 1 ? 1 : USUAL_HOPS;
}

static __always_inline void replace_in_ipv4(struct __sk_buff *skb, __u32 header, __u32 offset,
                                            __be16 old, __be16 new)
{
    if (old != new && !bpf_skb_store_bytes(skb, header + offset, &new, sizeof(new), 0))
        bpf_l3_csum_replace(skb, header + __builtin_offsetof(struct iphdr, check), old, new,
                            sizeof(new));
}

__noinline int xf_scrub_ipv4(struct __sk_buff *skb, __u32 what, __u32 offset)
{
    __be16 words[10];
    __u32 hops, dst;

    if (bpf_skb_load_bytes(skb, offset, words, sizeof(words)))
        return 0;
    dst = (__u32)bpf_ntohs(words[8]) << 16 | bpf_ntohs(words[9]);
    hops = scrubbed_hops(what, bpf_ntohs(words[4]) >> 8, dst >> 8 == 0xe00000, dst >> 28 == 0xe);
    replace_in_ipv4(skb, offset, 0, words[0], words[0] & ~bpf_htons(class_bits(what)));
    if (what & XF_SCRUB_RESERVED)
        replace_in_ipv4(skb, offset, 6, words[3], words[3] & ~bpf_htons(IP_RESERVED_FLAG));
    replace_in_ipv4(skb, offset, 8, words[4], (words[4] & bpf_htons(0xff)) | bpf_htons(hops << 8));
    return 0;
}

__noinline int xf_scrub_ipv6(struct __sk_buff *skb, __u32 what, __u32 offset, __u32 dst_first,
                             __u32 is_discovery)
{
    bool is_for_the_link = is_discovery || (dst_first & 0xff0f0000) == 0xff020000;
    __u32 cleared = class_bits(what) << 20 | (what & XF_SCRUB_FLOW_LABEL ? 0xfffff : 0);
    __be32 old[2], new[2];

    if (bpf_skb_load_bytes(skb, offset, old, sizeof(old)))
        return 0;
    new[0] = old[0] & ~bpf_htonl(cleared);
    new[1] = (old[1] & ~bpf_htonl(0xff)) |
             bpf_htonl(scrubbed_hops(what, bpf_ntohl(old[1]) & 0xff, is_for_the_link,
                                     dst_first >> 24 == 0xff));
    if (new[0] != old[0] || new[1] != old[1])
        bpf_skb_store_bytes(skb, offset, new, sizeof(new), BPF_F_RECOMPUTE_CSUM);
    return 0;
}

__noinline int xf_scrub_tcp(struct __sk_buff *skb, __u32 what, __u32 offset)
{
    __u32 cleared = (what & XF_SCRUB_RESERVED ? TCP_RESERVED_BITS : 0) |
                    (what & XF_SCRUB_ECN ? TCP_ECN_FLAGS : 0);
    __be16 old, new;

    if (bpf_skb_load_bytes(skb, offset + 12, &old, sizeof(old)))
        return 0;
    new = old & ~bpf_htons(cleared);
    if (old != new && !bpf_skb_store_bytes(skb, offset + 12, &new, sizeof(new), 0))
        bpf_l4_csum_replace(skb, offset + 16, old, new, sizeof(new));
    return 0;
}

static __noinline void scrub(struct __sk_buff *skb, __u32 what, const struct packet *packet,
                             enum kind kind)
{
    if (is_mapped(packet->key.dst))
        xf_scrub_ipv4(skb, what, packet->network_offset);
    else
        xf_scrub_ipv6(skb, what, packet->network_offset, bpf_ntohl(packet->key.dst[0]),
                      kind == NEIGHBOUR_DISCOVERY);
    if (packet->key.proto == IPPROTO_TCP && kind != LATER_FRAGMENT)
        xf_scrub_tcp(skb, what, packet->transport_offset);
}
