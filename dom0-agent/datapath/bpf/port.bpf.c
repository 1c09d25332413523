/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The programs on a guest's ports and on their hold devices. */
#include "histogram.h"
#include "judge.h"
#include "scrub.h"
#include "usual.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

/* A guest cannot set skb->mark, so it cannot forge these. */
#define MARK_HELD 0x78664801
#define MARK_RELEASED 0x78664802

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
        port->counters->throttled += (__s64)(control->queued - control->served) < ROOM_FOR_ATTACKED;
        if (control->flags & XF_OBSERVE && (kind == OPENING || kind == DATAGRAM))
            journal(control, port->counters, &packet->key, 0);
        return SHED;
    }
    __sync_fetch_and_add(&control->queued, 1);
    if (!control->held_since_ns)
        control->held_since_ns = bpf_ktime_get_ns();
    skb->mark = MARK_HELD;
    if (!(control->flags & XF_OBSERVE)) {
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

/* What is held counts too, as a flood may come faster than the agent lets it out. */
static __always_inline void count_sent(const struct port *port, const struct packet *packet,
                                       int action)
{
    const struct xf_key *key = &packet->key;

    if (action == PASS || !fit(ATTACKED, key, ip_bytes(port->skb, packet)))
        xf_count_sent(port->skb, DST_HALVES(key), key->proto << 16 | key->dst_port,
                      packets_of(port->skb, packet));
}

/* Nearly every packet does, and so leaves `decide` out. */
static __always_inline bool passes_at_once(const struct port *port, const struct packet *packet,
                                           enum kind kind)
{
    const struct xf_shortcut *shortcut;

    if ((kind != STREAM && kind != DATAGRAM) || packet->fin || packet->fragmented)
        return false;
    if (kind == STREAM && !port->control->has_deny)
        return true;
    shortcut = use_shortcut(shortcut_slot_of(port->control, &packet->key), &packet->key);
    if (!shortcut)
        return false;
    port->counters->cache_hits++;
    if (shortcut->is_unasked)
        count_sent(port, packet, PASS);
    return true;
}

static __noinline int decide(const struct port *port, const struct packet *packet, enum kind kind,
                             bool released)
{
    bool unasked = false;
    int action;

    if (!released && (kind == RESET || (kind == STREAM && packet->fin))) {
        note_milestone(port, packet, kind);
        if (packet->aborts)
            xf_count_heard(DST_HALVES(&packet->key), IPPROTO_TCP, 1);
    }
    if (kind == LATER_FRAGMENT)
        action = judge_later_fragment(port, packet, released);
    else
        action = judge(port, packet, kind, released, &unasked);
    if (unasked && !released && action != DROP)
        count_sent(port, packet, action);
    if (action == HOLD)
        action = hold(port, packet, kind);
    if (packet->fragmented && kind != LATER_FRAGMENT)
        remember_first_fragment(packet, action);
    return action;
}

SEC("tc")
int xf_from_guest(struct __sk_buff *skb)
{
    struct port port = {only_entry(&xf_control), only_entry(&xf_counters), skb};
    bool released = skb->mark == MARK_RELEASED;
    struct packet packet;
    enum kind kind;
    int action = PASS;

    if (!port.control || !port.counters)
        return PASS;
    if (released)
        skb->mark = 0;
    else
        port.counters->packets++;

    kind = parse(skb, &packet);
    if (released || !passes_at_once(&port, &packet, kind)) {
        kind = blur(skb, &packet, kind);
        action = decide(&port, &packet, kind, released);
    }
    if (action == HOLD)
        return action;
    if (action == PASS && kind != NOT_IP && kind != MALFORMED) {
        if (port.control->fields)
            survey(skb, port.control, &packet, kind);
        if (port.control->flags & XF_SCRUB)
            scrub(skb, port.control->flags, &packet, kind);
    }
    if (action == PASS || port.control->flags & XF_OBSERVE) {
        port.counters->passed++;
        if (action == DROP)
            port.counters->would_drop++;
        return PASS;
    }
    port.counters->dropped += action == DROP;
    return DROP;
}

/* Only watches: nothing on its way to the guest is ever dropped. */
SEC("tc")
int xf_to_guest(struct __sk_buff *skb)
{
    struct packet packet;
    enum kind kind = parse(skb, &packet);
    struct port port;

    if (kind != OPENING && kind != SYN_ACK && kind != RESET && kind != DATAGRAM && !packet.fin)
        return PASS;
    port = (struct port){only_entry(&xf_control), only_entry(&xf_counters), skb};
    if (!port.control || !port.counters)
        return PASS;
    reverse(&packet.key);
    if (kind != OPENING && kind != DATAGRAM)
        note_milestone(&port, &packet, kind);
    note_received(&port, &packet.key, kind, packet.fin);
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
