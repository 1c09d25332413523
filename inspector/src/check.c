/* SPDX-License-Identifier: MIT */
/* Whether a profile's offsets lead to structures that agree with each other. */
#include "descriptors.h"
#include "network.h"

#define ENOUGH_SOCKETS 32

struct tally {
    uint32_t sound, unsound;
};

static bool is_namespace(struct xf_walk *w, uint64_t wanted)
{
    struct xf_list nets = xf_namespaces(w);

    for (uint64_t net; (net = xf_next(w, &nets));)
        if (net == wanted)
            return true;
    return false;
}

static void check_socket(struct xf_walk *w, uint64_t process, uint64_t file, uint64_t sock,
                         void *context)
{
    struct tally *tally = context;
    uint64_t socket = xf_get64(w, file, XF_FILE_PRIVATE);

    (void)process;
    if (xf_get64(w, sock, XF_SOCK_SOCKET) == socket && xf_get16(w, sock, XF_SOCK_TYPE) - 1U < 10 &&
        is_namespace(w, xf_get64(w, sock, XF_SOCK_NET)))
        tally->sound++;
    else
        tally->unsound++;
}

static bool is_first_process(struct xf_walk *w, uint64_t process, uint32_t pid)
{
    return xf_pid(w, process) == pid && xf_get64(w, process, XF_TASK_LEADER) == process &&
           xf_get64(w, process, XF_TASK_PARENT) == w->symbol[XF_INIT_TASK] &&
           xf_youngest_thread(w, process);
}

enum xf_status xf_check_profile(const struct xf_guest *guest)
{
    struct tally tally = {0};
    struct xf_list processes, nets;
    struct xf_task idle, kthreadd;
    struct xf_walk w;
    uint64_t init, second;

    xf_walk_begin(&w, guest);
    nets = xf_namespaces(&w);
    processes = xf_processes(&w, XF_FORWARDS);
    init = xf_next(&w, &processes);
    second = xf_next(&w, &processes);
    xf_read_task(&w, w.symbol[XF_INIT_TASK], &idle);
    xf_read_task(&w, second, &kthreadd);
    if (!is_first_process(&w, init, 1) || !is_first_process(&w, second, 2) || kthreadd.uid != 0 ||
        __builtin_memcmp(idle.comm, "swapper", 7) ||
        __builtin_memcmp(kthreadd.comm, "kthreadd", 9) ||
        xf_next(&w, &nets) != w.symbol[XF_INIT_NET])
        xf_tear(&w);
    if (w.status != XF_OK)
        return w.status;

    processes = xf_processes(&w, XF_FORWARDS);
    for (uint64_t process; tally.sound < ENOUGH_SOCKETS && (process = xf_next(&w, &processes));)
        xf_each_socket_of(&w, process, check_socket, &tally);
    /* A socket that is being closed may look unsound, but not most of them. How the walk ended does
     * not count: a user can make it fail, and that does not make the profile wrong. */
    return tally.unsound > tally.sound ? XF_TORN : XF_OK;
}
