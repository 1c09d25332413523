/* SPDX-License-Identifier: MIT */
/* Finds a TCP socket in the guest's table of connections.
 *
 * The hash function differs between kernels, so each known one is tried. One is trusted once it has
 * given the very hash that a live socket carries; until then a miss means searching the whole
 * table. */
#include "socket.h"

enum formula {
    ALL_MIXED = 1,
    /* From Linux 6.15 the local port is added afterwards. */
    PORT_ADDED,
    /* Later kernels mix in all of both IPv6 addresses. */
    WHOLE_ADDRESSES,
};

/* Bob Jenkins's lookup3, which is in the public domain. */
struct lookup3 {
    uint32_t v[3];
};

static uint32_t rotate(uint32_t value, unsigned bits)
{
    return value << bits | value >> (32 - bits);
}

static struct lookup3 seeded(uint32_t seed)
{
    return (struct lookup3){{seed, seed, seed}};
}

static struct lookup3 absorb(struct lookup3 s, uint32_t a, uint32_t b, uint32_t c)
{
    return (struct lookup3){{s.v[0] + a, s.v[1] + b, s.v[2] + c}};
}

static struct lookup3 mix(struct lookup3 s)
{
    static const uint8_t bits[] = {4, 6, 8, 16, 19, 4};

    for (unsigned i = 0; i < sizeof(bits); i++) {
        uint32_t *other = &s.v[(i + 2) % 3];

        s.v[i % 3] = (s.v[i % 3] - *other) ^ rotate(*other, bits[i]);
        *other += s.v[(i + 1) % 3];
    }
    return s;
}

static uint32_t final(struct lookup3 s)
{
    static const uint8_t bits[] = {14, 11, 25, 16, 4, 14, 24};

    for (unsigned i = 0; i < sizeof(bits); i++) {
        uint32_t other = s.v[(i + 1) % 3];

        s.v[(i + 2) % 3] = (s.v[(i + 2) % 3] ^ other) - rotate(other, bits[i]);
    }
    return s.v[2];
}

static struct lookup3 seeded_for(uint32_t words, uint32_t secret)
{
    return seeded(0xdeadbeef + 4 * words + secret);
}

static uint32_t secret(struct xf_walk *w, enum xf_symbol symbol)
{
    return w->symbol[symbol] ? xf_load32(w, w->symbol[symbol]) : 0;
}

static uint32_t hash(struct xf_walk *w, enum formula formula, const struct xf_tuple *tuple,
                     uint32_t net_mix)
{
    const uint32_t *src = tuple->src.word, *dst = tuple->dst.word;
    uint32_t ports = __builtin_bswap16(tuple->dst_port), added = tuple->src_port, peer = dst[3];
    bool is_ipv4 = xf_is_ipv4(&tuple->dst);
    struct lookup3 s;

    if (formula == WHOLE_ADDRESSES) {
        s = mix(
            absorb(seeded(secret(w, XF_TCP6_ADDRESS_SECRET)), src[0] ^ net_mix, src[1], src[2]));
        s = mix(absorb(s, src[3], dst[0], dst[1]));
        return added + final(absorb(s, dst[2], dst[3], ports));
    }
    if (formula == ALL_MIXED) {
        ports |= added << 16;
        added = 0;
    }
    if (!is_ipv4) {
        s = mix(absorb(seeded_for(4, secret(w, XF_TCP6_ADDRESS_SECRET)), dst[0], dst[1], dst[2]));
        peer = final(absorb(s, dst[3], 0, 0));
    }
    s = seeded_for(3, secret(w, is_ipv4 ? XF_TCP4_SECRET : XF_TCP6_SECRET) + net_mix);
    return added + final(absorb(s, src[3], peer, ports));
}

static bool search_chain(struct xf_walk *w, uint64_t node, uint64_t slot, void *context)
{
    struct xf_lookup *lookup = context;

    for (; xf_chain_goes_on(w, node); node = xf_load64(w, node)) {
        xf_consider(w, lookup, node - w->field[XF_SOCK_NODE], XF_SOCKET_TCP, 0);
        if (lookup->ordinary.count)
            return true;
    }
    /* A chain ends in its slot's number. Any other means that a socket moved, and took us with it.
     */
    if (node >> 1 != slot)
        xf_tear(w);
    return false;
}

static uint64_t table_of(struct xf_walk *w, uint64_t net)
{
    return xf_has(w, XF_NET_TCP_HASHINFO) ? xf_get64(w, net, XF_NET_TCP_HASHINFO)
                                          : w->symbol[XF_TCP_HASHINFO];
}

static bool search_by_hash(struct xf_walk *w, struct xf_lookup *lookup, uint64_t net,
                           uint32_t *trusted)
{
    enum formula last = xf_is_ipv4(&lookup->inside.tuple.dst) ? PORT_ADDED : WHOLE_ADDRESSES;
    uint64_t table = table_of(w, net);
    uint64_t slots = xf_get64(w, table, XF_HASHINFO_SLOTS);
    uint32_t mask = xf_get32(w, table, XF_HASHINFO_MASK), net_mix = xf_hash_mix(w, net);

    for (enum formula formula = ALL_MIXED; formula <= last; formula++) {
        uint32_t value, slot;

        if (*trusted && *trusted != formula)
            continue;
        value = hash(w, formula, &lookup->inside.tuple, net_mix);
        slot = value & mask;
        if (search_chain(w, xf_load64(w, slots + slot * 8ULL), slot, lookup)) {
            if (xf_get32(w, lookup->ordinary.fit[0].sock, XF_SOCK_HASH) == value)
                *trusted = formula;
            return true;
        }
    }
    return false;
}

void xf_search_tcp_table(struct xf_walk *w, struct xf_lookup *lookup)
{
    uint32_t *trusted = &w->guest->memo->tcp_formula[!xf_is_ipv4(&lookup->inside.tuple.dst)];
    struct xf_list nets = xf_namespaces(w);
    uint64_t net, shared = 0;

    while ((net = xf_next(w, &nets)))
        if (search_by_hash(w, lookup, net, trusted))
            return;
    for (nets = xf_namespaces(w); !*trusted && (net = xf_next(w, &nets));) {
        uint64_t table = table_of(w, net);

        if (table != shared &&
            xf_each_chain(w, xf_get64(w, table, XF_HASHINFO_SLOTS),
                          xf_get32(w, table, XF_HASHINFO_MASK) + 1ULL, search_chain, lookup))
            return;
        if (!shared)
            shared = table;
    }
}
