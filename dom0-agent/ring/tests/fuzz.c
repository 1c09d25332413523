/* SPDX-License-Identifier: MIT */
/* Scribbles on a ring between reads and writes, which must then end, and stay in bounds. */
#include "../src/ring.h"
#include "check.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char path[64];
    struct xf_ring *ring;
    struct xf_ring_writer *writer;
    struct xf_ring_reader *reader;
    struct xf_ring_intake *intake;
    struct xf_ring_record records[BATCH];
    struct xf_ring_stat stat;
    if (size < 1)
        return 0;
    struct xf_ring_options options = {.segments = 1, .segment_bytes = 4096, .overwrite = *data & 1};
    snprintf(path, sizeof(path), "/dev/shm/xf-ring-fuzz-%d", getpid());
    CHECK(!xf_ring_open(path, &options, &ring) && !unlink(path));
    CHECK(!xf_ring_writer_open(ring, &writer) && !xf_ring_reader_open(ring, "a", 0, &reader));
    CHECK(!xf_ring_intake_open(reader, &intake));

    word *targets[] = {(word *)ring->segments, (word *)ring->cursors, ring->words,
                       (word *)ring->header->slots};
    for (const uint8_t *step = data + 1; step + 4 <= data + size; step += 4) {
        word *target = targets[step[1] & 3] + (step[1] & 2 ? step[1] >> 2 : step[1] >> 5);
        switch (step[0] % 6) {
        case 0:
            *target += (uint64_t)(int8_t)step[2] << step[3] % 64;
            break;
        case 1:
            *target = (uint64_t)(int8_t)step[2] << step[3] % 64;
            break;
        case 2:
            offer(writer, (struct label){step[2], step[3]}, 1 + step[1] % BATCH, 0);
            break;
        case 3:
            xf_ring_writer_close(writer);
            CHECK(!xf_ring_writer_open(ring, &writer));
            break;
        case 4:
            xf_ring_stat(ring, &stat);
            break;
        default:
            for (int at = xf_ring_read_batch(intake, records, 1 + step[1] % BATCH, 0); at--;) {
                unsigned char copy[1024];
                memcpy(copy, records[at].bytes, records[at].length);
                CHECK(records[at].length <= sizeof(copy) && !records[at].segment);
            }
        }
    }
    xf_ring_intake_close(intake);
    xf_ring_reader_close(reader);
    xf_ring_writer_close(writer);
    xf_ring_close(ring);
    return 0;
}
