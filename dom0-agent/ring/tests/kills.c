/* SPDX-License-Identifier: MIT */
/* kills PATH keep|overwrite KILLS: writers and readers in processes of their own, killed at random
 * and started again. The books are kept in memory that outlives them. */
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "check.h"

#define WRITERS 3
#define READERS 2
#define MAX_SEQUENCE (1 << 24)

static const char *path;
static const char *const names[READERS] = {"a", "b"};

static struct {
    /* By writer: records whose call had begun, and had returned. */
    _Atomic uint64_t begun[WRITERS], returned[WRITERS];
    _Atomic unsigned char is_delivered[READERS][WRITERS][MAX_SEQUENCE];
} * books;

static void write_on(int own, uint32_t life)
{
    struct xf_ring *ring;
    struct xf_ring_writer *writer;
    uint64_t seed = life;
    CHECK(!xf_ring_open(path, NULL, &ring) && !xf_ring_writer_open(ring, &writer));
    for (struct label label = {life, 0}; books->begun[own] < MAX_SEQUENCE / WRITERS - BATCH;) {
        int count = 1 + next_random(&seed) % BATCH;
        books->begun[own] += count;
        int written = offer(writer, label, count, 0);
        books->returned[own] += count;
        label.number += count;
        CHECK(written > 0 || written == -ENOBUFS);
        if (written < 0 || next_random(&seed) % 16 == 0)
            sched_yield();
    }
    pause();
}

static void read_on(int own, bool until_empty)
{
    struct xf_ring *ring;
    struct xf_ring_reader *reader;
    struct xf_ring_intake *intake;
    struct xf_ring_record records[BATCH], last[WRITERS] = {0};
    struct label last_label[WRITERS] = {0};
    CHECK(!xf_ring_open(path, NULL, &ring) && !xf_ring_reader_open(ring, names[own], 0, &reader));
    CHECK(!xf_ring_intake_open(reader, &intake));
    for (int count = 1; count || !until_empty;) {
        CHECK((count = xf_ring_read_batch(intake, records, BATCH, 10)) >= 0);
        for (struct xf_ring_record *record = records; record < records + count; record++) {
            struct label label = verify(record);
            uint32_t at = record->segment;
            CHECK(at < WRITERS && record->sequence < MAX_SEQUENCE);
            CHECK(!last[at].length || record->sequence > last[at].sequence);
            /* The numbers that the writer gave are as far apart as those that the ring gave. */
            CHECK(label.writer != last_label[at].writer ||
                  label.number - last_label[at].number == record->sequence - last[at].sequence);
            last[at] = *record;
            last_label[at] = label;
            books->is_delivered[own][at][record->sequence] = true;
        }
    }
    xf_ring_intake_close(intake);
    xf_ring_reader_close(reader);
    xf_ring_close(ring);
}

static pid_t start(int role, uint32_t life)
{
    pid_t child = fork();
    CHECK(child >= 0);
    if (child)
        return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (role < WRITERS)
        write_on(role, life);
    else
        read_on(role - WRITERS, false);
    abort();
}

static void end(pid_t child)
{
    int status;
    CHECK(!kill(child, SIGKILL) && waitpid(child, &status, 0) == child);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

int main(int argc, char **argv)
{
    CHECK(argc == 4);
    struct xf_ring_options options = {
        .segments = WRITERS, .segment_bytes = 65536, .overwrite = !strcmp(argv[2], "overwrite")};
    struct xf_ring *ring;
    struct xf_ring_stat stat;
    pid_t children[WRITERS + READERS];
    uint64_t seed = 1, begun = 0, returned = 0;
    uint32_t life = 0;
    path = argv[1];
    books = mmap(NULL, sizeof(*books), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(books != MAP_FAILED && !xf_ring_open(path, &options, &ring));

    for (int role = 0; role < WRITERS + READERS; role++)
        children[role] = start(role, ++life);
    for (int kills = atoi(argv[3]); kills > 0; kills--) {
        int role = next_random(&seed) % (WRITERS + READERS);
        usleep(next_random(&seed) % 2000);
        end(children[role]);
        children[role] = start(role, ++life);
    }
    for (int role = 0; role < WRITERS + READERS; role++)
        end(children[role]);

    for (int at = 0; at < WRITERS; at++) {
        struct xf_ring_writer *successor;
        CHECK(!xf_ring_writer_open(ring, &successor));
        begun += books->begun[at];
        returned += books->returned[at];
    }
    for (int reader = 0; reader < READERS; reader++)
        read_on(reader, true);
    xf_ring_stat(ring, &stat);
    CHECK(stat.reader_count == READERS);
    for (struct xf_ring_reader_stat *it = stat.readers; it < stat.readers + READERS; it++) {
        int reader = strcmp(it->name, names[0]) != 0;
        uint64_t delivered = 0;
        for (int at = 0; at < WRITERS; at++)
            for (uint64_t sequence = 0; sequence < stat.records; sequence++)
                delivered += books->is_delivered[reader][at][sequence];
        printf("{\"begun\": %lu, \"returned\": %lu, \"records\": %lu, \"delivered\": %lu, "
               "\"lost\": %lu, \"behind\": %lu}\n",
               begun, returned, stat.records, delivered, it->lost, it->behind);
    }
}
