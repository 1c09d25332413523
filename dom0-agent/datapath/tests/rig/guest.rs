//! A made-up guest kernel in this process's memory. A test run takes place in the caller's own
//! address space, so the probe reads it as it would QEMU's.

use std::fs::File;
use std::os::fd::AsFd;

use xfilter_datapath::Datapath;
use xfilter_inspector::sys::*;
use xfilter_packets::{Parsed, parse};
use xfilter_rules::{Parent, Process};

pub const BOOT: u64 = 7;
pub const DIRECT_MAP: u64 = 0xffff_8880_0000_0000;
pub const RAM_BYTES: u64 = 4 << 20;
/// Every object has a page, with room for every field.
const PAGE: u64 = 4096;
const RING_ENTRIES: u64 = 256;
const HASH_MIX: u32 = 0x1234_5678;

pub fn field(name: xf_field) -> u64 {
    16 * u64::from(name)
}

pub fn probe_field(name: xf_probe_field) -> u64 {
    field(XF_FIELD_COUNT + name)
}

#[derive(Clone, Copy)]
pub struct Queue {
    queue: u64,
    ring: u64,
    used: u64,
    states: u64,
    is_packed: bool,
}

pub struct Guest {
    /// The guest has only the first half. The second stands for the rest of QEMU.
    pub memory: Vec<u8>,
    pub allocated: u64,
    net: u64,
    init_task: u64,
    pub queues: Vec<Queue>,
    inodes: u64,
}

impl Guest {
    /// It has a NIC with two transmit queues.
    pub fn new(is_packed: bool) -> Self {
        let memory = vec![0xee; usize::try_from(2 * RAM_BYTES).unwrap()];
        let mut guest =
            Self { memory, allocated: 0, net: 0, init_task: 0, queues: vec![], inodes: 0 };
        (guest.net, guest.init_task) = (guest.object(), guest.object());
        guest.set(guest.net + field(XF_NET_HASH_MIX), HASH_MIX.into());
        guest.start_list(guest.net + field(XF_NET_DEVICES));
        guest.start_list(guest.init_task + field(XF_TASK_TASKS));
        guest.set(guest.init_task + field(XF_TASK_LEADER), guest.init_task);
        guest.add_nic(is_packed);
        guest
    }

    pub fn aim(&self, datapath: &Datapath) {
        self.aim_as(datapath, &File::open("/proc/self/stat").unwrap());
    }

    /// As if its RAM were in the process of that file.
    pub fn aim_as(&self, datapath: &Datapath, process: &File) {
        let small = |offset: u64| u32::try_from(offset).unwrap();
        let mut guest = xf_probed_guest { boot: BOOT, boot_mark: HASH_MIX, ..Default::default() };
        guest.boot_mark_address = self.net + field(XF_NET_HASH_MIX);
        let profile = &mut guest.profile;
        (0..).zip(&mut profile.field).for_each(|(name, it)| *it = small(field(name)));
        profile.field[XF_SOCK_KERNEL_BIT as usize] *= 8;
        profile.field[XF_FILE_COUNT_LESS_ONE as usize] = XF_ABSENT;
        profile.symbol[XF_INIT_NET as usize] = self.net;
        profile.symbol[XF_INIT_TASK as usize] = self.init_task;
        profile.paging.levels = 4;
        (profile.direct_map, profile.direct_map_size) = (DIRECT_MAP, 2 * RAM_BYTES);
        (0..).zip(&mut guest.field).for_each(|(name, it)| *it = small(probe_field(name)));
        guest.field[XF_SPLIT_STATE_SIZE as usize] = 16;
        guest.field[XF_PACKED_STATE_SIZE as usize] = 16;
        guest.banks.fill(xf_bank { phys: XF_NO_BANK, size: 0, host: 0 });
        for (phys, bank) in (0..RAM_BYTES).step_by(1 << 16).zip(&mut guest.banks) {
            *bank = xf_bank { phys, size: 1 << 16, host: self.memory.as_ptr() as u64 + phys };
        }
        datapath.probe.aim(process.as_fd(), &guest).unwrap();
    }

    pub fn write(&mut self, at: u64, bytes: &[u8]) {
        self.memory[usize::try_from(at - DIRECT_MAP).unwrap()..][..bytes.len()]
            .copy_from_slice(bytes);
    }

    pub fn set(&mut self, at: u64, value: u64) {
        self.write(at, &value.to_le_bytes());
    }

    pub fn get(&self, at: u64) -> u64 {
        u64::from_le_bytes(
            *self.memory[usize::try_from(at - DIRECT_MAP).unwrap()..].first_chunk().unwrap(),
        )
    }

    pub fn object(&mut self) -> u64 {
        let object = DIRECT_MAP + self.allocated;
        self.allocated += PAGE;
        self.write(object, &[0; 4096]);
        object
    }

    /// A new object, to which the word at `at` points.
    fn object_at(&mut self, at: u64) -> u64 {
        let object = self.object();
        self.set(at, object);
        object
    }

    fn start_list(&mut self, head: u64) {
        self.set(head, head);
        self.set(head + 8, head);
    }

    fn append(&mut self, head: u64, node: u64) {
        let last = self.get(head + 8);
        for (at, value) in [(node, head), (node + 8, last), (last, node), (head + 8, node)] {
            self.set(at, value);
        }
    }

    pub fn add_nic(&mut self, is_packed: bool) {
        let (device, virtio) = (self.object(), self.object());
        self.append(self.net + field(XF_NET_DEVICES), device + field(XF_DEVICE_LIST));
        self.set(device + probe_field(XF_DEVICE_PARENT), virtio + probe_field(XF_VIRTIO_DEVICE));
        self.set(virtio + probe_field(XF_VIRTIO_KIND), 1);
        self.start_list(virtio + probe_field(XF_VIRTIO_QUEUES));
        for index in 0..5 {
            let queue = self.object();
            self.append(virtio + probe_field(XF_VIRTIO_QUEUES), queue + probe_field(XF_QUEUE_LIST));
            self.set(queue + probe_field(XF_QUEUE_DEVICE), virtio);
            self.set(queue + probe_field(XF_QUEUE_INDEX), index);
            if index % 2 == 0 {
                continue;
            }
            let [count, ring, states] = match is_packed {
                true => [XF_PACKED_COUNT, XF_PACKED_DESCRIPTORS, XF_PACKED_STATES],
                false => [XF_SPLIT_COUNT, XF_SPLIT_AVAILABLE, XF_SPLIT_STATES],
            };
            self.set(queue + probe_field(XF_QUEUE_LAYOUT), is_packed.into());
            self.set(queue + probe_field(count), RING_ENTRIES);
            let [ring, used, states] =
                [ring, XF_SPLIT_USED, states].map(|it| self.object_at(queue + probe_field(it)));
            self.queues.push(Queue { queue, ring, used, states, is_packed });
        }
    }

    pub fn cgroup(&mut self, path: &str) -> u64 {
        let cgroup = self.object();
        let mut node = self.object_at(cgroup + field(XF_CGROUP_NODE));
        for name in path.rsplit('/').filter(|name| !name.is_empty()) {
            let text = self.object_at(node + field(XF_KERNFS_NAME));
            self.write(text, name.as_bytes());
            node = self.object_at(node + field(XF_KERNFS_PARENT));
        }
        cgroup
    }

    fn task(&mut self, Parent { pid, comm, start_ns }: &Parent, parent: u64) -> u64 {
        let task = self.object();
        self.append(self.init_task + field(XF_TASK_TASKS), task + field(XF_TASK_TASKS));
        self.set(task + field(XF_TASK_TGID), (*pid).into());
        self.set(task + field(XF_TASK_START), *start_ns);
        self.set(task + field(XF_TASK_LEADER), task);
        self.set(task + field(XF_TASK_PARENT), parent);
        self.write(task + field(XF_TASK_COMM), format!("{comm}\0junk").as_bytes());
        task
    }

    /// It is running, and has room for 256 descriptors.
    pub fn spawn(&mut self, process: &Process) -> u64 {
        let Process { pid, uid, comm, start_ns, cgroup, parents, .. } = process.clone();
        let (program, own) = (comm.len() as u64, Parent { pid, comm, start_ns });
        let task =
            parents.iter().rev().chain([&own]).fold(self.init_task, |up, it| self.task(it, up));
        let [cred, signal, files, set] =
            [XF_TASK_CRED, XF_TASK_SIGNAL, XF_TASK_FILES, XF_TASK_CGROUPS]
                .map(|name| self.object_at(task + field(name)));
        let mm = self.object_at(task + field(XF_TASK_MM));
        self.set(mm + field(XF_MM_EXE), program);
        self.set(cred + field(XF_CRED_UID), uid.into());
        self.start_list(signal + field(XF_SIGNAL_THREADS));
        self.append(signal + field(XF_SIGNAL_THREADS), task + field(XF_TASK_THREAD_NODE));
        self.set(signal + probe_field(XF_SIGNAL_THREAD_COUNT), 1);
        let cgroup = cgroup.map_or(0, |path| self.cgroup(&path));
        self.set(set + field(XF_CSS_SET_CGROUP), cgroup);
        self.set(files + field(XF_FILES_USERS), 1);
        let table = self.object_at(files + field(XF_FILES_TABLE));
        self.set(table + field(XF_FDTABLE_MAX), 256);
        self.object_at(table + field(XF_FDTABLE_FILES));
        task
    }

    /// It is closed until [`Self::open`].
    pub fn socket(&mut self, uid: u32, cgroup: Option<&str>) -> u64 {
        let (sock, cgroup) = (self.object(), cgroup.map_or(0, |path| self.cgroup(path)));
        self.set(sock + field(XF_SOCK_FAMILY), 2);
        self.set(sock + field(XF_SOCK_UID), uid.into());
        self.set(sock + field(XF_SOCK_CGROUP), cgroup);
        sock
    }

    /// Gives a process the socket as that descriptor, and returns its file.
    pub fn open(&mut self, sock: u64, task: u64, descriptor: u64) -> u64 {
        let socket = self.object_at(sock + field(XF_SOCK_SOCKET));
        self.inodes += 1;
        self.set(socket + probe_field(XF_SOCKET_INODE), self.inodes);
        let file = self.object_at(socket + field(XF_SOCKET_FILE));
        self.set(file + field(XF_FILE_COUNT), 1);
        let files = self.get(task + field(XF_TASK_FILES));
        let slots = self.get(self.get(files + field(XF_FILES_TABLE)) + field(XF_FDTABLE_FILES));
        self.set(slots + 8 * descriptor, file);
        self.set(files + field(XF_FILES_NEXT_FD), descriptor + 1);
        file
    }

    /// Puts a frame of the socket's in a queue, and returns its `sk_buff`.
    pub fn transmit(&mut self, queue: usize, sock: u64, frame: &[u8]) -> u64 {
        let Parsed::Packet(packet) = parse(frame) else { panic!("not a packet") };
        self.set(sock + field(XF_SOCK_PROTOCOL), packet.flow.proto.number().into());
        let (skb, Queue { queue, ring, states, is_packed, .. }) =
            (self.object(), self.queues[queue]);
        self.set(skb + probe_field(XF_SKB_SOCK), sock);
        self.set(skb + probe_field(XF_SKB_LENGTH), frame.len() as u64);
        self.set(skb + probe_field(XF_SKB_DATA), skb + 3072);
        self.write(skb + 3072, frame);
        let index = if is_packed { queue + probe_field(XF_PACKED_NEXT) } else { ring + 2 };
        let position = self.get(index) & 0xffff;
        let (slot, id) = (position % RING_ENTRIES, (position + 9) % RING_ENTRIES);
        self.set(states + 16 * id, skb);
        if is_packed {
            self.write(ring + 16 * slot + 12, &(id | 1 << 23).to_le_bytes()[..4]);
            self.set(index, (position + 1) % RING_ENTRIES);
        } else {
            self.write(ring + 4 + 2 * slot, &id.to_le_bytes()[..2]);
            self.write(index, &(position + 1).to_le_bytes()[..2]);
        }
        skb
    }

    /// The device hands back all that is in flight.
    pub fn complete(&mut self) {
        for Queue { queue, ring, used, is_packed, .. } in self.queues.clone() {
            if is_packed {
                let next = self.get(queue + probe_field(XF_PACKED_NEXT));
                self.set(queue + probe_field(XF_QUEUE_RECLAIMED), next);
            } else {
                self.set(used + 2, self.get(ring + 2));
            }
        }
    }
}
