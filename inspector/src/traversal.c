/* SPDX-License-Identifier: MIT */
/* Visits the sockets of the guest's processes, oldest process first. */
#include "descriptors.h"
#include "socket.h"

struct batch {
    struct xf_lookup *lookups;
    uint32_t count;
    /* With a filter, an older holder may have been skipped. */
    bool sees_every_holder;
    /* A bit for each source port in the batch, modulo the bitmap's size. */
    uint64_t ports[16];
};

static uint64_t *port_word(struct batch *batch, uint16_t port)
{
    return &batch->ports[port / 64 % 16];
}

static bool contains(const uint32_t *values, uint32_t count, uint32_t wanted)
{
    while (count--)
        if (values[count] == wanted)
            return true;
    return false;
}

static bool passes(struct xf_walk *w, const struct xf_filter *filter, uint64_t process)
{
    return !filter ||
           (filter->pid_count && contains(filter->pids, filter->pid_count, xf_pid(w, process))) ||
           (filter->uid_count && contains(filter->uids, filter->uid_count, xf_uid(w, process)));
}

static void offer(struct xf_walk *w, uint64_t process, uint64_t file, uint64_t sock, void *context)
{
    struct batch *batch = context;
    enum xf_socket_kind kind = xf_kind_of(w, sock);

    (void)file;
    if (kind == XF_SOCKET_OTHER)
        return;
    if (kind == XF_SOCKET_TCP || kind == XF_SOCKET_UDP || kind == XF_SOCKET_PING) {
        uint16_t port;

        sock = xf_wire_socket(w, sock);
        port = xf_get16(w, sock, XF_SOCK_SRC_PORT);
        if (!(*port_word(batch, port) >> port % 64 & 1))
            return;
    }
    for (uint32_t i = 0; i < batch->count; i++)
        if (!batch->lookups[i].done)
            xf_consider(w, &batch->lookups[i], sock, kind, batch->sees_every_holder ? process : 0);
}

void xf_traverse(struct xf_walk *w, const struct xf_filter *filter, struct xf_lookup *lookups,
                 uint32_t count)
{
    struct batch batch = {.lookups = lookups, .count = count, .sees_every_holder = !filter};
    struct xf_list processes = xf_processes(w, XF_FORWARDS);

    for (uint32_t i = 0; i < count; i++)
        *port_word(&batch, lookups[i].inside.tuple.src_port) |=
            1ULL << lookups[i].inside.tuple.src_port % 64;
    for (uint64_t process; (process = xf_next(w, &processes));)
        if (passes(w, filter, process))
            xf_each_socket_of(w, process, offer, &batch);
}

struct listing {
    void (*report)(void *context, const struct xf_socket *socket);
    void *context;
};

static void list(struct xf_walk *w, uint64_t process, uint64_t file, uint64_t sock, void *context)
{
    const struct listing *listing = context;
    struct xf_socket socket = {.kind = xf_kind_of(w, sock)};

    if (socket.kind == XF_SOCKET_OTHER || socket.kind == XF_SOCKET_RARE)
        return;
    if (socket.kind == XF_SOCKET_TCP)
        sock = xf_wire_socket(w, sock);
    socket.inode = xf_get64(w, xf_get64(w, file, XF_FILE_INODE), XF_INODE_NUMBER);
    socket.state = xf_get8(w, sock, XF_SOCK_STATE);
    socket.tuple = xf_tuple_of(w, sock, socket.kind);
    xf_read_task(w, process, &socket.holder);
    listing->report(listing->context, &socket);
}

enum xf_status xf_list_sockets(const struct xf_guest *guest,
                               void (*report)(void *context, const struct xf_socket *socket),
                               void *context)
{
    struct listing listing = {report, context};
    struct xf_list processes;
    struct xf_walk w;

    xf_walk_begin(&w, guest);
    processes = xf_processes(&w, XF_FORWARDS);
    for (uint64_t process; (process = xf_next(&w, &processes));)
        xf_each_socket_of(&w, process, list, &listing);
    return w.status;
}
