//! How each of the probe's fields is found. A profile can do without any of them.
//!
//! virtio's types are often a module's. Those are in the module's own BTF, which the kernel keeps on
//! its heap, and so can be read only once the module is loaded.

use std::collections::BTreeMap;

use xfilter_inspector::sys::*;
use xfilter_inspector::{AddressSpace, GuestVirt};

use crate::profile::measure;
use crate::schema::name;
use crate::{Btf, Error, Image, Placed, Profile};

const MODULE: &[u8] = b"virtio_ring\0";
const MAX_MODULES: usize = 1024;
const MAX_MODULE_BTF_BYTES: u32 = 1 << 20;

pub(crate) const MODULES: &str = "btf_modules";
const MODULE_LIST: &str = "btf_module.list";
const MODULE_BTF: &str = "btf_module.btf";
const BTF_NAME: &str = "btf.name";
const BTF_DATA: &str = "btf.data";
const BTF_SIZE: &str = "btf.data_size";
const DEVICE: &str = "device";

#[rustfmt::skip]
const KERNELS: [(xf_probe_field, &str); XF_VIRTIO_DEVICE as usize] = [
    (XF_SKB_SOCK, "sk_buff.sk"),
    (XF_SKB_DATA, "sk_buff.data"),
    (XF_SKB_LENGTH, "sk_buff.len"),
    (XF_SKB_PAGED_LENGTH, "sk_buff.data_len"),
    (XF_SKB_INNER_NETWORK, "sk_buff.inner_network_header"),
    (XF_SKB_INNER_TRANSPORT, "sk_buff.inner_transport_header"),
    // It begins with the socket.
    (XF_SOCKET_INODE, "socket_alloc.vfs_inode.i_ino"),
    (XF_SIGNAL_THREAD_COUNT, "signal_struct.nr_threads"),
    (XF_CGROUP_SERIAL, "cgroup.self.serial_nr"),
    (XF_DEVICE_PARENT, "net_device.dev.parent"),
];

/// Modules have BTF from Linux 5.11. From 5.0 until then these lay at fixed offsets.
#[derive(Clone, Copy)]
enum Fixed {
    At(u32),
    /// From the end of a virtio device's `dev`.
    AfterDevice(u32),
}
use Fixed::{AfterDevice, At};

const DEVICE_IN_VIRTIO: u32 = 16;

#[rustfmt::skip]
const VIRTIOS: [(xf_probe_field, &str, Fixed); (XF_PROBE_FIELD_COUNT - XF_VIRTIO_DEVICE) as usize] = [
    (XF_VIRTIO_DEVICE, "virtio_device.dev", At(DEVICE_IN_VIRTIO)),
    (XF_VIRTIO_KIND, "virtio_device.id.device", AfterDevice(0)),
    (XF_VIRTIO_QUEUES, "virtio_device.vqs", AfterDevice(24)),
    (XF_QUEUE_LIST, "vring_virtqueue.vq.list", At(0)),
    (XF_QUEUE_DEVICE, "vring_virtqueue.vq.vdev", At(32)),
    (XF_QUEUE_INDEX, "vring_virtqueue.vq.index", At(40)),
    // Linux 7 has an enumeration here, whose odd values are the packed rings.
    (XF_QUEUE_LAYOUT, "vring_virtqueue.layout|vring_virtqueue.packed_ring", At(56)),
    (XF_QUEUE_RECLAIMED, "vring_virtqueue.last_used_idx", At(72)),
    (XF_SPLIT_COUNT, "vring_virtqueue.split.vring.num", At(80)),
    (XF_SPLIT_AVAILABLE, "vring_virtqueue.split.vring.avail", At(96)),
    (XF_SPLIT_USED, "vring_virtqueue.split.vring.used", At(104)),
    (XF_SPLIT_STATES, "vring_virtqueue.split.desc_state", At(120)),
    (XF_SPLIT_STATE_SIZE, "vring_desc_state_split", At(16)),
    (XF_PACKED_COUNT, "vring_virtqueue.packed.vring.num", At(80)),
    (XF_PACKED_DESCRIPTORS, "vring_virtqueue.packed.vring.desc", At(88)),
    (XF_PACKED_NEXT, "vring_virtqueue.packed.next_avail_idx", At(116)),
    (XF_PACKED_STATES, "vring_virtqueue.packed.desc_state", At(120)),
    (XF_PACKED_STATE_SIZE, "vring_desc_state_packed", At(24)),
];

fn virtio_paths() -> impl Iterator<Item = &'static str> {
    VIRTIOS.iter().flat_map(|(_, choices, _)| choices.split('|'))
}

pub(crate) fn type_paths() -> impl Iterator<Item = &'static str> {
    let own = [MODULE_LIST, MODULE_BTF, BTF_NAME, BTF_DATA, BTF_SIZE, DEVICE];
    KERNELS.iter().map(|(_, path)| *path).chain(own).chain(virtio_paths())
}

impl Profile {
    fn bytes(&self, choices: &str) -> Option<u32> {
        choices.split('|').find_map(|path| (self.bits(path)? / 8).try_into().ok())
    }

    /// Whether virtio's types are yet to be read from its module.
    pub fn awaits_virtio(&self) -> bool {
        self.bytes(MODULE_BTF).is_some()
            && VIRTIOS.iter().any(|(_, choices, _)| self.bytes(choices).is_none())
    }

    pub fn probe_fields(&self) -> Result<[u32; XF_PROBE_FIELD_COUNT as usize], Error> {
        let mut fields = [0; _];
        for (field, path) in KERNELS {
            fields[field as usize] = self.bytes(path).ok_or(Error::ProfileLacks(path))?;
        }
        if self.awaits_virtio() {
            return Err(Error::NoVirtio);
        }
        let device = self.bytes(DEVICE).ok_or(Error::ProfileLacks(DEVICE))?;
        for (field, choices, fixed) in VIRTIOS {
            fields[field as usize] = self.bytes(choices).unwrap_or(match fixed {
                At(offset) => offset,
                AfterDevice(offset) => DEVICE_IN_VIRTIO + device + offset,
            });
        }
        Ok(fields)
    }

    /// The same profile with virtio's types, if its module is loaded.
    pub fn with_virtio(&self, image: &Image<'_>, placed: &Placed) -> Option<Self> {
        let space = AddressSpace { memory: image.memory(), paging: placed.inspector.paging };
        let module = self.btf_of_module(&space, image.start)?;
        let [start, stop] = name::BTF.map(|name| self.address(image.start, name).ok());
        let kernel = image.constants(start?, stop?.0.checked_sub(start?.0)?)?;
        let btf = Btf::parse(&kernel.bytes).ok()?.and_module(&module).ok()?;
        let found = virtio_paths().filter_map(|path| Some((path.to_owned(), measure(&btf, path)?)));
        let layout: BTreeMap<_, _> = found.chain(self.layout.clone()).collect();
        Some(Self { layout, ..self.clone() })
    }

    fn btf_of_module(&self, space: &AddressSpace<'_>, text: GuestVirt) -> Option<Vec<u8>> {
        let member = |base: u64, path| Some(GuestVirt(base) + self.bytes(path)?.into());
        let (head, link) = (self.address(text, MODULES).ok()?, self.bytes(MODULE_LIST)?);
        let nodes = std::iter::successors(space.word(head), |node| space.word(GuestVirt(*node)));
        let is_virtio = |btf: &u64| {
            let name = member(*btf, BTF_NAME).and_then(|at| space.array::<{ MODULE.len() }>(at));
            name.is_some_and(|name| name == MODULE)
        };
        let btf = nodes
            .take(MAX_MODULES)
            .take_while(|node| *node != head.0)
            .filter_map(|node| space.word(member(node.wrapping_sub(link.into()), MODULE_BTF)?))
            .find(is_virtio)?;
        let size = u32::from_le_bytes(space.array(member(btf, BTF_SIZE)?)?);
        let mut bytes = vec![0; size.min(MAX_MODULE_BTF_BYTES) as usize];
        space.read(GuestVirt(space.word(member(btf, BTF_DATA)?)?), &mut bytes).then_some(bytes)
    }
}

#[test]
fn every_field_of_the_header_is_described_once_in_order() {
    let fields = KERNELS.iter().map(|it| it.0).chain(VIRTIOS.iter().map(|it| it.0));
    assert!(fields.eq(0..XF_PROBE_FIELD_COUNT));
}
