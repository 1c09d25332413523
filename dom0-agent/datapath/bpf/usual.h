/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* A quick way to read what nearly all frames are: TCP or UDP right behind a plain IP header. */
#pragma once

#include "parse.h"

/* So much of the transport header is read, and UDP has it with a few bytes of payload. */
#define USUAL_TRANSPORT_BYTES (TCP_FLAGS_AT + 1)

/* Returns where the transport header starts, or 0 if the frame is not such a one. */
static __always_inline __u32 usual_ipv4(const struct __sk_buff *skb, struct xf_key *key)
{
    const struct iphdr *ip = linear_bytes(skb, ETH_HLEN, sizeof(*ip));

    if (!ip || ip->version != 4 || ip->ihl != 5 || ip->frag_off & bpf_htons(0x3fff) ||
        bpf_ntohs(ip->tot_len) < sizeof(*ip) + USUAL_TRANSPORT_BYTES)
        return 0;
    take_ipv4(key, ip);
    return ETH_HLEN + sizeof(*ip);
}

static __always_inline __u32 usual_ipv6(const struct __sk_buff *skb, struct xf_key *key)
{
    const struct ipv6hdr *ip = linear_bytes(skb, ETH_HLEN, sizeof(*ip));

    if (!ip || ip->version != 6 || bpf_ntohs(ip->payload_len) < USUAL_TRANSPORT_BYTES ||
        !take_ipv6(key, ip))
        return 0;
    return ETH_HLEN + sizeof(*ip);
}

static __always_inline enum kind parse(struct __sk_buff *skb, struct packet *packet)
{
    const struct ethhdr *ethernet = linear_bytes(skb, 0, ETH_HLEN);
    struct xf_key *key = &packet->key;
    const __u8 *transport;
    __u32 offset = 0;

    *packet = (struct packet){.network_offset = ETH_HLEN};
    if (ethernet && ethernet->h_proto == bpf_htons(ETH_P_IP))
        offset = usual_ipv4(skb, key);
    else if (ethernet && ethernet->h_proto == bpf_htons(ETH_P_IPV6))
        offset = usual_ipv6(skb, key);
    transport = offset ? linear_bytes(skb, offset, USUAL_TRANSPORT_BYTES) : NULL;
    if (!transport || (key->proto != IPPROTO_TCP && key->proto != IPPROTO_UDP))
        return parse_any(skb, packet);
    packet->transport_offset = offset;
    take_ports(key, (const __be16 *)transport);
    if (key->proto == IPPROTO_TCP)
        return tcp_kind(packet, transport[TCP_FLAGS_AT]);
    return udp_kind(key, offset > ETH_HLEN + sizeof(struct iphdr));
}
