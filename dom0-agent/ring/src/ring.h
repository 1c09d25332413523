/* SPDX-License-Identifier: MIT */
/* One process's view of a ring. Nothing in the file is trusted to index anything. */
#ifndef XF_RING_PRIVATE_H
#define XF_RING_PRIVATE_H

#include <time.h>

#include "layout.h"

struct xf_ring {
    int fd;
    unsigned forks;
    struct geometry geometry;
    uint32_t max_record_bytes;
    uint64_t segment_words;
    size_t size;
    struct header *header;
    struct segment *segments;
    struct cursor *cursors;
    word *words;
    /* The kernel does not tell the threads that share `fd` apart. */
    atomic_bool is_locked[LOCKS];
};

struct xf_ring_reader {
    struct xf_ring *ring;
    /* Negative for one without a name, whose cursors are its own. */
    int slot;
    struct cursor *cursors;
    atomic_uint intakes;
    atomic_bool is_taken[XF_RING_MAX_SEGMENTS];
};

/* How many times this process's line has forked. */
extern atomic_uint xf_ring_forks;

static inline bool is_inherited(const struct xf_ring *ring)
{
    return ring->forks != atomic_load_explicit(&xf_ring_forks, memory_order_relaxed);
}

static inline struct cursor *cursors_of(const struct xf_ring *ring, int slot)
{
    return ring->cursors + (size_t)slot * ring->geometry.segments;
}

static inline uint64_t milliseconds(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* EBUSY if anyone has it. */
int xf_ring_lock(struct xf_ring *ring, int lock);
void xf_ring_unlock(struct xf_ring *ring, int lock);
bool xf_ring_is_locked(const struct xf_ring *ring, int lock);

void xf_ring_wake(struct xf_ring *ring);
void xf_ring_unguard(struct xf_ring *ring);

#endif
