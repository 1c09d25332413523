/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Finds a packet's socket. The guest's sk_buff holds a reference to it, even once it is closed. */
#pragma once

#include "../parse.h"
#include "queues.h"

#define AF_INET 2
#define AF_INET6 10
#define AF_PACKET 17
#define SOCK_RAW 3
#define TCP_TIME_WAIT 6
#define TCP_NEW_SYN_RECV 12

static __always_inline void begin_probe(const struct packet *packet)
{
    struct scratch *s = only_entry(&scratch);

    if (!s)
        return;
    s->stage = UNTRIED;
    s->sampled_fields = 0;
    s->proto = packet->key.proto;
    s->src_port = packet->key.src_port;
    s->header_bytes = packet->transport_offset + (packet->key.src_port ? 4 : 0);
}

/* A tunnel's packet keeps the socket of the one inside it. A closed socket has given up its port.
 */
static __always_inline bool could_send(const struct walk *w, __u64 sock)
{
    /* MPTCP's number was chosen so that its low byte is TCP's. */
    __u32 proto = GET(w, 8, sock, XF_SOCK_PROTOCOL), port = GET(w, 16, sock, XF_SOCK_SRC_PORT);

    return (proto == IPPROTO_ICMPV6 ? IPPROTO_ICMP : proto) == w->scratch->proto &&
           (!port || !w->scratch->src_port || port == w->scratch->src_port);
}

/* The kernel also makes TCP sockets in a user's name, for MPTCP and SMC. */
static __always_inline bool is_kernels(const struct walk *w, __u64 sock)
{
    __u32 bit = FIELD(w, XF_SOCK_KERNEL_BIT);

    return LOAD(w, 8, sock + bit / 8) >> bit % 8 & 1 &&
           (w->scratch->proto != IPPROTO_TCP || !w->scratch->finding.uid);
}

static __always_inline __u64 cgroup_of_socket(const struct walk *w, __u64 sock)
{
    __u64 cgroup = HAS(w, XF_SOCK_CGROUP) ? GET(w, 64, sock, XF_SOCK_CGROUP) : 0;

    /* Before Linux 5.15 the word has two flag bits, and holds class ids instead if the first is
     * set. */
    return cgroup & 1 ? 0 : cgroup & ~3ULL;
}

/* Returns whether the packet has a socket of a program's. */
__noinline int xf_read_socket(void)
{
    struct xf_finding *finding;
    __u32 family, state;
    struct walk w;
    __u64 sock;

    if (!resume(&w))
        return false;
    refill(&w);
    finding = &w.scratch->finding;
    sock = PROBE_GET(&w, 64, w.scratch->skb, XF_SKB_SOCK);
    family = GET(&w, 16, sock, XF_SOCK_FAMILY);
    state = GET(&w, 8, sock, XF_SOCK_STATE);
    /* These two states have only the start of a socket. */
    if ((family != AF_INET && family != AF_INET6 && family != AF_PACKET) ||
        state == TCP_TIME_WAIT || state == TCP_NEW_SYN_RECV)
        return false;
    *finding = (struct xf_finding){.sock = sock};
    finding->uid = GET(&w, 32, sock, XF_SOCK_UID);
    finding->is_raw = family == AF_PACKET || GET(&w, 16, sock, XF_SOCK_TYPE) == SOCK_RAW;
    if (is_kernels(&w, sock) || (!finding->is_raw && !could_send(&w, sock)))
        return false;
    w.scratch->socket = GET(&w, 64, sock, XF_SOCK_SOCKET);
    if (w.scratch->socket)
        finding->inode = PROBE_GET(&w, 32, w.scratch->socket, XF_SOCKET_INODE);
    return !w.scratch->has_failed;
}

/* The socket as a flow's entry has it: its inode, XF_CLOSED_SOCKET or XF_NO_SOCKET. */
__noinline __u32 xf_probe_socket(struct __sk_buff *skb)
{
    struct walk w;

    if (!resume(&w))
        return XF_NO_SOCKET;
    if (w.scratch->stage == UNTRIED) {
        w.scratch->stage = MISSED;
        if (enter_guest(&w) &&
            (is_in_a_queue(&w, skb) || (xf_list_queues() && is_in_a_queue(&w, skb))) &&
            xf_read_socket())
            w.scratch->stage = HAS_SOCKET;
    }
    if (w.scratch->stage == MISSED)
        return XF_NO_SOCKET;
    return w.scratch->finding.inode ?: XF_CLOSED_SOCKET;
}
