/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Counts the values of header fields, and how often they change where Linux keeps them the same.
 * src/twin/fields.rs reads the same values, and a property test holds the two together. */
#pragma once

#include "hash.h"
#include "parse.h"
#include "sample.h"

#define TCP_OPTION_STEPS 8
#define TCP_OPTION_NOP 1
#define TCP_OPTION_TIMESTAMP 8

/* A slot holds a tag, whether the value's bin was marked, and a digest of the value. */
#define LAST_TAG 0xffff0000
#define LAST_MARKED 0x8000
#define LAST_DIGEST 0x7fff

/* Of a field's description: it is compared within its flow, or with its destination's last. */
#define IN_FLOW (1 << 16)
#define BY_DESTINATION (1 << 17)

/* `steady` is the part of the value that should not change within the lane. */
__noinline int xf_count_field(struct __sk_buff *skb, __u32 description, __u32 value, __u32 steady,
                              __u32 lane)
{
    struct xf_histograms *all = only_entry(&xf_histograms);
    const struct xf_control *control = only_entry(&xf_control);
    __u64 field = description & 0xff, bits = description >> 8 & 0x3f, bin;
    __u32 *slot, last, next;

    if (!all || !control)
        return 0;
    bin = control->bins >> bits && bits < 32 ? value : (__u64)value * control->bins >> bits;
    barrier_var(bin);
    barrier_var(field);
    if (field >= XF_FIELDS || bin >= XF_MAX_BINS)
        return 0;
    __sync_fetch_and_add(&all->of[field].bins[bin], 1);
    if (!(description & (IN_FLOW | BY_DESTINATION)))
        return 0;

    lane = mix(mix(lane, control->seed), field);
    slot = &all->last[lane % XF_LAST_VALUES];
    next = ((lane | 1 << 16) & LAST_TAG) | ((steady ^ steady >> 15 ^ steady >> 30) & LAST_DIGEST) |
           (all->of[field].marks[bin] ? LAST_MARKED : 0);
    last = *slot;
    if (last == next)
        return 0;
    *slot = next;
    if ((last ^ next) & LAST_TAG || !((last ^ next) & LAST_DIGEST))
        return 0;
    __sync_fetch_and_add(&all->of[field].changes, 1);
    if ((last | next) & LAST_MARKED && is_picked(control->changes_one_in))
        xf_take_sample(skb, field, steady, !!(description & IN_FLOW));
    return 0;
}

struct survey {
    struct __sk_buff *skb;
    __u32 fields;
    /* How most fields are compared, and the lane for that. */
    __u32 how, lane;
};

/* A macro, so that nothing is computed for a field that is off. */
#define COUNT(survey, field, bits, value, how, steady, lane)                                       \
    do {                                                                                           \
        if ((survey).fields & 1 << (field))                                                        \
            xf_count_field((survey).skb, (field) | (bits) << 8 | (how), value, steady, lane);      \
    } while (0)
#define COUNT_ANY(survey, field, bits, value) COUNT(survey, field, bits, value, 0, 0, 0)
#define COUNT_STEADY(survey, field, bits, value, steady)                                           \
    COUNT(survey, field, bits, value, (survey).how, steady, (survey).lane)

static __always_inline struct survey begin(struct __sk_buff *skb, __u32 fields, __u32 kind,
                                           __u64 lanes)
{
    struct survey survey = {.skb = skb, .fields = fields};

    /* A raw sender takes a new port for each packet, so where it can, the destination counts. */
    if (kind == OPENING || kind == DATAGRAM)
        survey.how = BY_DESTINATION, survey.lane = lanes;
    else if (kind == STREAM)
        survey.how = IN_FLOW, survey.lane = lanes >> 32;
    return survey;
}

/* traceroute counts up through the low ones. */
static __always_inline __u32 steady_hops(__u32 hops)
{
    return hops > XF_TRACEROUTE_HOPS ? hops : 0;
}

/* TCP sets its ECN bits packet by packet. */
static __always_inline __u32 steady_class(__u32 class, __u32 kind)
{
    return kind == DATAGRAM ? class : class & 0xfc;
}

__noinline int xf_survey_ipv4(struct __sk_buff *skb, __u32 fields, __u32 kind, __u64 lanes,
                              __u32 offset)
{
    struct survey survey = begin(skb, fields, kind, lanes);
    struct iphdr ip;

    if (bpf_skb_load_bytes(skb, offset, &ip, 12))
        return 0;
    COUNT_STEADY(survey, XF_IPV4_TOS, 8, ip.tos, steady_class(ip.tos, kind));
    COUNT_STEADY(survey, XF_IPV4_TTL, 8, ip.ttl, steady_hops(ip.ttl));
    COUNT_ANY(survey, XF_IPV4_ID, 16, bpf_ntohs(ip.id));
    COUNT_ANY(survey, XF_IPV4_FRAGMENT_OFFSET, 13, bpf_ntohs(ip.frag_off) & 0x1fff);
    return 0;
}

__noinline int xf_survey_ipv6(struct __sk_buff *skb, __u32 fields, __u32 kind, __u64 lanes,
                              __u32 offset)
{
    struct survey survey = begin(skb, fields, kind, lanes);
    __u32 words[2], class, label, rest;

    if (bpf_skb_load_bytes(skb, offset, words, sizeof(words)))
        return 0;
    class = bpf_ntohl(words[0]) >> 20 & 0xff;
    label = bpf_ntohl(words[0]) & 0xfffff;
    rest = bpf_ntohl(words[1]);
    COUNT_STEADY(survey, XF_IPV6_TRAFFIC_CLASS, 8, class, steady_class(class, kind));
    /* Each flow draws a label of its own. */
    COUNT(survey, XF_IPV6_FLOW_LABEL, 20, label, survey.how ? IN_FLOW : 0, label, lanes >> 32);
    COUNT_STEADY(survey, XF_IPV6_HOP_LIMIT, 8, rest & 0xff, steady_hops(rest & 0xff));
    COUNT_ANY(survey, XF_IPV6_NEXT_HEADER, 8, rest >> 8 & 0xff);
    COUNT_ANY(survey, XF_IPV6_PAYLOAD_LENGTH, 16, rest >> 16);
    return 0;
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

__noinline int xf_survey_tcp(struct __sk_buff *skb, __u32 fields, __u32 kind, __u64 lanes,
                             __u32 offset)
{
    struct survey survey = begin(skb, fields, kind, lanes);
    __u32 words[2], ack, reserved;
    int clock;

    if (bpf_skb_load_bytes(skb, offset + 8, words, 6))
        return 0;
    ack = bpf_ntohl(words[0]);
    reserved = *(__u8 *)&words[1] & 0xf;
    /* Before the handshake there is nothing to acknowledge. */
    COUNT(survey, XF_TCP_ACK, 32, ack, kind == OPENING ? survey.how : 0, ack, survey.lane);
    /* The lowest bit is part of accurate ECN's counter. */
    COUNT_STEADY(survey, XF_TCP_RESERVED, 4, reserved, reserved >> 1);
    if (!(fields & 1 << XF_TCP_TIMESTAMP))
        return 0;
    clock = xf_tcp_timestamp(skb, offset + 20, offset + (*(__u8 *)&words[1] >> 4) * 4);
    if (clock >= 0)
        COUNT_ANY(survey, XF_TCP_TIMESTAMP, 8, clock);
    return 0;
}

#define FIELDS(first, last) ((2U << (last)) - (1U << (first)))

static __noinline void survey(struct __sk_buff *skb, __u32 fields, const struct packet *packet,
                              enum kind kind)
{
    const struct xf_key *key = &packet->key;
    __u32 destination = destination_hash(key), offset = packet->transport_offset;
    __u64 lanes = (__u64)mix(mix(destination, key->src[3]), key->src_port) << 32 | destination;
    struct survey survey = begin(skb, fields, kind, lanes);
    __be16 checksum;
    __u8 byte;

    if (is_mapped(key->dst)) {
        if (fields & FIELDS(XF_IPV4_TOS, XF_IPV4_FRAGMENT_OFFSET))
            xf_survey_ipv4(skb, fields, kind, lanes, packet->network_offset);
    } else if (fields & FIELDS(XF_IPV6_TRAFFIC_CLASS, XF_IPV6_PAYLOAD_LENGTH)) {
        xf_survey_ipv6(skb, fields, kind, lanes, packet->network_offset);
    }
    if (kind == LATER_FRAGMENT)
        return;
    if (key->proto == IPPROTO_TCP) {
        if (fields & FIELDS(XF_TCP_TIMESTAMP, XF_TCP_RESERVED))
            xf_survey_tcp(skb, fields, kind, lanes, offset);
    } else if (key->proto == IPPROTO_UDP) {
        /* A channel can only switch it off and on, as a wrong one is dropped on the way. */
        if (fields & 1 << XF_UDP_CHECKSUM && !bpf_skb_load_bytes(skb, offset + 6, &checksum, 2))
            COUNT_STEADY(survey, XF_UDP_CHECKSUM, 16, bpf_ntohs(checksum), !checksum);
    } else if (key->proto == IPPROTO_ICMP && kind == DATAGRAM && !key->dst_port) {
        /* An echo reply only repeats what the peer has sent. */
        if (fields & 1 << XF_ICMP_PAYLOAD && packet->end > offset + 8 &&
            !bpf_skb_load_bytes(skb, packet->end - 1, &byte, 1))
            COUNT_STEADY(survey, XF_ICMP_PAYLOAD, 8, byte, byte);
    }
}
