/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Reads the guest kernel's memory from the host's kernel, through QEMU's own mapping of it.
 *
 * Every read goes through `xf_host_address`, which allows only the guest's RAM, and counts it as
 * one even if it takes up to five more in the page tables. A read that fails yields zeroes and sets
 * `has_failed`, so callers need no check after each. No read faults a page in, or waits. */
#pragma once

#include <xf_probe.h>

#include "../key.h"
#include "../maps.h"
#include "../parse.h"
#include "../port.h"
#include "shared.h"

#define PAGE_BYTES 4096
#define COMPARED_BYTES 128
#define CHUNK_FILES 64
#define MAX_LINEAGE 16
#define MAX_CGROUP_DEPTH 16
#define NAME_BYTES 256
#define SAMPLED_VALUES 16
#define PATH_BYTES 512
/* For each part of the probe's work on a packet. */
#define MAX_READS 1024

/* Not in any user's address space, so the kernel refuses to read it. */
#define NOWHERE (1ULL << 63)

/* A test that loads the programs without the agent sets this, so that all of them are verified. */
#ifndef ANY_OFFSET
#define ANY_OFFSET 0
#endif

/* In the host's kernel: of `mm` in a task, and of an address space's number. Both stay 0 where the
 * probe cannot run, and the verifier then leaves it out. */
const volatile __u32 task_mm_offset = ANY_OFFSET, mm_number_offset;

enum stage {
    UNTRIED,
    MISSED,
    HAS_SOCKET,
    /* The holder has been looked for. */
    COMPLETE,
};

/* The work on one packet. A function that is not static takes no pointer before Linux 5.12, so it
 * is kept here, for each CPU. All guests' programs share it. */
struct scratch {
    struct xf_finding finding;
    __u32 stage;
    __u32 target;
    __u32 reads_left;
    __u32 has_failed;
    /* The one that was read last. */
    struct xf_bank bank;

    struct packet packet;
    struct consulted consulted;
    /* For sample.h: a bit for each field, and its value. */
    __u64 sampled_fields, sampled_values[SAMPLED_VALUES];
    /* For devices.h. */
    __u64 device_node, queue_node, virtio, queue_count;
    /* For queues.h. */
    __u64 ring, states, skb;
    __u32 queue, next_queue, queues_left;
    __u32 is_packed, count, state_size, last_id, first, in_flight, left, offset, position;
    /* For socket.h and holder.h. */
    __u64 socket, file;
    /* For lineage.h. The sender itself comes first. */
    __u64 starts[MAX_LINEAGE];
    __u32 pids[MAX_LINEAGE], lineage, depth;
    __u64 image, comm[2];
    __u64 path[(PATH_BYTES + NAME_BYTES) / 8 + 1];
    /* For by_sender.h. */
    __u64 dst_high, dst_low, outcome;
    __u32 service, traits;

    union {
        struct {
            __u64 here[COMPARED_BYTES / 8], there[COMPARED_BYTES / 8];
        };
        __u64 files[CHUNK_FILES];
        __u64 names[MAX_CGROUP_DEPTH];
    };
};

struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(max_entries, 1);
    __uint(key_size, sizeof(__u32));
    __uint(value_size, sizeof(struct scratch));
} scratch SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(map_flags, BPF_F_MMAPABLE);
    __uint(max_entries, 1);
    __uint(key_size, sizeof(__u32));
    __uint(value_size, sizeof(struct xf_probe));
} xf_probe SEC(".maps");

static __always_inline void begin_work(const struct packet *packet)
{
    struct scratch *s = only_entry(&scratch);

    if (!s)
        return;
    s->stage = UNTRIED;
    s->sampled_fields = 0;
    s->consulted = (struct consulted){.traffic = XF_UNCOUNTED};
    s->packet = *packet;
}

struct walk {
    struct scratch *scratch;
    struct xf_probe *probe;
    const struct xf_probed_guest *guest;
};

/* Goes on with the packet that the probe has begun. */
static __always_inline bool resume(struct walk *w)
{
    w->scratch = only_entry(&scratch);
    w->probe = only_entry(&xf_probe);
    if (!task_mm_offset || !w->scratch || !w->probe)
        return false;
    w->guest = &w->probe->targets[w->scratch->target & 1].guest;
    return true;
}

static __always_inline bool is_aimed(void)
{
    const struct xf_probe *probe = only_entry(&xf_probe);

    return task_mm_offset && probe && probe->targets[probe->current & 1].address_space;
}

static __always_inline void refill(const struct walk *w)
{
    w->scratch->reads_left = MAX_READS;
    w->scratch->has_failed = false;
}

/* Forgives a failure in a guess. */
static __always_inline bool mend(const struct walk *w)
{
    bool had_failed = w->scratch->has_failed;

    w->scratch->has_failed = false;
    return had_failed;
}

/* A binary search, with no branch for the verifier to follow. */
static __always_inline const struct xf_bank *bank_at(const struct xf_probed_guest *guest,
                                                     __u64 phys)
{
    __u64 at = 0;

    REPEAT (i, 8) {
        __u64 step = XF_MAX_BANKS / 2 >> i, before = guest->banks[at + step].phys - 1 - phys;

        barrier_var(before);
        step &= (__s64)before >> 63;
        /* Or the compiler would make an OR of this, whose bounds older verifiers do not know. */
        barrier_var(step);
        at += step;
    }
    return &guest->banks[at];
}

static __always_inline __u64 within(const struct xf_bank *bank, __u64 phys, __u64 size)
{
    __u64 offset = phys - bank->phys;

    return offset < bank->size && size <= bank->size - offset ? bank->host + offset : NOWHERE;
}

#define ENTRY_PRESENT 0x1
#define ENTRY_LARGE 0x80
#define ENTRY_FRAME 0x000ffffffffff000ULL

static __always_inline __u64 translate(const struct xf_probed_guest *guest, __u64 virt)
{
    __u64 entry = guest->profile.paging.root;

    REPEAT (i, 5) {
        __u32 level = 5 - i, shift = 3 + 9 * level;
        __u64 slot = (entry & ENTRY_FRAME) + (virt >> shift & 511) * 8;

        if (level > guest->profile.paging.levels)
            continue;
        bpf_probe_read_user(&entry, 8, (void *)within(bank_at(guest, slot), slot, 8));
        if (!(entry & ENTRY_PRESENT))
            break;
        if (level == 1 || (level <= 3 && entry & ENTRY_LARGE))
            return (entry & ENTRY_FRAME) >> shift << shift | (virt & ((1ULL << shift) - 1));
    }
    return NOWHERE;
}

/* Where QEMU has so many bytes of the guest's kernel, or NOWHERE. */
__noinline __u64 xf_host_address(__u64 virt, __u64 size)
{
    struct walk w;
    __u64 phys, host;

    /* The lower half belongs to the guest's users. */
    if (!resume(&w) || !w.scratch->reads_left || (__s64)virt >= 0)
        return NOWHERE;
    w.scratch->reads_left--;
    phys = virt - w.guest->profile.direct_map;
    if (phys >= w.guest->profile.direct_map_size)
        phys = virt % PAGE_BYTES + size <= PAGE_BYTES ? translate(w.guest, virt) : NOWHERE;
    host = within(&w.scratch->bank, phys, size);
    if (host != NOWHERE)
        return host;
    w.scratch->bank = *bank_at(w.guest, phys);
    return within(&w.scratch->bank, phys, size);
}

static __always_inline void copy(const struct walk *w, void *to, __u32 size, __u64 virt)
{
    long status = bpf_probe_read_user(to, size, (void *)xf_host_address(virt, size));

    w->scratch->has_failed |= status;
}

#define LOAD(w, bits, virt)                                                                        \
    ({                                                                                             \
        __u##bits loaded;                                                                          \
        copy(w, &loaded, sizeof(loaded), virt);                                                    \
        loaded;                                                                                    \
    })

/* The profile's fields and the probe's are numbered apart, so each has its own way to be read. */
#define FIELD(w, name) ((w)->guest->profile.field[name])
#define PROBE_FIELD(w, name) ((w)->guest->field[name])
#define GET(w, bits, base, name)                                                                   \
    ({                                                                                             \
        __u64 member = (base) + FIELD(w, name);                                                    \
        LOAD(w, bits, member);                                                                     \
    })
#define PROBE_GET(w, bits, base, name) LOAD(w, bits, (base) + PROBE_FIELD(w, name))
#define HAS(w, name) (FIELD(w, name) != XF_ABSENT)
#define SYMBOL(w, name) ((w)->guest->profile.symbol[name])

/* The offset of `prev` in a list's node. */
#define BACKWARDS 8

/* RPS and redirects run a port's program in some other task, whose memory is not the guest's. */
static __always_inline bool runs_in(__u64 address_space)
{
    __u64 mm, number;

    bpf_probe_read_kernel(&mm, sizeof(mm), (void *)bpf_get_current_task() + task_mm_offset);
    if (!mm)
        return false;
    bpf_probe_read_kernel(&number, sizeof(number), (void *)mm + mm_number_offset);
    return number == address_space;
}

/* Returns whether the guest can be read, and still runs the kernel that the agent has described. */
static __always_inline bool enter_guest(struct walk *w)
{
    const struct xf_target *target;

    w->scratch->target = *(volatile __u64 *)&w->probe->current & 1;
    target = &w->probe->targets[w->scratch->target & 1];
    if (!target->address_space || !runs_in(target->address_space))
        return false;
    w->guest = &target->guest;
    w->scratch->bank.size = 0;
    refill(w);
    return LOAD(w, 32, w->guest->boot_mark_address) == w->guest->boot_mark && !mend(w);
}
