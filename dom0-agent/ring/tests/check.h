/* SPDX-License-Identifier: MIT */
/* Records whose every byte follows from who wrote them and when, so that a torn one shows. */
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "xf_ring.h"

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition);                        \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

#define MAX_LENGTH 300
#define BATCH 16

struct label {
    uint32_t writer;
    uint32_t number;
};

static inline uint64_t next_random(uint64_t *state)
{
    *state = *state * 6364136223846793005 + 1442695040888963407;
    return *state >> 33;
}

static inline size_t compose(struct label label, unsigned char *bytes)
{
    uint64_t state = (uint64_t)label.writer << 32 | label.number;
    size_t length = sizeof(label) + next_random(&state) % (MAX_LENGTH - sizeof(label));
    memcpy(bytes, &label, sizeof(label));
    for (size_t at = sizeof(label); at < length; at++)
        bytes[at] = next_random(&state);
    return length;
}

static inline struct label verify(const struct xf_ring_record *record)
{
    unsigned char expected[MAX_LENGTH];
    struct label label;
    CHECK(record->length >= sizeof(label));
    memcpy(&label, record->bytes, sizeof(label));
    CHECK(compose(label, expected) == record->length);
    CHECK(!memcmp(expected, record->bytes, record->length));
    return label;
}

/* Offers `count` records from `first` on, and returns what the ring does. */
static inline int offer(struct xf_ring_writer *writer, struct label first, int count, int flags)
{
    unsigned char bytes[BATCH][MAX_LENGTH];
    struct iovec records[BATCH];
    for (int at = 0; at < count; at++, first.number++)
        records[at] = (struct iovec){bytes[at], compose(first, bytes[at])};
    if (count == 1 && !flags)
        return xf_ring_write(writer, bytes[0], records[0].iov_len) ?: 1;
    return xf_ring_write_batch(writer, records, count, flags);
}
