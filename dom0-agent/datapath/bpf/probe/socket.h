/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Finds a packet's socket. The guest's sk_buff holds a reference to it, even once it is closed. */
#pragma once

#include "queues.h"

#define AF_INET 2
#define AF_INET6 10
#define AF_PACKET 17
#define SOCK_RAW 3
#define TCP_TIME_WAIT 6
#define TCP_NEW_SYN_RECV 12

/* A tunnel's packet keeps the socket of the one inside it. In any other, these two offsets are
 * equal. The socket's port would tell nothing, as a program can change that after sending. */
static __always_inline bool is_tunnelled(const struct walk *w, __u64 skb)
{
    return PROBE_GET(w, 16, skb, XF_SKB_INNER_NETWORK) !=
           PROBE_GET(w, 16, skb, XF_SKB_INNER_TRANSPORT);
}

static __always_inline bool has_its_protocol(const struct walk *w, __u64 sock)
{
    /* MPTCP's number was chosen so that its low byte is TCP's. */
    __u32 proto = GET(w, 8, sock, XF_SOCK_PROTOCOL);

    return (proto == IPPROTO_ICMPV6 ? IPPROTO_ICMP : proto) == w->scratch->packet.key.proto;
}

/* The kernel also makes TCP sockets in a user's name, for MPTCP and SMC. */
static __always_inline bool is_kernels(const struct walk *w, __u64 sock)
{
    __u32 bit = FIELD(w, XF_SOCK_KERNEL_BIT);

    return LOAD(w, 8, sock + bit / 8) >> bit % 8 & 1 &&
           (w->scratch->packet.key.proto != IPPROTO_TCP || !w->scratch->finding.uid);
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
    if (is_kernels(&w, sock) || is_tunnelled(&w, w.scratch->skb) ||
        (!finding->is_raw && !has_its_protocol(&w, sock)))
        return false;
    /* Only listen() sets the limit, and a connection inherits its listener's. */
    if (!finding->is_raw && w.scratch->packet.key.proto == IPPROTO_TCP)
        finding->is_accepted = GET(&w, 32, sock, XF_SOCK_BACKLOG_LIMIT) != 0;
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
            (xf_is_in_a_queue(skb) || (xf_list_queues() && xf_is_in_a_queue(skb))) &&
            xf_read_socket())
            w.scratch->stage = HAS_SOCKET;
    }
    if (w.scratch->stage == MISSED)
        return XF_NO_SOCKET;
    return w.scratch->finding.inode ?: XF_CLOSED_SOCKET;
}
