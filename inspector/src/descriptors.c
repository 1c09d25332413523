/* SPDX-License-Identifier: MIT */
#include "descriptors.h"

/* A new flow's descriptor is nearly always among the last few opened, by a young process if not by
 * a recent sender. */
#define NEWEST_DESCRIPTORS 8
#define YOUNGEST_PROCESSES 8

/* The descriptor tables of a process. Threads mostly share one, but a leader that has exited has
 * none and a thread can unshare its own. */
struct tables {
    struct xf_list threads;
    uint64_t last;
};

static struct tables tables_of(struct xf_walk *w, uint64_t process)
{
    return (struct tables){.threads = xf_threads(w, process, XF_FORWARDS)};
}

static uint64_t next_table(struct xf_walk *w, struct tables *tables)
{
    for (uint64_t thread; (thread = xf_next(w, &tables->threads));) {
        uint64_t files = xf_get64(w, thread, XF_TASK_FILES);

        if (files && files != tables->last)
            return tables->last = files;
    }
    return 0;
}

/* The stretches of a table that hold any open descriptor. */
struct chunks {
    uint64_t files, open;
    uint32_t next, count;
    const volatile uint64_t *bits;
    uint64_t spare[XF_CHUNK_WORDS], spare_bits[XF_CHUNK_WORDS];
};

static void chunks_begin(struct xf_walk *w, struct chunks *chunks, uint64_t files)
{
    uint64_t table = xf_get64(w, files, XF_FILES_TABLE);

    chunks->files = xf_get64(w, table, XF_FDTABLE_FILES);
    chunks->open = xf_get64(w, table, XF_FDTABLE_OPEN);
    chunks->next = 0;
    chunks->count = xf_get32(w, table, XF_FDTABLE_MAX) / XF_CHUNK_WORDS;
}

static const volatile uint64_t *next_chunk(struct xf_walk *w, struct chunks *chunks, uint32_t *size)
{
    /* An empty stretch is no step of its own, since one dup2() makes thousands. */
    while (chunks->next < chunks->count && (chunks->next % XF_CHUNK_WORDS || xf_step(w))) {
        uint64_t index = chunks->next++, open;

        if (index % XF_CHUNK_WORDS == 0) {
            uint32_t left = chunks->count - index;

            chunks->bits =
                xf_words(w, chunks->open + index * 8, left < XF_CHUNK_WORDS ? left : XF_CHUNK_WORDS,
                         chunks->spare_bits);
        }
        open = chunks->bits[index % XF_CHUNK_WORDS];
        if (open && xf_step(w)) {
            *size = XF_CHUNK_WORDS - __builtin_clzll(open);
            return xf_words(w, chunks->files + index * XF_CHUNK_WORDS * 8, *size, chunks->spare);
        }
    }
    return NULL;
}

void xf_each_socket_of(struct xf_walk *w, uint64_t process,
                       void (*visit)(struct xf_walk *w, uint64_t process, uint64_t file,
                                     uint64_t sock, void *context),
                       void *context)
{
    struct tables tables = tables_of(w, process);
    const volatile uint64_t *chunk;
    struct chunks chunks;
    uint32_t size;

    for (uint64_t files; (files = next_table(w, &tables));) {
        for (chunks_begin(w, &chunks, files); (chunk = next_chunk(w, &chunks, &size));) {
            for (uint32_t i = 0; i < size; i++) {
                uint64_t file = chunk[i], socket, sock;

                if (!file || !xf_step(w) ||
                    xf_get64(w, file, XF_FILE_OPS) != w->symbol[XF_SOCKET_FILE_OPS])
                    continue;
                socket = xf_get64(w, file, XF_FILE_PRIVATE);
                sock = xf_get64(w, socket, XF_SOCKET_SOCK);
                /* A socket that is being closed fails these checks, and is simply gone. */
                if (sock && xf_get64(w, socket, XF_SOCKET_FILE) == file && w->status == XF_OK)
                    visit(w, process, file, sock, context);
                else
                    xf_mend(w);
            }
        }
    }
}

enum effort {
    /* Only where the file is likely to be. */
    GLANCE,
    /* Everywhere, noting the places of the other files for later glances. */
    STUDY,
    SEARCH,
};

/* A file has two entries, so that it is rarely crowded out of both. */
static uint16_t *place_of(struct xf_walk *w, uint64_t file, int which)
{
    uint64_t hash = file * 0x9e3779b97f4a7c15;

    return &w->guest->memo->places[hash << which * XF_PLACE_BITS >> (64 - XF_PLACE_BITS)];
}

static bool is_among(const volatile uint64_t *files, uint32_t count, uint64_t file)
{
    while (count--)
        if (files[count] == file)
            return true;
    return false;
}

static bool is_where_expected(struct xf_walk *w, uint64_t files, uint64_t file)
{
    uint64_t table = xf_get64(w, files, XF_FILES_TABLE), spare[XF_CHUNK_WORDS];
    uint64_t slots = xf_get64(w, table, XF_FDTABLE_FILES);
    uint32_t capacity = xf_get32(w, table, XF_FDTABLE_MAX),
             end = xf_get32(w, files, XF_FILES_NEXT_FD);
    uint32_t count = end < NEWEST_DESCRIPTORS ? end : NEWEST_DESCRIPTORS;

    if (end <= capacity &&
        is_among(xf_words(w, slots + (end - count) * 8ULL, count, spare), count, file))
        return true;
    for (int which = 0; which < 2 && capacity > XF_CHUNK_WORDS; which++) {
        uint64_t first = (uint64_t)*place_of(w, file, which) * XF_CHUNK_WORDS;

        if (first + XF_CHUNK_WORDS <= capacity &&
            is_among(xf_words(w, slots + first * 8, XF_CHUNK_WORDS, spare), XF_CHUNK_WORDS, file))
            return true;
    }
    return false;
}

static bool is_in_table(struct xf_walk *w, uint64_t files, uint64_t file, enum effort effort)
{
    const volatile uint64_t *chunk;
    struct chunks chunks;
    uint32_t size;

    for (chunks_begin(w, &chunks, files); (chunk = next_chunk(w, &chunks, &size));) {
        for (uint32_t i = 0; effort == STUDY && chunks.count > 1 && i < size; i++) {
            uint64_t other = chunk[i];

            *place_of(w, other, 0) = *place_of(w, other, 1) = chunks.next - 1;
        }
        if (is_among(chunk, size, file))
            return true;
    }
    return false;
}

/* The table in which a process has the file, or 0. */
static uint64_t table_with(struct xf_walk *w, uint64_t process, uint64_t file, enum effort effort)
{
    struct tables tables = tables_of(w, process);

    for (uint64_t files; (files = next_table(w, &tables));) {
        if (effort == GLANCE)
            return is_where_expected(w, files, file) ? files : 0;
        if (is_in_table(w, files, file, effort))
            return files;
    }
    return 0;
}

int64_t xf_references(struct xf_walk *w, uint64_t file)
{
    /* Linux 6.13 replaced f_count with f_ref, which counts from 0. */
    return xf_get64(w, file, XF_FILE_COUNT) + xf_has(w, XF_FILE_COUNT_LESS_ONE);
}

/* Whether the process has the file in a table that no other process shares. */
static bool holds_alone(struct xf_walk *w, uint64_t process, uint64_t file, enum effort effort)
{
    uint64_t files = table_with(w, process, file, effort);
    struct xf_list threads;
    uint32_t users;

    if (!files)
        return false;
    users = xf_get32(w, files, XF_FILES_USERS);
    if (users == 1)
        return true;
    threads = xf_threads(w, process, XF_FORWARDS);
    for (uint64_t thread; (thread = xf_next(w, &threads));)
        users -= xf_get64(w, thread, XF_TASK_FILES) == files;
    return users == 0;
}

static uint64_t recent_holder(struct xf_walk *w, uint64_t file, enum effort effort)
{
    for (uint32_t i = 0; i < XF_RECENT_SENDERS && w->status == XF_OK; i++) {
        uint64_t *process = &w->guest->memo->recent_senders[i];

        if (*process && !xf_is_listed(w, *process))
            *process = 0;
        if (*process && holds_alone(w, *process, file, effort))
            return *process;
    }
    return 0;
}

static uint64_t young_holder(struct xf_walk *w, uint64_t file, enum effort effort)
{
    struct xf_list processes = xf_processes(w, XF_BACKWARDS);
    uint64_t process;

    for (uint32_t i = 0; i < YOUNGEST_PROCESSES && (process = xf_next(w, &processes)); i++)
        if (holds_alone(w, process, file, effort))
            return process;
    return 0;
}

/* With one reference there is one holder, so the first that is found is the oldest. */
static uint64_t likely_holder(struct xf_walk *w, uint64_t file)
{
    uint64_t process = 0;

    for (enum effort effort = GLANCE; effort <= STUDY && !process; effort++) {
        process = recent_holder(w, file, effort);
        if (!process)
            process = young_holder(w, file, effort);
    }
    return xf_mend(w) ? 0 : process;
}

static uint64_t oldest_holder(struct xf_walk *w, uint64_t file)
{
    struct xf_list processes = xf_processes(w, XF_FORWARDS);
    uint64_t init = 0;

    for (uint64_t process; (process = xf_next(w, &processes));) {
        if (!table_with(w, process, file, SEARCH))
            continue;
        /* pid 1 keeps a copy of every socket that it hands to a service. */
        if (xf_pid(w, process) != 1)
            return process;
        init = process;
    }
    return init;
}

static void remember(struct xf_memo *memo, uint64_t process)
{
    uint32_t i = 0;

    while (i < XF_RECENT_SENDERS - 1 && memo->recent_senders[i] != process)
        i++;
    for (; i > 0; i--)
        memo->recent_senders[i] = memo->recent_senders[i - 1];
    memo->recent_senders[0] = process;
}

uint64_t xf_holder_of(struct xf_walk *w, uint64_t file)
{
    uint64_t process =
        xf_references(w, file) == 1 && w->status == XF_OK ? likely_holder(w, file) : 0;

    if (!process)
        process = oldest_holder(w, file);
    if (process)
        remember(w->guest->memo, process);
    return process;
}

void xf_each_other_holder(struct xf_walk *w, uint64_t file, uint64_t holder,
                          void (*visit)(struct xf_walk *w, uint64_t process, void *context),
                          void *context)
{
    struct xf_list processes = xf_processes(w, XF_FORWARDS);

    if (xf_references(w, file) == 1 && holds_alone(w, holder, file, SEARCH))
        return;
    /* pid 1 keeps a copy of every socket that it hands to a service. */
    for (uint64_t process; (process = xf_next(w, &processes));)
        if (process != holder && xf_pid(w, process) != 1 && table_with(w, process, file, SEARCH) &&
            xf_is_active(w, process))
            visit(w, process, context);
}
