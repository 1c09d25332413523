//! The tap through which held packets reach the agent and go back.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

use procfs_core::FromRead;
use procfs_core::net::InterfaceDeviceStatus;
use xfilter_inspector::ProbeFinding;
use xfilter_packets::{Parsed, parse};

use crate::Interfaces;
use crate::interfaces::{Request, flags};

/// A guest that outruns the agent by this many packets loses the rest.
pub const QUEUE_PACKETS: u16 = 1024;
const VIRTIO_HEADER_BYTES: usize = 10;
const VIRTIO_NEEDS_CHECKSUM: u8 = 1;
/// The kernel's largest GSO packet, with room for the headers before it.
const MAX_FRAME_BYTES: usize = 9 << 16;

/// A frame with its virtio header, which carries its offload state through the agent.
pub struct HeldFrame {
    bytes: Box<[u8]>,
    /// The hold device that it came through.
    pub(crate) device: u32,
    /// What the probe has found of its socket.
    pub finding: Option<ProbeFinding>,
}

impl HeldFrame {
    pub fn frame(&self) -> &[u8] {
        self.bytes.get(VIRTIO_HEADER_BYTES..).unwrap_or_default()
    }

    pub(crate) fn frame_mut(&mut self) -> &mut [u8] {
        self.bytes.get_mut(VIRTIO_HEADER_BYTES..).unwrap_or_default()
    }

    pub fn parse(&self) -> Parsed {
        parse(self.frame())
    }

    /// Raw sockets fill in their own checksums, so this tells that the TCP or UDP stack made it.
    pub fn checksum_is_offloaded(&self) -> bool {
        self.bytes.first().is_some_and(|flags| flags & VIRTIO_NEEDS_CHECKSUM != 0)
    }
}

/// The device lasts as long as this handle.
pub(crate) struct HoldDevice {
    tap: File,
    interfaces: Interfaces,
    pub(crate) ifindex: u32,
    name: String,
    buffer: Vec<u8>,
}

impl HoldDevice {
    pub(crate) fn create() -> io::Result<Self> {
        let tap = OpenOptions::new()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open("/dev/net/tun")?;
        let mut request = Request::named("xfhold%d").expect("the name is short");
        request.0.ifr_ifru.ifru_flags = flags(libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR);
        request.send(&tap, libc::TUNSETIFF)?;
        let offloads = libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6 | libc::TUN_F_TSO_ECN;
        // SAFETY: this request takes its argument by value.
        nix::errno::Errno::result(unsafe {
            libc::ioctl(tap.as_raw_fd(), libc::TUNSETOFFLOAD, libc::c_ulong::from(offloads))
        })?;

        let name = request.name();
        // Only tidiness, as the device's own filter drops what the host sends; it fails without IPv6.
        let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{name}/disable_ipv6"), "1");
        let interfaces = Interfaces::open()?;
        // The kernel's `ifr_qlen` is this member under another name.
        request.0.ifr_ifru.ifru_ifindex = QUEUE_PACKETS.into();
        interfaces.ask(libc::SIOCSIFTXQLEN, &mut request)?;
        request.0.ifr_ifru.ifru_flags = flags(libc::IFF_UP | libc::IFF_NOARP);
        interfaces.ask(libc::SIOCSIFFLAGS, &mut request)?;
        let ifindex = interfaces.index_of(&name).ok_or(io::ErrorKind::NotFound)?;
        Ok(Self { tap, interfaces, ifindex, name, buffer: vec![0; MAX_FRAME_BYTES] })
    }

    /// Someone may have removed the device, or taken it down. Asking the tap itself would wait for
    /// the lock that every change to the host's network takes.
    pub fn is_up(&self) -> bool {
        let request = self.interfaces.name_of(self.ifindex).and_then(|name| Request::named(&name));
        request.is_some_and(|mut request| {
            self.interfaces.ask(libc::SIOCGIFFLAGS, &mut request).is_ok()
                // SAFETY: the request has just set this member.
                && (unsafe { request.0.ifr_ifru.ifru_flags }) & flags(libc::IFF_UP) != 0
        })
    }

    /// How many packets found the queue full.
    pub fn overflowed(&self) -> io::Result<u64> {
        let table = InterfaceDeviceStatus::from_file("/proc/thread-self/net/dev");
        let drops = table.map_err(io::Error::other)?.0.get(&self.name).map(|it| it.sent_drop);
        drops.ok_or_else(|| io::Error::other(format!("{} has been removed", self.name)))
    }

    /// The next held packet, if one is waiting.
    pub fn receive(&mut self) -> io::Result<Option<HeldFrame>> {
        match self.tap.read(&mut self.buffer) {
            Ok(size) => Ok(Some(HeldFrame {
                bytes: self.buffer[..size.min(MAX_FRAME_BYTES)].into(),
                device: self.ifindex,
                finding: None,
            })),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub fn release(&self, held: &HeldFrame) -> io::Result<()> {
        (&self.tap).write(&held.bytes).map(drop)
    }
}

impl AsFd for HoldDevice {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.tap.as_fd()
    }
}
