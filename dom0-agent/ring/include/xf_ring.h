/* SPDX-License-Identifier: MIT */
/* A log ring in shared memory. Link with -lxf_ring -pthread.
 *
 * A ring is a file, best kept on a tmpfs, with one segment for each thread that writes. Writing
 * takes no lock, never waits, and makes a system call only to wake a reader or to see whether one
 * still lives. Each reader gets every record: whole and in its segment's order, or counted as lost.
 * Either side may be killed at any instruction, and may come back.
 *
 * Functions that return an int give a negative errno on failure; see xf_ring_strerror(). A ring
 * and a reader may be shared by threads, a writer and an intake may not. Close each before the one
 * that it was opened from. After fork() the child must close all that it inherited, which fails
 * with ECHILD until then, and may open the ring anew. */
#ifndef XF_RING_H
#define XF_RING_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

#ifdef __cplusplus
extern "C" {
#endif

#define XF_RING_LAYOUT 1
#define XF_RING_MAX_SEGMENTS 256
#define XF_RING_MIN_SEGMENT_BYTES 4096
#define XF_RING_MAX_SEGMENT_BYTES 0x40000000
/* A record may have this many bytes, and no more than a quarter of a segment. */
#define XF_RING_MAX_RECORD_BYTES 65536
#define XF_RING_MAX_READERS 16
/* With its NUL. */
#define XF_RING_NAME_BYTES 64

struct xf_ring;
struct xf_ring_writer;
struct xf_ring_reader;
struct xf_ring_intake;

/* What a new ring is like. Zero stands for the default. */
struct xf_ring_options {
    /* How many threads can write at once: 8. */
    uint32_t segments;
    /* A power of two: 1 MiB. */
    uint32_t segment_bytes;
    /* The file's permissions, whatever the umask: 0660. */
    uint32_t mode;
    /* When a live reader is a whole segment behind, give up the oldest record, not the newest. */
    bool overwrite;
};

/* Opens the ring at `path`, which may not be a symbolic link. If there is none and `create` is not
 * NULL, makes one; nobody ever sees it half made. A ring that exists stays as it was made. */
int xf_ring_open(const char *path, const struct xf_ring_options *create, struct xf_ring **ring);
void xf_ring_close(struct xf_ring *ring);

/* For a process that does not trust the others: if one cuts the file short, the ring turns stale
 * instead of raising SIGBUS. This installs a handler, which passes on every other fault. */
int xf_ring_guard(struct xf_ring *ring);

/* Whether `path` has ceased to be this ring, which should then be closed and opened again. */
bool xf_ring_is_stale(const struct xf_ring *ring, const char *path);

const char *xf_ring_strerror(int status);

/* Writing */

/* Takes a free segment, and goes on where its last writer stopped. */
int xf_ring_writer_open(struct xf_ring *ring, struct xf_ring_writer **writer);
void xf_ring_writer_close(struct xf_ring_writer *writer);

/* ENOBUFS: a live reader is too far behind. EMSGSIZE: the record is too long. Either way it is
 * counted as lost. */
int xf_ring_write(struct xf_ring_writer *writer, const void *bytes, size_t length);

/* The caller will offer again what found no room, so that is not counted as lost. */
#define XF_RING_WILL_RETRY 1

/* Writes records until one fails, and returns how many it wrote, or the error if that was none.
 * The rest are counted as lost. With XF_RING_WILL_RETRY only one that is too long is, and only when
 * it is the first. */
int xf_ring_write_batch(struct xf_ring_writer *writer, const struct iovec *records, int count,
                        int flags);

/* Reading */

struct xf_ring_record {
    /* A private copy, good until the intake's next read. */
    const void *bytes;
    uint32_t length;
    uint32_t segment;
    /* It counts from 0 in each segment. A gap is what was lost. */
    uint64_t sequence;
    /* When it was written: milliseconds since 1970, to within a tick of the kernel's clock. */
    uint64_t time_ms;
};

/* A new reader skips what was written before it came. Otherwise it starts at the oldest record
 * that is left, and those before that count as lost. */
#define XF_RING_FROM_END 1

/* A reader with a name goes on where the last of that name stopped, and while it lives a ring
 * without `overwrite` keeps its records. One with NULL for a name leaves no trace. */
int xf_ring_reader_open(struct xf_ring *ring, const char *name, int flags,
                        struct xf_ring_reader **reader);
void xf_ring_reader_close(struct xf_ring_reader *reader);

/* How many records the reader has missed under its name, as of each intake's last commit. */
uint64_t xf_ring_reader_lost(const struct xf_ring_reader *reader);

/* Frees the name of a reader that is not attached. */
int xf_ring_reader_forget(struct xf_ring *ring, const char *name);

/* Each thread that reads has an intake. Those of one reader share its work: each takes whichever
 * segment has records and is not in another's hands, and keeps it until it commits. */
int xf_ring_intake_open(struct xf_ring_reader *reader, struct xf_ring_intake **intake);
/* What was read and not committed will be read again. */
void xf_ring_intake_close(struct xf_ring_intake *intake);

/* Commits, and then returns up to `most` records of one segment, or 0 if none came within about
 * `timeout_ms` or a signal did. */
int xf_ring_read_batch(struct xf_ring_intake *intake, struct xf_ring_record *records, int most,
                       int timeout_ms);
int xf_ring_read(struct xf_ring_intake *intake, struct xf_ring_record *record, int timeout_ms);

/* Says that the last read's records are dealt with. */
void xf_ring_commit(struct xf_ring_intake *intake);

/* Looking on */

struct xf_ring_stat {
    uint32_t segments;
    uint32_t segment_bytes;
    uint32_t max_record_bytes;
    bool overwrite;
    /* Segments that have a writer now. */
    uint32_t writers;
    /* All that were ever offered, lost ones too. */
    uint64_t records;
    uint32_t reader_count;
    struct xf_ring_reader_stat {
        char name[XF_RING_NAME_BYTES];
        bool is_attached;
        /* Records that it has not come to yet. Some may turn out to be lost. */
        uint64_t behind;
        uint64_t lost;
    } readers[XF_RING_MAX_READERS];
};

void xf_ring_stat(struct xf_ring *ring, struct xf_ring_stat *stat);

#ifdef __cplusplus
}
#endif

#endif
