/* libvmi_walk RAM fresh|stale <PROFILE: visits every socket of every process through LibVMI, and
 * prints how many there are and the best time of a few walks. A fresh walk begins by flushing the
 * caches, as one must that is to see what a running guest holds now. */
#include <err.h>
#include <libvmi/libvmi.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "xf_profile.h"

#define WALKS 5
#define MAX_FILES 65536

static vmi_instance_t vmi;
static struct xf_profile profile;
static int processes, sockets;

static void copy(uint64_t address, void *to, size_t size)
{
    ACCESS_CONTEXT(context, .tm = VMI_TM_PROCESS_PT, .pt = profile.paging.root, .addr = address,
                   .pm = VMI_PM_IA32E);

    if (vmi_read(vmi, &context, size, to, NULL) != VMI_SUCCESS)
        errx(1, "cannot read %#lx", address);
}

static uint64_t member(uint64_t object, enum xf_field field, size_t size)
{
    uint64_t value = 0;

    copy(object + profile.field[field], &value, size);
    return value;
}

static void visit_files(uint64_t table)
{
    static uint64_t files[MAX_FILES];
    uint32_t count = member(table, XF_FDTABLE_MAX, 4);

    if (count > MAX_FILES)
        errx(1, "a process has %u descriptors", count);
    copy(member(table, XF_FDTABLE_FILES, 8), files, count * sizeof(*files));
    for (uint32_t fd = 0; fd < count; fd++) {
        uint64_t sock;

        if (!files[fd] || member(files[fd], XF_FILE_OPS, 8) != profile.symbol[XF_SOCKET_FILE_OPS])
            continue;
        sock = member(member(files[fd], XF_FILE_PRIVATE, 8), XF_SOCKET_SOCK, 8);
        sockets += member(sock, XF_SOCK_SRC_PORT, 2) != 0;
    }
}

static void walk(void)
{
    uint64_t first = profile.symbol[XF_INIT_TASK], task = first;

    processes = sockets = 0;
    while ((task = member(task, XF_TASK_TASKS, 8) - profile.field[XF_TASK_TASKS]) != first) {
        uint64_t files = member(task, XF_TASK_FILES, 8);

        processes++;
        if (files)
            visit_files(member(files, XF_FILES_TABLE, 8));
    }
}

static double now_us(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

int main(int argc, char **argv)
{
    double best = 1e9;

    if (argc != 3 || fread(&profile, sizeof(profile), 1, stdin) != 1)
        errx(2, "usage: libvmi_walk RAM fresh|stale <PROFILE");
    if (vmi_init(&vmi, VMI_FILE, argv[1], VMI_INIT_DOMAINNAME, NULL, NULL) != VMI_SUCCESS)
        errx(1, "LibVMI does not open %s", argv[1]);
    for (int left = WALKS; left; left--) {
        double start = now_us(), took;

        if (!strcmp(argv[2], "fresh")) {
            vmi_pagecache_flush(vmi);
            vmi_v2pcache_flush(vmi, ~0ULL);
        }
        walk();
        took = now_us() - start;
        best = took < best ? took : best;
    }
    printf("{\"processes\": %d, \"sockets\": %d, \"microseconds\": %.1f}\n", processes, sockets,
           best);
    return 0;
}
