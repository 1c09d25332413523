/* SPDX-License-Identifier: MIT */
/* Damages a small, well-formed kernel as the fuzzer's input says, and runs every entry point on it.
 * Starting from something whole gets the fuzzer to the deep paths at once. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "sample.h"

#define MAX_STEPS 3000
/* A step reads a bounded number of words, through at most five levels of page tables. */
#define MAX_READS (SAMPLE_FLOWS * MAX_STEPS * 400)

static struct sample pristine, damaged;
static uint64_t reads;

static bool read_sample(void *context, uint64_t phys, void *to, uint32_t size)
{
    assert(++reads < MAX_READS);
    assert(!size || phys / 4096 == (phys + size - 1) / 4096);
    if (phys >= SAMPLE_BYTES)
        return false;
    memcpy(to, ((struct sample *)context)->ram + phys, size);
    return true;
}

static void check_text(const char *text, size_t capacity)
{
    assert(memchr(text, 0, capacity));
}

static void check_process(void *context, const struct xf_task *process)
{
    (void)context;
    check_text(process->comm, sizeof(process->comm));
}

static void check_socket(void *context, const struct xf_socket *socket)
{
    check_process(context, &socket->holder);
}

/* As if the probe had found the socket that the lookup has, and its holder or not. */
static void start_from_finding(const struct xf_guest *guest, const struct xf_lookup *earlier,
                               uint8_t mode)
{
    /* The sample has no inode in a socket, so another of its words stands for that. */
    uint32_t field[XF_PROBE_FIELD_COUNT] = {[XF_SOCKET_INODE] = sample_member(0, XF_SOCKET_SOCK)};
    uint64_t sock = (earlier->raw.count ? &earlier->raw : &earlier->ordinary)->fit[0].sock;
    struct xf_finding finding = {.sock = sock,
                                 .process = mode & 2 ? pristine.sender : 0,
                                 .cgroup = sample_object(mode),
                                 .pid = SAMPLE_PID,
                                 .inode = mode & 4 ? 0 : sock,
                                 .is_raw = earlier->raw.count};
    struct xf_lookup lookup = {.flow = earlier->flow};

    reads = 0;
    xf_find_probed_sender(guest, field, &finding, &lookup);
    assert(lookup.parent_count <= XF_MAX_PARENTS && lookup.suspect_count <= XF_MAX_FITS);
    check_text(lookup.cgroup, sizeof(lookup.cgroup));
    check_text(lookup.executable, sizeof(lookup.executable));
}

/* `mode` picks in-place or copied reads, the method, and a filter. */
static enum xf_status inspect(uint8_t mode, struct xf_lookup lookups[SAMPLE_FLOWS])
{
    /* On the heap and of the exact size, so that a read past its end is caught. */
    static uint8_t *ram;
    struct xf_window window = {0, SAMPLE_BYTES, ram = ram ? ram : malloc(SAMPLE_BYTES)};
    struct xf_guest guest = {{&window, mode & 1, read_sample, &damaged},
                             &damaged.profile,
                             &(struct xf_memo){0},
                             MAX_STEPS};
    struct xf_filter filter = {.uids = &(uint32_t){SAMPLE_UID}, .uid_count = 1};
    struct xf_details details;
    enum xf_status status;

    if (mode & 1)
        memcpy(ram, damaged.ram, SAMPLE_BYTES);
    for (int i = 0; i < SAMPLE_FLOWS; i++)
        lookups[i].flow = damaged.flows[i];
    /* The second time has what the first one noted. */
    for (int again = 0; again < 2; again++) {
        reads = 0;
        status = xf_find_senders(&guest, mode & 2 ? XF_BY_TRAVERSAL : XF_BY_TABLES,
                                 mode & 4 ? &filter : NULL, lookups, SAMPLE_FLOWS);
    }
    for (int i = 0; i < SAMPLE_FLOWS; i++) {
        assert(lookups[i].done || lookups[i].kind == XF_SENDER_UNKNOWN);
        assert(lookups[i].parent_count <= XF_MAX_PARENTS &&
               lookups[i].candidate_count <= XF_MAX_FITS &&
               lookups[i].suspect_count <= XF_MAX_FITS);
        check_text(lookups[i].cgroup, sizeof(lookups[i].cgroup));
    }
    for (int i = 0; i < SAMPLE_FLOWS; i++)
        start_from_finding(&guest, &lookups[i], mode);
    reads = 0;
    xf_list_processes(&guest, check_process, NULL);
    reads = 0;
    xf_list_sockets(&guest, check_socket, NULL);
    reads = 0;
    xf_check_profile(&guest);
    xf_processes_are_locked(&guest);
    xf_cgroups_in_use(&guest);
    reads = 0;
    xf_find_process(&guest, SAMPLE_PID, &(struct xf_lookup){0});
    reads = 0;
    xf_process_details(&guest, &(struct xf_task){.pid = SAMPLE_PID}, true, &details);
    assert(details.command_line_size <= sizeof(details.command_line));
    return status;
}

static void expect_unknown(uint8_t first_mode, uint64_t object, enum xf_field field, uint64_t value)
{
    struct xf_lookup lookups[SAMPLE_FLOWS];

    damaged = pristine;
    sample_set(&damaged, object, field, value);
    for (uint8_t mode = first_mode; mode < 4; mode++)
        assert(inspect(mode, lookups) == XF_OK && lookups[0].kind == XF_SENDER_UNKNOWN &&
               lookups[0].doubt >= XF_DOUBT_TORN);
}

/* The search for a holder runs out of steps, as a guest's user can make it do. */
static void expect_the_probes_user(const struct xf_lookup *earlier)
{
    uint32_t field[XF_PROBE_FIELD_COUNT] = {[XF_SOCKET_INODE] = sample_member(0, XF_SOCKET_SOCK)};
    struct xf_guest guest = {
        {NULL, 0, read_sample, &pristine}, &pristine.profile, &(struct xf_memo){0}, 0};
    uint64_t sock = earlier->ordinary.fit[0].sock;

    for (uint32_t uid = 0; uid < 2; uid++) {
        struct xf_finding finding = {.sock = sock, .inode = sock, .uid = uid};
        struct xf_lookup lookup = {.flow = earlier->flow};

        reads = 0;
        xf_find_probed_sender(&guest, field, &finding, &lookup);
        assert(lookup.kind == (uid ? XF_SENDER_USER : XF_SENDER_UNKNOWN) && lookup.task.uid == uid);
    }
}

/* Shows that the sample is whole, and that the classic kinds of damage end in "unknown". */
int LLVMFuzzerInitialize(void)
{
    struct xf_lookup lookups[SAMPLE_FLOWS];

    sample_build(&pristine);
    damaged = pristine;
    for (uint8_t mode = 0; mode < 8; mode++) {
        assert(inspect(mode, lookups) == XF_OK);
        for (int i = 0; i < SAMPLE_FLOWS; i++)
            assert(lookups[i].kind != XF_SENDER_UNKNOWN && lookups[i].task.pid == SAMPLE_PID &&
                   !strcmp(lookups[i].cgroup, "/name"));
    }
    expect_the_probes_user(&lookups[0]);
    expect_unknown(0, pristine.cgroup_node, XF_KERNFS_PARENT, pristine.cgroup_node);
    expect_unknown(0, pristine.sender, XF_TASK_CRED, 0xffffc90012345678);
    expect_unknown(0, pristine.sender, XF_TASK_FILES, 0x1000);
    /* Only the traversal comes upon these. */
    expect_unknown(2, pristine.sender, XF_TASK_TASKS, sample_member(pristine.init, XF_TASK_TASKS));
    expect_unknown(2, pristine.sender_table, XF_FDTABLE_MAX, 0xffffffff);
    return 0;
}

/* Any number, or a pointer to an object, or one to a member. */
static uint64_t word(uint8_t kind, uint64_t value)
{
    if (kind % 8 < 5)
        return value;
    return kind % 8 == 5 ? sample_object(value)
                         : sample_member(sample_object(value), (value >> 8) % XF_FIELD_COUNT);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct __attribute__((packed)) {
        uint8_t kind, object, field;
        uint64_t value;
    } edit;
    struct xf_lookup lookups[SAMPLE_FLOWS];

    damaged = pristine;
    for (size_t at = 1; at + sizeof(edit) <= size; at += sizeof(edit)) {
        memcpy(&edit, data + at, sizeof(edit));
        if (edit.kind % 8 == 0)
            damaged.profile.field[edit.field % XF_FIELD_COUNT] =
                edit.object ? (uint32_t)edit.value : XF_ABSENT;
        else if (edit.kind % 8 == 1)
            memcpy(damaged.ram +
                       (edit.kind / 8 << 16 | edit.object << 8 | edit.field) % (SAMPLE_BYTES - 8),
                   &(uint64_t){edit.value}, 8);
        else if (edit.kind % 8 == 2)
            damaged.profile.symbol[edit.field % XF_SYMBOL_COUNT] =
                sample_object(edit.value) + edit.object;
        else
            sample_set(&damaged, sample_object(edit.object), edit.field % XF_FIELD_COUNT,
                       word(edit.kind, edit.value));
    }
    inspect(size ? data[0] : 0, lookups);
    return 0;
}
