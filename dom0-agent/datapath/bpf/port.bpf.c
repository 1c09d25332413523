/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The programs on a guest's ports and on their hold devices. */
#include <linux/pkt_cls.h>

#include "classify.h"
#include "histogram.h"
#include "journal.h"
#include "maps.h"
#include "parse.h"
#include "scrub.h"
#include "shed.h"
#include "volume.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

/* "Next", not "OK": the host's other filters must still see the packet. */
#define PASS TC_ACT_UNSPEC
#define DROP TC_ACT_SHOT
#define HOLD TC_ACT_REDIRECT
/* Dropped for want of room, and not by a verdict. It is never returned to the kernel. */
#define SHED TC_ACT_STOLEN

/* A guest cannot set skb->mark, so it cannot forge these. */
#define MARK_HELD 0x78664801
#define MARK_RELEASED 0x78664802

/* The agent is woken when this many attempts are unanswered and unreviewed... */
#define WAKE_AT 8
/* ...and at this many, further ones wait for it. That bounds what a scanner gets out however fast
 * it is, and however busy the host. */
#define HOLD_AT 20

/* Each datagram from a peer lets the guest send this many replies. */
#define CREDIT_PER_DATAGRAM 64
#define MAX_CREDIT 4096

struct port {
    struct xf_control *control;
    struct xf_counters *counters;
    struct __sk_buff *skb;
};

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

static __always_inline __u32 *hold_device(const struct port *port)
{
    __u32 ifindex = port->skb->ifindex;

    return bpf_map_lookup_elem(&xf_hold_devices, &ifindex);
}

static __noinline bool agent_is_there(const struct port *port)
{
    if (hold_device(port) && bpf_ktime_get_ns() < port->control->alive_until_ns)
        return true;
    port->counters->unattended++;
    return false;
}

static __always_inline bool must_await_review(const struct port *port)
{
    return !(port->control->stance & (XF_OBSERVE | XF_UNBRAKED)) && unreviewed(port) >= HOLD_AT;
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

static __always_inline void note_attempt(const struct xf_key *key)
{
    bpf_map_update_elem(&xf_attempts, key, &(__u8){0}, BPF_ANY);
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
        (outcome & XF_LISTED && !(port->control->stance & XF_UNBRAKED)))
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
    flow.is_quiet = xf_is_repeat(destination_hash(key), port->control->epoch);
    if (ask || (flow.awaits_answer && is_wanted(port, key, outcome, flow.is_quiet))) {
        if (agent_is_there(port))
            return HOLD;
        if (key->proto == IPPROTO_TCP)
            was_denied_by = rule_that_denied_syn(port, packet);
        if (ask && was_denied_by)
            denied_by = was_denied_by;
        if ((ask || outcome & XF_LISTED) && !denied_by && port->control->stance & XF_FAIL_CLOSED)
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
    bpf_map_update_elem(&xf_flows, key, &flow, BPF_ANY);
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
        if (!(outcome & XF_DENY) && port->control->stance & XF_FAIL_CLOSED &&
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
        bpf_map_update_elem(&xf_flows, key, &fresh, BPF_NOEXIST);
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

static __always_inline int judge_flow(const struct port *port, const struct packet *packet,
                                      enum kind kind, struct xf_flow *flow, bool *unasked)
{
    const struct xf_key *key = &packet->key;
    const struct xf_control *control = port->control;
    enum xf_situation situation = situation_of(kind, flow);

    if (flow && flow->generation == control->generation && flow->situation == situation &&
        control->epoch <= flow->last_epoch) {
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

/* Accounts for a packet that leaves the guest. */
static __always_inline void note_sent(const struct packet *packet, struct xf_flow *flow)
{
    if (flow->peer_fin && (packet->fin || flow->guest_fin))
        bpf_map_delete_elem(&xf_flows, &packet->key);
    else if (packet->fin)
        flow->guest_fin = true;
    else if (flow->credit)
        flow->credit--;
}

/* Whether a datagram counts towards a flood. A kernel answers pings without anyone taking part. */
static __always_inline bool is_unasked(const struct xf_key *key, const struct xf_flow *flow)
{
    if (key->proto == IPPROTO_ICMP)
        return !flow || flow->opener != XF_OPENER_PEER;
    return key->proto == IPPROTO_UDP &&
           (!flow || flow->opener == XF_OPENER_UNKNOWN || flow->awaits_answer);
}

static __always_inline int judge(const struct port *port, const struct packet *packet,
                                 enum kind kind, bool released, bool *unasked)
{
    const struct xf_key *key = &packet->key;
    struct xf_flow *flow;
    int action = PASS;

    if (kind == STREAM && !packet->fin && !port->control->has_deny)
        return PASS;
    if (released && (kind == OPENING || kind == DATAGRAM))
        note_attempt(key);
    if (kind == STREAM || kind == SYN_ACK || kind == DATAGRAM || kind == DHCP) {
        flow = bpf_map_lookup_elem(&xf_flows, key);
        *unasked = kind == DATAGRAM && is_unasked(key, flow);
        if (!released)
            action = judge_flow(port, packet, kind, flow, unasked);
        if (port->control->stance & XF_JOURNAL && kind == DATAGRAM && flow && !released)
            journal_again(port, key, flow, action);
        if (flow && action == PASS)
            note_sent(packet, flow);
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
        return port->control->has_deny || port->control->stance & XF_SCRUB ? DROP : PASS;
    }
    return enforce(denying_rule(
        classify_kernel_made(port, key, kind == ICMP_ERROR ? XF_ACCEPTED : XF_ESSENTIAL)));
}

static __always_inline struct xf_key datagram_key(const struct packet *packet)
{
    struct xf_key key = packet->key;

    key.src_port = key.dst_port = 0;
    key.proto = packet->fragment_id;
    return key;
}

static __noinline void remember_first_fragment(const struct packet *packet, int action)
{
    struct xf_key key = datagram_key(packet);

    bpf_map_update_elem(&xf_fragments, &key, &action, BPF_ANY);
}

/* Later fragments queue up behind a held first one, and the agent releases them unread: by then
 * the first has passed here again, or has been dropped. */
static __noinline int judge_later_fragment(const struct port *port, const struct packet *packet,
                                           bool released)
{
    struct xf_key key = datagram_key(packet);
    int *first = bpf_map_lookup_elem(&xf_fragments, &key);

    if (!first)
        return port->control->has_deny ? DROP : PASS;
    if (*first == HOLD && !released)
        return HOLD;
    return *first == PASS ? PASS : DROP;
}

/* Sends the packet to the agent, or in observe mode a copy of it. */
static __noinline int hold(const struct port *port, const struct packet *packet, enum kind kind)
{
    struct xf_control *control = port->control;
    struct __sk_buff *skb = port->skb;
    __u32 *device = hold_device(port), mark = skb->mark, ifindex;

    if (!device)
        return DROP;
    ifindex = *device;
    if (!has_room(skb, control, packet, kind)) {
        port->counters->shed++;
        port->counters->rationed += (__s64)(control->queued - control->served) < ROOM_FOR_ATTACKED;
        if (control->stance & XF_OBSERVE && (kind == OPENING || kind == DATAGRAM))
            journal(control, port->counters, &packet->key, 0);
        return SHED;
    }
    __sync_fetch_and_add(&control->queued, 1);
    if (!control->held_since_ns)
        control->held_since_ns = bpf_ktime_get_ns();
    skb->mark = MARK_HELD;
    if (!(control->stance & XF_OBSERVE)) {
        port->counters->held++;
        return bpf_redirect(ifindex, 0);
    }
    port->counters->copied++;
    /* The answer can come before the agent has seen the copy. */
    if (kind == OPENING || kind == DATAGRAM)
        note_attempt(&packet->key);
    bpf_clone_redirect(skb, ifindex, 0);
    skb->mark = mark;
    return PASS;
}

/* Tells of the beginning or the end of a connection that the guest has opened, if its port is
 * wanted. */
static __noinline void note_milestone(const struct port *port, const struct xf_key *key,
                                      const struct packet *packet, enum kind kind)
{
    __u64 wanted = port->control->ports[key->dst_port / 64 % XF_PORT_WORDS];
    const struct xf_flow *flow;
    __be32 numbers[2];
    bool is_due;

    if (!(wanted >> key->dst_port % 64 & 1))
        return;
    flow = bpf_map_lookup_elem(&xf_flows, key);
    if (flow)
        is_due = flow->opener == XF_OPENER_GUEST &&
                 !(flow->is_quiet | flow->guest_fin | flow->peer_fin) &&
                 flow->awaits_answer == (kind == SYN_ACK);
    else /* While observing, the answer can come before the agent has made the entry. */
        is_due = kind == SYN_ACK && bpf_map_lookup_elem(&xf_attempts, key);
    if (!is_due ||
        bpf_skb_load_bytes(port->skb, packet->transport_offset + 4, numbers, sizeof(numbers)))
        return;
    observe(port, key,
            kind == SYN_ACK                    ? XF_ESTABLISHED
            : kind == RESET && !packet->aborts ? XF_CUT
                                               : XF_CLOSED,
            bpf_ntohl(numbers[0]) + bpf_ntohl(numbers[1]));
}

/* What is held counts too, as a flood may come faster than the agent lets it out. */
static __always_inline void count_sent(const struct port *port, const struct packet *packet,
                                       int action)
{
    const struct xf_key *key = &packet->key;

    if (action == PASS || !fit(ATTACKED, key, ip_bytes(port->skb, packet)))
        xf_count_sent(port->skb, DST_HALVES(key), key->proto << 16 | key->dst_port,
                      packets_of(port->skb, packet));
}

SEC("tc")
int xf_from_guest(struct __sk_buff *skb)
{
    struct port port = {only_entry(&xf_control), only_entry(&xf_counters), skb};
    bool released = skb->mark == MARK_RELEASED, unasked = false;
    struct packet packet = {};
    enum kind kind;
    int action;

    if (!port.control || !port.counters)
        return PASS;
    if (released)
        skb->mark = 0;
    else
        port.counters->packets++;

    kind = parse(skb, &packet);
    if (!released && (kind == RESET || (kind == STREAM && packet.fin))) {
        note_milestone(&port, &packet.key, &packet, kind);
        if (packet.aborts)
            xf_count_heard(DST_HALVES(&packet.key), IPPROTO_TCP, 1);
    }
    if (kind == LATER_FRAGMENT)
        action = judge_later_fragment(&port, &packet, released);
    else
        action = judge(&port, &packet, kind, released, &unasked);
    if (unasked && !released && action != DROP)
        count_sent(&port, &packet, action);
    if (action == HOLD)
        action = hold(&port, &packet, kind);
    if (packet.fragmented && kind != LATER_FRAGMENT)
        remember_first_fragment(&packet, action);
    if (action == HOLD)
        return action;
    if (action == PASS && kind != NOT_IP && kind != MALFORMED) {
        if (port.control->fields)
            survey(skb, port.control->fields, &packet, kind);
        if (port.control->stance & XF_SCRUB)
            scrub(skb, port.control->stance, &packet, kind);
    }
    if (action == PASS || port.control->stance & XF_OBSERVE) {
        port.counters->passed++;
        if (action == DROP)
            port.counters->would_drop++;
        return PASS;
    }
    port.counters->dropped += action == DROP;
    return DROP;
}

static __always_inline void note_outcome(const struct port *port, const struct xf_key *key,
                                         enum kind kind, bool is_quiet)
{
    if (!is_quiet) {
        bpf_map_delete_elem(&xf_attempts, key);
        observe(port, key, kind == RESET ? XF_REFUSED : XF_ANSWERED, 0);
    }
    if (kind != RESET)
        remember_answer(key);
}

static __always_inline void note_received(const struct port *port, const struct xf_key *key,
                                          enum kind kind, bool fin)
{
    struct xf_flow *flow = bpf_map_lookup_elem(&xf_flows, key);
    struct xf_flow accepted = {.opener = XF_OPENER_PEER};

    /* A stream that has been answered counts in no volume, and so speaks for none. */
    if (fin || (kind == DATAGRAM && key->proto == IPPROTO_UDP &&
                (!flow || flow->opener != XF_OPENER_GUEST || flow->awaits_answer)))
        xf_count_heard(DST_HALVES(key), key->proto,
                       fin || (flow && flow->awaits_answer) ? 1 : XF_SIGNS_UNASKED);
    if (flow && flow->awaits_answer) {
        flow->awaits_answer = false;
        note_outcome(port, key, kind, flow->is_quiet);
    } else if (!flow && kind != OPENING && bpf_map_lookup_elem(&xf_attempts, key)) {
        note_outcome(port, key, kind, false);
    } else if (kind == OPENING ||
               (kind == DATAGRAM && (!flow || flow->opener == XF_OPENER_UNKNOWN))) {
        /* A stray SYN must not turn a flow that the guest has open into an accepted one. */
        if (flow && flow->opener == XF_OPENER_GUEST && !flow->guest_fin && !flow->peer_fin)
            return;
        accepted.credit = kind == DATAGRAM ? CREDIT_PER_DATAGRAM : 0;
        bpf_map_update_elem(&xf_flows, key, &accepted, BPF_ANY);
        return;
    }
    if (!flow)
        return;
    /* Under deny rules the entry stays for the guest's last ACK, which would be held without it. */
    if (kind == RESET || (fin && flow->guest_fin && !port->control->has_deny))
        bpf_map_delete_elem(&xf_flows, key);
    else if (fin)
        flow->peer_fin = true;
    else if (kind == DATAGRAM && flow->opener == XF_OPENER_PEER && flow->credit < MAX_CREDIT)
        flow->credit += CREDIT_PER_DATAGRAM;
}

/* Only watches: nothing on its way to the guest is ever dropped. */
SEC("tc")
int xf_to_guest(struct __sk_buff *skb)
{
    struct packet packet = {};
    enum kind kind = parse(skb, &packet);
    struct xf_key key;
    struct port port;

    if (kind != OPENING && kind != SYN_ACK && kind != RESET && kind != DATAGRAM && !packet.fin)
        return PASS;
    port = (struct port){only_entry(&xf_control), only_entry(&xf_counters), skb};
    if (!port.control || !port.counters)
        return PASS;
    __builtin_memcpy(key.src, packet.key.dst, sizeof(key.src));
    __builtin_memcpy(key.dst, packet.key.src, sizeof(key.dst));
    key.src_port = packet.key.dst_port;
    key.dst_port = packet.key.src_port;
    key.proto = packet.key.proto;
    if (kind != OPENING && kind != DATAGRAM)
        note_milestone(&port, &key, &packet, kind);
    note_received(&port, &key, kind, packet.fin);
    return PASS;
}

/* On the hold device's egress. Whatever the host itself sends there must not reach the agent,
 * which would release it as the guest's. */
SEC("tc")
int xf_to_agent(struct __sk_buff *skb)
{
    return skb->mark == MARK_HELD ? PASS : DROP;
}

/* On the hold device's ingress. The packet re-enters at the port, ahead of the host's own filters.
 */
SEC("tc")
int xf_from_agent(struct __sk_buff *skb)
{
    __u32 ifindex = skb->ifindex, *port = bpf_map_lookup_elem(&release_ports, &ifindex);

    if (!port)
        return DROP;
    skb->mark = MARK_RELEASED;
    return bpf_redirect(*port, BPF_F_INGRESS);
}
