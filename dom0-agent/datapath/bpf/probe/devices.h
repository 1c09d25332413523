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

/* Returns the next queue's node, or 0. */
static __always_inline __u64 list_queue(const struct walk *w, __u64 node, __u64 virtio)
{
    __u64 queue = node - PROBE_FIELD(w, XF_QUEUE_LIST), count;

    if (node == virtio + PROBE_FIELD(w, XF_VIRTIO_QUEUES) ||
        PROBE_GET(w, 64, queue, XF_QUEUE_DEVICE) != virtio)
        return 0;
    /* Queues that receive and transmit take turns. */
    if (PROBE_GET(w, 32, queue, XF_QUEUE_INDEX) & 1) {
        count = w->scratch->queue_count;
        if (count >= XF_MAX_QUEUES)
            return 0;
        w->scratch->queue_count = count + 1;
        describe_queue(w, &w->probe->queues[count], queue);
    }
    return LOAD(w, 64, node);
}

/* Takes the next queue of a device, or else the next device. Returns whether there was one. */
__noinline int xf_list_next(void)
{
    struct scratch *s;
    struct walk w;
    __u64 parent;

    if (!resume(&w))
        return false;
    s = w.scratch;
    if (s->queue_node) {
        s->queue_node = list_queue(&w, s->queue_node, s->virtio);
        return true;
    }
    if (!s->device_node || s->device_node == SYMBOL(&w, XF_INIT_NET) + FIELD(&w, XF_NET_DEVICES))
        return false;
    parent = PROBE_GET(&w, 64, s->device_node - FIELD(&w, XF_DEVICE_LIST), XF_DEVICE_PARENT);
    s->virtio = parent - PROBE_FIELD(&w, XF_VIRTIO_DEVICE);
    if (parent && PROBE_GET(&w, 32, s->virtio, XF_VIRTIO_KIND) == VIRTIO_NIC)
        s->queue_node = PROBE_GET(&w, 64, s->virtio, XF_VIRTIO_QUEUES);
    s->device_node = LOAD(&w, 64, s->device_node);
    return true;
}

/* Returns whether it was due. A program that reads the list meanwhile can only miss its packet. */
__noinline int xf_list_queues(void)
{
    __u64 now = bpf_ktime_get_ns();
    struct walk w;

    if (!resume(&w) || now - w.probe->listed_ns < LIST_EVERY_NS)
        return false;
    refill(&w);
    w.scratch->queue_count = w.scratch->queue_node = 0;
    w.scratch->device_node = GET(&w, 64, SYMBOL(&w, XF_INIT_NET), XF_NET_DEVICES);
    REPEAT (i, MAX_DEVICES + 2 * XF_MAX_QUEUES)
        if (!xf_list_next())
            break;
    w.probe->queue_count = w.scratch->queue_count;
    w.probe->listed_ns = now;
    refill(&w);
    return true;
}
