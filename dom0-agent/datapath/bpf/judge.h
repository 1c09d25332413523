/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Decides a packet from the guest, by its flow's cached verdict or by the rules.
 *
 * A SYN always gets a fresh verdict, and a closed flow leaves the cache. A verdict on datagrams is
 * rechecked after about a second, because ports are reused. Later fragments share the first one's
 * verdict. In observe mode a packet that would be held passes, and the agent gets a copy. */
#pragma once

#include "classify.h"
#include "journal.h"
#include "track.h"

static __noinline void count_hit(__u64 rule)
{
    __u64 one = 1, *hits = bpf_map_lookup_elem(&xf_hits, &rule);

    if (hits)
        __sync_fetch_and_add(hits, 1);
    else
        bpf_map_update_elem(&xf_hits, &rule, &one, BPF_NOEXIST);
}

static __always_inline int enforce(__u64 denied_by)
{
    if (!denied_by)
        return PASS;
    count_hit(denied_by);
    return DROP;
}

static __always_inline __u64 denying_rule(__u64 outcome)
{
    return outcome & XF_DENY ? outcome >> XF_RULE_SHIFT : 0;
}

static __noinline bool agent_is_there(const struct port *port)
{
    if (hold_device(port) && bpf_ktime_get_ns() < port->control->alive_until_ns)
        return true;
    port->counters->unattended++;
    return false;
}

static __always_inline bool needs_sender(__u64 outcome)
{
    if (outcome & XF_ALLOW)
        return false;
    return outcome & (outcome & XF_DENY ? XF_ALLOW_BY_SENDER : XF_DENY_BY_SENDER);
}

/* Read this before the rules: a verdict may carry an older generation than its rules, never a
 * newer. */
static __always_inline __u32 current_generation(const struct port *port)
{
    __u32 generation = *(volatile __u32 *)&port->control->generation;

    asm volatile("" ::: "memory");
    return generation;
}

static __noinline __u64 rule_that_denied_syn(const struct port *port, const struct packet *packet)
{
    struct xf_key key = packet->key;
    __u64 *rule;

    key.proto = sequence_number(port->skb, packet);
    rule = bpf_map_lookup_elem(&xf_denied, &key);
    return rule ? *rule : 0;
}

/* Whether the detectors need the sender of an attempt that no rule denies. */
static __always_inline bool is_wanted(const struct port *port, const struct xf_key *key,
                                      __u64 outcome, bool is_quiet)
{
    if (outcome & XF_ALLOW_BY_SENDER ||
        (outcome & XF_LISTED && !(port->control->flags & XF_HOLD_NO_ATTEMPTS)))
        return true;
    return !is_quiet && (must_await_review(port) || fit(WATCHED, key, 0));
}

/* The first packet of a flow that the guest opens. A stale verdict counts only without the agent.
 */
static __noinline int judge_opening(const struct port *port, const struct packet *packet,
                                    __u64 was_denied_by, bool *unasked)
{
    const struct xf_key *key = &packet->key;
    struct xf_flow flow = {
        .generation = current_generation(port),
        .last_epoch = reported_now(port->control),
        .situation = XF_INITIATED,
        .opener = XF_OPENER_GUEST,
    };
    __u64 outcome = port->control->has_rules ? classify(key, XF_INITIATED) : 0;
    __u64 denied_by = denying_rule(outcome);
    bool ask = needs_sender(outcome);

    /* What a rule allows is no evidence of an attack, so the detectors never see it. */
    flow.awaits_answer = !(outcome & (XF_ALLOW | XF_DENY | XF_IGNORED));
    *unasked &= flow.awaits_answer;
    flow.is_quiet =
        (ask || !denied_by) && xf_is_repeat(destination_hash(key), port->control->epoch);
    if (ask || (flow.awaits_answer && is_wanted(port, key, outcome, flow.is_quiet))) {
        if (agent_is_there(port))
            return HOLD;
        if (key->proto == IPPROTO_TCP)
            was_denied_by = rule_that_denied_syn(port, packet);
        if (ask && was_denied_by)
            denied_by = was_denied_by;
        if ((ask || outcome & XF_LISTED) && !denied_by && port->control->flags & XF_FAIL_CLOSED)
            denied_by = XF_FAILED_CLOSED;
    }
    journal(port->control, port->counters, key, denied_by);
    if (denied_by)
        return enforce(denied_by);
    if (outcome & XF_ALLOW)
        count_hit(outcome >> XF_RULE_SHIFT);
    /* Passed for want of an agent, which decides when it is back. */
    if (ask)
        flow.generation = 0;
    add_flow(key, &flow, BPF_ANY);
    if (flow.awaits_answer && !flow.is_quiet) {
        note_attempt(key);
        observe(port, key, XF_ATTEMPT, 0);
    }
    return PASS;
}

/* A packet of a flow that is under way but has no current verdict. */
static __noinline int judge_again(const struct port *port, const struct xf_key *key,
                                  struct xf_flow *flow, enum xf_situation situation)
{
    __u32 generation = current_generation(port);
    __u64 outcome = classify(key, situation == XF_UNDETERMINED ? XF_ACCEPTED : situation);
    struct xf_flow fresh = {};
    bool ask = needs_sender(outcome);

    if (situation == XF_UNDETERMINED) {
        __u64 if_initiated = classify(key, XF_INITIATED);

        ask |= needs_sender(if_initiated) || (if_initiated ^ outcome) & XF_DENY;
    }
    if (ask) {
        if (agent_is_there(port))
            return HOLD;
        if (flow && flow->generation)
            return enforce(flow->denied_by);
        if (!(outcome & XF_DENY) && port->control->flags & XF_FAIL_CLOSED &&
            situation != XF_ESSENTIAL)
            return DROP;
        return enforce(denying_rule(outcome));
    }
    if (!flow)
        flow = &fresh;
    flow->denied_by = denying_rule(outcome);
    flow->last_epoch = ~0U;
    flow->situation = situation;
    asm volatile("" ::: "memory");
    flow->generation = generation;
    if (flow == &fresh)
        add_flow(key, &fresh, BPF_NOEXIST);
    return enforce(denying_rule(outcome));
}

static __always_inline enum xf_situation situation_of(enum kind kind, struct xf_flow *flow)
{
    if (kind == DHCP)
        return XF_ESSENTIAL;
    if (!flow || flow->opener == XF_OPENER_UNKNOWN)
        return kind == DATAGRAM || kind == RESET ? XF_INITIATED : XF_UNDETERMINED;
    if (flow->opener == XF_OPENER_GUEST || (kind == DATAGRAM && !flow->credit))
        return XF_INITIATED;
    return XF_ACCEPTED;
}

/* What the guest's kernel makes belongs to no process, so only header rules apply. */
static __always_inline __u64 classify_kernel_made(const struct port *port, const struct xf_key *key,
                                                  enum xf_situation situation)
{
    return port->control->has_rules ? classify(key, situation) : 0;
}

static __noinline int judge_reset(const struct port *port, const struct xf_key *key)
{
    struct xf_flow *flow = bpf_map_lookup_elem(&xf_flows, key);
    __u64 outcome = classify_kernel_made(port, key, situation_of(RESET, flow));

    if (!flow && needs_sender(outcome) && agent_is_there(port))
        return HOLD;
    /* A flow that was allowed by its sender may end as it ran. */
    if (flow && flow->generation == port->control->generation && !flow->denied_by)
        outcome = 0;
    if (flow)
        bpf_map_delete_elem(&xf_flows, key);
    return enforce(denying_rule(outcome));
}

static __always_inline bool is_current(const struct xf_control *control, const struct xf_flow *flow,
                                       enum xf_situation situation)
{
    return flow && flow->generation == control->generation && flow->situation == situation &&
           control->epoch <= flow->last_epoch;
}

static __always_inline int judge_flow(const struct port *port, const struct packet *packet,
                                      enum kind kind, struct xf_flow *flow, bool *unasked)
{
    const struct xf_key *key = &packet->key;
    const struct xf_control *control = port->control;
    enum xf_situation situation = situation_of(kind, flow);

    if (is_current(control, flow, situation)) {
        port->counters->cache_hits++;
        return enforce(flow->denied_by);
    }
    if (kind == DATAGRAM && (!flow || flow->opener == XF_OPENER_UNKNOWN))
        return judge_opening(port, packet, flow ? flow->denied_by : 0, unasked);
    if (!control->has_rules)
        return PASS;
    if (kind == SYN_ACK && situation == XF_ACCEPTED) {
        __u64 outcome = classify(key, XF_ACCEPTED);

        if (!(outcome & XF_DENY))
            return PASS;
    }
    return judge_again(port, key, flow, situation);
}

static __noinline void journal_again(const struct port *port, const struct xf_key *key,
                                     struct xf_flow *flow, int action)
{
    if (action == HOLD || flow->opener == XF_OPENER_UNKNOWN ||
        situation_of(DATAGRAM, flow) != XF_INITIATED || !is_due_again(port->control, flow))
        return;
    flow->last_epoch = reported_now(port->control);
    journal(port->control, port->counters, key,
            action == PASS ? 0 : flow->denied_by ?: XF_FAILED_CLOSED);
}

/* Whether a datagram counts towards a flood. A kernel answers pings without anyone taking part. */
static __always_inline bool is_unasked(const struct xf_key *key, const struct xf_flow *flow)
{
    if (key->proto == IPPROTO_ICMP)
        return !flow || flow->opener != XF_OPENER_PEER;
    return is_udp(key->proto) &&
           (!flow || flow->opener == XF_OPENER_UNKNOWN || flow->awaits_answer);
}

/* Whether the flow's next packets will pass, and leave nothing to account for. */
static __always_inline bool is_steady(const struct port *port, enum kind kind, struct xf_flow *flow)
{
    return (kind == STREAM || (kind == DATAGRAM && flow->opener == XF_OPENER_GUEST)) &&
           is_current(port->control, flow, situation_of(kind, flow)) && !flow->denied_by &&
           !flow->guest_fin && !flow->peer_fin;
}

static __always_inline int judge(const struct port *port, const struct packet *packet,
                                 enum kind kind, bool released, bool *unasked)
{
    const struct xf_key *key = &packet->key;
    struct shortcut_slot slot = shortcut_slot_of(port->control, key);
    struct xf_flow *flow;
    int action = PASS;

    clear_shortcut(slot);
    if (kind == STREAM && !packet->fin && !port->control->has_deny)
        return PASS;
    if (released && (kind == OPENING || kind == DATAGRAM))
        note_attempt(key);
    if (kind == STREAM || kind == SYN_ACK || kind == DATAGRAM || kind == DHCP) {
        flow = bpf_map_lookup_elem(&xf_flows, key);
        *unasked = kind == DATAGRAM && is_unasked(key, flow);
        if (!released)
            action = judge_flow(port, packet, kind, flow, unasked);
        if (port->control->flags & XF_JOURNAL && kind == DATAGRAM && flow && !released)
            journal_again(port, key, flow, action);
        if (flow && action == PASS)
            note_sent(packet, flow);
        if (flow && action == PASS && !packet->fin && is_steady(port, kind, flow))
            set_shortcut(slot, key, *unasked);
        return action;
    }
    if (released || kind == NOT_IP)
        return PASS;
    if (kind == OPENING) {
        *unasked = true;
        return judge_opening(port, packet, 0, unasked);
    }
    if (kind == RESET)
        return judge_reset(port, key);
    if (kind == MALFORMED) {
        port->counters->malformed++;
        return port->control->has_deny || port->control->flags & XF_SCRUB ? DROP : PASS;
    }
    return enforce(denying_rule(
        classify_kernel_made(port, key, kind == ICMP_ERROR ? XF_ACCEPTED : XF_ESSENTIAL)));
}

/* The IP id takes the place of the ports, which later fragments lack. */
static __always_inline __u64 datagram_tag(const struct packet *packet)
{
    _Alignas(__u64) struct xf_key key = packet->key;

    WORDS(&key)[PORTS_AND_PROTO] = packet->fragment_id;
    return recent_tag(&key);
}

enum first_fragment {
    FIRST_PASSED = NOT_RECENT + 1,
    FIRST_HELD,
    FIRST_DROPPED,
};

static __noinline void remember_first_fragment(const struct packet *packet, int action)
{
    xf_remember(FIRST_FRAGMENTS, datagram_tag(packet),
                action == PASS   ? FIRST_PASSED
                : action == HOLD ? FIRST_HELD
                                 : FIRST_DROPPED);
}

/* Later fragments queue up behind a held first one, and the agent releases them unread: by then
 * the first has passed here again, or has been dropped. */
static __noinline int judge_later_fragment(const struct port *port, const struct packet *packet,
                                           bool released)
{
    int first = xf_recall(FIRST_FRAGMENTS, datagram_tag(packet));

    if (first == NOT_RECENT)
        return port->control->has_deny ? DROP : PASS;
    if (first == FIRST_HELD && !released)
        return HOLD;
    return first == FIRST_PASSED ? PASS : DROP;
}
