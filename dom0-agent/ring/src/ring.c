/* SPDX-License-Identifier: MIT */
/* The file: making, opening and locking it. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ring.h"

atomic_uint xf_ring_forks;

static void count_fork(void)
{
    xf_ring_forks++;
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, count_fork);
}

static bool is_possible(const struct geometry *geometry)
{
    uint32_t bytes = geometry->segment_bytes;
    return geometry->segments >= 1 && geometry->segments <= XF_RING_MAX_SEGMENTS &&
           bytes >= XF_RING_MIN_SEGMENT_BYTES && bytes <= XF_RING_MAX_SEGMENT_BYTES &&
           !(bytes & (bytes - 1));
}

static size_t words_offset(const struct geometry *geometry)
{
    size_t each = sizeof(struct segment) + XF_RING_MAX_READERS * sizeof(struct cursor);
    return (sizeof(struct header) + geometry->segments * each + 4095) & ~(size_t)4095;
}

static size_t file_size(const struct geometry *geometry)
{
    return words_offset(geometry) + (size_t)geometry->segments * geometry->segment_bytes;
}

static int fill(int fd, const struct geometry *geometry, const struct xf_ring_options *options)
{
    /* A hole that cannot be filled later would kill whoever touches it. */
    int error = posix_fallocate(fd, 0, file_size(geometry));
    if (error)
        return -error;
    if (pwrite(fd, geometry, sizeof(*geometry), 0) < 0 ||
        fchmod(fd, options->mode ? options->mode & 0777 : 0660))
        return -errno;
    return 0;
}

static int make(const char *path, const struct xf_ring_options *options)
{
    struct geometry geometry = {
        .magic = MAGIC,
        .layout = XF_RING_LAYOUT,
        .flags = options->overwrite ? OVERWRITE : 0,
        .segments = options->segments ? options->segments : 8,
        .segment_bytes = options->segment_bytes ? options->segment_bytes : 1 << 20,
    };
    char *draft;
    if (!is_possible(&geometry))
        return -EINVAL;
    if (asprintf(&draft, "%s.XXXXXX", path) < 0)
        return -ENOMEM;
    int fd = mkostemp(draft, O_CLOEXEC);
    int status = fd < 0 ? -errno : fill(fd, &geometry, options);
    /* Whoever loses a race uses the winner's. */
    if (!status && link(draft, path) && errno != EEXIST)
        status = -errno;
    if (fd >= 0) {
        unlink(draft);
        close(fd);
    }
    free(draft);
    return status;
}

static int map(struct xf_ring *ring)
{
    struct geometry *geometry = &ring->geometry;
    struct stat file;
    if (fstat(ring->fd, &file))
        return -errno;
    if (!S_ISREG(file.st_mode) ||
        pread(ring->fd, geometry, sizeof(*geometry), 0) != sizeof(*geometry) ||
        geometry->magic != MAGIC)
        return -EBADMSG;
    if (geometry->layout != XF_RING_LAYOUT)
        return -EPROTONOSUPPORT;
    if (!is_possible(geometry) || (size_t)file.st_size != file_size(geometry))
        return -EUCLEAN;

    ring->size = file.st_size;
    char *base = mmap(NULL, ring->size, PROT_READ | PROT_WRITE, MAP_SHARED, ring->fd, 0);
    if (base == MAP_FAILED)
        return -errno;
    ring->header = (struct header *)base;
    ring->segments = (struct segment *)(ring->header + 1);
    ring->cursors = (struct cursor *)(ring->segments + geometry->segments);
    ring->words = (word *)(base + words_offset(geometry));
    ring->segment_words = geometry->segment_bytes / 8;
    ring->max_record_bytes = geometry->segment_bytes / 4 < XF_RING_MAX_RECORD_BYTES
                                 ? geometry->segment_bytes / 4
                                 : XF_RING_MAX_RECORD_BYTES;
    return 0;
}

static int open_file(const char *path)
{
    int fd = open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY);
    return fd < 0 ? -errno : fd;
}

int xf_ring_open(const char *path, const struct xf_ring_options *create, struct xf_ring **opened)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);

    int fd = open_file(path);
    if (fd == -ENOENT && create) {
        int status = make(path, create);
        fd = status ? status : open_file(path);
    }
    if (fd < 0)
        return fd;
    struct xf_ring *ring = calloc(1, sizeof(*ring));
    int status = -ENOMEM;
    if (ring) {
        ring->fd = fd;
        ring->forks = xf_ring_forks;
        status = map(ring);
    }
    if (status) {
        free(ring);
        close(fd);
        return status;
    }
    *opened = ring;
    return 0;
}

void xf_ring_close(struct xf_ring *ring)
{
    if (!ring)
        return;
    xf_ring_unguard(ring);
    munmap(ring->header, ring->size);
    close(ring->fd);
    free(ring);
}

bool xf_ring_is_stale(const struct xf_ring *ring, const char *path)
{
    struct stat own, named;
    return fstat(ring->fd, &own) || lstat(path, &named) || own.st_dev != named.st_dev ||
           own.st_ino != named.st_ino || (size_t)own.st_size != ring->size ||
           memcmp(&ring->header->geometry, &ring->geometry, sizeof(ring->geometry));
}

static struct flock one_byte(short type, int lock)
{
    return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = lock, .l_len = 1};
}

int xf_ring_lock(struct xf_ring *ring, int lock)
{
    struct flock range = one_byte(F_WRLCK, lock);
    if (is_inherited(ring))
        return -ECHILD;
    if (atomic_exchange(&ring->is_locked[lock], true))
        return -EBUSY;
    if (!fcntl(ring->fd, F_OFD_SETLK, &range))
        return 0;
    ring->is_locked[lock] = false;
    return errno == EAGAIN || errno == EACCES ? -EBUSY : -errno;
}

void xf_ring_unlock(struct xf_ring *ring, int lock)
{
    struct flock range = one_byte(F_UNLCK, lock);
    /* A child shares its parent's locks. */
    if (!is_inherited(ring))
        fcntl(ring->fd, F_OFD_SETLK, &range);
    ring->is_locked[lock] = false;
}

bool xf_ring_is_locked(const struct xf_ring *ring, int lock)
{
    struct flock range = one_byte(F_WRLCK, lock);
    return ring->is_locked[lock] ||
           (!fcntl(ring->fd, F_OFD_GETLK, &range) && range.l_type != F_UNLCK);
}

const char *xf_ring_strerror(int status)
{
    switch (-status) {
    case EBADMSG:
        return "it is not a ring";
    case EPROTONOSUPPORT:
        return "it has a layout that this version does not know";
    case EUCLEAN:
        return "it is damaged; remove it, and a new one will be made";
    case ELOOP:
        return "it is a symbolic link";
    case EINVAL:
        return "a ring has 1 to 256 segments, of a power of two from 4 KiB to 1 GiB";
    case EUSERS:
        return "every segment has a writer";
    case EMLINK:
        return "it has 16 named readers; forget one";
    case EBUSY:
        return "a reader of that name is attached";
    case ESRCH:
        return "it has no reader of that name";
    case EILSEQ:
        return "a reader's name has 1 to 63 bytes";
    case ETIMEDOUT:
        return "another process keeps its list of readers locked";
    case ECHILD:
        return "it was opened before fork()";
    case ENOBUFS:
        return "a reader is a whole segment behind";
    case EMSGSIZE:
        return "the record is too long";
    default:
        return strerror(-status);
    }
}
