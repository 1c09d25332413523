/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Tells the agent the host kernel's number for a process's address space. The agent runs it by
 * hand, over a question instead of a packet.
 *
 * A pid would not do: it is used again, it differs between namespaces, and vhost-net's worker has
 * another. The process is named by one of its files in /proc that the agent has open. */
#include <linux/bpf.h>
#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>

#include "shared.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

/* The loader takes the real offsets from the host's BTF. */
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct hlist_node {
    struct hlist_node *next;
};
struct hlist_head {
    struct hlist_node *first;
};
struct pid {
    struct hlist_head tasks[1];
};
struct inode {
    unsigned long i_ino;
};
struct proc_inode {
    struct pid *pid;
    struct inode vfs_inode;
};
struct file {
    struct inode *f_inode;
};
struct fdtable {
    struct file **fd;
};
struct files_struct {
    struct fdtable *fdt;
};
typedef struct {
    __u64 ctx_id;
} mm_context_t;
struct mm_struct {
    mm_context_t context;
};
struct task_struct {
    struct mm_struct *mm;
    struct files_struct *files;
    struct hlist_node pid_links[1];
};
#pragma clang attribute pop

#define OFFSET(type, member) bpf_core_field_offset(((struct type *)0)->member)

static __always_inline struct task_struct *task_behind(__u32 descriptor)
{
    struct task_struct *agent = (void *)bpf_get_current_task();
    struct proc_inode *inode;
    struct file *file;
    void *link;

    bpf_probe_read_kernel(&file, sizeof(file), BPF_CORE_READ(agent, files, fdt, fd) + descriptor);
    inode = (void *)BPF_CORE_READ(file, f_inode) - OFFSET(proc_inode, vfs_inode);
    link = BPF_CORE_READ(inode, pid, tasks[0].first);
    return link - OFFSET(task_struct, pid_links);
}

SEC("tc")
int xf_address_space(struct __sk_buff *skb)
{
    struct xf_address_space question;
    struct task_struct *task;

    if (bpf_skb_load_bytes(skb, 0, &question, sizeof(question)))
        return -1;
    task = task_behind(question.descriptor);
    question.number = BPF_CORE_READ(task, mm, context.ctx_id);
    question.task_mm_offset = OFFSET(task_struct, mm);
    question.mm_number_offset = OFFSET(mm_struct, context.ctx_id);
    return bpf_skb_store_bytes(skb, 0, &question, sizeof(question), 0);
}
