/* SPDX-License-Identifier: MIT */
/* Addresses, network namespaces and the guest's own NAT. */
#ifndef XF_NETWORK_H
#define XF_NETWORK_H

#include "walk.h"

#define XF_AF_INET 2
#define XF_AF_INET6 10
#define XF_AF_PACKET 17
#define XF_ICMP 1
#define XF_TCP 6
#define XF_UDP 17
#define XF_DCCP 33
#define XF_ICMPV6 58
#define XF_L2TP 115
#define XF_SCTP 132
#define XF_UDP_LITE 136

#define XF_MAPPED_PREFIX 0xffff0000

/* The other protocols that any user can open. Their sockets are found through their holders. */
static inline bool xf_is_rare(uint8_t proto)
{
    return proto == XF_UDP_LITE || proto == XF_SCTP || proto == XF_DCCP || proto == XF_L2TP;
}

static inline struct xf_address xf_ipv4(uint32_t address)
{
    return (struct xf_address){{0, 0, XF_MAPPED_PREFIX, address}};
}

static inline bool xf_is_ipv4(const struct xf_address *a)
{
    return !(a->word[0] | a->word[1]) && a->word[2] == XF_MAPPED_PREFIX;
}

/* :: or 0.0.0.0 */
static inline bool xf_is_any(const struct xf_address *a)
{
    return !(a->word[0] | a->word[1] | a->word[3]) &&
           (!a->word[2] || a->word[2] == XF_MAPPED_PREFIX);
}

static inline bool xf_same_address(const struct xf_address *a, const struct xf_address *b)
{
    return !((a->word[0] ^ b->word[0]) | (a->word[1] ^ b->word[1]) | (a->word[2] ^ b->word[2]) |
             (a->word[3] ^ b->word[3]));
}

static inline bool xf_same_tuple(const struct xf_tuple *a, const struct xf_tuple *b)
{
    return a->src_port == b->src_port && a->dst_port == b->dst_port &&
           xf_same_address(&a->src, &b->src) && xf_same_address(&a->dst, &b->dst);
}

static inline struct xf_address xf_get_address(struct xf_walk *w, uint64_t base,
                                               enum xf_field field, bool is_ipv4)
{
    struct xf_address address;

    if (is_ipv4)
        return xf_ipv4(xf_get32(w, base, field));
    xf_read(w, xf_at(w, base, field), &address, sizeof(address));
    return address;
}

/* The first namespace comes first. */
static inline struct xf_list xf_namespaces(const struct xf_walk *w)
{
    return xf_list(w, w->symbol[XF_NET_NAMESPACES], XF_NET_LIST, XF_FORWARDS);
}

/* Where it is absent, the kernel's hashes cannot be computed. */
static inline uint32_t xf_hash_mix(struct xf_walk *w, uint64_t net)
{
    return xf_has(w, XF_NET_HASH_MIX) ? xf_get32(w, net, XF_NET_HASH_MIX) : 0;
}

bool xf_net_has_address(struct xf_walk *w, uint64_t net, const struct xf_address *address);
/* Whether the guest has the address, or a container that its root has set up. */
bool xf_is_own_address(struct xf_walk *w, const struct xf_address *address);
/* Whether the guest routes packets of this address's family for others. */
bool xf_forwards(struct xf_walk *w, const struct xf_address *address);

/* If the guest's NAT rewrote the flow, restores the tuple that its socket has and returns true. */
bool xf_undo_nat(struct xf_walk *w, struct xf_lookup *lookup);

#endif
