/* SPDX-License-Identifier: MIT */
/* Sockets, each known by the address of its struct sock, and the ways to come upon them. */
#ifndef XF_SOCKET_H
#define XF_SOCKET_H

#include "network.h"

#define XF_TCP_TIME_WAIT 6
#define XF_TCP_CLOSE 7
#define XF_TCP_LISTEN 10
#define XF_TCP_NEW_SYN_RECV 12

/* How well an ordinary socket fits a flow. */
enum xf_closeness {
    XF_UNRELATED,
    /* Bound to another address, which IP_PKTINFO lets any user override. */
    XF_SAME_PORT,
    XF_BOUND,
    XF_CONNECTED,
};

/* Not for TIME_WAIT and request sockets, which are only the start of a struct sock. */
enum xf_socket_kind xf_kind_of(struct xf_walk *w, uint64_t sock);
/* The kind of ordinary socket that sends a protocol. */
enum xf_socket_kind xf_kind_for(uint8_t proto);
/* The socket that carries an MPTCP socket's first path, and any other socket itself. */
uint64_t xf_wire_socket(struct xf_walk *w, uint64_t sock);
struct xf_tuple xf_tuple_of(struct xf_walk *w, uint64_t sock, enum xf_socket_kind kind);

enum xf_closeness xf_closeness(struct xf_walk *w, const struct xf_flow *flow, uint64_t sock,
                               enum xf_socket_kind kind);
/* Notes the socket in the lookup if it could have sent the flow. `holder` is 0 if not yet known. */
void xf_consider(struct xf_walk *w, struct xf_lookup *lookup, uint64_t sock,
                 enum xf_socket_kind kind, uint64_t holder);

/* If not, the protocol's sockets are found through their holders. */
bool xf_can_search_tables(const struct xf_walk *w, uint8_t proto);
/* Visits the UDP or ping sockets in the slot of the flow's source port. */
void xf_each_datagram_socket(struct xf_walk *w, const struct xf_flow *flow,
                             void (*visit)(struct xf_walk *w, uint64_t sock,
                                           enum xf_socket_kind kind, void *context),
                             void *context);

/* These put sockets before xf_consider. */
void xf_search_tcp_table(struct xf_walk *w, struct xf_lookup *lookup);
void xf_search_datagram_tables(struct xf_walk *w, struct xf_lookup *lookup);
void xf_search_raw_tables(struct xf_walk *w, struct xf_lookup *lookup);
/* Serves every lookup that is not done. `filter` may be NULL. */
void xf_traverse(struct xf_walk *w, const struct xf_filter *filter, struct xf_lookup *lookups,
                 uint32_t count);

/* Turns the sockets that fit into a sender. */
void xf_conclude(struct xf_walk *w, struct xf_lookup *lookup);
/* The same for a socket that is known to be the flow's. */
void xf_conclude_from(struct xf_walk *w, struct xf_lookup *lookup, uint64_t sock, bool is_raw);

/* Both forget all but the lookup's flow. */
void xf_reset(struct xf_lookup *lookup);
void xf_give_up(struct xf_lookup *lookup, enum xf_status status);

static inline bool xf_is_connected(const struct xf_lookup *lookup)
{
    return lookup->closeness == XF_CONNECTED;
}

static inline bool xf_may_be_raw(const struct xf_lookup *lookup)
{
    return !(lookup->flow.flags & XF_FLOW_NOT_RAW) && !xf_is_connected(lookup);
}

#endif
