/* SPDX-License-Identifier: MIT */
/* Where things are in one running kernel. profiles/src/schema.rs says how each value is found. */
#ifndef XF_PROFILE_H
#define XF_PROFILE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Changes with either list below. */
#define XF_PROFILE_VERSION 4

/* Guest virtual addresses. One that the kernel lacks is 0. */
enum xf_symbol {
    XF_INIT_TASK,
    XF_INIT_NET,
    XF_NET_NAMESPACES,
    XF_SOCKET_FILE_OPS,
    XF_TCP_HASHINFO,
    XF_TCP4_SECRET,
    XF_TCP6_SECRET,
    XF_TCP6_ADDRESS_SECRET,
    XF_UDP_TABLE,
    XF_PING_SLOTS,
    XF_RAW4_SLOTS,
    XF_RAW6_SLOTS,
    XF_MODULES,
    XF_CONNTRACK_SLOTS,
    XF_CONNTRACK_SLOT_COUNT,
    XF_TASKLIST_LOCK,
    XF_ROOT_CGROUP,
    XF_SYMBOL_COUNT
};

/* Offsets in bytes; _BIT ones in bits; _SIZE ones are sizes. One that the kernel lacks is
 * XF_ABSENT. */
#define XF_ABSENT 0xffffffff
enum xf_field {
    XF_TASK_TASKS,
    XF_TASK_TGID,
    XF_TASK_COMM,
    XF_TASK_START,
    XF_TASK_CRED,
    XF_TASK_PARENT,
    XF_TASK_LEADER,
    XF_TASK_FILES,
    XF_TASK_SIGNAL,
    XF_TASK_THREAD_NODE,
    XF_TASK_STATE,
    XF_TASK_LAST_RAN,
    XF_TASK_CFS_RQ,
    XF_TASK_CGROUPS,
    XF_TASK_MM,
    XF_CRED_UID,
    XF_SIGNAL_THREADS,
    XF_CFS_RQ_RQ,
    XF_RQ_CLOCK,
    XF_CSS_SET_CGROUP,
    XF_CSS_SET_LINKS,
    XF_LINK_NODE,
    XF_LINK_CGROUP,
    XF_CGROUP_HIERARCHY,
    XF_HIERARCHY_NAME,
    XF_CGROUP_DESCENDANTS,
    XF_CGROUP_NODE,
    XF_KERNFS_PARENT,
    XF_KERNFS_NAME,
    XF_MM_EXE,
    XF_MM_PGD,
    XF_MM_ARG_START,
    XF_MM_ARG_END,

    XF_FILES_USERS,
    XF_FILES_TABLE,
    XF_FILES_NEXT_FD,
    XF_FDTABLE_MAX,
    XF_FDTABLE_FILES,
    XF_FDTABLE_OPEN,
    XF_FILE_OPS,
    XF_FILE_PRIVATE,
    XF_FILE_COUNT,
    XF_FILE_COUNT_LESS_ONE,
    XF_FILE_INODE,
    XF_FILE_MOUNT,
    XF_FILE_DENTRY,
    XF_INODE_NUMBER,
    XF_DENTRY_PARENT,
    XF_DENTRY_NAME,
    XF_MOUNT_VFSMOUNT,
    XF_MOUNT_ROOT,
    XF_MOUNT_PARENT,
    XF_MOUNT_POINT,

    XF_SOCKET_FILE,
    XF_SOCKET_SOCK,
    XF_SOCK_FAMILY,
    XF_SOCK_STATE,
    XF_SOCK_SRC_PORT,
    XF_SOCK_DST_PORT,
    XF_SOCK_SRC4,
    XF_SOCK_DST4,
    XF_SOCK_SRC6,
    XF_SOCK_DST6,
    XF_SOCK_V6ONLY_BIT,
    XF_SOCK_NET,
    XF_SOCK_NODE,
    XF_SOCK_HASH,
    XF_SOCK_LISTENER,
    XF_SOCK_TYPE,
    XF_SOCK_PROTOCOL,
    XF_SOCK_WIDE_PROTOCOL,
    XF_SOCK_SOCKET,
    XF_SOCK_UID,
    XF_SOCK_CGROUP,
    XF_SOCK_KERNEL_BIT,
    XF_SOCK_BACKLOG_LIMIT,
    XF_SOCK_FILTER,
    XF_SOCK_USER_LOCKS_BIT,
    XF_TCP_UNACKED,
    XF_MPTCP_FIRST,
    XF_PACKET_ETHERTYPE,
    XF_PACKET_RX_RING,

    XF_NET_LIST,
    XF_NET_OWNER,
    XF_NET_HASH_MIX,
    XF_NET_TCP_HASHINFO,
    XF_NET_UDP_TABLE,
    XF_NET_PACKET_SOCKETS,
    XF_NET_DEVICES,
    XF_NET_CONF4,
    XF_NET_CONF6,
    XF_CONF4_FORWARDING,
    XF_CONF6_FORWARDING,
    XF_DEVICE_LIST,
    XF_DEVICE_IP4,
    XF_DEVICE_IP6,
    XF_IP4_ADDRESSES,
    XF_IP6_ADDRESSES,
    XF_ADDRESS4_NEXT,
    XF_ADDRESS4_VALUE,
    XF_ADDRESS6_LIST,
    XF_ADDRESS6_VALUE,
    XF_HASHINFO_SLOTS,
    XF_HASHINFO_MASK,
    XF_UDP_TABLE_SLOTS,
    XF_UDP_TABLE_MASK,
    XF_UDP_SLOT_SIZE,
    XF_RAW_TABLE_SLOTS,

    XF_MODULE_LIST,
    XF_MODULE_NAME,
    XF_MODULE_KALLSYMS,
    XF_KALLSYMS_SYMBOLS,
    XF_KALLSYMS_COUNT,
    XF_KALLSYMS_STRINGS,
    XF_MODULE_EXPORTS,
    XF_MODULE_EXPORT_COUNT,
    XF_EXPORT_SIZE,
    XF_EXPORT_NAME,
    XF_EXPORT_NAME_OFFSET,
    XF_CONNECTION_TUPLES,
    XF_CONNECTION_NET,
    XF_TUPLE_SIZE,
    XF_TUPLE_FAMILY,
    XF_TUPLE_PROTO,
    XF_TUPLE_DIRECTION,
    XF_TUPLE_SRC,
    XF_TUPLE_DST,
    XF_TUPLE_SRC_PORT,
    XF_TUPLE_DST_PORT,
    XF_FIELD_COUNT
};

/* The name of systemd's hierarchy of version 1 cgroups, read as one word. */
#define XF_SYSTEMD 0x00646d6574737973ULL
/* systemd makes its hierarchy first, and a kernel has fewer controllers than this. */
#define XF_MAX_HIERARCHIES 16

struct xf_paging {
    /* The guest physical address of a top-level page table. A paravirtualized Xen guest has machine
     * addresses in its page tables, so for it those stand for physical ones throughout. */
    uint64_t root;
    /* 4 or 5. */
    uint32_t levels;
};

struct xf_profile {
    uint32_t version;
    struct xf_paging paging;
    /* Where the kernel maps RAM in one piece, which saves page walks. The size may be 0. */
    uint64_t direct_map;
    uint64_t direct_map_size;
    uint64_t symbol[XF_SYMBOL_COUNT];
    uint32_t field[XF_FIELD_COUNT];
};

#endif
