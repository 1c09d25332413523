/* SPDX-License-Identifier: MIT */
/* From the sockets that fit a flow to its sender. Wherever two users remain, the answer is
 * "unknown". */
#include "cgroups.h"
#include "process.h"
#include "suspects.h"

/* SOCK_BINDPORT_LOCK */
#define PORT_CHOSEN_BIT 3
#define DHCP_CLIENT_PORT 68
#define FIRST_UNPRIVILEGED_PORT 1024

static void doubt(struct xf_lookup *lookup, enum xf_doubt reason)
{
    lookup->kind = XF_SENDER_UNKNOWN;
    lookup->doubt = reason;
}

static void name(struct xf_walk *w, struct xf_lookup *lookup, enum xf_sender_kind kind,
                 uint64_t process)
{
    lookup->kind = kind;
    xf_describe(w, process, lookup);
}

#define ROLE(role) (1U << XF_ROLE_##role)

/* The roles of all the raw sockets that one's holder has, or 0 if an earlier socket covers them. */
static uint32_t roles_of(const struct xf_fits *raw, uint32_t index, uint32_t count)
{
    uint32_t roles = 0;

    for (uint32_t i = 0; i < count; i++) {
        if (raw->fit[i].holder != raw->fit[index].holder)
            continue;
        if (i < index)
            return 0;
        roles |= 1U << raw->fit[i].role;
    }
    return roles;
}

static bool is_dhcp_request(const struct xf_flow *flow)
{
    return flow->proto == XF_UDP && flow->tuple.src_port == DHCP_CLIENT_PORT;
}

/* Records the holders of raw sockets, and returns how many remain under suspicion. */
static uint32_t raw_suspects(struct xf_walk *w, struct xf_suspects *suspects, uint64_t *suspect)
{
    struct xf_lookup *lookup = suspects->lookup;
    uint32_t count = lookup->raw.count < XF_MAX_FITS ? lookup->raw.count : XF_MAX_FITS;
    uint32_t senders = 0, listeners = 0;
    bool is_open = lookup->raw.count > XF_MAX_FITS;

    for (uint32_t i = 0; i < count; i++)
        is_open |=
            !xf_holder_of_fit(w, &lookup->raw.fit[i]) && lookup->raw.fit[i].role == XF_ROLE_SENDER;
    for (uint32_t i = 0; i < count; i++) {
        uint64_t holder = lookup->raw.fit[i].holder;
        uint32_t roles = holder ? roles_of(&lookup->raw, i, count) : 0;

        if (!(roles & ~ROLE(TELLTALE)))
            continue;
        xf_read_task(w, holder, &lookup->candidates[lookup->candidate_count++]);
        if (roles & ROLE(DHCP_CLIENT))
            roles = ROLE(LISTENER);
        if (!(roles & (ROLE(SENDER) | ROLE(LISTENER))) || !xf_is_active(w, holder))
            continue;
        /* nmap opens a socket for each IPv6 packet, and keeps only its sniffer and its IPv4 socket.
         */
        if (roles & (ROLE(SENDER) | ROLE(TELLTALE))) {
            xf_suspect_process(w, suspects, holder);
            *suspect = holder;
            senders++;
        } else if (is_dhcp_request(&lookup->flow)) {
            /* This is the one thing that listeners do send. */
            is_open = true;
        } else if (lookup->flow.flags & XF_FLOW_CRAFTED) {
            /* No ordinary socket that has since been closed can have made it. */
            *suspect = senders ? *suspect : holder;
            listeners++;
        }
    }
    suspects->is_open |= is_open;
    if (is_open)
        return XF_MAX_FITS;
    return senders ? senders : listeners;
}

static void name_user(struct xf_walk *w, struct xf_lookup *lookup, uint32_t uid, uint64_t cgroup)
{
    lookup->kind = XF_SENDER_USER;
    lookup->task.uid = uid;
    if (cgroup)
        xf_cgroup_path(w, cgroup, lookup->cgroup);
}

static void name_unheld(struct xf_walk *w, struct xf_lookup *lookup, uint64_t sock)
{
    uint64_t socket = xf_get64(w, sock, XF_SOCK_SOCKET);
    uint32_t uid = xf_get32(w, sock, XF_SOCK_UID);

    /* An MPTCP path is made by the kernel too, but borrows a user's socket. So is the connection
     * behind an SMC socket, in its user's name. A tunnel is not the work of whoever set it up. */
    if (xf_get_bit(w, sock, XF_SOCK_KERNEL_BIT, 0) && (!uid || lookup->inside.proto != XF_TCP) &&
        (!socket || xf_get64(w, socket, XF_SOCKET_SOCK) == sock)) {
        lookup->kind = XF_SENDER_KERNEL;
        return;
    }
    lookup->transient = true;
    name_user(w, lookup, uid, xf_cgroup_of_socket(w, sock));
}

static void name_socket(struct xf_walk *w, struct xf_lookup *lookup, struct xf_fit *fit)
{
    if (xf_holder_of_fit(w, fit))
        name(w, lookup, XF_SENDER_PROCESS, fit->holder);
    else
        name_unheld(w, lookup, fit->sock);
}

static bool is_accepted(struct xf_walk *w, const struct xf_lookup *lookup, uint64_t sock)
{
    /* Only listen() sets the limit, and a connection inherits its listener's. */
    return !(lookup->flow.flags & XF_FLOW_SYN) && xf_get32(w, sock, XF_SOCK_BACKLOG_LIMIT);
}

static void conclude_tcp(struct xf_walk *w, struct xf_lookup *lookup)
{
    struct xf_fit fit = lookup->ordinary.fit[0];
    uint8_t state = xf_get8(w, fit.sock, XF_SOCK_STATE);

    if (state == XF_TCP_NEW_SYN_RECV) {
        fit.sock = xf_get64(w, fit.sock, XF_SOCK_LISTENER);
        lookup->transient = true;
    }
    if (state == XF_TCP_TIME_WAIT || !fit.sock) {
        lookup->kind = XF_SENDER_KERNEL;
        lookup->transient = true;
        return;
    }
    lookup->accepted = is_accepted(w, lookup, fit.sock);
    name_socket(w, lookup, &fit);
}

static bool is_kernels(struct xf_walk *w, const struct xf_fits *fits)
{
    return fits->count == 1 && xf_get_bit(w, fits->fit[0].sock, XF_SOCK_KERNEL_BIT, 0);
}

/* A port is weak evidence. A process is named if it alone of the holders has run lately, and else
 * their user if they have just one; and neither if another user can have been at the port. */
static void conclude_datagram(struct xf_walk *w, struct xf_suspects *suspects)
{
    struct xf_lookup *lookup = suspects->lookup;
    struct xf_fits *fits = &lookup->ordinary;

    if (is_kernels(w, fits)) {
        name_unheld(w, lookup, fits->fit[0].sock);
        return;
    }
    xf_suspect_holders(w, suspects, fits, lookup->closeness);
    if (lookup->suspect_count && lookup->rivals.count != fits->count &&
        lookup->inside.tuple.src_port >= FIRST_UNPRIVILEGED_PORT) {
        suspects->wants_other_users = true;
        xf_suspect_holders(w, suspects, &lookup->rivals, XF_SAME_PORT);
    }
    if (suspects->are_idle || suspects->has_several_users)
        doubt(lookup, XF_DOUBT_AMBIGUOUS);
    else if (suspects->process)
        name(w, lookup, XF_SENDER_PROCESS, suspects->process);
    else
        name_user(w, lookup, suspects->uid, suspects->cgroup);
}

/* A guest that routes may translate addresses past its tracker, as eBPF programs do, or have one
 * that cannot be read. */
static bool is_abandoned(struct xf_walk *w, const struct xf_lookup *lookup)
{
    const struct xf_address *source = &lookup->inside.tuple.src;

    return lookup->flow.flags & XF_FLOW_SYN && xf_is_own_address(w, source) &&
           !(lookup->evades_tracker && xf_forwards(w, source));
}

/* Whether an ordinary socket's owner could be the sender rather than a raw socket's. */
static bool has_ordinary_suspect(struct xf_walk *w, struct xf_lookup *lookup, uint64_t except)
{
    for (uint32_t i = 0; i < lookup->ordinary.count; i++) {
        uint64_t holder = i < XF_MAX_FITS ? xf_holder_of_fit(w, &lookup->ordinary.fit[i]) : 0;

        if (!holder || (holder != except && xf_is_active(w, holder)))
            return true;
    }
    return false;
}

static uint64_t rebindable(struct xf_walk *w, const struct xf_lookup *lookup)
{
    uint64_t sock = lookup->ordinary.fit[0].sock, file;

    if ((lookup->inside.proto != XF_UDP && lookup->inside.proto != XF_UDP_LITE) ||
        !lookup->ordinary.count ||
        (lookup->kind != XF_SENDER_PROCESS && lookup->kind != XF_SENDER_USER) ||
        !xf_get_bit(w, sock, XF_SOCK_USER_LOCKS_BIT, PORT_CHOSEN_BIT) ||
        !(file = xf_file_of(w, sock)))
        return 0;
    return xf_get64(w, xf_get64(w, file, XF_FILE_INODE), XF_INODE_NUMBER);
}

void xf_conclude(struct xf_walk *w, struct xf_lookup *lookup)
{
    struct xf_suspects suspects = {.lookup = lookup};
    uint64_t raw_suspect = 0;
    uint32_t raw = xf_may_be_raw(lookup) ? raw_suspects(w, &suspects, &raw_suspect) : 0;
    uint8_t proto = lookup->inside.proto;

    if (raw == 1 && !has_ordinary_suspect(w, lookup, raw_suspect)) {
        name(w, lookup, XF_SENDER_RAW, raw_suspect);
    } else if (!raw && !lookup->ordinary.count && is_abandoned(w, lookup)) {
        doubt(lookup, XF_DOUBT_ABANDONED);
    } else if (raw || !lookup->ordinary.count) {
        doubt(lookup, lookup->candidate_count ? XF_DOUBT_AMBIGUOUS : XF_DOUBT_NO_SOCKET);
        xf_suspect_holders(w, &suspects, &lookup->rivals, XF_SAME_PORT);
    } else if (proto != XF_TCP) {
        conclude_datagram(w, &suspects);
    } else if (lookup->ordinary.count > 1) {
        doubt(lookup, XF_DOUBT_AMBIGUOUS);
    } else {
        conclude_tcp(w, lookup);
    }
    if (suspects.is_open || (lookup->kind != XF_SENDER_USER && lookup->kind != XF_SENDER_UNKNOWN))
        lookup->suspect_count = 0;
    lookup->rebindable = rebindable(w, lookup);

    /* Socket memory is reused at once, so what was read counts only if the sockets still fit. */
    for (uint32_t i = 0; i < lookup->ordinary.count && i < XF_MAX_FITS; i++)
        if (xf_closeness(w, &lookup->inside, lookup->ordinary.fit[i].sock, xf_kind_for(proto)) !=
            lookup->closeness)
            xf_tear(w);
}

void xf_conclude_from(struct xf_walk *w, struct xf_lookup *lookup, uint64_t sock, bool is_raw)
{
    lookup->ordinary.count = lookup->rivals.count = 1;
    lookup->ordinary.fit[0] = (struct xf_fit){.sock = sock};
    if (lookup->flow.proto == XF_TCP && !is_raw) {
        conclude_tcp(w, lookup);
    } else if (!xf_holder_of_fit(w, &lookup->ordinary.fit[0])) {
        name_unheld(w, lookup, sock);
    } else {
        conclude_datagram(w, &(struct xf_suspects){.lookup = lookup});
    }
    if (lookup->kind == XF_SENDER_PROCESS) {
        lookup->kind = is_raw ? XF_SENDER_RAW : XF_SENDER_PROCESS;
        lookup->suspect_count = 0;
    }
}
