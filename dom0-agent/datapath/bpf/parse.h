/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Reads a frame's headers, wherever in the skb they lie. src/packet.rs does the same for held
 * frames, and a property test holds the two together. */
#pragma once

#include <stdbool.h>
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/in6.h>

#include "key.h"
#include "unroll.h"

enum kind {
    NOT_IP,
    MALFORMED,
    LATER_FRAGMENT,
    /* TCP with neither ACK nor RST: a SYN, or a FIN, NULL or Xmas probe. */
    OPENING,
    SYN_ACK,
    RESET,
    STREAM,
    DATAGRAM,
    DHCP,
    ICMP_ERROR,
    NEIGHBOUR_DISCOVERY,
};

struct packet {
    _Alignas(__u64) struct xf_key key;
    __u32 fragment_id;
    __u32 network_offset;
    __u32 transport_offset;
    /* Of the IP packet. It is set for ICMP alone. */
    __u32 end;
    __u8 fragmented;
    __u8 fin;
    /* A reset that acknowledges, as one does that ends an open connection. */
    __u8 aborts;
};

struct cursor {
    struct __sk_buff *skb;
    __u32 offset;
    /* Where the IP packet ends. What follows is padding, which a receiver ignores. */
    __u32 end;
};

#define TCP_FLAGS_AT 13
#define TCP_FIN 0x01
#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_ACK 0x10

static __always_inline const void *linear_bytes(const struct __sk_buff *skb, __u64 offset,
                                                const __u32 size)
{
    const void *bytes = (void *)(long)skb->data + offset;

    /* Or the compiler may add it up anew, and the verifier would not know that sum to be checked.
     */
    barrier_var(bytes);
    return bytes + size <= (void *)(long)skb->data_end ? bytes : NULL;
}

/* The bytes at the cursor, in place. A Xen guest's may first have to be pulled from its pages, so
 * the result holds only until the next call. */
static __always_inline const void *peek(const struct cursor *at, const __u32 size)
{
    __u64 offset = at->offset;
    const void *bytes;

    /* The verifier wants a bound on the offset that it adds to a packet pointer. */
    barrier_var(offset);
    if (offset > 0x7fff || offset + size > at->end)
        return NULL;
    bytes = linear_bytes(at->skb, offset, size);
    if (__builtin_expect(!!bytes, true))
        return bytes;
    bpf_skb_pull_data(at->skb, offset + size);
    return linear_bytes(at->skb, offset, size);
}

static __always_inline const void *bytes_at(struct __sk_buff *skb, __u32 offset, const __u32 size)
{
    return peek(&(struct cursor){skb, offset, skb->len}, size);
}

/* The verifier cannot tell that these two reads cancel, so it forgets what it knows of a value that
 * is combined with this. It would otherwise check the rest of the program for each way to get
 * there. */
static __always_inline __u64 opaque_zero(const struct __sk_buff *skb)
{
    const volatile __u32 *length = &skb->len;

    return (__u64)*length - *length;
}

static __always_inline void skip(struct cursor *at, __u32 size)
{
    at->offset += size + opaque_zero(at->skb);
}

/* A length of 0 stands for a GSO packet above 64 KiB. */
static __always_inline void limit(struct cursor *at, __u32 stated, __u32 header_size)
{
    if (stated && at->offset + header_size + stated < at->end)
        at->end = at->offset + header_size + stated;
}

static __always_inline enum kind tcp_kind(struct packet *packet, __u8 flags)
{
    if (flags & TCP_RST) {
        packet->aborts = flags & TCP_ACK;
        return RESET;
    }
    if (!(flags & TCP_ACK))
        return OPENING;
    packet->fin = flags & TCP_FIN;
    return flags & TCP_SYN ? SYN_ACK : STREAM;
}

static __always_inline enum kind udp_kind(const struct xf_key *key, bool v6)
{
    if (v6 ? key->src_port == 546 && key->dst_port == 547
           : key->src_port == 68 && key->dst_port == 67)
        return DHCP;
    return DATAGRAM;
}

static __always_inline enum kind parse_icmp(struct cursor *at, struct packet *packet, bool v6)
{
    const struct {
        __u8 type, code;
        __be16 checksum, id;
    } *icmp = peek(at, sizeof(*icmp));

    packet->key.proto = IPPROTO_ICMP;
    packet->end = at->end;
    if (!icmp)
        return MALFORMED;
    if (icmp->type == (v6 ? 128 : 8))
        packet->key.src_port = bpf_ntohs(icmp->id);
    else if (icmp->type == (v6 ? 129 : 0))
        packet->key.dst_port = bpf_ntohs(icmp->id);
    else if (v6 ? icmp->type < 128
                : icmp->type == 3 || icmp->type == 5 || icmp->type == 11 || icmp->type == 12)
        return ICMP_ERROR;
    /* Listener reports count too: a snooping switch delivers no solicitations without them. */
    else if (v6 && ((icmp->type >= 130 && icmp->type <= 137) || icmp->type == 143))
        return NEIGHBOUR_DISCOVERY;
    return DATAGRAM;
}

/* These have their ports where UDP has. Without them, two users' flows would share a verdict. */
static __always_inline bool has_ports(__u32 proto)
{
    return proto == IPPROTO_TCP || proto == IPPROTO_UDP || proto == IPPROTO_UDPLITE ||
           proto == IPPROTO_SCTP || proto == IPPROTO_DCCP;
}

static __always_inline bool is_udp(__u32 proto)
{
    return proto == IPPROTO_UDP || proto == IPPROTO_UDPLITE;
}

static __always_inline enum kind parse_transport(struct cursor *at, struct packet *packet, bool v6)
{
    struct xf_key *key = &packet->key;
    const __be16 *ports;
    const __u8 *tcp;

    packet->transport_offset = at->offset;
    if (!has_ports(key->proto)) {
        if (key->proto == (v6 ? IPPROTO_ICMPV6 : IPPROTO_ICMP))
            return parse_icmp(at, packet, v6);
        /* Rules know one ICMP, so the other family's must not slip by under its own number. */
        return key->proto == IPPROTO_ICMP || key->proto == IPPROTO_ICMPV6 ? MALFORMED : DATAGRAM;
    }
    ports = peek(at, 2 * sizeof(*ports));
    if (!ports)
        return MALFORMED;
    take_ports(key, ports);
    if (key->proto != IPPROTO_TCP)
        return key->proto == IPPROTO_UDP ? udp_kind(key, v6) : DATAGRAM;
    /* A header cut off before its flags, as in a tiny first fragment, is taken for a probe. */
    if (at->offset + TCP_FLAGS_AT >= at->end)
        return OPENING;
    tcp = peek(at, TCP_FLAGS_AT + 1);
    return tcp ? tcp_kind(packet, tcp[TCP_FLAGS_AT]) : MALFORMED;
}

static __always_inline enum kind parse_ipv4(struct cursor *at, struct packet *packet)
{
    const struct iphdr *ip = peek(at, sizeof(*ip));

    if (!ip || ip->version != 4 || ip->ihl < 5)
        return MALFORMED;
    limit(at, bpf_ntohs(ip->tot_len), 0);
    at->offset += ip->ihl * 4;
    if (at->offset > at->end)
        return MALFORMED;
    take_ipv4(&packet->key, ip);
    if (ip->frag_off & bpf_htons(0x3fff)) {
        packet->fragmented = true;
        packet->fragment_id = (__u32)ip->protocol << 16 | ip->id;
        if (ip->frag_off & bpf_htons(0x1fff))
            return LATER_FRAGMENT;
    }
    return parse_transport(at, packet, false);
}

static __always_inline bool is_extension(__u32 proto)
{
    return proto == IPPROTO_HOPOPTS || proto == IPPROTO_ROUTING || proto == IPPROTO_FRAGMENT ||
           proto == IPPROTO_AH || proto == IPPROTO_DSTOPTS;
}

static __always_inline enum kind parse_ipv6(struct cursor *at, struct packet *packet)
{
    struct xf_key *key = &packet->key;
    const struct ipv6hdr *ip = peek(at, sizeof(*ip));

    if (!ip || ip->version != 6)
        return MALFORMED;
    limit(at, bpf_ntohs(ip->payload_len), sizeof(*ip));
    at->offset += sizeof(*ip);
    if (!take_ipv6(key, ip))
        return MALFORMED;

    REPEAT (i, XF_MAX_EXTENSION_HEADERS) {
        const struct {
            __u8 next, length;
            __be16 fragment_offset;
            __u32 fragment_id;
        } * header;

        if (!is_extension(key->proto))
            break;
        header = peek(at, sizeof(*header));
        if (!header)
            return MALFORMED;
        if (key->proto == IPPROTO_FRAGMENT) {
            if (packet->fragmented)
                return MALFORMED;
            packet->fragmented = true;
            packet->fragment_id = header->fragment_id;
            if (header->fragment_offset & bpf_htons(0xfff8))
                return LATER_FRAGMENT;
            skip(at, sizeof(*header));
        } else {
            skip(at, 8 + header->length * (key->proto == IPPROTO_AH ? 4 : 8));
        }
        key->proto = header->next;
    }
    if (is_extension(key->proto) || at->offset > at->end)
        return MALFORMED;
    return parse_transport(at, packet, true);
}

static __always_inline bool is_vlan(__be16 type)
{
    return type == bpf_htons(ETH_P_8021Q) || type == bpf_htons(ETH_P_8021AD) ||
           type == bpf_htons(ETH_P_QINQ1);
}

/* For UDP this is the length and checksum, which tell datagrams apart about as well. */
static __always_inline __u32 sequence_number(struct __sk_buff *skb, const struct packet *packet)
{
    __be32 sequence = 0;

    bpf_skb_load_bytes(skb, packet->transport_offset + 4, &sequence, sizeof(sequence));
    return bpf_ntohl(sequence);
}

static __always_inline __u32 ip_bytes(const struct __sk_buff *skb, const struct packet *packet)
{
    return skb->len - packet->network_offset;
}

static __always_inline enum kind parse_ethernet(struct __sk_buff *skb, struct packet *packet)
{
    struct cursor at = {.skb = skb, .offset = 2 * ETH_ALEN, .end = skb->len};
    const __be16 *type = peek(&at, sizeof(*type));

    REPEAT (i, XF_MAX_VLAN_TAGS) {
        if (!type || !is_vlan(*type))
            break;
        skip(&at, 4);
        type = peek(&at, sizeof(*type));
    }
    if (!type)
        return MALFORMED;
    at.offset += sizeof(*type);
    packet->network_offset = at.offset;
    if (*type == bpf_htons(ETH_P_IP))
        return parse_ipv4(&at, packet);
    if (*type == bpf_htons(ETH_P_IPV6))
        return parse_ipv6(&at, packet);
    return is_vlan(*type) ? MALFORMED : NOT_IP;
}

/* Makes the verifier forget what it knows of a packet, which it would check each use for. */
static __always_inline enum kind blur(const struct __sk_buff *skb, struct packet *packet,
                                      enum kind kind)
{
    __u64 zero = opaque_zero(skb);

    REPEAT (i, sizeof(*packet) / sizeof(zero))
        WORDS(packet)[i] += zero;
    return kind + zero;
}

/* Not inlined, or each of its many exits would cost the usual frames a few stores. */
static __noinline enum kind parse_any(struct __sk_buff *skb, struct packet *packet)
{
    *packet = (struct packet){};
    return blur(skb, packet, parse_ethernet(skb, packet));
}
