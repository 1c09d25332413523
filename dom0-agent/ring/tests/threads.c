/* SPDX-License-Identifier: MIT */
/* threads PATH keep|retry|overwrite RECORDS: writers, and readers of several threads each, in one
 * process. Built with ThreadSanitizer, which sees races only within one mapping. */
#include <pthread.h>
#include <sched.h>

#include "check.h"

#define WRITERS 4
#define READERS 2
#define INTAKES 3

static struct xf_ring *ring;
static uint32_t each;
static int write_flags;
static atomic_bool is_written;
static pthread_barrier_t all_have_segments;

/* Plain on purpose: unless a segment is in one thread's hands at a time, these are races. */
static struct tally {
    struct xf_ring_reader *reader;
    uint64_t next[WRITERS], delivered[WRITERS], skipped[WRITERS];
    atomic_int busy_intakes;
} tallies[READERS];

static void *write_all(void *argument)
{
    struct label label = {(uintptr_t)argument, 0};
    uint64_t seed = label.writer;
    struct xf_ring_writer *writer;
    CHECK(!xf_ring_writer_open(ring, &writer));
    pthread_barrier_wait(&all_have_segments);
    while (label.number < each) {
        uint32_t count = 1 + next_random(&seed) % BATCH;
        count = count < each - label.number ? count : each - label.number;
        int written = offer(writer, label, count, write_flags);
        CHECK(written > 0 || written == -ENOBUFS);
        label.number += !write_flags ? count : written > 0 ? (uint32_t)written : 0;
        if (written < 0 || next_random(&seed) % 4 == 0)
            sched_yield();
    }
    xf_ring_writer_close(writer);
    return NULL;
}

static void *read_all(void *argument)
{
    struct tally *tally = argument;
    struct xf_ring_intake *intake;
    struct xf_ring_record records[BATCH];
    uint64_t seed = 1, own = 0;
    CHECK(!xf_ring_intake_open(tally->reader, &intake));
    for (bool is_last = false, has_read = true; has_read || !is_last;) {
        is_last = is_written;
        int count = next_random(&seed) % 4 ? xf_ring_read_batch(intake, records, BATCH, 5)
                                           : xf_ring_read(intake, records, 5);
        CHECK(count >= 0);
        for (struct xf_ring_record *record = records; record < records + count; record++) {
            CHECK(verify(record).number == record->sequence);
            CHECK(record->sequence >= tally->next[record->segment]);
            tally->skipped[record->segment] += record->sequence - tally->next[record->segment];
            tally->next[record->segment] = record->sequence + 1;
            tally->delivered[record->segment]++;
        }
        has_read = count;
        own += count;
    }
    tally->busy_intakes += own > 0;
    xf_ring_intake_close(intake);
    return NULL;
}

int main(int argc, char **argv)
{
    CHECK(argc == 4);
    struct xf_ring_options options = {
        .segments = WRITERS, .segment_bytes = 8192, .overwrite = !strcmp(argv[2], "overwrite")};
    pthread_t writers[WRITERS], intakes[READERS][INTAKES];
    write_flags = strcmp(argv[2], "retry") ? 0 : XF_RING_WILL_RETRY;
    each = atoi(argv[3]);
    CHECK(!xf_ring_open(argv[1], &options, &ring));
    pthread_barrier_init(&all_have_segments, NULL, WRITERS);
    for (int reader = 0; reader < READERS; reader++) {
        CHECK(!xf_ring_reader_open(ring, reader ? "b" : "a", 0, &tallies[reader].reader));
        for (int at = 0; at < INTAKES; at++)
            CHECK(!pthread_create(&intakes[reader][at], NULL, read_all, &tallies[reader]));
    }
    for (uintptr_t at = 0; at < WRITERS; at++)
        CHECK(!pthread_create(&writers[at], NULL, write_all, (void *)at));
    for (int at = 0; at < WRITERS; at++)
        pthread_join(writers[at], NULL);
    is_written = true;

    for (int reader = 0; reader < READERS; reader++) {
        struct tally *tally = &tallies[reader];
        uint64_t delivered = 0, missing = 0;
        for (int at = 0; at < INTAKES; at++)
            pthread_join(intakes[reader][at], NULL);
        for (int at = 0; at < WRITERS; at++) {
            delivered += tally->delivered[at];
            missing += tally->skipped[at] + each - tally->next[at];
        }
        printf("{\"delivered\": %lu, \"missing\": %lu, \"lost\": %lu, \"busy_intakes\": %d}\n",
               delivered, missing, xf_ring_reader_lost(tally->reader), tally->busy_intakes);
        xf_ring_reader_close(tally->reader);
    }
    xf_ring_close(ring);
}
