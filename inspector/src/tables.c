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
    return proto == XF_ICMP ? w->symbol[XF_PING_SLOTS] != 0 : !xf_is_rare(proto);
}

struct table {
    uint64_t slots, slot_size;
    uint32_t mask;
};

static struct table table_for(struct xf_walk *w, uint8_t proto, uint64_t net)
{
    uint64_t table;

    if (proto == XF_ICMP)
        return (struct table){w->symbol[XF_PING_SLOTS], 8, PING_SLOTS - 1};
    table =
        xf_has(w, XF_NET_UDP_TABLE) ? xf_get64(w, net, XF_NET_UDP_TABLE) : w->symbol[XF_UDP_TABLE];
    return (struct table){xf_get64(w, table, XF_UDP_TABLE_SLOTS), w->field[XF_UDP_SLOT_SIZE],
                          xf_get32(w, table, XF_UDP_TABLE_MASK)};
}

void xf_each_datagram_socket(struct xf_walk *w, const struct xf_flow *flow,
                             void (*visit)(struct xf_walk *w, uint64_t sock,
                                           enum xf_socket_kind kind, void *context),
                             void *context)
{
    enum xf_socket_kind kind = xf_kind_for(flow->proto);
    struct xf_list nets = xf_namespaces(w);

    if (kind != XF_SOCKET_UDP && (kind != XF_SOCKET_PING || !w->symbol[XF_PING_SLOTS]))
        return;
    for (uint64_t net; (net = xf_next(w, &nets));) {
        struct table table = table_for(w, flow->proto, net);
        uint64_t slot = (flow->tuple.src_port + xf_hash_mix(w, net)) & table.mask;

        if (xf_has(w, XF_NET_HASH_MIX)) {
            visit_chain(w, xf_load64(w, table.slots + slot * table.slot_size), kind, visit,
                        context);
            continue;
        }
        /* Such a kernel has one table for all namespaces. */
        for (slot = 0; slot <= table.mask && xf_step(w); slot++)
            visit_chain(w, xf_load64(w, table.slots + slot * table.slot_size), kind, visit,
                        context);
        return;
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
