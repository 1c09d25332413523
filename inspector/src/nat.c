/* SPDX-License-Identifier: MIT */
/* Looks a flow up in the guest's connection tracker. Its hash function has changed often and takes
 * a long key, so the table is searched whole. */
#include "modules.h"
#include "network.h"

static struct xf_tuple read_tuple(struct xf_walk *w, uint64_t entry, bool is_ipv4)
{
    return (struct xf_tuple){
        .src = xf_get_address(w, entry, XF_TUPLE_SRC, is_ipv4),
        .dst = xf_get_address(w, entry, XF_TUPLE_DST, is_ipv4),
        .src_port = __builtin_bswap16(xf_get16(w, entry, XF_TUPLE_SRC_PORT)),
        .dst_port = __builtin_bswap16(xf_get16(w, entry, XF_TUPLE_DST_PORT)),
    };
}

/* A connection has two entries, side by side. One is the tuple of what the peer sends, which is the
 * flow on the wire reversed; the other is then the tuple of what the socket sends. */
static bool search_chain(struct xf_walk *w, uint64_t entry, uint64_t slot, void *context)
{
    struct xf_lookup *lookup = context;
    struct xf_flow *flow = &lookup->inside;
    bool is_ipv4 = xf_is_ipv4(&flow->tuple.dst), is_icmp = flow->proto == XF_ICMP;
    /* An ICMP tuple has the identifier as its source port, and type and code as the other. */
    struct xf_tuple wanted = {flow->tuple.dst, flow->tuple.src,
                              is_icmp ? flow->tuple.src_port : flow->tuple.dst_port,
                              flow->tuple.src_port};

    lookup->evades_tracker = true;
    for (; xf_chain_goes_on(w, entry); entry = xf_load64(w, entry)) {
        uint64_t size = w->field[XF_TUPLE_SIZE], first;
        struct xf_tuple tuple, inside;

        if (xf_get16(w, entry, XF_TUPLE_SRC_PORT) != __builtin_bswap16(wanted.src_port) ||
            xf_get16(w, entry, XF_TUPLE_FAMILY) != (is_ipv4 ? XF_AF_INET : XF_AF_INET6) ||
            xf_get8(w, entry, XF_TUPLE_PROTO) != (is_icmp && !is_ipv4 ? XF_ICMPV6 : flow->proto))
            continue;
        first = xf_get8(w, entry, XF_TUPLE_DIRECTION) ? entry - size : entry;
        /* The table serves all namespaces, and any user can make one and put entries in. */
        if (xf_get64(w, first - w->field[XF_CONNECTION_TUPLES], XF_CONNECTION_NET) !=
            w->symbol[XF_INIT_NET])
            continue;
        /* Read first, so that the match below also shows that the entry was not reused meanwhile.
         */
        inside = read_tuple(w, first == entry ? entry + size : first, is_ipv4);
        tuple = read_tuple(w, entry, is_ipv4);
        if (is_icmp) {
            tuple.dst_port = wanted.dst_port;
            inside.dst_port = flow->tuple.dst_port;
        }
        if (xf_same_tuple(&tuple, &wanted)) {
            flow->tuple = inside;
            lookup->evades_tracker = false;
            return true;
        }
    }
    if (entry >> 1 != slot)
        xf_tear(w);
    return false;
}

bool xf_undo_nat(struct xf_walk *w, struct xf_lookup *lookup)
{
    const struct xf_module_symbols *tracker;
    struct xf_tuple outside = lookup->inside.tuple;

    lookup->evades_tracker = !xf_has(w, XF_CONNECTION_NET);
    if (lookup->evades_tracker || w->status != XF_OK)
        return false;
    tracker = xf_module_symbols(w);
    if (tracker->conntrack_slots && tracker->conntrack_slot_count)
        xf_each_chain(w, xf_load64(w, tracker->conntrack_slots),
                      xf_load32(w, tracker->conntrack_slot_count), search_chain, lookup);
    else
        lookup->evades_tracker = tracker->has_conntrack_module;
    if (w->status != XF_OK)
        xf_forget_modules(w);
    return !xf_same_tuple(&lookup->inside.tuple, &outside);
}
