/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Finds the guest's own sk_buff of a packet. A port's program runs while QEMU or vhost-net writes
 * the packet, before the guest has its buffer back. So it is among those in flight in a transmit
 * queue, and is known by its length and its first bytes. */
#pragma once

#include <linux/if_ether.h>

#include "devices.h"

/* vhost-net writes up to 64 packets before it hands any back. */
#define MAX_IN_FLIGHT 128
#define VLAN_TAG_BYTES 4
#define SPLIT_INDEX 2
#define SPLIT_RING 4
#define PACKED_DESCRIPTOR_BYTES 16
#define PACKED_ID 12
#define PACKED_AVAILABLE_BIT 7
#define PACKED_USED_BIT 15
#define PACKED_WRAP 0x8000
#define NO_ID 0xffffffff
/* From Linux 6.11 the driver keeps flags in a buffer's pointer. */
#define POINTER_FLAGS 3ULL

/* The host has taken off an outer VLAN tag, so the bytes are compared from behind that. A user can
 * change a packet's pages after sending it, but not the part before them. */
static __always_inline bool is_same_packet(const struct walk *w, struct __sk_buff *skb,
                                           __u64 theirs)
{
    struct scratch *s = w->scratch;
    __u32 skipped = 2 * ETH_ALEN + (skb->vlan_present ? VLAN_TAG_BYTES : 0);
    __u32 length = PROBE_GET(w, 32, theirs, XF_SKB_LENGTH) - skipped;
    __u32 header_bytes = s->packet.transport_offset + (s->packet.key.src_port ? 4 : 0);
    __u64 size, data, difference = 0;

    if (length != skb->len - 2 * ETH_ALEN)
        return false;
    size = length - PROBE_GET(w, 32, theirs, XF_SKB_PAGED_LENGTH);
    data = PROBE_GET(w, 64, theirs, XF_SKB_DATA);
    if (size > length || size + 2 * ETH_ALEN < header_bytes)
        return false;
    /* The verifier wants to see both bounds of the size on the register that is passed. */
    size = size < COMPARED_BYTES ? size - 1 : COMPARED_BYTES - 1;
    barrier_var(size);
    size = (size & (COMPARED_BYTES - 1)) + 1;
    REPEAT (i, COMPARED_BYTES / 8)
        s->here[i] = s->there[i] = 0;
    copy(w, s->there, size, data + skipped);
    if (bpf_skb_load_bytes(skb, 2 * ETH_ALEN, s->here, size))
        return false;
    REPEAT (i, COMPARED_BYTES / 8)
        difference |= s->here[i] ^ s->there[i];
    return !difference && !s->has_failed;
}

/* The id of the buffer at a position of the ring, unless the device is done with it. */
static __always_inline __u32 id_at(const struct walk *w, __u32 position)
{
    struct scratch *s = w->scratch;
    __u32 descriptor, id;

    position %= s->count;
    if (!s->is_packed)
        return LOAD(w, 16, s->ring + SPLIT_RING + 2 * position);
    descriptor = LOAD(w, 32, s->ring + PACKED_DESCRIPTOR_BYTES * position + PACKED_ID);
    id = descriptor & 0xffff;
    /* Of a chain of descriptors, the device marks only the first. */
    if (id == s->last_id)
        return NO_ID;
    s->last_id = id;
    descriptor >>= 16;
    return (descriptor >> PACKED_AVAILABLE_BIT ^ descriptor >> PACKED_USED_BIT) & 1 ? id : NO_ID;
}

/* These two describe the ring in the scratch. Positions in it count on past its end. */

static __always_inline void open_split(const struct walk *w, __u64 used, __u16 cursor)
{
    struct scratch *s = w->scratch;

    s->first = LOAD(w, 16, used + SPLIT_INDEX);
    s->state_size = PROBE_FIELD(w, XF_SPLIT_STATE_SIZE);
    s->in_flight = (__u16)(LOAD(w, 16, s->ring + SPLIT_INDEX) - s->first);
    s->offset = (__u16)(cursor - s->first);
}

/* A packed ring has no index of the device's, so this begins where the guest has got to. */
static __always_inline void open_packed(const struct walk *w, __u64 queue, __u16 cursor)
{
    struct scratch *s = w->scratch;

    s->first = PROBE_GET(w, 16, queue, XF_QUEUE_RECLAIMED) & ~PACKED_WRAP;
    s->state_size = PROBE_FIELD(w, XF_PACKED_STATE_SIZE);
    s->last_id = NO_ID;
    s->in_flight =
        (PROBE_GET(w, 16, queue, XF_PACKED_NEXT) + s->count - s->first) % (s->count ?: 1);
    s->offset = (cursor + s->count - s->first) % (s->count ?: 1);
}

/* The search goes on from the last packet that was found. That keeps it short in a batch, and takes
 * identical packets in their order. */
static __always_inline void open_queue(const struct walk *w, __u64 index)
{
    const struct xf_queue *queue = &w->probe->queues[index];
    struct scratch *s = w->scratch;

    s->queue = index;
    s->is_packed = queue->is_packed;
    s->ring = queue->ring;
    s->states = queue->states;
    s->count = queue->count;
    if (s->is_packed)
        open_packed(w, queue->address, w->probe->cursors[index]);
    else
        open_split(w, queue->used, w->probe->cursors[index]);
    if (s->has_failed || !s->count)
        return;
    s->left = s->in_flight < MAX_IN_FLIGHT ? s->in_flight : MAX_IN_FLIGHT;
    if (s->offset >= s->in_flight)
        s->offset = 0;
    /* The rest of the last packet's chain is no packet of its own. */
    if (s->is_packed && s->offset)
        id_at(w, s->first + s->offset - 1);
}

enum attempt {
    TRY_NEXT,
    NONE_LEFT,
    FOUND,
};

/* Tries the next packet of a queue, or else opens the next queue. */
__noinline int xf_try_next(struct __sk_buff *skb)
{
    struct scratch *s;
    struct walk w;
    __u32 id;

    if (!resume(&w))
        return NONE_LEFT;
    s = w.scratch;
    mend(&w);
    if (!s->left) {
        if (!s->queues_left)
            return NONE_LEFT;
        s->queues_left--;
        open_queue(&w, s->next_queue++ % (w.probe->queue_count ?: 1) % XF_MAX_QUEUES);
        return TRY_NEXT;
    }
    s->left--;
    s->position = s->first + s->offset++ % s->in_flight;
    id = id_at(&w, s->position);
    if (id >= s->count)
        return TRY_NEXT;
    s->skb = LOAD(&w, 64, s->states + (__u64)id * s->state_size) & ~POINTER_FLAGS;
    return is_same_packet(&w, skb, s->skb) ? FOUND : TRY_NEXT;
}

/* It begins with the queue that had the port's last packet, or in which the last search gave up. */
__noinline int xf_is_in_a_queue(struct __sk_buff *skb)
{
    enum attempt attempt;
    struct scratch *s;
    struct walk w;
    __u8 *hint;

    if (!resume(&w))
        return false;
    s = w.scratch;
    hint = &w.probe->hints[(skb->ifindex * 13 + skb->queue_mapping) % XF_QUEUE_HINTS];
    s->next_queue = *hint;
    s->queues_left = w.probe->queue_count;
    s->left = 0;
    REPEAT (i, 2 * MAX_IN_FLIGHT)
        if ((attempt = xf_try_next(skb)) != TRY_NEXT)
            break;
    if (attempt != NONE_LEFT)
        *hint = s->queue;
    if (attempt == FOUND)
        w.probe->cursors[s->queue % XF_MAX_QUEUES] = s->position + 1;
    return attempt == FOUND;
}
