/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Lists the transmit queues of the guest's virtio NICs. The probe does that itself when it misses a
 * packet, so it follows a reloaded driver or a new NIC at once, with or without the agent. */
#pragma once

#include "memory.h"

#define MAX_DEVICES 256
#define VIRTIO_NIC 1
/* Some packets are never found, and must not each cost a search. */
#define LIST_EVERY_NS 20000000

static __always_inline void describe_queue(const struct walk *w, struct xf_queue *it, __u64 queue)
{
    it->address = queue;
    it->is_packed = PROBE_GET(w, 8, queue, XF_QUEUE_LAYOUT) & 1;
    if (it->is_packed) {
        it->ring = PROBE_GET(w, 64, queue, XF_PACKED_DESCRIPTORS);
        it->states = PROBE_GET(w, 64, queue, XF_PACKED_STATES);
        it->count = PROBE_GET(w, 32, queue, XF_PACKED_COUNT);
    } else {
        it->ring = PROBE_GET(w, 64, queue, XF_SPLIT_AVAILABLE);
        it->used = PROBE_GET(w, 64, queue, XF_SPLIT_USED);
        it->states = PROBE_GET(w, 64, queue, XF_SPLIT_STATES);
        it->count = PROBE_GET(w, 32, queue, XF_SPLIT_COUNT);
    }
}

/* These two take a node of a list, and return the next. */
__noinline __u64 xf_list_queue(__u64 node, __u64 virtio)
{
    struct walk w;
    __u64 queue, count;

    if (!resume(&w))
        return 0;
    queue = node - PROBE_FIELD(&w, XF_QUEUE_LIST);
    if (node == virtio + PROBE_FIELD(&w, XF_VIRTIO_QUEUES) ||
        PROBE_GET(&w, 64, queue, XF_QUEUE_DEVICE) != virtio)
        return 0;
    /* Queues that receive and transmit take turns. */
    if (PROBE_GET(&w, 32, queue, XF_QUEUE_INDEX) & 1) {
        count = w.scratch->queue_count;
        if (count >= XF_MAX_QUEUES)
            return 0;
        w.scratch->queue_count = count + 1;
        describe_queue(&w, &w.probe->queues[count], queue);
    }
    return LOAD(&w, 64, node);
}

__noinline __u64 xf_list_device(__u64 node)
{
    struct walk w;
    __u64 virtio, queue;

    if (!resume(&w) || node == SYMBOL(&w, XF_INIT_NET) + FIELD(&w, XF_NET_DEVICES))
        return 0;
    virtio = PROBE_GET(&w, 64, node - FIELD(&w, XF_DEVICE_LIST), XF_DEVICE_PARENT);
    if (virtio) {
        virtio -= PROBE_FIELD(&w, XF_VIRTIO_DEVICE);
        if (PROBE_GET(&w, 32, virtio, XF_VIRTIO_KIND) == VIRTIO_NIC) {
            queue = PROBE_GET(&w, 64, virtio, XF_VIRTIO_QUEUES);
            REPEAT (i, 2 * XF_MAX_QUEUES)
                if (!(queue = xf_list_queue(queue, virtio)))
                    break;
        }
    }
    return LOAD(&w, 64, node);
}

/* Returns whether it was due. A program that reads the list meanwhile can only miss its packet. */
__noinline int xf_list_queues(void)
{
    __u64 now = bpf_ktime_get_ns(), node;
    struct walk w;

    if (!resume(&w) || now - w.probe->listed_ns < LIST_EVERY_NS)
        return false;
    refill(&w);
    w.scratch->queue_count = 0;
    node = GET(&w, 64, SYMBOL(&w, XF_INIT_NET), XF_NET_DEVICES);
    REPEAT (i, MAX_DEVICES)
        if (!(node = xf_list_device(node)))
            break;
    w.probe->queue_count = w.scratch->queue_count;
    w.probe->listed_ns = now;
    refill(&w);
    return true;
}
