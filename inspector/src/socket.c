/* SPDX-License-Identifier: MIT */
/* Whether a socket could have sent a flow. */
#include "process.h"
#include "socket.h"

#define SOCK_STREAM 1
#define SOCK_DGRAM 2
#define SOCK_RAW 3
#define IPPROTO_RAW 255
#define IPPROTO_MPTCP 262
/* RHEL 8 has one byte for the protocol, and keeps this there instead. */
#define NARROW_MPTCP 66
#define ETH_P_ALL 0x0003
#define ETH_P_IP 0x0800
#define ETH_P_IPV6 0x86dd

static bool is_mptcp(struct xf_walk *w, uint64_t sock)
{
    if (xf_has(w, XF_SOCK_WIDE_PROTOCOL))
        return xf_get16(w, sock, XF_SOCK_WIDE_PROTOCOL) == IPPROTO_MPTCP;
    return xf_get8(w, sock, XF_SOCK_PROTOCOL) == NARROW_MPTCP &&
           xf_get16(w, sock, XF_SOCK_TYPE) == SOCK_STREAM;
}

enum xf_socket_kind xf_kind_of(struct xf_walk *w, uint64_t sock)
{
    uint16_t family = xf_get16(w, sock, XF_SOCK_FAMILY), type, protocol;

    if (family == XF_AF_PACKET)
        return XF_SOCKET_PACKET;
    if (family != XF_AF_INET && family != XF_AF_INET6)
        return XF_SOCKET_OTHER;
    type = xf_get16(w, sock, XF_SOCK_TYPE);
    protocol = xf_get8(w, sock, XF_SOCK_PROTOCOL);
    if (type == SOCK_RAW)
        return XF_SOCKET_RAW;
    if (type == SOCK_STREAM && (protocol == XF_TCP || is_mptcp(w, sock)))
        return XF_SOCKET_TCP;
    if (type == SOCK_DGRAM && protocol == XF_UDP)
        return XF_SOCKET_UDP;
    if (type == SOCK_DGRAM && (protocol == XF_ICMP || protocol == XF_ICMPV6))
        return XF_SOCKET_PING;
    return xf_is_rare(protocol) ? XF_SOCKET_RARE : XF_SOCKET_OTHER;
}

uint64_t xf_wire_socket(struct xf_walk *w, uint64_t sock)
{
    uint64_t first = 0;

    if (xf_has(w, XF_MPTCP_FIRST) && is_mptcp(w, sock))
        first = xf_get64(w, sock, XF_MPTCP_FIRST);
    return first ? first : sock;
}

struct xf_tuple xf_tuple_of(struct xf_walk *w, uint64_t sock, enum xf_socket_kind kind)
{
    bool is_ipv4 = xf_get16(w, sock, XF_SOCK_FAMILY) == XF_AF_INET;
    struct xf_tuple tuple = {0};

    if (kind == XF_SOCKET_PACKET) {
        if (xf_has(w, XF_PACKET_ETHERTYPE))
            tuple.src_port = __builtin_bswap16(xf_get16(w, sock, XF_PACKET_ETHERTYPE));
        return tuple;
    }
    tuple.src = xf_get_address(w, sock, is_ipv4 ? XF_SOCK_SRC4 : XF_SOCK_SRC6, is_ipv4);
    tuple.dst = xf_get_address(w, sock, is_ipv4 ? XF_SOCK_DST4 : XF_SOCK_DST6, is_ipv4);
    tuple.src_port = xf_get16(w, sock, XF_SOCK_SRC_PORT);
    tuple.dst_port = __builtin_bswap16(xf_get16(w, sock, XF_SOCK_DST_PORT));
    return tuple;
}

/* Any user can give the guest's address to a namespace of their own, but cannot send from there. */
static bool is_decoy(struct xf_walk *w, const struct xf_flow *flow, uint64_t sock)
{
    uint64_t first = w->symbol[XF_INIT_NET];

    return xf_get64(w, sock, XF_SOCK_NET) != first &&
           xf_net_has_address(w, first, &flow->tuple.src);
}

static bool owns_source(struct xf_walk *w, const struct xf_flow *flow, uint64_t sock)
{
    uint64_t net = xf_get64(w, sock, XF_SOCK_NET);

    /* Before DHCP has given it an address, a guest sends from none. */
    if (xf_is_any(&flow->tuple.src))
        return net == w->symbol[XF_INIT_NET];
    return xf_net_has_address(w, net, &flow->tuple.src);
}

static bool fits_tcp(struct xf_walk *w, const struct xf_flow *flow, uint64_t sock)
{
    uint8_t state = xf_get8(w, sock, XF_SOCK_STATE);

    if (state == XF_TCP_LISTEN || state == XF_TCP_CLOSE)
        return false;
    if (!(flow->flags & XF_FLOW_SYN))
        return true;
    /* The sequence number tells the socket that sent this SYN from a later one with its tuple. */
    return state != XF_TCP_TIME_WAIT && state != XF_TCP_NEW_SYN_RECV &&
           xf_get32(w, sock, XF_TCP_UNACKED) - flow->seq <= 1;
}

static bool fits_binding(struct xf_walk *w, const struct xf_flow *flow, uint64_t sock,
                         const struct xf_address *bound)
{
    if (!xf_is_any(bound))
        return xf_same_address(bound, &flow->tuple.src);
    if (xf_is_ipv4(bound) != xf_is_ipv4(&flow->tuple.src) &&
        (xf_is_ipv4(bound) || xf_get_bit(w, sock, XF_SOCK_V6ONLY_BIT, 0)))
        return false;
    /* Otherwise a forwarded packet, or another namespace's, would fit by its port alone. */
    return owns_source(w, flow, sock);
}

enum xf_socket_kind xf_kind_for(uint8_t proto)
{
    return proto == XF_TCP    ? XF_SOCKET_TCP
           : proto == XF_UDP  ? XF_SOCKET_UDP
           : proto == XF_ICMP ? XF_SOCKET_PING
                              : XF_SOCKET_RARE;
}

static bool fits_port(struct xf_walk *w, const struct xf_flow *flow, uint64_t sock)
{
    return flow->proto == XF_L2TP ||
           (flow->tuple.src_port && xf_get16(w, sock, XF_SOCK_SRC_PORT) == flow->tuple.src_port);
}

enum xf_closeness xf_closeness(struct xf_walk *w, const struct xf_flow *flow, uint64_t sock,
                               enum xf_socket_kind kind)
{
    struct xf_tuple tuple;

    if (kind != xf_kind_for(flow->proto) || flow->flags & XF_FLOW_ONLY_RAW ||
        !fits_port(w, flow, sock) ||
        (kind == XF_SOCKET_RARE && xf_get8(w, sock, XF_SOCK_PROTOCOL) != flow->proto))
        return XF_UNRELATED;
    if (is_decoy(w, flow, sock))
        return XF_UNRELATED;
    tuple = xf_tuple_of(w, sock, kind);
    if (kind == XF_SOCKET_TCP)
        return xf_same_tuple(&tuple, &flow->tuple) && fits_tcp(w, flow, sock) ? XF_CONNECTED
                                                                              : XF_UNRELATED;
    if (xf_same_tuple(&tuple, &flow->tuple))
        return XF_CONNECTED;
    /* Even a connected datagram socket can send elsewhere. */
    if (fits_binding(w, flow, sock, &tuple.src))
        return XF_BOUND;
    return owns_source(w, flow, sock) ? XF_SAME_PORT : XF_UNRELATED;
}

/* Returns whether a raw or packet socket is a candidate at all. */
static bool fits_raw(struct xf_walk *w, const struct xf_flow *flow, struct xf_fit *fit,
                     enum xf_socket_kind kind)
{
    bool is_ipv4 = xf_is_ipv4(&flow->tuple.dst);
    struct xf_tuple bound = xf_tuple_of(w, fit->sock, kind);
    uint16_t wanted = bound.src_port,
             proto = flow->proto == XF_ICMP && !is_ipv4 ? XF_ICMPV6 : flow->proto;

    if (xf_get64(w, fit->sock, XF_SOCK_NET) != w->symbol[XF_INIT_NET] &&
        (is_decoy(w, flow, fit->sock) || !owns_source(w, flow, fit->sock)))
        return false;
    fit->role = XF_ROLE_SENDER;
    if (kind == XF_SOCKET_PACKET) {
        if (wanted && wanted != ETH_P_ALL && wanted != (is_ipv4 ? ETH_P_IP : ETH_P_IPV6))
            return false;
        if (xf_get64(w, fit->sock, XF_SOCK_FILTER) || !xf_has(w, XF_PACKET_RX_RING) ||
            xf_get64(w, fit->sock, XF_PACKET_RX_RING))
            fit->role = XF_ROLE_LISTENER;
        if (wanted == ETH_P_IP && xf_get16(w, fit->sock, XF_SOCK_TYPE) == SOCK_DGRAM)
            fit->role = XF_ROLE_DHCP_CLIENT;
    } else if (xf_is_ipv4(&bound.src) != is_ipv4) {
        fit->role = XF_ROLE_TELLTALE;
        return wanted == IPPROTO_RAW;
    } else if ((wanted != proto && wanted != IPPROTO_RAW) ||
               !(xf_is_any(&bound.src) || xf_same_address(&bound.src, &flow->tuple.src))) {
        return false;
    }
    /* Other protocols are mostly the kernel's own tunnels, so a socket must ask for one by number.
     */
    if (flow->proto != XF_TCP && flow->proto != XF_UDP && flow->proto != XF_ICMP &&
        (kind == XF_SOCKET_PACKET || wanted != proto))
        fit->role = XF_ROLE_BYSTANDER;
    /* A foreign source is spoofed, unless the guest is a router. */
    if (!owns_source(w, flow, fit->sock) && xf_forwards(w, &flow->tuple.src))
        fit->role = XF_ROLE_BYSTANDER;
    return true;
}

static void note(struct xf_walk *w, struct xf_fits *fits, struct xf_fit fit)
{
    for (uint32_t i = 0; i < fits->count && i < XF_MAX_FITS; i++) {
        if (fits->fit[i].sock != fit.sock)
            continue;
        /* Holders come oldest first, and only pid 1 gives way to a younger one. */
        if (fits->fit[i].holder && xf_pid(w, fits->fit[i].holder) == 1)
            fits->fit[i] = fit;
        return;
    }
    if (fits->count < XF_MAX_FITS)
        fits->fit[fits->count] = fit;
    fits->count++;
}

void xf_consider(struct xf_walk *w, struct xf_lookup *lookup, uint64_t sock,
                 enum xf_socket_kind kind, uint64_t holder)
{
    const struct xf_flow *flow = &lookup->inside;
    struct xf_fit fit = {.sock = sock, .holder = holder};
    enum xf_closeness closeness;

    if (kind == XF_SOCKET_RAW || kind == XF_SOCKET_PACKET) {
        if (xf_may_be_raw(lookup) && fits_raw(w, flow, &fit, kind))
            note(w, &lookup->raw, fit);
        return;
    }
    closeness = xf_closeness(w, flow, sock, kind);
    if (closeness != XF_UNRELATED && kind != XF_SOCKET_TCP)
        note(w, &lookup->rivals, fit);
    if (closeness <= XF_SAME_PORT)
        return;
    if (closeness > lookup->closeness) {
        lookup->closeness = closeness;
        lookup->ordinary.count = 0;
    }
    if (closeness == lookup->closeness)
        note(w, &lookup->ordinary, fit);
}
