/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Reads what only some rules need of a sender: its parents, its name and its cgroup's path. Each
 * function fails if there is more than it has room for, and the agent then decides. */
#pragma once

#include "memory.h"

/* Without `with_parents`, the lineage is the process alone. If it fails, it leaves what is sure. */
__noinline int xf_read_lineage(__u32 with_parents)
{
    bool is_whole = false;
    struct walk w;
    __u64 process;

    if (!resume(&w))
        return false;
    mend(&w);
    process = w.scratch->finding.process;
    REPEAT (i, MAX_LINEAGE) {
        w.scratch->pids[i] = GET(&w, 32, process, XF_TASK_TGID);
        w.scratch->starts[i] = GET(&w, 64, process, XF_TASK_START);
        w.scratch->lineage = i + 1;
        if (with_parents) {
            process = GET(&w, 64, process, XF_TASK_PARENT);
            process = GET(&w, 64, process, XF_TASK_LEADER);
        }
        if ((is_whole = !with_parents || process == SYMBOL(&w, XF_INIT_TASK)))
            break;
    }
    if (w.scratch->has_failed || w.scratch->pids[0] != w.scratch->finding.pid)
        w.scratch->lineage = 0;
    return is_whole && w.scratch->lineage;
}

/* It fails for a process whose main thread has exited. */
__noinline int xf_read_image(void)
{
    __u64 mm, program;
    struct walk w;

    if (!resume(&w))
        return 0;
    mm = GET(&w, 64, w.scratch->finding.process, XF_TASK_MM);
    program = GET(&w, 64, mm, XF_MM_EXE);
    w.scratch->image = xf_image(program, GET(&w, 64, mm, XF_MM_ARG_START));
    if (mend(&w))
        w.scratch->image = 0;
    return w.scratch->image != 0;
}

static __always_inline bool read_comm(const struct walk *w)
{
    copy(w, w->scratch->comm, sizeof(w->scratch->comm),
         w->scratch->finding.process + FIELD(w, XF_TASK_COMM));
    return !w->scratch->has_failed;
}

/* Adds a name and a slash to a path of that length. Returns the new length, or 0. */
__noinline __u64 xf_extend_path(__u64 length, __u64 level)
{
    struct walk w;
    __u64 name;
    long size;

    if (!resume(&w) || length >= PATH_BYTES)
        return 0;
    name = xf_host_address(w.scratch->names[level % MAX_CGROUP_DEPTH], NAME_BYTES);
    size = bpf_probe_read_user_str((char *)w.scratch->path + length, NAME_BYTES, (void *)name);
    length += size;
    barrier_var(length);
    if (size <= 0 || length - 1 >= PATH_BYTES - 1)
        return 0;
    length %= PATH_BYTES;
    barrier_var(length);
    ((char *)w.scratch->path)[(length - 1) % PATH_BYTES] = '/';
    ((char *)w.scratch->path)[length % PATH_BYTES] = 0;
    return length;
}

/* The path ends in a slash, and is empty if the sender has no cgroup. */
__noinline int xf_read_cgroup(void)
{
    __u64 node, depth = 0, length = 1;
    struct walk w;

    if (!resume(&w))
        return false;
    w.scratch->path[0] = w.scratch->finding.cgroup ? '/' : 0;
    if (!w.scratch->finding.cgroup)
        return true;
    node = GET(&w, 64, w.scratch->finding.cgroup, XF_CGROUP_NODE);
    REPEAT (i, MAX_CGROUP_DEPTH) {
        w.scratch->names[i] = GET(&w, 64, node, XF_KERNFS_NAME);
        if (!(node = GET(&w, 64, node, XF_KERNFS_PARENT)))
            break;
        depth++;
    }
    if (node || w.scratch->has_failed)
        return false;
    /* Through memory, so that the verifier does not check the rest once for each depth. */
    *(volatile __u32 *)&w.scratch->depth = depth;
    depth = *(volatile __u32 *)&w.scratch->depth;
    REPEAT_UP_TO (i, depth, MAX_CGROUP_DEPTH)
        if (!(length = xf_extend_path(length, depth - 1 - i)))
            break;
    return length != 0;
}
