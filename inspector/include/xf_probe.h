/* SPDX-License-Identifier: MIT */
/* What the probe is told of a guest, and what it finds there.
 *
 * The probe is eBPF in the host's kernel, in dom0-agent/datapath/bpf/probe. It follows a packet
 * that is still in the guest's transmit queue to the packet's own socket. */
#ifndef XF_PROBE_H
#define XF_PROBE_H

#include "xf_profile.h"

#define XF_MAX_BANKS 256

/* Offsets and sizes beyond the profile's, in bytes. profiles/src/probe.rs says how each is found.
 */
enum xf_probe_field {
    XF_SKB_SOCK,
    XF_SKB_DATA,
    XF_SKB_LENGTH,
    XF_SKB_PAGED_LENGTH,
    XF_SKB_INNER_NETWORK,
    XF_SKB_INNER_TRANSPORT,
    XF_SOCKET_INODE,
    XF_SIGNAL_THREAD_COUNT,
    XF_CGROUP_SERIAL,
    XF_DEVICE_PARENT,

    XF_VIRTIO_DEVICE,
    XF_VIRTIO_KIND,
    XF_VIRTIO_QUEUES,
    XF_QUEUE_LIST,
    XF_QUEUE_DEVICE,
    XF_QUEUE_INDEX,
    XF_QUEUE_LAYOUT,
    XF_QUEUE_RECLAIMED,
    XF_SPLIT_COUNT,
    XF_SPLIT_AVAILABLE,
    XF_SPLIT_USED,
    XF_SPLIT_STATES,
    XF_SPLIT_STATE_SIZE,
    XF_PACKED_COUNT,
    XF_PACKED_DESCRIPTORS,
    XF_PACKED_NEXT,
    XF_PACKED_STATES,
    XF_PACKED_STATE_SIZE,
    XF_PROBE_FIELD_COUNT
};

/* A stretch of the guest's RAM, and its address in QEMU. */
struct xf_bank {
    uint64_t phys;
    uint64_t size;
    uint64_t host;
};

struct xf_probed_guest {
    struct xf_profile profile;
    uint32_t field[XF_PROBE_FIELD_COUNT];
    /* As rules have it. */
    uint64_t boot;
    /* Each boot draws its own. Its address is in the direct map, which spares the page tables. */
    uint64_t boot_mark_address;
    uint32_t boot_mark;
    /* By address. Those that are left over begin at XF_NO_BANK. */
    struct xf_bank banks[XF_MAX_BANKS];
};

#define XF_NO_BANK (1ULL << 62)

/* Tells one start of a program from another, by the file that it opened and the place that its
 * arguments drew. A fork keeps both. It is 0 for a process that has no program, and is too short to
 * give the kernel's addresses away. */
static inline uint32_t xf_image(uint64_t program, uint64_t arguments)
{
    const uint64_t spread = 0x9e3779b97f4a7c15;

    return program ? (program * spread + arguments) * spread >> 32 | 1 : 0;
}

/* A packet's socket, as it was while the packet was in flight. */
struct xf_finding {
    uint64_t sock;
    /* Its only holder, or 0 if none was confirmed. */
    uint64_t process;
    /* The holder's if there is one, and else the socket's, like the uid. It may be 0. */
    uint64_t cgroup;
    uint32_t uid;
    uint32_t pid;
    /* These are low halves, which tell a task or a cgroup from a later one in the same memory. */
    uint32_t start_ns;
    uint32_t cgroup_serial;
    /* 0 if the socket was closed, or not accepted yet. */
    uint32_t inode;
    /* It is a raw or packet socket. */
    uint16_t is_raw;
    /* It is a TCP socket that has come from a listener. */
    uint16_t is_accepted;
};

#endif
