/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Follows flows as they open, are answered and end, and tells the detectors. */
#pragma once

#include "flows.h"
#include "port.h"
#include "recent.h"
#include "shed.h"
#include "traffic.h"
#include "volume.h"

/* The agent is woken when this many attempts are unanswered and unreviewed... */
#define WAKE_AT 8
/* ...and at this many, further ones wait for it. That bounds what a scanner gets out however fast
 * it is, and however busy the host. */
#define HOLD_AT 20

static __always_inline __s64 unreviewed(const struct port *port)
{
    return port->control->unanswered - port->control->reviewed;
}

static __noinline void observe(const struct port *port, const struct xf_key *key,
                               enum xf_happening happening, __u32 value)
{
    struct xf_observation *observation;
    bool wake;

    if (happening == XF_ATTEMPT || happening == XF_ANSWERED)
        __sync_fetch_and_add(&port->control->unanswered, happening == XF_ATTEMPT ? 1 : -1);
    observation = bpf_ringbuf_reserve(&xf_observations, sizeof(*observation), 0);
    if (!observation) {
        port->counters->lost_observations++;
        return;
    }
    observation->time_ns = bpf_ktime_get_ns();
    observation->key = *key;
    observation->happening = happening;
    observation->value = value;
    wake = unreviewed(port) >= WAKE_AT || port->control->watched.count ||
           bpf_ringbuf_query(&xf_observations, BPF_RB_AVAIL_DATA) > 32 * 1024;
    bpf_ringbuf_submit(observation, wake ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP);
}

static __always_inline bool must_await_review(const struct port *port)
{
    return !(port->control->flags & (XF_OBSERVE | XF_HOLD_NO_ATTEMPTS)) &&
           unreviewed(port) >= HOLD_AT;
}

static __always_inline void note_attempt(const struct xf_key *key)
{
    xf_remember(ATTEMPTS, recent_tag(key), true);
}

static __always_inline bool was_attempted(const struct xf_key *key)
{
    return xf_recall(ATTEMPTS, recent_tag(key));
}

/* Tells of the beginning or the end of a connection that the guest has opened. */
static __noinline void note_milestone(const struct port *port, const struct packet *packet,
                                      enum kind kind)
{
    const struct xf_key *key = &packet->key;
    const struct xf_flow *flow = find_flow(key);
    /* The sequence and acknowledgement numbers, and the word that begins with the header's size. */
    __be32 numbers[3];
    __u32 carried = 0;
    bool is_due;

    if (flow)
        is_due = flow->opener == XF_OPENER_GUEST &&
                 !(flow->is_routine | flow->guest_fin | flow->peer_fin) &&
                 flow->awaits_answer == (kind == SYN_ACK);
    else /* While observing, the answer can come before the agent has made the entry. */
        is_due = kind == SYN_ACK && was_attempted(key);
    if (!is_due ||
        bpf_skb_load_bytes(port->skb, packet->transport_offset + 4, numbers, sizeof(numbers)))
        return;
    /* The last of a page often comes with the FIN. */
    if (packet->fin)
        carried = port->skb->len - packet->transport_offset - 4 * (bpf_ntohl(numbers[2]) >> 28);
    observe(port, key,
            kind == SYN_ACK                    ? XF_ESTABLISHED
            : kind == RESET && !packet->aborts ? XF_CUT
                                               : XF_CLOSED,
            bpf_ntohl(numbers[0]) + bpf_ntohl(numbers[1]) + carried);
}

#define SEQUENCE_OFFSET 4
#define ACKNOWLEDGEMENT_OFFSET 8

/* The last bits of one of those two numbers. It is never 0. */
static __always_inline __u8 position_at(const struct port *port, const struct packet *packet,
                                        __u32 offset)
{
    __u8 lowest = 0;

    bpf_skb_load_bytes(port->skb, packet->transport_offset + offset + 3, &lowest, 1);
    return lowest | 0x80;
}

/* Under deny rules the entry stays for the guest's last ACK, which would be held without it. That
 * follows the guest's own FIN if the two FINs have crossed. */
static __always_inline bool owes_ack(const struct port *port, const struct packet *packet,
                                     const struct xf_flow *flow)
{
    return port->control->has_deny && packet->fin &&
           position_at(port, packet, ACKNOWLEDGEMENT_OFFSET) == flow->peer_fin;
}

/* Accounts for a packet that leaves the guest. */
static __always_inline void note_sent(const struct port *port, const struct packet *packet,
                                      struct xf_flow *flow)
{
    if (flow->peer_fin && (packet->fin || flow->guest_fin) && !owes_ack(port, packet, flow))
        remove_flow(&packet->key);
    else if (packet->fin)
        flow->guest_fin = true;
    else if (flow->credit)
        flow->credit--;
}

static __always_inline void note_outcome(const struct port *port, const struct xf_key *key,
                                         enum kind kind, bool is_quiet)
{
    if (!is_quiet) {
        xf_remember(ATTEMPTS, recent_tag(key), NOT_RECENT);
        observe(port, key, kind == RESET ? XF_REFUSED : XF_ANSWERED, 0);
    }
    if (kind != RESET)
        remember_answer(key);
}

/* Counts a packet from the peer among the signs that it takes part. */
static __noinline void note_signs(const struct port *port, const struct packet *packet,
                                  enum kind kind, const struct xf_flow *flow)
{
    const struct xf_key *key = &packet->key;
    bool is_awaited = flow && flow->awaits_answer;
    enum xf_traffic traffic;

    if (kind == OPENING) {
        count_heard(key, XF_RUNNING, 1, 0);
    } else if (packet->fin) {
        count_heard(key, XF_UNASKED, 1, 0);
        /* The guest's last packet comes after the flow has been forgotten. */
        count_heard(key, XF_STRAY, 1, 0);
    } else if (kind == SYN_ACK) {
        count_heard(key, XF_UNASKED, is_awaited ? ANSWERS : 0, 0);
    } else if (kind == DATAGRAM && key->proto != IPPROTO_ICMP) {
        if (!flow || flow->opener != XF_OPENER_GUEST) {
            count_heard(key, XF_UNASKED, XF_SIGNS_UNASKED, 0);
            count_heard(key, XF_REPLIES, 1, ip_bytes(port->skb, packet));
            traffic = XF_RUNNING;
        } else {
            traffic = traffic_of_datagram(key, flow);
        }
        count_heard(key, traffic, traffic == XF_UNASKED ? ANSWERS | 1 : 1, 0);
    }
}

static __always_inline void note_received(const struct port *port, const struct packet *packet,
                                          enum kind kind)
{
    const struct xf_key *key = &packet->key;
    struct xf_flow *flow = find_flow(key);
    bool fin = packet->fin;
    struct xf_flow accepted = {.opener = XF_OPENER_PEER};

    note_signs(port, packet, kind, flow);
    if (flow && flow->awaits_answer) {
        flow->awaits_answer = false;
        note_outcome(port, key, kind, flow->is_routine);
    } else if (!flow && kind != OPENING && was_attempted(key)) {
        note_outcome(port, key, kind, false);
    } else if (kind == OPENING ||
               (kind == DATAGRAM && (!flow || flow->opener == XF_OPENER_UNKNOWN))) {
        /* A stray SYN must not turn a flow that the guest has open into an accepted one. */
        if (flow && flow->opener == XF_OPENER_GUEST && !flow->guest_fin && !flow->peer_fin)
            return;
        accepted.credit = kind == DATAGRAM ? XF_CREDIT_PER_DATAGRAM : 0;
        add_flow(key, &accepted);
        return;
    }
    if (!flow)
        return;
    if (kind == RESET || (fin && flow->guest_fin && !port->control->has_deny))
        remove_flow(key);
    else if (fin)
        flow->peer_fin = position_at(port, packet, SEQUENCE_OFFSET);
    else if (kind == DATAGRAM && flow->opener == XF_OPENER_PEER) {
        flow->is_routine = true;
        flow->credit += flow->credit < XF_MAX_CREDIT ? XF_CREDIT_PER_DATAGRAM : 0;
    }
}
