/* SPDX-License-Identifier: MIT */
#include <assert.h>
#include <string.h>

#include "sample.h"

#define GUEST 0x0b0200c0
#define PEER 0x016433c6
#define CHAIN_END 1

static uint64_t fresh(struct sample *s)
{
    assert(s->used < SAMPLE_OBJECTS);
    return sample_object(s->used++);
}

static void put(struct sample *s, uint64_t virt, uint64_t value)
{
    memcpy(s->ram + (virt - SAMPLE_BASE), &value, sizeof(value));
}

void sample_set(struct sample *s, uint64_t object, enum xf_field field, uint64_t value)
{
    put(s, sample_member(object, field), value);
}

static uint64_t text(struct sample *s, uint64_t virt, const char *value)
{
    strcpy((char *)s->ram + (virt - SAMPLE_BASE), value);
    return virt;
}

/* Gives `object` a new one to point at. */
static uint64_t child(struct sample *s, uint64_t object, enum xf_field field)
{
    uint64_t made = fresh(s);

    sample_set(s, object, field, made);
    return made;
}

static void link_nodes(struct sample *s, uint64_t before, uint64_t after)
{
    put(s, before, after);
    put(s, after + 8, before);
}

static void list_of_one(struct sample *s, uint64_t head, uint64_t object, enum xf_field field)
{
    link_nodes(s, head, sample_member(object, field));
    link_nodes(s, sample_member(object, field), head);
}

/* No two fields overlap, so one page can be several structs at once. */
static void point_at_itself(struct sample *s, uint64_t object, const enum xf_field *fields,
                            size_t count)
{
    while (count--)
        sample_set(s, object, fields[count], object);
}

static uint64_t add_process(struct sample *s, uint32_t pid, uint32_t uid, uint64_t parent)
{
    static const enum xf_field own[] = {
        XF_TASK_LEADER,  XF_TASK_CRED,   XF_TASK_SIGNAL,      XF_TASK_CFS_RQ, XF_CFS_RQ_RQ,
        XF_TASK_CGROUPS, XF_LINK_CGROUP, XF_CGROUP_HIERARCHY, XF_TASK_FILES,  XF_TASK_MM};
    uint64_t task = fresh(s), table = child(s, task, XF_FILES_TABLE);

    point_at_itself(s, task, own, sizeof(own) / sizeof(*own));
    list_of_one(s, sample_member(task, XF_SIGNAL_THREADS), task, XF_TASK_THREAD_NODE);
    sample_set(s, task, XF_TASK_TGID, pid);
    sample_set(s, task, XF_CRED_UID, uid);
    sample_set(s, task, XF_TASK_PARENT, parent);
    sample_set(s, task, XF_CGROUP_NODE, s->cgroup_node);
    /* Its cgroup is of version 1. */
    sample_set(s, task, XF_CSS_SET_CGROUP, s->profile.symbol[XF_ROOT_CGROUP]);
    list_of_one(s, sample_member(task, XF_CSS_SET_LINKS), task, XF_LINK_NODE);
    sample_set(s, task, XF_HIERARCHY_NAME, XF_SYSTEMD);
    sample_set(s, task, XF_FILES_USERS, 1);
    sample_set(s, table, XF_FDTABLE_MAX, 64);
    sample_set(s, table, XF_FDTABLE_OPEN, table);
    sample_set(s, table, XF_FDTABLE_FILES, table + 3072);
    s->sender_table = table;
    return task;
}

static uint64_t add_socket(struct sample *s, uint32_t fd, uint16_t type, uint16_t protocol,
                           uint16_t port)
{
    static const enum xf_field own[] = {XF_FILE_PRIVATE, XF_FILE_INODE, XF_SOCKET_FILE,
                                        XF_SOCKET_SOCK, XF_SOCK_SOCKET};
    uint64_t sock = fresh(s);

    point_at_itself(s, sock, own, sizeof(own) / sizeof(*own));
    sample_set(s, sock, XF_FILE_OPS, s->profile.symbol[XF_SOCKET_FILE_OPS]);
    sample_set(s, sock, XF_SOCK_FAMILY, 2);
    sample_set(s, sock, XF_SOCK_TYPE, type);
    sample_set(s, sock, XF_SOCK_PROTOCOL, protocol);
    sample_set(s, sock, XF_SOCK_SRC_PORT, port);
    sample_set(s, sock, XF_SOCK_NET, s->profile.symbol[XF_INIT_NET]);
    sample_set(s, sock, XF_SOCK_NODE, CHAIN_END);
    put(s, s->sender_table + 3072 + 8 * fd, sock);
    put(s, s->sender_table, (2 << fd) - 1);
    sample_set(s, s->sender, XF_FILES_NEXT_FD, fd + 1);
    return sock;
}

static void add_processes(struct sample *s)
{
    uint64_t idle = s->profile.symbol[XF_INIT_TASK] = fresh(s), root, file, mount;

    s->profile.symbol[XF_ROOT_CGROUP] = idle;
    s->cgroup_node = fresh(s);
    root = child(s, s->cgroup_node, XF_KERNFS_PARENT);
    sample_set(s, s->cgroup_node, XF_KERNFS_NAME, text(s, s->cgroup_node, "name"));
    sample_set(s, idle, XF_TASK_LEADER, idle);
    s->init = add_process(s, 1, 0, idle);
    s->sender = add_process(s, SAMPLE_PID, SAMPLE_UID, s->init);
    link_nodes(s, sample_member(idle, XF_TASK_TASKS), sample_member(s->init, XF_TASK_TASKS));
    link_nodes(s, sample_member(s->init, XF_TASK_TASKS), sample_member(s->sender, XF_TASK_TASKS));
    link_nodes(s, sample_member(s->sender, XF_TASK_TASKS), sample_member(idle, XF_TASK_TASKS));

    file = child(s, s->sender, XF_MM_EXE);
    mount = fresh(s);
    sample_set(s, file, XF_FILE_MOUNT, sample_member(mount, XF_MOUNT_VFSMOUNT));
    sample_set(s, file, XF_FILE_DENTRY, file);
    sample_set(s, file, XF_DENTRY_NAME, text(s, file, "program"));
    sample_set(s, file, XF_DENTRY_PARENT, root);
    sample_set(s, mount, XF_MOUNT_ROOT, root);
    sample_set(s, mount, XF_MOUNT_PARENT, mount);
    sample_set(s, s->sender, XF_MM_PGD, SAMPLE_BASE + s->profile.paging.root);
    sample_set(s, s->sender, XF_MM_ARG_START, file - SAMPLE_BASE);
    sample_set(s, s->sender, XF_MM_ARG_END, file - SAMPLE_BASE + 8);
}

static void add_network(struct sample *s)
{
    static const enum xf_field own[] = {XF_NET_TCP_HASHINFO, XF_NET_UDP_TABLE, XF_NET_CONF4,
                                        XF_DEVICE_IP4, XF_IP4_ADDRESSES};
    uint64_t *symbol = s->profile.symbol, net = symbol[XF_INIT_NET] = fresh(s), tcp;

    point_at_itself(s, net, own, sizeof(own) / sizeof(*own));
    list_of_one(s, symbol[XF_NET_NAMESPACES] = net, net, XF_NET_LIST);
    list_of_one(s, sample_member(net, XF_NET_DEVICES), net, XF_DEVICE_LIST);
    sample_set(s, net, XF_ADDRESS4_VALUE, GUEST);
    sample_set(s, net, XF_CONF4_FORWARDING, 1);
    symbol[XF_SOCKET_FILE_OPS] = net + 8;

    tcp = add_socket(s, 0, 1, 6, 1000);
    sample_set(s, tcp, XF_SOCK_SRC4, GUEST);
    sample_set(s, tcp, XF_SOCK_DST4, PEER);
    sample_set(s, tcp, XF_SOCK_DST_PORT, __builtin_bswap16(80));
    put(s, child(s, net, XF_HASHINFO_SLOTS), sample_member(tcp, XF_SOCK_NODE));
    put(s, child(s, net, XF_UDP_TABLE_SLOTS),
        sample_member(add_socket(s, 1, 2, 17, 1000), XF_SOCK_NODE));
    put(s, symbol[XF_RAW4_SLOTS] = fresh(s),
        sample_member(add_socket(s, 2, 3, 1, 1), XF_SOCK_NODE));
}

static void set_tuple(struct sample *s, uint64_t entry, uint32_t src, uint16_t src_port,
                      uint32_t dst, uint16_t dst_port)
{
    put(s, entry, CHAIN_END);
    sample_set(s, entry, XF_TUPLE_FAMILY, 2);
    sample_set(s, entry, XF_TUPLE_PROTO, 6);
    sample_set(s, entry, XF_TUPLE_SRC, src);
    sample_set(s, entry, XF_TUPLE_DST, dst);
    sample_set(s, entry, XF_TUPLE_SRC_PORT, __builtin_bswap16(src_port));
    sample_set(s, entry, XF_TUPLE_DST_PORT, __builtin_bswap16(dst_port));
}

static void add_nat(struct sample *s)
{
    uint64_t module = fresh(s), symbols = child(s, module, XF_KALLSYMS_SYMBOLS), slots = fresh(s);
    uint64_t original = fresh(s), reply = fresh(s);

    list_of_one(s, s->profile.symbol[XF_MODULES] = module, module, XF_MODULE_LIST);
    text(s, sample_member(module, XF_MODULE_NAME), "nf_conntrack");
    sample_set(s, module, XF_MODULE_KALLSYMS, module);
    sample_set(s, module, XF_KALLSYMS_COUNT, 1);
    sample_set(s, module, XF_KALLSYMS_STRINGS, text(s, symbols + 128, "nf_conntrack_hash"));
    put(s, symbols + 8, slots + 8);
    /* The other is only exported. */
    sample_set(s, module, XF_MODULE_EXPORTS, symbols + 256);
    sample_set(s, module, XF_MODULE_EXPORT_COUNT, 1);
    put(s, symbols + 256, slots + 16);
    put(s, symbols + 264, text(s, symbols + 160, "nf_conntrack_htable_size"));
    put(s, slots, reply);
    put(s, slots + 8, slots);
    put(s, slots + 16, 1);
    set_tuple(s, original, GUEST, 1000, PEER, 80);
    set_tuple(s, reply, PEER, 80, GUEST, 2000);
    sample_set(s, reply, XF_TUPLE_DIRECTION, 1);
    sample_set(s, original, XF_CONNECTION_NET, s->profile.symbol[XF_INIT_NET]);
}

void sample_build(struct sample *s)
{
    struct xf_tuple tuple = {{{0, 0, 0xffff0000, GUEST}}, {{0, 0, 0xffff0000, PEER}}, 1000, 80};
    uint64_t root = fresh(s), large_pages = fresh(s);

    s->profile = (struct xf_profile){
        XF_PROFILE_VERSION, {root - SAMPLE_BASE, 4}, SAMPLE_BASE, SAMPLE_BYTES, {0}, {0}};
    for (int field = 0; field < XF_FIELD_COUNT; field++)
        s->profile.field[field] = sample_member(0, field);
    s->profile.field[XF_SOCK_V6ONLY_BIT] *= 8;
    s->profile.field[XF_SOCK_KERNEL_BIT] *= 8;
    s->profile.field[XF_SOCK_USER_LOCKS_BIT] *= 8;
    s->profile.field[XF_UDP_SLOT_SIZE] = 16;
    s->profile.field[XF_EXPORT_SIZE] = 16;
    s->profile.field[XF_EXPORT_NAME] = 8;
    s->profile.field[XF_CONNECTION_TUPLES] = 0;
    s->profile.field[XF_TUPLE_SIZE] = 4096;
    /* One large page maps all RAM, both at 0 and at the base. */
    put(s, root, (large_pages - SAMPLE_BASE) | 1);
    put(s, root + 8 * (SAMPLE_BASE >> 39 & 511), (large_pages - SAMPLE_BASE) | 1);
    put(s, large_pages, 0x81);

    add_processes(s);
    add_network(s);
    add_nat(s);
    for (int i = 0; i < SAMPLE_FLOWS; i++)
        s->flows[i] = (struct xf_flow){.tuple = tuple, .proto = (uint8_t[]){6, 17, 6, 1}[i]};
    s->flows[2].tuple.src_port = 2000;
}
