//! The tap through which held packets reach the agent and go back.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use procfs_core::FromRead;
use procfs_core::net::InterfaceDeviceStatus;
use xfilter_inspector::ProbeFinding;
use xfilter_packets::{Parsed, parse};

use crate::attach::{self, Programs};
use crate::bpf_link::{pin, pinned, replace_program};
use crate::interfaces::{Request, flags};
use crate::pins::PortPins;
use crate::{Doing, Error, Hook, Interfaces, netlink, tap};

/// A guest that outruns the agent by this many packets loses the rest.
pub const QUEUE_PACKETS: u16 = 1024;
const PREFIX: &str = "xfhold";
/// In a port's pins, a folder of this name and the device's index has the links of a parked device.
pub(crate) const PARKED: &str = "parked";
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

pub(crate) fn is_hold_device(name: &str) -> bool {
    name.starts_with(PREFIX)
}

/// The device lasts as long as this handle, unless it is parked.
pub(crate) struct HoldDevice {
    tap: File,
    /// With tcx, those of its programs.
    links: Vec<OwnedFd>,
    interfaces: Interfaces,
    pub(crate) ifindex: u32,
    name: String,
    /// Drops from before this handle.
    earlier_drops: u64,
    buffer: Vec<u8>,
}

impl HoldDevice {
    fn open(name: &str) -> io::Result<Self> {
        let (tap, request) = tap::open(name, libc::IFF_VNET_HDR, libc::O_NONBLOCK)?;
        let (name, interfaces) = (request.name(), Interfaces::open()?);
        let ifindex = interfaces.index_of(&name).ok_or(io::ErrorKind::NotFound)?;
        let buffer = vec![0; MAX_FRAME_BYTES];
        Ok(Self { tap, links: Vec::new(), interfaces, ifindex, name, earlier_drops: 0, buffer })
    }

    fn bring_up(self) -> io::Result<Self> {
        tap::set(
            &self.tap,
            libc::TUNSETOFFLOAD,
            libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6 | libc::TUN_F_TSO_ECN,
        )?;
        // Only tidiness, as the device's own filter drops what the host sends; it fails without IPv6.
        let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{}/disable_ipv6", self.name), "1");
        let mut request = Request::named(&self.name).ok_or(io::ErrorKind::InvalidInput)?;
        // The kernel's `ifr_qlen` is this member under another name.
        request.0.ifr_ifru.ifru_ifindex = QUEUE_PACKETS.into();
        self.interfaces.ask(libc::SIOCSIFTXQLEN, &mut request)?;
        request.0.ifr_ifru.ifru_flags = flags(libc::IFF_UP | libc::IFF_NOARP);
        self.interfaces.ask(libc::SIOCSIFFLAGS, &mut request).map(|()| self)
    }

    pub(crate) fn create(hook: Hook, programs: &Programs) -> Result<Self, Error> {
        let new = Self::open(&format!("{PREFIX}%d")).and_then(Self::bring_up);
        let new = new.doing("create the tap for held packets")?;
        Ok(Self { links: attach::attach_own(hook, programs, new.ifindex)?, ..new })
    }

    /// The one that is parked for the port if that is sound, or else a new one.
    pub(crate) fn for_port(
        port: &PortPins,
        hook: Hook,
        programs: &Programs,
    ) -> Result<Self, Error> {
        let resumed = port.parked().and_then(|parked| {
            let resumed = Self::resume(&parked, programs);
            match resumed {
                Some(_) => drop(fs::remove_dir_all(&parked.folder)),
                None => remove_parked(&parked),
            }
            resumed
        });
        resumed.map_or_else(|| Self::create(hook, programs), Ok)
    }

    /// To make a device and to remove one each wait for the kernel for some hundredths of a second,
    /// and a host's devices would do so one after another.
    pub(crate) fn park(&self, port: &PortPins) -> Result<(), Error> {
        const ACTION: &str = "leave the tap for held packets";
        let folder = port.folder.join(format!("{PARKED}{}", self.ifindex));
        fs::create_dir_all(&folder).doing(ACTION)?;
        (0..)
            .zip(&self.links)
            .try_for_each(|(at, link)| pin(link, &folder.join(format!("{at}"))))?;
        tap::set(&self.tap, libc::TUNSETPERSIST, 1).doing(ACTION)
    }

    fn resume(parked: &PortPins, programs: &Programs) -> Option<Self> {
        let mut it = Self::open(&name_of(parked)?).ok()?;
        tap::set(&it.tap, libc::TUNSETPERSIST, 0).ok()?;
        for (at, (_, program)) in programs.sides(false).into_iter().enumerate() {
            let Some(link) = pinned(&parked.folder.join(at.to_string())) else {
                attach::attach_own(Hook::Clsact, programs, it.ifindex).ok()?;
                break;
            };
            replace_program(&link, program).ok()?;
            it.links.push(link);
        }
        // The kernel drops what is sent there until it has noticed the new reader. Asking hastens that.
        it.earlier_drops = netlink::interface(it.ifindex).ok()?.counts.tx_dropped;
        let runs = |_| {
            it.has_flag(libc::IFF_RUNNING) || {
                std::thread::sleep(Duration::from_millis(5));
                false
            }
        };
        (it.is_up() && (0..200).any(runs)).then_some(it)
    }

    /// Someone may have removed the device, or taken it down.
    pub fn is_up(&self) -> bool {
        self.has_flag(libc::IFF_UP)
    }

    /// Asking the tap itself would wait for the lock that every change to the host's network takes.
    fn has_flag(&self, flag: libc::c_int) -> bool {
        let request = self.interfaces.name_of(self.ifindex).and_then(|name| Request::named(&name));
        request.is_some_and(|mut request| {
            self.interfaces.ask(libc::SIOCGIFFLAGS, &mut request).is_ok()
                // SAFETY: the request has just set this member.
                && (unsafe { request.0.ifr_ifru.ifru_flags }) & flags(flag) != 0
        })
    }

    /// How many packets found the queue full.
    pub fn overflowed(&self) -> io::Result<u64> {
        let table = InterfaceDeviceStatus::from_file("/proc/thread-self/net/dev");
        let drops = table
            .map_err(io::Error::other)?
            .0
            .get(&self.name)
            .map(|it| it.sent_drop.saturating_sub(self.earlier_drops));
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

/// Its index may have gone to another interface.
fn name_of(parked: &PortPins) -> Option<String> {
    Interfaces::open().ok()?.name_of(parked.ifindex).filter(|name| is_hold_device(name))
}

pub(crate) fn remove_parked(parked: &PortPins) {
    if name_of(parked).is_some() {
        let _ = netlink::remove_interface(parked.ifindex);
    }
    let _ = fs::remove_dir_all(&parked.folder);
}

impl AsFd for HoldDevice {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.tap.as_fd()
    }
}
