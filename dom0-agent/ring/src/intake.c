/* SPDX-License-Identifier: MIT */
/* Copying records out. A copy counts only if the tail had not passed it when it was complete. */
#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "ring.h"

#define COPY_WORDS (2 * XF_RING_MAX_RECORD_BYTES / 8)
/* A reader that is overtaken this often in one segment gives the others a turn. */
#define MAX_TRIES 8
/* Only a damaged ring has many records whose number is past. */
#define MAX_SKIPS 4096

struct xf_ring_intake {
    struct xf_ring_reader *reader;
    /* The segment to try first. */
    uint32_t next;
    /* The one in its hands, if not negative, and where a commit will put the cursor. */
    int held;
    struct place reached;
    uint64_t copy[COPY_WORDS];
};

int xf_ring_intake_open(struct xf_ring_reader *reader, struct xf_ring_intake **opened)
{
    struct xf_ring_intake *intake = malloc(sizeof(*intake));
    if (!intake)
        return -ENOMEM;
    intake->reader = reader;
    intake->next = reader->intakes++;
    intake->held = -1;
    *opened = intake;
    return 0;
}

void xf_ring_intake_close(struct xf_ring_intake *intake)
{
    if (intake && intake->held >= 0)
        intake->reader->is_taken[intake->held] = false;
    free(intake);
}

void xf_ring_commit(struct xf_ring_intake *intake)
{
    if (intake->held < 0 || is_inherited(intake->reader->ring))
        return;
    move_cursor(&intake->reader->cursors[intake->held], intake->reached);
    intake->reader->is_taken[intake->held] = false;
    intake->held = -1;
}

static void lose_up_to(struct place *place, uint64_t sequence)
{
    if (sequence > place->sequence) {
        place->lost += sequence - place->sequence;
        place->sequence = sequence;
    }
}

/* Copies from `place` towards `head`, which is at most a segment away, and moves it on. What is no
 * record ends the copy and is skipped, with all behind it. */
static int copy_records(struct xf_ring_intake *intake, struct place *place, uint64_t head,
                        uint64_t claimed, struct xf_ring_record *records, int most)
{
    const struct xf_ring *ring = intake->reader->ring;
    const word *words = ring->words + intake->held * ring->segment_words;
    uint64_t mask = ring->segment_words - 1, *to = intake->copy;
    int count = 0, skips = 0;
    while (count < most && skips < MAX_SKIPS && place->position != head) {
        uint64_t at = place->position;
        uint64_t sequence = get(&words[at & mask]), stamp = get(&words[(at + 1) & mask]);
        uint32_t length = length_of(stamp);
        uint64_t size = record_words(length);
        if (length > ring->max_record_bytes || size > head - at) {
            place->position = head;
            break;
        }
        if (size > (uint64_t)(intake->copy + COPY_WORDS - to))
            break;
        place->position += size;
        if (sequence < place->sequence || sequence >= claimed) {
            skips++;
            continue;
        }
        lose_up_to(place, sequence);
        place->sequence++;
        records[count++] =
            (struct xf_ring_record){to, length, intake->held, sequence, stamp >> LENGTH_BITS};
        for (at += RECORD_HEAD_WORDS; at != place->position; at++)
            *to++ = get(&words[at & mask]);
    }
    return count;
}

static int read_held(struct xf_ring_intake *intake, struct xf_ring_record *records, int most)
{
    const struct xf_ring *ring = intake->reader->ring;
    const struct segment *segment = &ring->segments[intake->held];
    intake->reached = place_of(&intake->reader->cursors[intake->held]);
    for (int tries = 0; tries < MAX_TRIES; tries++) {
        struct place place = intake->reached;
        uint64_t settled = get(&segment->settled);
        uint64_t tail = get(&segment->tail);
        uint64_t head = get(&segment->head);
        uint64_t claimed = get(&segment->claimed);
        /* Neither is past it but by damage, which must not make all later records look old. */
        settled = settled < claimed ? settled : claimed;
        place.sequence = place.sequence <= claimed ? place.sequence : settled;
        uint64_t start = place.position = place.position < tail ? tail : place.position;
        int count = 0;
        if (head - start <= ring->segment_words)
            count = copy_records(intake, &place, head, claimed, records, most);
        else /* The writer has lapped us since we read the tail, or the ring is damaged. */
            place = (struct place){head, start > head ? settled : place.sequence, place.lost};
        if (get(&segment->tail) > start) {
            /* A shorter copy is likelier to finish ahead of the writer. */
            most = most / 4 + 1;
            continue;
        }
        if (place.position == head)
            lose_up_to(&place, settled);
        intake->reached = place;
        return count;
    }
    return 0;
}

static bool has_news(const struct xf_ring_reader *reader, uint32_t index)
{
    const struct segment *segment = &reader->ring->segments[index];
    struct place place = place_of(&reader->cursors[index]);
    return atomic_load(&segment->settled) > place.sequence || get(&segment->head) != place.position;
}

static int read_any(struct xf_ring_intake *intake, struct xf_ring_record *records, int most)
{
    struct xf_ring_reader *reader = intake->reader;
    uint32_t segments = reader->ring->geometry.segments;
    for (uint32_t tried = 0; tried < segments; tried++) {
        uint32_t index = intake->next++ % segments;
        if (!has_news(reader, index) || atomic_exchange(&reader->is_taken[index], true))
            continue;
        intake->held = index;
        int count = read_held(intake, records, most);
        if (count)
            return count;
        xf_ring_commit(intake);
    }
    return 0;
}

void xf_ring_wake(struct xf_ring *ring)
{
    _Atomic uint32_t *bell = &ring->header->bell;
    uint32_t rung = atomic_load(bell);
    if (rung & 1 && atomic_compare_exchange_strong(bell, &rung, rung + 1))
        syscall(SYS_futex, bell, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

int xf_ring_read_batch(struct xf_ring_intake *intake, struct xf_ring_record *records, int most,
                       int timeout_ms)
{
    _Atomic uint32_t *bell = &intake->reader->ring->header->bell;
    if (is_inherited(intake->reader->ring))
        return -ECHILD;
    xf_ring_commit(intake);
    int count = read_any(intake, records, most);
    if (count || timeout_ms <= 0 || most <= 0)
        return count;
    uint64_t now_ms = milliseconds(CLOCK_MONOTONIC), until_ms = now_ms + timeout_ms;
    for (; now_ms < until_ms; now_ms = milliseconds(CLOCK_MONOTONIC)) {
        uint32_t rung = atomic_fetch_or(bell, 1) | 1;
        if ((count = read_any(intake, records, most)))
            return count;
        struct timespec left = {(until_ms - now_ms) / 1000, (until_ms - now_ms) % 1000 * 1000000};
        if (syscall(SYS_futex, bell, FUTEX_WAIT, rung, &left, NULL, 0) && errno != EAGAIN)
            break;
    }
    return read_any(intake, records, most);
}

int xf_ring_read(struct xf_ring_intake *intake, struct xf_ring_record *record, int timeout_ms)
{
    return xf_ring_read_batch(intake, record, 1, timeout_ms);
}
