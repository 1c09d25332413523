/* SPDX-License-Identifier: MIT */
/* Looks a flow up in the guest's connection tracker. Its hash function has changed often and takes
 * a long key, so the table is searched whole. */
#include "network.h"

/* Elf64_Sym */
#define SYMBOL_SIZE 24
#define SYMBOL_VALUE 8

static bool text_is(struct xf_walk *w, uint64_t virt, const char *wanted)
{
    char text[32];
    uint32_t i = 0;

    xf_read_text(w, virt, text, sizeof(text));
    while (text[i] && text[i] == wanted[i])
        i++;
    return text[i] == wanted[i];
}

static void read_module_symbols(struct xf_walk *w, uint64_t module, struct xf_memo *memo)
{
    uint64_t kallsyms = xf_get64(w, module, XF_MODULE_KALLSYMS);
    uint64_t symbol = xf_get64(w, kallsyms, XF_KALLSYMS_SYMBOLS);
    uint64_t strings = xf_get64(w, kallsyms, XF_KALLSYMS_STRINGS);

    for (uint32_t left = xf_get32(w, kallsyms, XF_KALLSYMS_COUNT); left && xf_step(w); left--) {
        uint64_t name = strings + xf_load32(w, symbol);

        if (text_is(w, name, "nf_conntrack_hash"))
            memo->conntrack_slots = xf_load64(w, symbol + SYMBOL_VALUE);
        else if (text_is(w, name, "nf_conntrack_htable_size"))
            memo->conntrack_slot_count = xf_load64(w, symbol + SYMBOL_VALUE);
        symbol += SYMBOL_SIZE;
    }
}

/* The tracker is usually a module. It is looked for again whenever another module has been loaded.
 */
static void locate_tracker(struct xf_walk *w, struct xf_memo *memo)
{
    struct xf_list modules = xf_list(w, w->symbol[XF_MODULES], XF_MODULE_LIST, XF_FORWARDS);
    uint64_t newest = w->symbol[XF_MODULES] ? xf_next(w, &modules) : 0;

    if (newest && newest == memo->newest_module)
        return;
    memo->newest_module = newest;
    memo->conntrack_slots = w->symbol[XF_CONNTRACK_SLOTS];
    memo->conntrack_slot_count = w->symbol[XF_CONNTRACK_SLOT_COUNT];
    memo->has_conntrack_module = false;
    for (uint64_t module = newest; module && !memo->conntrack_slots;
         module = xf_next(w, &modules)) {
        if (text_is(w, xf_at(w, module, XF_MODULE_NAME), "nf_conntrack")) {
            memo->has_conntrack_module = true;
            read_module_symbols(w, module, memo);
        }
    }
}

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
    struct xf_memo *memo = w->guest->memo;
    struct xf_tuple outside = lookup->inside.tuple;

    lookup->evades_tracker = !xf_has(w, XF_CONNECTION_NET);
    if (lookup->evades_tracker || w->status != XF_OK)
        return false;
    locate_tracker(w, memo);
    if (memo->conntrack_slots && memo->conntrack_slot_count)
        xf_each_chain(w, xf_load64(w, memo->conntrack_slots),
                      xf_load32(w, memo->conntrack_slot_count), search_chain, lookup);
    else
        lookup->evades_tracker = memo->has_conntrack_module;
    /* The module may have been unloaded. */
    if (w->status != XF_OK)
        memo->newest_module = 0;
    return !xf_same_tuple(&lookup->inside.tuple, &outside);
}
