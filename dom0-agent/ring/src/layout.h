/* SPDX-License-Identifier: MIT */
/* Layout 1 of a ring's file, in the machine's byte order:
 *
 *     struct header
 *     struct segment   [segments]
 *     struct cursor    [XF_RING_MAX_READERS][segments]
 *     words            [segments][segment_bytes / 8], from the next multiple of 4096
 *
 * A position counts the words ever written to a segment, and is taken modulo its size. A record is
 * a word with its sequence number, a word with its time and length, and its bytes, padded to a
 * word.
 *
 * Who is alive is told by open file description locks on single bytes of the file, which the kernel
 * lifts when their holder dies.
 *
 * Every access is atomic, as a reader may be copying the very words that are being overwritten.
 * Stores release and loads acquire, which on x86 costs nothing. */
#ifndef XF_RING_LAYOUT_H
#define XF_RING_LAYOUT_H

#include <stdatomic.h>

#include "xf_ring.h"

typedef _Atomic uint64_t word;

/* "xf-ring\n" */
#define MAGIC 0x0a676e69722d6678
#define OVERWRITE 1
#define LINE __attribute__((aligned(64)))
#define NAME_WORDS (XF_RING_NAME_BYTES / 8)
#define RECORD_HEAD_WORDS 2
#define LENGTH_BITS 20

#define ROSTER_LOCK 0
#define READER_LOCK(slot) (1 + (slot))
#define WRITER_LOCK(segment) (1 + XF_RING_MAX_READERS + (segment))
#define LOCKS WRITER_LOCK(XF_RING_MAX_SEGMENTS)

/* It never changes, and is read once. */
struct geometry {
    uint64_t magic;
    uint32_t layout;
    uint32_t flags;
    uint32_t segments;
    uint32_t segment_bytes;
};

struct slot {
    /* Set last, when the name and the cursors are in place. */
    word is_used;
    word name[NAME_WORDS];
};

struct header {
    struct geometry geometry;
    /* A futex. It is odd while a reader may be asleep. */
    _Atomic uint32_t bell LINE;
    /* It changes when a reader attaches or leaves. */
    word roster;
    struct slot slots[XF_RING_MAX_READERS] LINE;
};

struct segment {
    /* The position of the oldest whole record. It moves before that record is touched. */
    word tail LINE;
    /* Where the next record goes. It moves when a record is complete. */
    word head;
    /* The next sequence number, raised before a record is written so that none is used twice. */
    word claimed;
    /* Raised afterwards: each record below it lies before `head`, or is lost. */
    word settled;
};

/* The copy that is not current is written first, so that a kill leaves a whole one. */
struct cursor {
    word current LINE;
    struct {
        word position;
        word sequence;
        word lost;
    } copies[2];
};

_Static_assert(sizeof(struct header) == 1280 && sizeof(struct segment) == 64 &&
                   sizeof(struct cursor) == 64,
               "a change of layout needs a new version");

static inline uint64_t get(const word *from)
{
    return atomic_load_explicit(from, memory_order_acquire);
}

static inline void put(word *to, uint64_t value)
{
    atomic_store_explicit(to, value, memory_order_release);
}

static inline uint32_t length_of(uint64_t time_and_length)
{
    return time_and_length & ((1 << LENGTH_BITS) - 1);
}

static inline uint64_t record_words(uint32_t length)
{
    return RECORD_HEAD_WORDS + (length + 7) / 8;
}

/* A cursor's value. */
struct place {
    uint64_t position;
    uint64_t sequence;
    uint64_t lost;
};

static inline struct place place_of(const struct cursor *cursor)
{
    unsigned at = get(&cursor->current) & 1;
    return (struct place){get(&cursor->copies[at].position), get(&cursor->copies[at].sequence),
                          get(&cursor->copies[at].lost)};
}

static inline void move_cursor(struct cursor *cursor, struct place to)
{
    unsigned at = ~get(&cursor->current) & 1;
    put(&cursor->copies[at].position, to.position);
    put(&cursor->copies[at].sequence, to.sequence);
    put(&cursor->copies[at].lost, to.lost);
    put(&cursor->current, at);
}

#endif
