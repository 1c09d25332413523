/* SPDX-License-Identifier: MIT */
/* Finds the senders of flows in the memory of a running x86-64 Linux guest.
 *
 * The inspector uses no libc, allocates nothing and keeps no state of its own. It trusts nothing
 * that it reads: every pointer is checked and every call ends within guest->max_steps, which a
 * search of the tables has for each flow. The guest
 * may run meanwhile; a read that was overtaken is noticed and tried again. */
#ifndef XF_INSPECTOR_H
#define XF_INSPECTOR_H

#include "xf_probe.h"

#define XF_COMM_BYTES 16
#define XF_PATH_BYTES 512
#define XF_MAX_PARENTS 64
#define XF_MAX_FITS 16
#define XF_RECENT_SENDERS 8
#define XF_PLACE_BITS 15

/* Guest RAM that can be read in place. Base and size are multiples of 4096. */
struct xf_window {
    uint64_t phys;
    uint64_t size;
    const uint8_t *bytes;
};

struct xf_memory {
    const struct xf_window *windows;
    uint32_t window_count;
    /* Reads what no window covers, never across a page. May be NULL. */
    bool (*read)(void *context, uint64_t phys, void *to, uint32_t size);
    void *context;
};

/* The addresses of variables that are in a module, or else in the kernel, or 0. */
struct xf_module_symbols {
    uint64_t conntrack_slots;
    uint64_t conntrack_slot_count;
    uint64_t raw6_slots;
    bool has_conntrack_module;
};

/* What one call learns for the next. Zero it for each boot; it changes speed, never results. */
struct xf_memo {
    uint64_t recent_senders[XF_RECENT_SENDERS];
    /* By family: which of the known TCP hash functions has been seen to hold, from 1. */
    uint32_t tcp_formula[2];
    uint64_t newest_module;
    struct xf_module_symbols symbols;
    /* By a hash of a file's address: in which stretch of a large descriptor table it was seen. */
    uint16_t places[1 << XF_PLACE_BITS];
};

struct xf_guest {
    struct xf_memory memory;
    const struct xf_profile *profile;
    struct xf_memo *memo;
    uint64_t max_steps;
};

enum xf_status {
    XF_OK,
    /* Memory changed under the reader, or is not what the profile describes. */
    XF_TORN,
    XF_TOO_MANY_STEPS,
    XF_WRONG_VERSION,
    XF_NO_SUCH_PROCESS,
};

/* Network order, with IPv4 as ::ffff:a.b.c.d. */
struct xf_address {
    uint32_t word[4];
};

/* Ports are in host order. An ICMP echo request has its identifier as src_port. */
struct xf_tuple {
    struct xf_address src, dst;
    uint16_t src_port, dst_port;
};

enum xf_flow_flag {
    /* A TCP SYN, with its sequence number in `seq`. */
    XF_FLOW_SYN = 1,
    /* No TCP or UDP socket makes such a packet. */
    XF_FLOW_ONLY_RAW = 2,
    /* No raw or packet socket made it. */
    XF_FLOW_NOT_RAW = 4,
    /* It does not look like the work of the guest's own TCP. */
    XF_FLOW_CRAFTED = 8,
};

struct xf_flow {
    struct xf_tuple tuple;
    uint32_t seq;
    /* 1 stands for ICMPv6 too. */
    uint8_t proto;
    uint8_t flags;
};

enum xf_method {
    /* Finds the socket in the guest's own hash tables, then its holder. */
    XF_BY_TABLES,
    /* Visits every socket of every process, once for the whole batch. */
    XF_BY_TRAVERSAL,
};

/* The processes that the caller cares about. The traversal skips the sockets of all others. */
struct xf_filter {
    const uint32_t *pids;
    uint32_t pid_count;
    const uint32_t *uids;
    uint32_t uid_count;
};

enum xf_sender_kind {
    XF_SENDER_UNKNOWN,
    XF_SENDER_PROCESS,
    /* Named as the only active holder of a raw or packet socket that fits. */
    XF_SENDER_RAW,
    XF_SENDER_USER,
    XF_SENDER_KERNEL,
    /* None of the filter's processes. */
    XF_SENDER_OTHER,
};

enum xf_doubt {
    XF_DOUBT_NO_SOCKET,
    /* A SYN from one of the guest's own addresses, whose socket was closed before any answer. If
     * the probe saw that socket, the sender is its user and has this doubt too. */
    XF_DOUBT_ABANDONED,
    XF_DOUBT_AMBIGUOUS,
    XF_DOUBT_TORN,
    XF_DOUBT_TOO_MANY_STEPS,
};

struct xf_task {
    uint64_t start_ns;
    uint32_t pid;
    uint32_t uid;
    /* Texts are the guest's bytes, NUL-terminated. */
    char comm[XF_COMM_BYTES];
};

enum xf_role {
    XF_ROLE_SENDER,
    /* A packet socket with a filter or a receive ring, as sniffers and DHCP clients have. It wakes
     * for the packets that others send, so its holder's activity alone proves nothing. */
    XF_ROLE_LISTENER,
    /* A listener as busybox's DHCP client has. That one opens a raw socket before each request, to
     * ask about its interface, and sends nothing through it. */
    XF_ROLE_DHCP_CLIENT,
    /* A raw socket that can only send, but of the other family. It shows what its holder is up to.
     */
    XF_ROLE_TELLTALE,
    /* Recorded, but never named. */
    XF_ROLE_BYSTANDER,
};

/* The inspector's notes on a socket that could have sent a flow. */
struct xf_fit {
    uint64_t sock;
    uint64_t holder;
    enum xf_role role;
};

struct xf_fits {
    /* May exceed XF_MAX_FITS; the rest are not kept. */
    uint32_t count;
    struct xf_fit fit[XF_MAX_FITS];
};

/* Set `flow`; the rest is output, and only what `kind` calls for is written. */
struct xf_lookup {
    struct xf_flow flow;

    enum xf_sender_kind kind;
    enum xf_doubt doubt;
    /* The socket came from a listener. */
    bool accepted;
    /* The flow may soon have another sender: it is not accepted yet, or nobody holds its socket. */
    bool transient;
    /* For a UDP socket whose program chose its port, its inode, and otherwise 0. Such a port can
     * have changed hands since the packet was sent. */
    uint64_t rebindable;
    /* For a user, only the uid. */
    struct xf_task task;
    /* Empty if it cannot be read. */
    char cgroup[XF_PATH_BYTES];
    /* Of a process: its program's path, which is empty if it cannot be read, and xf_image. */
    char executable[XF_PATH_BYTES];
    uint32_t image;
    uint32_t parent_count;
    struct xf_task parents[XF_MAX_PARENTS];
    /* Holders of raw and packet sockets that could have sent it, whether or not one is named. */
    uint32_t candidate_count;
    struct xf_task candidates[XF_MAX_FITS];
    /* Where no one process is named: everyone who could have sent it, or none if they cannot all be
     * listed. Pid 0 stands for the user of a socket that no process holds. */
    uint32_t suspect_count;
    struct xf_task suspects[XF_MAX_FITS];

    /* Working space. */
    struct xf_flow inside;
    /* The guest may track connections, and no entry for this one was found. */
    bool evades_tracker;
    bool done;
    uint32_t closeness;
    /* The closest fits, every datagram socket on the port, and raw and packet sockets. */
    struct xf_fits ordinary, rivals, raw;
};

/* `filter` may be NULL. Every lookup gets a kind, and the only failure is XF_WRONG_VERSION. */
enum xf_status xf_find_senders(const struct xf_guest *guest, enum xf_method method,
                               const struct xf_filter *filter, struct xf_lookup *lookups,
                               uint32_t count);

/* Finds the sender of the lookup's flow, starting from its socket. `field` has the probe's fields.
 * If that fails, the sender is the socket's user, or unknown if that is root. */
void xf_find_probed_sender(const struct xf_guest *guest, const uint32_t *field,
                           const struct xf_finding *finding, struct xf_lookup *lookup);

/* XF_TORN if the profile does not fit, and now and then if the guest is busy. */
enum xf_status xf_check_profile(const struct xf_guest *guest);

/* Whether a vCPU is changing the process list. In a paused guest it then stays half changed, and no
 * retry helps until the guest has run again. */
bool xf_processes_are_locked(const struct xf_guest *guest);

enum xf_cgroups {
    /* Every process is in the root, as far as the inspector can tell. */
    XF_NO_CGROUPS,
    /* systemd uses only version 1, so sockets are all in the root. */
    XF_CGROUPS_1,
    XF_CGROUPS_2,
    /* The profile does not say enough. */
    XF_UNKNOWN_CGROUPS,
};

enum xf_cgroups xf_cgroups_in_use(const struct xf_guest *guest);

/* Oldest first. On XF_TORN, discard what was reported and call again. */
enum xf_status xf_list_processes(const struct xf_guest *guest,
                                 void (*report)(void *context, const struct xf_task *process),
                                 void *context);

/* Describes a process as a lookup of its flow would: its task, parents and cgroup. */
enum xf_status xf_find_process(const struct xf_guest *guest, uint32_t pid, struct xf_lookup *found);

enum xf_socket_kind {
    XF_SOCKET_OTHER,
    XF_SOCKET_TCP,
    XF_SOCKET_UDP,
    XF_SOCKET_PING,
    XF_SOCKET_RAW,
    XF_SOCKET_PACKET,
    /* UDP-Lite, SCTP, DCCP or L2TP, which need no privilege either. They are not listed. */
    XF_SOCKET_RARE,
};

struct xf_socket {
    uint64_t inode;
    enum xf_socket_kind kind;
    /* The kernel's TCP_* number. */
    uint8_t state;
    /* A raw socket has its protocol as src_port, and a packet socket its ethertype. */
    struct xf_tuple tuple;
    struct xf_task holder;
};

/* Reports a socket once for each descriptor, oldest holder first. XF_TORN as above. */
enum xf_status xf_list_sockets(const struct xf_guest *guest,
                               void (*report)(void *context, const struct xf_socket *socket),
                               void *context);

struct xf_details {
    /* Of the guest's youngest process. */
    uint64_t youngest_start_ns;
    /* NUL-separated, as far as it is resident. */
    uint32_t command_line_size;
    char command_line[4096];
};

/* Finds `process` by pid and start time. The command line is read only on request. */
enum xf_status xf_process_details(const struct xf_guest *guest, const struct xf_task *process,
                                  bool with_command_line, struct xf_details *details);

struct xf_mapping {
    uint64_t phys;
    /* Bytes from the address to the end of its page, or of the hole that it lies in. */
    uint64_t span;
    bool writable;
};

/* Returns whether `virt` is mapped; sets `span` either way. */
bool xf_translate(const struct xf_memory *memory, const struct xf_paging *paging, uint64_t virt,
                  struct xf_mapping *mapping);

bool xf_read_virtual(const struct xf_memory *memory, const struct xf_paging *paging, uint64_t virt,
                     void *to, size_t size);

#endif
