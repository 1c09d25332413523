/* SPDX-License-Identifier: MIT */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "ring.h"

/* A full segment makes its writer ask the kernel this often whether the readers still live. */
#define ROLL_CALL_EVERY_MS 10

struct xf_ring_writer {
    struct xf_ring *ring;
    int index;
    struct segment *segment;
    word *words;
    uint64_t tail, head, sequence;
    /* No live reader needs what lies before this, as of `roster`. */
    uint64_t read_by_all;
    uint64_t roster;
    uint64_t roll_call_ms;
    bool is_alive[XF_RING_MAX_READERS];
};

static void roll_call(struct xf_ring_writer *writer)
{
    struct xf_ring *ring = writer->ring;
    writer->roster = get(&ring->header->roster);
    writer->roll_call_ms = milliseconds(CLOCK_MONOTONIC_COARSE);
    writer->read_by_all = 0;
    for (int slot = 0; slot < XF_RING_MAX_READERS; slot++)
        writer->is_alive[slot] =
            get(&ring->header->slots[slot].is_used) && xf_ring_is_locked(ring, READER_LOCK(slot));
}

static uint64_t slowest_position(const struct xf_ring_writer *writer)
{
    uint64_t slowest = UINT64_MAX;
    for (int slot = 0; slot < XF_RING_MAX_READERS; slot++) {
        if (!writer->is_alive[slot])
            continue;
        uint64_t position = place_of(&cursors_of(writer->ring, slot)[writer->index]).position;
        slowest = position < slowest ? position : slowest;
    }
    return slowest;
}

static bool may_give_up(struct xf_ring_writer *writer, uint64_t before)
{
    if (writer->ring->geometry.flags & OVERWRITE)
        return true;
    if (writer->roster != get(&writer->ring->header->roster))
        roll_call(writer);
    if (before <= writer->read_by_all || before <= (writer->read_by_all = slowest_position(writer)))
        return true;
    if (milliseconds(CLOCK_MONOTONIC_COARSE) < writer->roll_call_ms + ROLL_CALL_EVERY_MS)
        return false;
    roll_call(writer);
    return before <= (writer->read_by_all = slowest_position(writer));
}

static bool make_room(struct xf_ring_writer *writer, uint64_t words)
{
    uint64_t size = writer->ring->segment_words, used = writer->head - writer->tail, freed = 0;
    if (used + words <= size)
        return true;
    /* A tail that moved with each record would always be just ahead of a reader that is behind. */
    uint64_t headroom = writer->ring->geometry.flags & OVERWRITE ? size / 16 : 0;
    while (freed < used + words + headroom - size)
        freed +=
            record_words(length_of(get(&writer->words[(writer->tail + freed + 1) & (size - 1)])));
    /* It is more only if someone has scribbled on a length. */
    freed = freed < used ? freed : used;
    if (!may_give_up(writer, writer->tail + freed))
        return false;
    put(&writer->segment->tail, writer->tail += freed);
    return true;
}

static void append(struct xf_ring_writer *writer, const char *bytes, uint32_t length,
                   uint64_t time_ms)
{
    uint64_t mask = writer->ring->segment_words - 1, at = writer->head, piece;
    word *words = writer->words;
    put(&writer->segment->claimed, writer->sequence + 1);
    put(&words[at++ & mask], writer->sequence++);
    put(&words[at++ & mask], time_ms << LENGTH_BITS | length);
    for (; length >= 8; length -= 8, bytes += 8) {
        memcpy(&piece, bytes, 8);
        put(&words[at++ & mask], piece);
    }
    if (length) {
        piece = 0;
        memcpy(&piece, bytes, length);
        put(&words[at++ & mask], piece);
    }
    put(&writer->segment->head, writer->head = at);
}

static void settle(struct xf_ring_writer *writer)
{
    put(&writer->segment->claimed, writer->sequence);
    /* Sequentially consistent, as is a reader's last look: it sees this, or we see its bell. */
    atomic_store(&writer->segment->settled, writer->sequence);
    xf_ring_wake(writer->ring);
}

int xf_ring_write_batch(struct xf_ring_writer *writer, const struct iovec *records, int count,
                        int flags)
{
    uint64_t time_ms = milliseconds(CLOCK_REALTIME_COARSE);
    int written = 0, status = 0;
    if (is_inherited(writer->ring))
        return -ECHILD;
    while (written < count && !status) {
        size_t length = records[written].iov_len;
        if (length > writer->ring->max_record_bytes)
            status = -EMSGSIZE;
        else if (!make_room(writer, record_words(length)))
            status = -ENOBUFS;
        else
            append(writer, records[written++].iov_base, length, time_ms);
    }
    if (flags & XF_RING_WILL_RETRY)
        writer->sequence += !written && status == -EMSGSIZE;
    else if (status)
        writer->sequence += count - written;
    settle(writer);
    return written ? written : status;
}

int xf_ring_write(struct xf_ring_writer *writer, const void *bytes, size_t length)
{
    int status = xf_ring_write_batch(writer, &(struct iovec){(void *)bytes, length}, 1, 0);
    return status < 0 ? status : 0;
}

int xf_ring_writer_open(struct xf_ring *ring, struct xf_ring_writer **opened)
{
    struct xf_ring_writer *writer = calloc(1, sizeof(*writer));
    int status = writer ? -EBUSY : -ENOMEM;
    for (uint32_t index = 0; status == -EBUSY && index < ring->geometry.segments; index++)
        status = xf_ring_lock(ring, WRITER_LOCK(writer->index = index));
    if (status) {
        free(writer);
        return status == -EBUSY ? -EUSERS : status;
    }
    writer->ring = ring;
    writer->segment = &ring->segments[writer->index];
    writer->words = ring->words + writer->index * ring->segment_words;
    writer->head = get(&writer->segment->head);
    writer->tail = get(&writer->segment->tail);
    writer->sequence = get(&writer->segment->claimed);
    if (writer->head - writer->tail > ring->segment_words)
        put(&writer->segment->tail, writer->tail = writer->head);
    roll_call(writer);
    /* A record that the last writer died over is lost from here on. */
    settle(writer);
    *opened = writer;
    return 0;
}

void xf_ring_writer_close(struct xf_ring_writer *writer)
{
    if (writer)
        xf_ring_unlock(writer->ring, WRITER_LOCK(writer->index));
    free(writer);
}
