/* SPDX-License-Identifier: MIT */
/* From the sockets that fit a flow to its sender. Wherever two remain, the answer is "unknown". */
#include "descriptors.h"
#include "socket.h"

/* SOCK_BINDPORT_LOCK */
#define PORT_CHOSEN_BIT 3
#define DHCP_CLIENT_PORT 68
#define FIRST_UNPRIVILEGED_PORT 1024

static uint64_t file_of(struct xf_walk *w, uint64_t sock)
{
    uint64_t socket = xf_get64(w, sock, XF_SOCK_SOCKET);

    return socket ? xf_get64(w, socket, XF_SOCKET_FILE) : 0;
}

static uint64_t holder_of(struct xf_walk *w, struct xf_fit *fit)
{
    uint64_t file;

    if (fit->holder || !(file = file_of(w, fit->sock)))
        return fit->holder;
    fit->holder = xf_holder_of(w, file);
    /* The socket may have been closed, and its file's memory reused by whoever was found. */
    if (file_of(w, fit->sock) != file)
        xf_tear(w);
    return fit->holder;
}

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

/* Records the holders of raw sockets, and returns how many remain under suspicion. */
static uint32_t raw_suspects(struct xf_walk *w, struct xf_lookup *lookup, uint64_t *suspect)
{
    uint32_t count = lookup->raw.count < XF_MAX_FITS ? lookup->raw.count : XF_MAX_FITS;
    uint32_t senders = 0, listeners = 0;
    bool is_open = lookup->raw.count > XF_MAX_FITS;

    for (uint32_t i = 0; i < count; i++)
        is_open |= !holder_of(w, &lookup->raw.fit[i]) && lookup->raw.fit[i].role == XF_ROLE_SENDER;
    for (uint32_t i = 0; i < count; i++) {
        uint64_t holder = lookup->raw.fit[i].holder;
        uint32_t roles = holder ? roles_of(&lookup->raw, i, count) : 0;

        if (!(roles & ~ROLE(TELLTALE)))
            continue;
        xf_read_task(w, holder, &lookup->candidates[lookup->candidate_count++]);
        if (!(roles & (ROLE(SENDER) | ROLE(LISTENER))) || !xf_is_active(w, holder))
            continue;
        /* nmap opens a socket for each IPv6 packet, and keeps only its sniffer and its IPv4 socket.
         */
        if (roles & (ROLE(SENDER) | ROLE(TELLTALE))) {
            *suspect = holder;
            senders++;
        } else if (lookup->flow.proto == XF_UDP &&
                   lookup->flow.tuple.src_port == DHCP_CLIENT_PORT) {
            /* This is the one thing that listeners do send. */
            is_open = true;
        } else if (lookup->flow.flags & XF_FLOW_CRAFTED) {
            /* No ordinary socket that has since been closed can have made it. */
            *suspect = senders ? *suspect : holder;
            listeners++;
        }
    }
    if (is_open)
        return XF_MAX_FITS;
    return senders ? senders : listeners;
}

static void name_unheld(struct xf_walk *w, struct xf_lookup *lookup, uint64_t sock)
{
    uint64_t cgroup = xf_has(w, XF_SOCK_CGROUP) ? xf_get64(w, sock, XF_SOCK_CGROUP) : 0;
    uint64_t socket = xf_get64(w, sock, XF_SOCK_SOCKET);

    /* An MPTCP path is made by the kernel too, but borrows a user's socket. */
    if (xf_get_bit(w, sock, XF_SOCK_KERNEL_BIT, 0) &&
        (!socket || xf_get64(w, socket, XF_SOCKET_SOCK) == sock)) {
        lookup->kind = XF_SENDER_KERNEL;
        return;
    }
    lookup->kind = XF_SENDER_USER;
    lookup->transient = true;
    lookup->task.uid = xf_get32(w, sock, XF_SOCK_UID);
    /* Before Linux 5.15 the word has two flag bits, and holds class ids instead if the first is
     * set. */
    if (cgroup && !(cgroup & 1))
        xf_cgroup_path(w, cgroup & ~3ULL, lookup->cgroup);
}

static void name_socket(struct xf_walk *w, struct xf_lookup *lookup, struct xf_fit *fit)
{
    if (holder_of(w, fit))
        name(w, lookup, XF_SENDER_PROCESS, fit->holder);
    else
        name_unheld(w, lookup, fit->sock);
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
    /* Only listen() sets the limit, and a connection inherits its listener's. */
    lookup->accepted =
        !(lookup->flow.flags & XF_FLOW_SYN) && xf_get32(w, fit.sock, XF_SOCK_BACKLOG_LIMIT);
    name_socket(w, lookup, &fit);
}

/* Several sockets share the port. A process is named if it alone has run lately; failing that, the
 * user, if the sockets all have the same one. */
static void conclude_shared(struct xf_walk *w, struct xf_lookup *lookup)
{
    struct xf_fits *fits = &lookup->ordinary;
    uint64_t suspect = 0;
    bool one_process = fits->count <= XF_MAX_FITS, one_user = true;
    uint32_t uid = 0;

    for (uint32_t i = 0; i < fits->count && i < XF_MAX_FITS; i++) {
        uint64_t holder = holder_of(w, &fits->fit[i]);
        uint32_t its_uid = holder ? xf_uid(w, holder) : xf_get32(w, fits->fit[i].sock, XF_SOCK_UID);

        one_user &= i == 0 || its_uid == uid;
        uid = its_uid;
        if (holder && (holder == suspect || !xf_is_active(w, holder)))
            continue;
        one_process &= holder && !suspect;
        suspect = holder;
    }
    if (one_process && suspect) {
        name(w, lookup, XF_SENDER_PROCESS, suspect);
    } else if (one_user && fits->count <= XF_MAX_FITS) {
        lookup->kind = XF_SENDER_USER;
        lookup->task.uid = uid;
    } else {
        doubt(lookup, XF_DOUBT_AMBIGUOUS);
    }
}

/* Whether an ordinary socket's owner could be the sender rather than a raw socket's. */
static bool has_ordinary_suspect(struct xf_walk *w, struct xf_lookup *lookup, uint64_t except)
{
    for (uint32_t i = 0; i < lookup->ordinary.count; i++) {
        uint64_t holder = i < XF_MAX_FITS ? holder_of(w, &lookup->ordinary.fit[i]) : 0;

        if (!holder || (holder != except && xf_is_active(w, holder)))
            return true;
    }
    return false;
}

/* A port is weak evidence. Its holder must have run lately, and no other user can have been at it.
 */
static bool is_datagram_doubtful(struct xf_walk *w, struct xf_lookup *lookup)
{
    struct xf_fit *only = lookup->ordinary.count == 1 ? &lookup->ordinary.fit[0] : NULL;

    if (lookup->kind != XF_SENDER_PROCESS && lookup->kind != XF_SENDER_USER)
        return false;
    if (only && only->holder && !xf_is_active(w, only->holder))
        return true;
    if (lookup->rivals.count == lookup->ordinary.count ||
        lookup->inside.tuple.src_port < FIRST_UNPRIVILEGED_PORT)
        return false;
    for (uint32_t i = 0; i < lookup->rivals.count && i < XF_MAX_FITS; i++) {
        uint64_t holder = holder_of(w, &lookup->rivals.fit[i]);

        if (holder ? xf_uid(w, holder) != lookup->task.uid && xf_is_active(w, holder)
                   : xf_get32(w, lookup->rivals.fit[i].sock, XF_SOCK_UID) != lookup->task.uid)
            return true;
    }
    return lookup->rivals.count > XF_MAX_FITS;
}

static uint64_t rebindable(struct xf_walk *w, const struct xf_lookup *lookup)
{
    uint64_t sock = lookup->ordinary.fit[0].sock, file;

    if (lookup->inside.proto != XF_UDP || !lookup->ordinary.count ||
        (lookup->kind != XF_SENDER_PROCESS && lookup->kind != XF_SENDER_USER) ||
        !xf_get_bit(w, sock, XF_SOCK_USER_LOCKS_BIT, PORT_CHOSEN_BIT) || !(file = file_of(w, sock)))
        return 0;
    return xf_get64(w, xf_get64(w, file, XF_FILE_INODE), XF_INODE_NUMBER);
}

void xf_conclude(struct xf_walk *w, struct xf_lookup *lookup)
{
    uint64_t raw_suspect = 0;
    uint32_t suspects = xf_may_be_raw(lookup) ? raw_suspects(w, lookup, &raw_suspect) : 0;
    uint8_t proto = lookup->inside.proto;

    if (suspects == 1 && !has_ordinary_suspect(w, lookup, raw_suspect))
        name(w, lookup, XF_SENDER_RAW, raw_suspect);
    else if (suspects || !lookup->ordinary.count)
        doubt(lookup, lookup->candidate_count ? XF_DOUBT_AMBIGUOUS : XF_DOUBT_NO_SOCKET);
    else if (lookup->ordinary.count > 1)
        proto == XF_TCP ? doubt(lookup, XF_DOUBT_AMBIGUOUS) : conclude_shared(w, lookup);
    else if (proto == XF_TCP)
        conclude_tcp(w, lookup);
    else
        name_socket(w, lookup, &lookup->ordinary.fit[0]);

    if (proto != XF_TCP && is_datagram_doubtful(w, lookup))
        doubt(lookup, XF_DOUBT_AMBIGUOUS);
    lookup->rebindable = rebindable(w, lookup);

    /* Socket memory is reused at once, so what was read counts only if the sockets still fit. */
    for (uint32_t i = 0; i < lookup->ordinary.count && i < XF_MAX_FITS; i++) {
        enum xf_socket_kind kind = proto == XF_TCP   ? XF_SOCKET_TCP
                                   : proto == XF_UDP ? XF_SOCKET_UDP
                                                     : XF_SOCKET_PING;

        if (xf_closeness(w, &lookup->inside, lookup->ordinary.fit[i].sock, kind) !=
            lookup->closeness)
            xf_tear(w);
    }
}
