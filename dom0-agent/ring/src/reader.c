/* SPDX-License-Identifier: MIT */
/* Readers: their names, and how far each has come. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ring.h"

#define ROSTER_PATIENCE_MS 1000

union name {
    char text[XF_RING_NAME_BYTES];
    uint64_t words[NAME_WORDS];
};

static union name name_in(const struct slot *slot)
{
    union name name;
    for (int at = 0; at < NAME_WORDS; at++)
        name.words[at] = get(&slot->name[at]);
    name.text[XF_RING_NAME_BYTES - 1] = '\0';
    return name;
}

/* The slot of that name, or with NULL a free one. */
static int find_slot(const struct xf_ring *ring, const char *name)
{
    for (int index = 0; index < XF_RING_MAX_READERS; index++) {
        const struct slot *slot = &ring->header->slots[index];
        if (get(&slot->is_used) ? name && !strcmp(name_in(slot).text, name) : !name)
            return index;
    }
    return name ? -ESRCH : -EMLINK;
}

static int lock_roster(struct xf_ring *ring)
{
    for (int waited_ms = 0; waited_ms < ROSTER_PATIENCE_MS; waited_ms++) {
        int status = xf_ring_lock(ring, ROSTER_LOCK);
        if (status != -EBUSY)
            return status;
        usleep(1000);
    }
    return -ETIMEDOUT;
}

static void start_cursors(const struct xf_ring_reader *reader, int flags)
{
    for (uint32_t index = 0; index < reader->ring->geometry.segments; index++) {
        struct place start = {0};
        /* In this order a record that comes meanwhile is skipped, and not taken for lost. */
        if (flags & XF_RING_FROM_END) {
            start.position = get(&reader->ring->segments[index].head);
            start.sequence = get(&reader->ring->segments[index].claimed);
        }
        move_cursor(&reader->cursors[index], start);
    }
}

static int take_slot(struct xf_ring_reader *reader, const char *text, int flags)
{
    struct xf_ring *ring = reader->ring;
    int known = find_slot(ring, text);
    reader->slot = known >= 0 ? known : find_slot(ring, NULL);
    int status = reader->slot < 0 ? reader->slot : xf_ring_lock(ring, READER_LOCK(reader->slot));
    if (status)
        return status;
    reader->cursors = cursors_of(ring, reader->slot);
    if (known < 0) {
        struct slot *slot = &ring->header->slots[reader->slot];
        union name name = {0};
        strcpy(name.text, text);
        for (int at = 0; at < NAME_WORDS; at++)
            put(&slot->name[at], name.words[at]);
        start_cursors(reader, flags);
        put(&slot->is_used, true);
    }
    ring->header->roster++;
    return 0;
}

static int attach(struct xf_ring_reader *reader, const char *name, int flags)
{
    if (!name) {
        size_t size = reader->ring->geometry.segments * sizeof(struct cursor);
        reader->slot = -1;
        reader->cursors = aligned_alloc(_Alignof(struct cursor), size);
        if (!reader->cursors)
            return -ENOMEM;
        memset(reader->cursors, 0, size);
        start_cursors(reader, flags);
        return 0;
    }
    if (!*name || strlen(name) >= XF_RING_NAME_BYTES)
        return -EILSEQ;
    int status = lock_roster(reader->ring);
    if (status)
        return status;
    status = take_slot(reader, name, flags);
    xf_ring_unlock(reader->ring, ROSTER_LOCK);
    return status;
}

int xf_ring_reader_open(struct xf_ring *ring, const char *name, int flags,
                        struct xf_ring_reader **opened)
{
    struct xf_ring_reader *reader = calloc(1, sizeof(*reader));
    if (!reader)
        return -ENOMEM;
    reader->ring = ring;
    int status = attach(reader, name, flags);
    if (status)
        free(reader);
    else
        *opened = reader;
    return status;
}

void xf_ring_reader_close(struct xf_ring_reader *reader)
{
    if (!reader)
        return;
    if (reader->slot < 0) {
        free(reader->cursors);
    } else {
        xf_ring_unlock(reader->ring, READER_LOCK(reader->slot));
        reader->ring->header->roster++;
    }
    free(reader);
}

int xf_ring_reader_forget(struct xf_ring *ring, const char *name)
{
    int status = lock_roster(ring);
    if (status)
        return status;
    int slot = find_slot(ring, name);
    status = slot < 0 ? slot : xf_ring_is_locked(ring, READER_LOCK(slot)) ? -EBUSY : 0;
    if (!status)
        put(&ring->header->slots[slot].is_used, false);
    xf_ring_unlock(ring, ROSTER_LOCK);
    return status;
}

uint64_t xf_ring_reader_lost(const struct xf_ring_reader *reader)
{
    uint64_t lost = 0;
    for (uint32_t index = 0; index < reader->ring->geometry.segments; index++)
        lost += place_of(&reader->cursors[index]).lost;
    return lost;
}

static void stat_reader(const struct xf_ring *ring, int slot, struct xf_ring_reader_stat *stat)
{
    strcpy(stat->name, name_in(&ring->header->slots[slot]).text);
    stat->is_attached = xf_ring_is_locked(ring, READER_LOCK(slot));
    for (uint32_t index = 0; index < ring->geometry.segments; index++) {
        struct place place = place_of(&cursors_of(ring, slot)[index]);
        uint64_t settled = get(&ring->segments[index].settled);
        stat->behind += settled > place.sequence ? settled - place.sequence : 0;
        stat->lost += place.lost;
    }
}

void xf_ring_stat(struct xf_ring *ring, struct xf_ring_stat *stat)
{
    *stat = (struct xf_ring_stat){
        .segments = ring->geometry.segments,
        .segment_bytes = ring->geometry.segment_bytes,
        .max_record_bytes = ring->max_record_bytes,
        .overwrite = ring->geometry.flags & OVERWRITE,
    };
    for (uint32_t index = 0; index < stat->segments; index++) {
        stat->writers += xf_ring_is_locked(ring, WRITER_LOCK(index));
        stat->records += get(&ring->segments[index].settled);
    }
    for (int slot = 0; slot < XF_RING_MAX_READERS; slot++)
        if (get(&ring->header->slots[slot].is_used))
            stat_reader(ring, slot, &stat->readers[stat->reader_count++]);
}
