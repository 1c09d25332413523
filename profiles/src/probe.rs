//! How each of the probe's fields is found. A profile can do without any of them.

use xfilter_inspector::sys::*;

use crate::modules::{self, VIRTIO_QUEUE};
use crate::{Error, Profile};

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
    (XF_QUEUE_LIST, VIRTIO_QUEUE, At(0)),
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

pub(crate) fn type_paths() -> impl Iterator<Item = &'static str> {
    let virtios = VIRTIOS.iter().flat_map(|(_, choices, _)| choices.split('|'));
    KERNELS.iter().map(|(_, path)| *path).chain([DEVICE]).chain(virtios)
}

impl Profile {
    pub fn probe_fields(&self) -> Result<[u32; XF_PROBE_FIELD_COUNT as usize], Error> {
        let mut fields = [0; _];
        for (field, path) in KERNELS {
            fields[field as usize] = self.bytes(path).ok_or(Error::ProfileLacks(path))?;
        }
        let is_described = self.bytes(VIRTIO_QUEUE).is_some();
        if !is_described && modules::have_types(self) {
            return Err(Error::NoVirtio);
        }
        let device = self.bytes(DEVICE).ok_or(Error::ProfileLacks(DEVICE))?;
        for (field, choices, fixed) in VIRTIOS {
            fields[field as usize] = match (self.bytes(choices), fixed) {
                (Some(offset), _) => offset,
                (None, _) if is_described => return Err(Error::Lacks(choices)),
                (None, At(offset)) => offset,
                (None, AfterDevice(offset)) => DEVICE_IN_VIRTIO + device + offset,
            };
        }
        Ok(fields)
    }
}

#[test]
fn every_field_of_the_header_is_described_once_in_order() {
    let fields = KERNELS.iter().map(|it| it.0).chain(VIRTIOS.iter().map(|it| it.0));
    assert!(fields.eq(0..XF_PROBE_FIELD_COUNT));
}
