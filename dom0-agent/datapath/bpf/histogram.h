/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Counts the values of header fields, and how often they change where Linux keeps them the same.
 * src/emulator/fields.rs reads the same values, and a property test holds the two together.
 *
 * No count is atomic, as that would double the cost. Two queues that race lose one. */
#pragma once

#include "hash.h"
#include "parse.h"
#include "sample.h"

#define TCP_OPTION_STEPS 8
#define TCP_OPTION_NOP 1
#define TCP_OPTION_TIMESTAMP 8
/* Two NOPs and the start of a timestamp, as after any handshake. */
#define USUAL_TCP_OPTIONS 0x0101080a

/* A slot holds a tag, whether the value's bin was marked, and a digest of the value. */
#define LAST_TAG 0xffff0000
#define LAST_MARKED 0x8000
#define LAST_DIGEST 0x7fff

/* What a field's value is compared with: the last in its flow, or the last to its destination. */
enum lane {
    NO_LANE,
    IN_FLOW,
    BY_DESTINATION,
};

struct survey {
    struct __sk_buff *skb;
    struct xf_histograms *all;
    __u32 fields, bins;
    /* For most fields. */
    enum lane lane;
    __u32 flow_hash, destination_hash;
};

/* Not static, so that the verifier checks it once. */
__noinline int xf_count_change(__u64 field, __u32 steady, __u32 is_marked, __u32 lane)
{
    struct xf_histograms *all = only_entry(&xf_histograms);
    const struct xf_control *control = only_entry(&xf_control);

    if (!all || !control || field >= XF_FIELDS)
        return 0;
    all->of[field].changes++;
    if (is_marked && is_picked(control->changes_one_in))
        ask_for_sample(field, steady, lane == IN_FLOW);
    return 0;
}

/* `steady` is the part of the value that should not change within the lane. */
static __always_inline void count_in(const struct survey *survey, enum xf_header_field field,
                                     __u32 bits, __u32 value, enum lane lane, __u32 steady)
{
    struct xf_histogram *histogram = &survey->all->of[field];
    __u32 hash, *slot, last, next;
    __u64 bin;

    if (!(survey->fields & 1 << field))
        return;
    bin = (bits < 32 && survey->bins >> bits ? value : (__u64)value * survey->bins >> bits);
    /* The verifier must see the bound on the very register that indexes. */
    barrier_var(bin);
    bin %= XF_MAX_BINS;
    histogram->bins[bin]++;
    if (lane == NO_LANE)
        return;

    hash = lane == IN_FLOW ? survey->flow_hash : survey->destination_hash;
    /* No two fields of one packet share a slot, where each would wipe out the other. */
    slot = &survey->all->last[(2 * (hash + field) + (lane == IN_FLOW)) % XF_LAST_VALUES];
    next = ((hash | 1 << 16) & LAST_TAG) | ((steady ^ steady >> 15 ^ steady >> 30) & LAST_DIGEST) |
           (histogram->marks[bin] & 1) * LAST_MARKED;
    last = *slot;
    if (__builtin_expect(last == next, true))
        return;
    *slot = next;
    if (!((last ^ next) & LAST_TAG) && (last ^ next) & LAST_DIGEST)
        xf_count_change(field, steady, (last | next) & LAST_MARKED, lane);
}

static __always_inline void count_any(const struct survey *survey, enum xf_header_field field,
                                      __u32 bits, __u32 value)
{
    count_in(survey, field, bits, value, NO_LANE, 0);
}

static __always_inline void count_steady(const struct survey *survey, enum xf_header_field field,
                                         __u32 bits, __u32 value, __u32 steady)
{
    count_in(survey, field, bits, value, survey->lane, steady);
}

/* traceroute counts up through the low ones. */
static __always_inline __u32 steady_hops(__u32 hops)
{
    return hops > XF_TRACEROUTE_HOPS ? hops : 0;
}

/* TCP sets its ECN bits packet by packet. */
static __always_inline __u32 steady_class(__u32 class, enum kind kind)
{
    return kind == DATAGRAM ? class : class & 0xfc;
}

static __always_inline void survey_ipv4(const struct survey *survey, const struct iphdr *header,
                                        enum kind kind)
{
    __u32 tos = header->tos, ttl = header->ttl;

    count_any(survey, XF_IPV4_ID, 16, bpf_ntohs(header->id));
    count_any(survey, XF_IPV4_FRAGMENT_OFFSET, 13, bpf_ntohs(header->frag_off) & 0x1fff);
    count_steady(survey, XF_IPV4_TOS, 8, tos, steady_class(tos, kind));
    count_steady(survey, XF_IPV4_TTL, 8, ttl, steady_hops(ttl));
}

static __always_inline void survey_ipv6(const struct survey *survey, const struct ipv6hdr *header,
                                        enum kind kind)
{
    __u32 first_word = bpf_ntohl(*(const __be32 *)header), hops = header->hop_limit;
    __u32 class = first_word >> 20 & 0xff, label = first_word & 0xfffff;

    count_any(survey, XF_IPV6_NEXT_HEADER, 8, header->nexthdr);
    count_any(survey, XF_IPV6_PAYLOAD_LENGTH, 16, bpf_ntohs(header->payload_len));
    count_steady(survey, XF_IPV6_TRAFFIC_CLASS, 8, class, steady_class(class, kind));
    count_steady(survey, XF_IPV6_HOP_LIMIT, 8, hops, steady_hops(hops));
    /* Each flow draws a label of its own. */
    count_in(survey, XF_IPV6_FLOW_LABEL, 20, label, survey->lane ? IN_FLOW : NO_LANE, label);
}

/* The lowest byte of the sender's clock, or -1. */
__noinline int xf_tcp_timestamp(struct __sk_buff *skb, __u32 offset, __u32 end)
{
    REPEAT (i, TCP_OPTION_STEPS) {
        __u8 option[6];

        if (offset + 10 > end || bpf_skb_load_bytes(skb, offset, option, sizeof(option)) ||
            !option[0])
            break;
        if (option[0] == TCP_OPTION_TIMESTAMP)
            return option[5];
        offset += option[0] == TCP_OPTION_NOP ? 1 : option[1];
    }
    return -1;
}

static __always_inline int tcp_timestamp(struct __sk_buff *skb, __u32 offset, __u32 header_bytes)
{
    const __u8 *options = header_bytes >= 32 ? bytes_at(skb, offset + 20, 8) : NULL;

    if (options && *(const __be32 *)options == bpf_htonl(USUAL_TCP_OPTIONS))
        return options[7];
    return header_bytes > 20 ? xf_tcp_timestamp(skb, offset + 20, offset + header_bytes) : -1;
}

static __always_inline void survey_tcp(const struct survey *survey, __u32 offset, enum kind kind)
{
    const __u8 *header = bytes_at(survey->skb, offset, 14);
    __u32 ack, words, reserved;
    int clock;

    if (!header)
        return;
    ack = bpf_ntohl(*(const __be32 *)&header[8]);
    words = header[12] >> 4;
    reserved = header[12] & 0xf;
    /* Before the handshake there is nothing to acknowledge. */
    count_in(survey, XF_TCP_ACK, 32, ack, kind == OPENING ? BY_DESTINATION : NO_LANE, ack);
    /* The lowest bit is part of accurate ECN's counter. */
    count_steady(survey, XF_TCP_RESERVED, 4, reserved, reserved >> 1);
    if (!(survey->fields & 1 << XF_TCP_TIMESTAMP))
        return;
    clock = tcp_timestamp(survey->skb, offset, 4 * words);
    if (clock >= 0)
        count_any(survey, XF_TCP_TIMESTAMP, 8, clock);
}

static __always_inline bool begin(struct survey *survey, struct __sk_buff *skb, enum kind kind,
                                  __u64 hashes)
{
    const struct xf_control *control = only_entry(&xf_control);
    struct xf_histograms *all = only_entry(&xf_histograms);
    /* A raw sender takes a new port for each packet, so where it can, the destination counts. */
    enum lane lane = kind == OPENING || kind == DATAGRAM ? BY_DESTINATION
                     : kind == STREAM                    ? IN_FLOW
                                                         : NO_LANE;

    if (!control || !all)
        return false;
    *survey = (struct survey){skb, all, control->fields, control->bins, lane, hashes >> 32, hashes};
    return true;
}

__noinline int xf_survey_network(struct __sk_buff *skb, __u32 kind, __u64 hashes, __u32 offset,
                                 __u32 is_ipv4)
{
    const void *header = bytes_at(skb, offset, sizeof(struct iphdr));
    struct survey survey;

    if (!header || !begin(&survey, skb, kind, hashes))
        return 0;
    if (is_ipv4)
        survey_ipv4(&survey, header, kind);
    else
        survey_ipv6(&survey, header, kind);
    return 0;
}

/* For ICMP, `offset` is that of the payload's last byte. */
__noinline int xf_survey_transport(struct __sk_buff *skb, __u32 kind, __u64 hashes, __u32 offset,
                                   __u32 proto)
{
    struct survey survey;
    const __be16 *checksum;
    __u8 byte;

    if (!begin(&survey, skb, kind, hashes))
        return 0;
    if (proto == IPPROTO_TCP)
        survey_tcp(&survey, offset, kind);
    /* A channel can only switch it off and on, as a wrong one is dropped on the way. */
    else if (proto == IPPROTO_UDP && (checksum = bytes_at(skb, offset + 6, sizeof(*checksum))))
        count_steady(&survey, XF_UDP_CHECKSUM, 16, bpf_ntohs(*checksum), !*checksum);
    else if (proto == IPPROTO_ICMP && !bpf_skb_load_bytes(skb, offset, &byte, 1))
        count_steady(&survey, XF_ICMP_PAYLOAD, 8, byte, byte);
    return 0;
}

#define FIELDS(first, last) ((2U << (last)) - (1U << (first)))

static __noinline void survey(struct __sk_buff *skb, const struct xf_control *control,
                              const struct packet *packet, enum kind kind)
{
    const struct xf_key *key = &packet->key;
    __u32 destination = mix(destination_hash(key), control->seed);
    __u32 offset = packet->transport_offset;
    __u64 hashes = (__u64)mix(mix(destination, key->src[3]), key->src_port) << 32 | destination;

    if (control->fields & FIELDS(XF_IPV4_TOS, XF_IPV6_PAYLOAD_LENGTH))
        xf_survey_network(skb, kind, hashes, packet->network_offset, is_mapped(key->dst));
    if (kind == LATER_FRAGMENT || !(control->fields & FIELDS(XF_TCP_TIMESTAMP, XF_ICMP_PAYLOAD)))
        return;
    if (key->proto == IPPROTO_ICMP) {
        /* An echo reply only repeats what the peer has sent. */
        if (kind != DATAGRAM || key->dst_port || packet->end <= offset + 8)
            return;
        offset = packet->end - 1;
    }
    xf_survey_transport(skb, kind, hashes, offset, key->proto);
}
