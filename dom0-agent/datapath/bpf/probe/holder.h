/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Confirms who holds a socket, among the guest's recent senders and its youngest processes.
 *
 * Only a file with one reference is looked for, as the first holder that is found is then the only
 * one. All else is left to the inspector, whose rules for shared sockets need a search of everyone.
 */
#pragma once

#include "cgroups.h"
#include "socket.h"

#define YOUNGEST_PROCESSES 8
#define MAX_CHUNKS 32
#define MAX_THREADS 16
/* As the inspector has it. */
#define ACTIVE_NS 2000000000LL
#define TASK_RUNNING 0
/* A chunk of descriptors counts as so many reads. */
#define CHUNK_READS 16

enum effort {
    /* Only where the newest descriptor is. */
    GLANCE,
    SEARCH,
};

__noinline int xf_is_in_chunk(__u64 slots)
{
    struct walk w;

    if (!resume(&w) || w.scratch->reads_left < CHUNK_READS + MAX_READS / 8)
        return false;
    w.scratch->reads_left -= CHUNK_READS;
    copy(&w, w.scratch->files, sizeof(w.scratch->files), slots);
    REPEAT (i, CHUNK_FILES)
        if (w.scratch->files[i] == w.scratch->file)
            return true;
    return false;
}

static __always_inline bool is_in_table(const struct walk *w, __u64 files, enum effort effort)
{
    __u64 table = GET(w, 64, files, XF_FILES_TABLE), slots = GET(w, 64, table, XF_FDTABLE_FILES);
    __u32 chunks = GET(w, 32, table, XF_FDTABLE_MAX) / CHUNK_FILES, newest = 0;

    if (chunks > 1)
        newest = (GET(w, 32, files, XF_FILES_NEXT_FD) - 1) / CHUNK_FILES % chunks;
    if (effort == GLANCE || !chunks)
        return chunks && xf_is_in_chunk(slots + newest * CHUNK_FILES * 8ULL);
    REPEAT_UP_TO (i, chunks - 1, MAX_CHUNKS) {
        if (xf_is_in_chunk(slots + (newest + i + 1) % chunks * CHUNK_FILES * 8ULL))
            return true;
    }
    return false;
}

/* `process` may have gone long ago, and its memory be anything. */
__noinline int xf_holds_alone(__u64 process, __u32 effort)
{
    __u64 files, node, signal;
    struct walk w;
    __u32 users;

    if (!process || !resume(&w))
        return false;
    mend(&w);
    files = GET(&w, 64, process, XF_TASK_FILES);
    if (!files || !is_in_table(&w, files, effort))
        return false;
    /* Another process may share the table, which threads do too. */
    users = GET(&w, 32, files, XF_FILES_USERS);
    signal = GET(&w, 64, process, XF_TASK_SIGNAL);
    if (users != 1 && users != PROBE_GET(&w, 32, signal, XF_SIGNAL_THREAD_COUNT))
        return false;
    node = LOAD(&w, 64, process + FIELD(&w, XF_TASK_TASKS) + BACKWARDS);
    return LOAD(&w, 64, node) == process + FIELD(&w, XF_TASK_TASKS) &&
           GET(&w, 64, process, XF_TASK_LEADER) == process && !w.scratch->has_failed;
}

#define HAS_RUN 1

/* Takes a thread's node in its list. Returns HAS_RUN, or the next node, or 0 at the end. */
__noinline __u64 xf_has_run(__u64 node, __u64 head)
{
    __u64 thread, queue, rq, now;
    struct walk w;

    if (!resume(&w) || node == head)
        return 0;
    thread = node - FIELD(&w, XF_TASK_THREAD_NODE);
    if (!HAS(&w, XF_TASK_CFS_RQ) || GET(&w, 32, thread, XF_TASK_STATE) == TASK_RUNNING)
        return HAS_RUN;
    queue = GET(&w, 64, thread, XF_TASK_CFS_RQ);
    rq = GET(&w, 64, queue, XF_CFS_RQ_RQ);
    now = GET(&w, 64, rq, XF_RQ_CLOCK);
    if ((__s64)(now - GET(&w, 64, thread, XF_TASK_LAST_RAN)) < ACTIVE_NS)
        return HAS_RUN;
    return LOAD(&w, 64, node);
}

/* A datagram from an idle holder's socket was sent by a child that has closed its copy. */
static __always_inline bool can_have_sent(const struct walk *w, __u64 threads)
{
    __u32 proto = w->scratch->packet.key.proto;
    __u64 node;

    if (!w->scratch->finding.is_raw &&
        (proto == IPPROTO_TCP || proto == IPPROTO_SCTP || proto == IPPROTO_DCCP))
        return true;
    node = LOAD(w, 64, threads);
    REPEAT (i, MAX_THREADS)
        if ((node = xf_has_run(node, threads)) <= HAS_RUN)
            break;
    return node == HAS_RUN;
}

/* Makes the finding the holder's, if all of it can be read and the socket is still open. */
__noinline int xf_take_holder(__u64 process)
{
    __u64 threads, cred, cgroup = 0;
    struct xf_finding *finding;
    __u32 uid, pid, start_ns;
    struct walk w;

    if (!resume(&w))
        return false;
    finding = &w.scratch->finding;
    threads = GET(&w, 64, process, XF_TASK_SIGNAL) + FIELD(&w, XF_SIGNAL_THREADS);
    if (!can_have_sent(&w, threads))
        return false;
    if (HAS(&w, XF_TASK_CGROUPS)) {
        __u64 youngest = LOAD(&w, 64, threads + BACKWARDS) - FIELD(&w, XF_TASK_THREAD_NODE);

        cgroup = cgroup_of_thread(&w, youngest);
    }
    cred = GET(&w, 64, process, XF_TASK_CRED);
    uid = GET(&w, 32, cred, XF_CRED_UID);
    pid = GET(&w, 32, process, XF_TASK_TGID);
    start_ns = GET(&w, 32, process, XF_TASK_START);
    /* A closed socket's file may have been reused, by the very process that was found. */
    if (GET(&w, 64, finding->sock, XF_SOCK_SOCKET) != w.scratch->socket || w.scratch->has_failed)
        return false;
    finding->process = process;
    finding->cgroup = cgroup;
    finding->uid = uid;
    finding->pid = pid;
    finding->start_ns = start_ns;
    return true;
}

static __always_inline __s64 references(const struct walk *w, __u64 file)
{
    /* Linux 6.13 replaced f_count with f_ref, which counts from 0. */
    return GET(w, 64, file, XF_FILE_COUNT) + HAS(w, XF_FILE_COUNT_LESS_ONE);
}

/* Its file loses its last reference well before the socket lets go of that. */
static __always_inline bool has_been_closed(const struct walk *w)
{
    return (w->scratch->file && references(w, w->scratch->file) <= 0) ||
           GET(w, 64, w->scratch->finding.sock, XF_SOCK_SOCKET) != w->scratch->socket;
}

static __always_inline __u64 recent_holder(const struct walk *w, enum effort effort)
{
    REPEAT (i, XF_LIKELY_SENDERS) {
        __u64 process = w->probe->senders[i];

        if (xf_holds_alone(process, effort)) {
            w->probe->senders[i] = w->probe->senders[0];
            return w->probe->senders[0] = process;
        }
    }
    return 0;
}

static __always_inline __u64 young_holder(const struct walk *w)
{
    __u64 node = SYMBOL(w, XF_INIT_TASK) + FIELD(w, XF_TASK_TASKS);

    REPEAT (i, YOUNGEST_PROCESSES) {
        node = LOAD(w, 64, node + BACKWARDS);
        if (xf_holds_alone(node - FIELD(w, XF_TASK_TASKS), GLANCE))
            goto found;
    }
    return 0;
found:
    REPEAT (i, XF_LIKELY_SENDERS - 1)
        w->probe->senders[XF_LIKELY_SENDERS - 1 - i] = w->probe->senders[XF_LIKELY_SENDERS - 2 - i];
    return w->probe->senders[0] = node - FIELD(w, XF_TASK_TASKS);
}

static __always_inline __u64 only_holder(const struct walk *w)
{
    w->scratch->file = GET(w, 64, w->scratch->socket, XF_SOCKET_FILE);
    if (references(w, w->scratch->file) != 1 || mend(w))
        return 0;
    return recent_holder(w, GLANCE) ?: young_holder(w) ?: recent_holder(w, SEARCH);
}

__noinline int xf_probe_holder(void)
{
    struct xf_finding *finding;
    struct walk w;
    __u64 process;

    if (!resume(&w) || w.scratch->stage != HAS_SOCKET)
        return 0;
    finding = &w.scratch->finding;
    refill(&w);
    process = finding->inode ? only_holder(&w) : 0;
    refill(&w);
    if (!process || !xf_take_holder(process)) {
        refill(&w);
        finding->cgroup = cgroup_of_socket(&w, finding->sock);
        if (finding->inode && has_been_closed(&w))
            finding->inode = 0;
    }
    if (finding->cgroup)
        finding->cgroup_serial = PROBE_GET(&w, 32, finding->cgroup, XF_CGROUP_SERIAL);
    w.scratch->stage = w.scratch->has_failed ? MISSED : COMPLETE;
    return 0;
}

/* Leaves the stage COMPLETE or MISSED. It costs little if it has been done for the packet. */
static __always_inline void probe(struct __sk_buff *skb)
{
    xf_probe_socket(skb);
    xf_probe_holder();
}
