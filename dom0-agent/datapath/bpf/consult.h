/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Asks the probe about a packet that a sender's rule concerns, before it is judged. That cannot
 * wait until judge.h needs the answer, as the stack has no room for both. */
#pragma once

#include "by_sender.h"
#include "judge.h"

/* What xf_by_sender must be told, or 0 if the packet needs no sender. It notes the packet's socket
 * if the flow's verdict depends on that. */
static __always_inline __u32 question_about(const struct port *port, struct scratch *s,
                                            enum kind kind)
{
    const struct packet *packet = &s->packet;
    const struct xf_flow *flow = kind == OPENING ? NULL : find_flow(&packet->key);
    enum xf_situation situation = kind == OPENING ? XF_INITIATED : situation_of(kind, flow);
    bool opens =
        kind == OPENING ||
        (kind == DATAGRAM && (!flow || flow->awaits_answer || flow->opener == XF_OPENER_UNKNOWN));
    bool has_verdict = is_current(port->control, flow, situation);

    if (flow && flow->socket != XF_ANY_SOCKET) {
        s->consulted.socket = xf_probe_socket(port->skb);
        has_verdict &= flow->socket == s->consulted.socket;
    }
    if (has_verdict || situation == XF_UNDETERMINED ||
        (kind == SYN_ACK && situation == XF_ACCEPTED))
        return 0;
    return IS_QUESTION | service_of(&packet->key, situation) | (opens ? OPENS : 0);
}

static __always_inline __u64 outcome_by_probe(const struct port *port, struct scratch *s,
                                              enum kind kind)
{
    const struct xf_key *key = &s->packet.key;
    __u32 question;
    __u64 outcome;

    if (!(port->control->tables & XF_NAMES_SENDERS) || !is_aimed() ||
        !(1 << kind & (1 << OPENING | 1 << SYN_ACK | 1 << STREAM | 1 << DATAGRAM | 1 << DHCP)) ||
        !(question = question_about(port, s, kind)))
        return 0;
    outcome = classify_both(DST_NUMBER(key), question & SERVICE_BITS, port->control->tables);
    if (!needs_sender(outcome) && !(outcome & XF_ALLOW_BY_SENDER && question & OPENS))
        return 0;
    if (!is_attended(port))
        question |= IS_UNATTENDED;
    else if (port->control->flags & XF_HOLD_FOR_SENDERS)
        return 0;
    probe(port->skb);
    return xf_by_sender(outcome, DST_NUMBER(key), question);
}

__noinline int xf_consult(struct __sk_buff *skb, __u32 kind)
{
    struct scratch *s = only_entry(&scratch);
    struct port port;

    if (!s || !open_port(&port, skb))
        return 0;
    s->consulted.generation = *(volatile __u32 *)&port.control->generation;
    s->consulted.socket = XF_NO_SOCKET;
    s->consulted.by_probe = outcome_by_probe(&port, s, kind);
    return 0;
}
