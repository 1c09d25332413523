/* SPDX-License-Identifier: MIT */
/* Finds UDP, ping, raw and packet sockets in the guest's tables, none of which has a secret. */
#include "modules.h"
#include "socket.h"

#define PING_SLOTS 64
#define RAW_SLOTS 256

static void visit_chain(struct xf_walk *w, uint64_t node, enum xf_socket_kind kind,
                        void (*visit)(struct xf_walk *w, uint64_t sock, enum xf_socket_kind kind,
                                      void *context),
                        void *context)
{
    for (; xf_chain_goes_on(w, node); node = xf_load64(w, node))
        visit(w, node - w->field[XF_SOCK_NODE], kind, context);
}

bool xf_can_search_tables(const struct xf_walk *w, uint8_t proto)
{
    if (proto != XF_UDP && proto != XF_ICMP)
        return !xf_is_rare(proto);
    return xf_has(w, XF_NET_HASH_MIX) && (proto == XF_UDP || w->symbol[XF_PING_SLOTS]);
}

void xf_each_datagram_socket(struct xf_walk *w, const struct xf_flow *flow,
                             void (*visit)(struct xf_walk *w, uint64_t sock,
                                           enum xf_socket_kind kind, void *context),
                             void *context)
{
    struct xf_list nets = xf_namespaces(w);

    for (uint64_t net; xf_can_search_tables(w, flow->proto) && (net = xf_next(w, &nets));) {
        uint32_t hash = flow->tuple.src_port + xf_hash_mix(w, net);

        if (flow->proto == XF_UDP) {
            uint64_t table = xf_has(w, XF_NET_UDP_TABLE) ? xf_get64(w, net, XF_NET_UDP_TABLE)
                                                         : w->symbol[XF_UDP_TABLE];
            uint64_t slot = hash & xf_get32(w, table, XF_UDP_TABLE_MASK);
            uint64_t head =
                xf_get64(w, table, XF_UDP_TABLE_SLOTS) + slot * w->field[XF_UDP_SLOT_SIZE];

            visit_chain(w, xf_load64(w, head), XF_SOCKET_UDP, visit, context);
        } else if (flow->proto == XF_ICMP) {
            visit_chain(w, xf_load64(w, w->symbol[XF_PING_SLOTS] + hash % PING_SLOTS * 8),
                        XF_SOCKET_PING, visit, context);
        }
    }
}

static void consider(struct xf_walk *w, uint64_t sock, enum xf_socket_kind kind, void *lookup)
{
    xf_consider(w, lookup, sock, kind, 0);
}

void xf_search_datagram_tables(struct xf_walk *w, struct xf_lookup *lookup)
{
    xf_each_datagram_socket(w, &lookup->inside, consider, lookup);
}

static bool search_raw_chain(struct xf_walk *w, uint64_t node, uint64_t slot, void *lookup)
{
    (void)slot;
    visit_chain(w, node, XF_SOCKET_RAW, consider, lookup);
    return false;
}

void xf_search_raw_tables(struct xf_walk *w, struct xf_lookup *lookup)
{
    uint64_t raw6_slots = w->symbol[XF_RAW6_SLOTS] ?: xf_module_symbols(w)->raw6_slots;
    struct xf_list nets = xf_namespaces(w);

    xf_each_chain(w, w->symbol[XF_RAW4_SLOTS], RAW_SLOTS, search_raw_chain, lookup);
    if (raw6_slots)
        xf_each_chain(w, raw6_slots, RAW_SLOTS, search_raw_chain, lookup);
    for (uint64_t net; (net = xf_next(w, &nets));)
        visit_chain(w, xf_get64(w, net, XF_NET_PACKET_SOCKETS), XF_SOCKET_PACKET, consider, lookup);
}
