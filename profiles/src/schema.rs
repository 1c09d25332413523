//! How each of the inspector's symbols and fields is found in a kernel.
//!
//! Alternatives are separated by `|`, and the first that the kernel has is taken. A symbol may have a
//! member's offset added after `+`. A name without a dot, among the fields, is a struct's size.
//! After a colon come the bits that are read of a number. A member that has fewer counts as absent.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use xfilter_inspector::sys::*;

use crate::{modules, probe};

/// What a profile is made of, by the kernel's own names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Names {
    pub symbols: BTreeSet<String>,
    pub layout: BTreeSet<String>,
}

impl Names {
    /// Those that this build of the inspector and of the probe uses.
    pub fn own() -> Self {
        Self {
            symbols: symbol_names().map(Into::into).collect(),
            layout: type_paths()
                .chain(probe::type_paths())
                .chain(modules::TYPE_PATHS)
                .map(Into::into)
                .collect(),
        }
    }

    #[must_use]
    pub fn and(mut self, other: Self) -> Self {
        self.symbols.extend(other.symbols);
        self.layout.extend(other.layout);
        self
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    Required,
    Optional,
    /// Required in a kernel that lacks this field.
    Unless(xf_field),
}
use Need::{Optional, Required, Unless};

/// What the agent itself knows by name.
pub(crate) mod name {
    pub const TEXT: &str = "_text";
    pub const BANNER: &str = "linux_banner";
    pub const NOTES: [&str; 2] = ["__start_notes", "__stop_notes"];
    pub const OWN_BTF: [&str; 2] = ["__start_BTF", "__stop_BTF"];
    /// The second names are of Linux 5.4 to 5.6, and RHEL 8.2 and 8.3.
    pub const BTF: [&str; 2] =
        ["__start_BTF|_binary__btf_vmlinux_bin_start", "__stop_BTF|_binary__btf_vmlinux_bin_end"];
    pub const FIRST_TASK: &str = "init_task";
    pub const SOCKET_OPERATIONS: &str = "socket_file_ops";
    pub const FILE_RELEASE: &str = "file_operations.release";
    pub const MODULES: &str = "modules";
    pub const MODULE_TYPES: &str = "btf_modules";
    pub const OWN_PAGE_ROOT: &str = "init_top_pgt";
    /// `init_level4_pgt` until Linux 4.13.
    pub const PAGE_ROOT: &str = "init_top_pgt|init_level4_pgt";
    /// Four bytes that each boot draws at random. RHEL 8.0 and 8.1 have only the second.
    pub const BOOT_MARK: &str = "init_net+net.hash_mix|init_task+task_struct.stack_canary";
    pub const JIFFIES: &str = "jiffies_64|jiffies";
    pub const SYSTEM_STATE: &str = "system_state";
    /// Both grow with RAM. The second is exported.
    pub const END_OF_RAM: &str = "max_pfn|high_memory";
    pub const ALL: [&str; 12] = [
        TEXT,
        BANNER,
        NOTES[0],
        NOTES[1],
        BTF[0],
        BTF[1],
        MODULE_TYPES,
        PAGE_ROOT,
        BOOT_MARK,
        JIFFIES,
        SYSTEM_STATE,
        END_OF_RAM,
    ];
}

#[rustfmt::skip]
pub(crate) const SYMBOLS: [(xf_symbol, Need, &str); XF_SYMBOL_COUNT as usize] = [
    (XF_INIT_TASK, Required, name::FIRST_TASK),
    (XF_INIT_NET, Required, "init_net"),
    (XF_NET_NAMESPACES, Required, "net_namespace_list"),
    (XF_SOCKET_FILE_OPS, Required, name::SOCKET_OPERATIONS),
    // This and the UDP table are needed only where a namespace does not point at them.
    (XF_TCP_HASHINFO, Unless(XF_NET_TCP_HASHINFO), "tcp_hashinfo"),
    // Linux 6.9 moved the secrets from function-local variables to net_hotdata.
    (XF_TCP4_SECRET, Optional, "net_hotdata+net_hotdata.tcp_protocol.secret|inet_ehash_secret"),
    (XF_TCP6_SECRET, Optional, "net_hotdata+net_hotdata.tcpv6_protocol.secret|inet6_ehash_secret"),
    (XF_TCP6_ADDRESS_SECRET, Optional, "net_hotdata+net_hotdata.tcpv6_offload.secret|ipv6_hash_secret"),
    (XF_UDP_TABLE, Unless(XF_NET_UDP_TABLE), "udp_table"),
    (XF_PING_SLOTS, Optional, "ping_table+ping_table.hash"),
    (XF_RAW4_SLOTS, Required, "raw_v4_hashinfo+raw_hashinfo.ht"),
    (XF_RAW6_SLOTS, Optional, "raw_v6_hashinfo+raw_hashinfo.ht"),
    (XF_MODULES, Optional, name::MODULES),
    // Here only if connection tracking is built in.
    (XF_CONNTRACK_SLOTS, Optional, "nf_conntrack_hash"),
    (XF_CONNTRACK_SLOT_COUNT, Optional, "nf_conntrack_htable_size"),
    (XF_TASKLIST_LOCK, Optional, "tasklist_lock"),
    (XF_ROOT_CGROUP, Optional, "cgrp_dfl_root+cgroup_root.cgrp"),
];

/// Fields that the inspector takes in bits.
pub(crate) const IN_BITS: [xf_field; 3] =
    [XF_SOCK_V6ONLY_BIT, XF_SOCK_KERNEL_BIT, XF_SOCK_USER_LOCKS_BIT];

#[rustfmt::skip]
pub(crate) const FIELDS: [(xf_field, Need, &str); XF_FIELD_COUNT as usize] = [
    (XF_TASK_TASKS, Required, "task_struct.tasks"),
    (XF_TASK_TGID, Required, "task_struct.tgid:32"),
    (XF_TASK_COMM, Required, "task_struct.comm"),
    (XF_TASK_START, Required, "task_struct.start_time:64"),
    (XF_TASK_CRED, Required, "task_struct.real_cred"),
    (XF_TASK_PARENT, Required, "task_struct.real_parent"),
    (XF_TASK_LEADER, Required, "task_struct.group_leader"),
    (XF_TASK_FILES, Required, "task_struct.files"),
    (XF_TASK_SIGNAL, Required, "task_struct.signal"),
    (XF_TASK_THREAD_NODE, Required, "task_struct.thread_node"),
    // Renamed in Linux 5.14.
    (XF_TASK_STATE, Required, "task_struct.__state|task_struct.state:32"),
    (XF_TASK_LAST_RAN, Required, "task_struct.se.exec_start:64"),
    (XF_TASK_CFS_RQ, Optional, "task_struct.se.cfs_rq"),
    (XF_TASK_CGROUPS, Optional, "task_struct.cgroups"),
    (XF_TASK_MM, Required, "task_struct.mm"),
    (XF_CRED_UID, Required, "cred.uid:32"),
    (XF_SIGNAL_THREADS, Required, "signal_struct.thread_head"),
    (XF_CFS_RQ_RQ, Optional, "cfs_rq.rq"),
    (XF_RQ_CLOCK, Required, "rq.clock_task:64"),
    (XF_CSS_SET_CGROUP, Optional, "css_set.dfl_cgrp"),
    (XF_CSS_SET_LINKS, Optional, "css_set.cgrp_links"),
    (XF_LINK_NODE, Optional, "cgrp_cset_link.cgrp_link"),
    (XF_LINK_CGROUP, Optional, "cgrp_cset_link.cgrp"),
    (XF_CGROUP_HIERARCHY, Optional, "cgroup.root"),
    (XF_HIERARCHY_NAME, Optional, "cgroup_root.name"),
    (XF_CGROUP_DESCENDANTS, Optional, "cgroup.nr_descendants:32"),
    (XF_CGROUP_NODE, Optional, "cgroup.kn"),
    // Renamed in Linux 6.15.
    (XF_KERNFS_PARENT, Optional, "kernfs_node.__parent|kernfs_node.parent"),
    (XF_KERNFS_NAME, Optional, "kernfs_node.name"),
    (XF_MM_EXE, Required, "mm_struct.exe_file"),
    (XF_MM_PGD, Required, "mm_struct.pgd"),
    (XF_MM_ARG_START, Required, "mm_struct.arg_start"),
    (XF_MM_ARG_END, Required, "mm_struct.arg_end"),

    (XF_FILES_USERS, Required, "files_struct.count:32"),
    (XF_FILES_TABLE, Required, "files_struct.fdt"),
    (XF_FILES_NEXT_FD, Required, "files_struct.next_fd:32"),
    (XF_FDTABLE_MAX, Required, "fdtable.max_fds:32"),
    (XF_FDTABLE_FILES, Required, "fdtable.fd"),
    (XF_FDTABLE_OPEN, Required, "fdtable.open_fds"),
    (XF_FILE_OPS, Required, "file.f_op"),
    (XF_FILE_PRIVATE, Required, "file.private_data"),
    (XF_FILE_COUNT, Required, "file.f_count|file.f_ref:64"),
    (XF_FILE_COUNT_LESS_ONE, Optional, "file.f_ref"),
    (XF_FILE_INODE, Required, "file.f_inode"),
    (XF_FILE_MOUNT, Required, "file.f_path.mnt"),
    (XF_FILE_DENTRY, Required, "file.f_path.dentry"),
    (XF_INODE_NUMBER, Required, "inode.i_ino:64"),
    (XF_DENTRY_PARENT, Required, "dentry.d_parent"),
    (XF_DENTRY_NAME, Required, "dentry.d_name.name"),
    (XF_MOUNT_VFSMOUNT, Required, "mount.mnt"),
    (XF_MOUNT_ROOT, Required, "mount.mnt.mnt_root"),
    (XF_MOUNT_PARENT, Required, "mount.mnt_parent"),
    (XF_MOUNT_POINT, Required, "mount.mnt_mountpoint"),

    (XF_SOCKET_FILE, Required, "socket.file"),
    (XF_SOCKET_SOCK, Required, "socket.sk"),
    (XF_SOCK_FAMILY, Required, "sock.__sk_common.skc_family:16"),
    (XF_SOCK_STATE, Required, "sock.__sk_common.skc_state:8"),
    (XF_SOCK_SRC_PORT, Required, "sock.__sk_common.skc_num:16"),
    (XF_SOCK_DST_PORT, Required, "sock.__sk_common.skc_dport:16"),
    (XF_SOCK_SRC4, Required, "sock.__sk_common.skc_rcv_saddr"),
    (XF_SOCK_DST4, Required, "sock.__sk_common.skc_daddr"),
    (XF_SOCK_SRC6, Optional, "sock.__sk_common.skc_v6_rcv_saddr"),
    (XF_SOCK_DST6, Optional, "sock.__sk_common.skc_v6_daddr"),
    (XF_SOCK_V6ONLY_BIT, Required, "sock.__sk_common.skc_ipv6only"),
    (XF_SOCK_NET, Required, "sock.__sk_common.skc_net.net"),
    (XF_SOCK_NODE, Required, "sock.__sk_common.skc_node"),
    (XF_SOCK_HASH, Required, "sock.__sk_common.skc_hash:32"),
    (XF_SOCK_LISTENER, Required, "sock.__sk_common.skc_listener"),
    (XF_SOCK_TYPE, Required, "sock.sk_type:16"),
    // MPTCP's number was chosen so that its low byte is TCP's. The high one came in Linux 5.6.
    (XF_SOCK_PROTOCOL, Required, "sock.sk_protocol:8"),
    (XF_SOCK_WIDE_PROTOCOL, Optional, "sock.sk_protocol:16"),
    (XF_SOCK_SOCKET, Required, "sock.sk_socket"),
    (XF_SOCK_UID, Required, "sock.sk_uid:32"),
    // A plain pointer from Linux 5.15.
    (XF_SOCK_CGROUP, Optional, "sock.sk_cgrp_data.cgroup|sock.sk_cgrp_data.val"),
    (XF_SOCK_KERNEL_BIT, Required, "sock.sk_kern_sock"),
    (XF_SOCK_BACKLOG_LIMIT, Required, "sock.sk_max_ack_backlog:32"),
    (XF_SOCK_FILTER, Required, "sock.sk_filter"),
    (XF_SOCK_USER_LOCKS_BIT, Required, "sock.sk_userlocks:4"),
    (XF_TCP_UNACKED, Required, "tcp_sock.snd_una:32"),
    (XF_MPTCP_FIRST, Optional, "mptcp_sock.first"),
    (XF_PACKET_ETHERTYPE, Optional, "packet_sock.num:16"),
    (XF_PACKET_RX_RING, Optional, "packet_sock.rx_ring.pg_vec"),

    (XF_NET_LIST, Required, "net.list"),
    // A stored profile may lack it. Containers' abandoned SYNs then pass for forwarded.
    (XF_NET_OWNER, Optional, "net.user_ns"),
    // From Linux 5.1, and RHEL 8.2.
    (XF_NET_HASH_MIX, Optional, "net.hash_mix:32"),
    // A namespace can have a TCP table of its own from Linux 6.1, and a UDP table from 6.2.
    (XF_NET_TCP_HASHINFO, Optional, "net.ipv4.tcp_death_row.hashinfo"),
    (XF_NET_UDP_TABLE, Optional, "net.ipv4.udp_table"),
    (XF_NET_PACKET_SOCKETS, Required, "net.packet.sklist"),
    (XF_NET_DEVICES, Required, "net.dev_base_head"),
    (XF_NET_CONF4, Required, "net.ipv4.devconf_all"),
    (XF_NET_CONF6, Optional, "net.ipv6.devconf_all"),
    // Forwarding is the first setting in the array.
    (XF_CONF4_FORWARDING, Required, "ipv4_devconf.data"),
    (XF_CONF6_FORWARDING, Optional, "ipv6_devconf.forwarding:32"),
    (XF_DEVICE_LIST, Required, "net_device.dev_list"),
    (XF_DEVICE_IP4, Required, "net_device.ip_ptr"),
    (XF_DEVICE_IP6, Optional, "net_device.ip6_ptr"),
    (XF_IP4_ADDRESSES, Required, "in_device.ifa_list"),
    (XF_IP6_ADDRESSES, Optional, "inet6_dev.addr_list"),
    (XF_ADDRESS4_NEXT, Required, "in_ifaddr.ifa_next"),
    (XF_ADDRESS4_VALUE, Required, "in_ifaddr.ifa_local"),
    (XF_ADDRESS6_LIST, Optional, "inet6_ifaddr.if_list"),
    (XF_ADDRESS6_VALUE, Optional, "inet6_ifaddr.addr"),
    (XF_HASHINFO_SLOTS, Required, "inet_hashinfo.ehash"),
    (XF_HASHINFO_MASK, Required, "inet_hashinfo.ehash_mask:32"),
    (XF_UDP_TABLE_SLOTS, Required, "udp_table.hash"),
    (XF_UDP_TABLE_MASK, Required, "udp_table.mask:32"),
    (XF_UDP_SLOT_SIZE, Required, "udp_hslot"),
    (XF_RAW_TABLE_SLOTS, Required, "raw_hashinfo.ht"),

    (XF_MODULE_LIST, Optional, "module.list"),
    (XF_MODULE_NAME, Optional, "module.name"),
    (XF_MODULE_KALLSYMS, Optional, "module.kallsyms"),
    (XF_KALLSYMS_SYMBOLS, Optional, "mod_kallsyms.symtab"),
    (XF_KALLSYMS_COUNT, Optional, "mod_kallsyms.num_symtab:32"),
    (XF_KALLSYMS_STRINGS, Optional, "mod_kallsyms.strtab"),
    // The variables that are wanted are exported to GPL modules only.
    (XF_MODULE_EXPORTS, Optional, "module.gpl_syms|module.syms"),
    (XF_MODULE_EXPORT_COUNT, Optional, "module.num_gpl_syms|module.num_syms:32"),
    (XF_EXPORT_SIZE, Optional, "kernel_symbol"),
    (XF_EXPORT_NAME, Optional, "kernel_symbol.name"),
    (XF_EXPORT_NAME_OFFSET, Optional, "kernel_symbol.name_offset:32"),
    (XF_CONNECTION_TUPLES, Optional, "nf_conn.tuplehash"),
    (XF_CONNECTION_NET, Optional, "nf_conn.ct_net.net"),
    (XF_TUPLE_SIZE, Optional, "nf_conntrack_tuple_hash"),
    (XF_TUPLE_FAMILY, Optional, "nf_conntrack_tuple_hash.tuple.src.l3num:16"),
    (XF_TUPLE_PROTO, Optional, "nf_conntrack_tuple_hash.tuple.dst.protonum:8"),
    (XF_TUPLE_DIRECTION, Optional, "nf_conntrack_tuple_hash.tuple.dst.dir:8"),
    (XF_TUPLE_SRC, Optional, "nf_conntrack_tuple_hash.tuple.src.u3"),
    (XF_TUPLE_DST, Optional, "nf_conntrack_tuple_hash.tuple.dst.u3"),
    (XF_TUPLE_SRC_PORT, Optional, "nf_conntrack_tuple_hash.tuple.src.u.all:16"),
    (XF_TUPLE_DST_PORT, Optional, "nf_conntrack_tuple_hash.tuple.dst.u.all:16"),
];

/// One alternative for a symbol: its name, and the member whose offset is added.
pub(crate) fn symbol_choices(choices: &str) -> impl Iterator<Item = (&str, Option<&str>)> {
    choices.split('|').map(|choice| {
        choice.split_once('+').map_or((choice, None), |(name, member)| (name, Some(member)))
    })
}

/// A field's alternatives, and the bits that are read of it.
pub(crate) fn field_choices(entry: &str) -> (&str, u64) {
    entry
        .split_once(':')
        .map_or((entry, 0), |(choices, bits)| (choices, bits.parse().expect("it is a number")))
}

fn all_symbol_choices() -> impl Iterator<Item = (&'static str, Option<&'static str>)> {
    SYMBOLS.iter().map(|(.., choices)| *choices).chain(name::ALL).flat_map(symbol_choices)
}

pub(crate) fn symbol_names() -> impl Iterator<Item = &'static str> {
    all_symbol_choices().map(|(name, _)| name)
}

pub(crate) fn type_paths() -> impl Iterator<Item = &'static str> {
    let added = all_symbol_choices().filter_map(|(_, member)| member).chain([name::FILE_RELEASE]);
    FIELDS.iter().flat_map(|(.., entry)| field_choices(entry).0.split('|')).chain(added)
}

#[test]
fn every_entry_of_the_header_is_described_once_in_order() {
    assert!(SYMBOLS.iter().map(|(symbol, ..)| *symbol).eq(0..XF_SYMBOL_COUNT));
    assert!(FIELDS.iter().map(|(field, ..)| *field).eq(0..XF_FIELD_COUNT));
}
