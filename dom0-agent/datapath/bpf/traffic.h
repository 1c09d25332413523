/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Tells which volume a packet counts in. The flow is as it was before the packet, or NULL. */
#pragma once

#include "parse.h"

/* Services that answer anyone at once, and at length: nearly all the privileged ones, and SSDP,
 * Apple's remote desktop, WS-Discovery, mDNS, CoAP, Ubiquiti's discovery and memcached. */
static __always_inline bool is_amplifier(__u16 port)
{
    if (port < 1024)
        return port != 443;
    return port == 1900 || port == 3283 || port == 3702 || port == 5353 || port == 5683 ||
           port == 10001 || port == 11211;
}

/* A kernel answers pings without anyone taking part. Each DNS query is a request of its own. */
static __always_inline enum xf_traffic traffic_of_datagram(const struct xf_key *key,
                                                           const struct xf_flow *flow)
{
    __u8 opener = flow ? flow->opener : XF_OPENER_UNKNOWN;

    if (key->proto == IPPROTO_ICMP)
        return opener == XF_OPENER_PEER ? XF_UNCOUNTED : XF_UNASKED;
    if (!is_udp(key->proto))
        return XF_RUNNING;
    if (!flow || opener == XF_OPENER_UNKNOWN || flow->awaits_answer)
        return XF_UNASKED;
    if (opener == XF_OPENER_GUEST)
        return key->dst_port == XF_DNS_PORT ? XF_UNASKED : XF_RUNNING;
    return (flow->credit && !flow->is_routine) || is_amplifier(key->src_port) ? XF_REPLIES
                                                                              : XF_RUNNING;
}

static __always_inline enum xf_traffic traffic_of_stream(const struct xf_flow *flow)
{
    return flow && flow->opener != XF_OPENER_UNKNOWN ? XF_RUNNING : XF_STRAY;
}

/* Takes a number that goes up by one, and picks evenly but with no period. */
static __always_inline bool is_counted(__u64 number)
{
    return !(number * 0x9e3779b97f4a7c15 >> (64 - XF_STREAM_SHIFT));
}
