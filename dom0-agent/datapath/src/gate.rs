//! The XDP program that drops banned addresses on one interface.
//!
//! Its pins are files, `gate1-INTERFACE-PART`, beside the guests' folders.

use std::fs;
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use bytemuck::{bytes_of, cast_slice, pod_read_unaligned};
use libbpf_rs::query::LinkTypeInfo;
use libbpf_rs::skel::{OpenSkel, SkelBuilder};
use libbpf_rs::{Link, MapCore, MapFlags, MapHandle, libbpf_sys as sys};
use nix::time::{ClockId, clock_gettime};

use crate::flows::address_words;
use crate::link::{Program, create_link, pin_link, pinned_link, replace_program};
use crate::{Doing, Error, Interfaces, Pins};

#[allow(clippy::all, clippy::undocumented_unsafe_blocks, clippy::cast_possible_truncation)]
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/gate.skel.rs"));
}

const PREFIX: &str = "gate1-";
const MAPS: [&str; 3] = ["xf_bans", "xf_pause", "xf_dropped"];
const BATCH: u32 = 4096;
const FIRST: [u8; 4] = [0; 4];
/// `XDP_FLAGS_SKB_MODE` and `XDP_FLAGS_DRV_MODE`.
const GENERIC: u32 = 2;
const NATIVE: u32 = 4;

/// The clock on which bans end. It runs on while the host sleeps, and nobody sets it.
pub fn since_boot() -> Duration {
    clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has a boot clock").into()
}

fn nanos(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XdpMode {
    /// In the driver.
    Native,
    Generic,
}

impl XdpMode {
    const BOTH: [Self; 2] = [Self::Native, Self::Generic];

    pub fn name(self) -> &'static str {
        if self == Self::Native { "native" } else { "generic" }
    }
}

pub struct GatePins {
    mount_point: PathBuf,
    pub interface: String,
}

impl Pins {
    pub fn gate(&self, interface: &str) -> GatePins {
        GatePins { mount_point: self.mount_point.clone(), interface: interface.into() }
    }

    pub fn gates(&self) -> Vec<GatePins> {
        let entries = fs::read_dir(&self.mount_point).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        let gate = |name: String| {
            let interface = name.strip_prefix(PREFIX)?.strip_suffix(MAPS[0])?.strip_suffix('-')?;
            Some(self.gate(&interface.replace(':', ".")))
        };
        names.filter_map(gate).collect()
    }
}

impl GatePins {
    /// This file system allows no dot in a name, and an interface no colon.
    fn path(&self, part: &str) -> PathBuf {
        self.mount_point.join(format!("{PREFIX}{}-{part}", self.interface.replace('.', ":")))
    }

    fn link(&self) -> Option<(XdpMode, Link)> {
        XdpMode::BOTH
            .into_iter()
            .find_map(|mode| Some((mode, pinned_link(&self.path(mode.name()))?)))
    }

    fn detach(&self) -> Result<(), Error> {
        let Some((mode, link)) = self.link() else { return Ok(()) };
        let _ = link.detach();
        fs::remove_file(self.path(mode.name())).doing("remove BPF pins")
    }

    /// Takes the program off the interface, and frees its bans.
    pub fn remove(&self) -> Result<(), Error> {
        self.detach()?;
        let maps = MAPS.into_iter().rev().map(|name| self.path(name));
        maps.filter(|map| map.exists()).try_for_each(fs::remove_file).doing("remove BPF pins")
    }
}

pub struct Gate {
    pub pins: GatePins,
    program: Program,
    bans: MapHandle,
    pause: MapHandle,
    dropped: MapHandle,
}

impl Gate {
    /// Takes over the maps that are pinned, if there are any.
    pub fn load(pins: GatePins) -> Result<Self, Error> {
        let mut storage = MaybeUninit::uninit();
        let mut open = skeleton::GateSkelBuilder::default()
            .open(&mut storage)
            .doing("open the XDP program")?;
        for mut map in open.open_object_mut().maps_mut() {
            if let Some(name) = MAPS.into_iter().find(|name| map.name() == *name) {
                map.set_pin_path(pins.path(name)).doing("pin a BPF map")?;
            }
        }
        let loaded = open.load().doing("load the XDP program")?;
        let keep = |map| MapHandle::try_from(map).doing("keep a BPF map");
        Ok(Self {
            pins,
            program: Program::keep(loaded.progs.xf_gate.as_fd())?,
            bans: keep(&loaded.maps.xf_bans)?,
            pause: keep(&loaded.maps.xf_pause)?,
            dropped: keep(&loaded.maps.xf_dropped)?,
        })
    }

    /// Puts the program on the interface unless it is there, past the agent's end. An earlier
    /// agent's is replaced with no packet in between.
    pub fn attach(&self, interfaces: &Interfaces, may_be_native: bool) -> Result<XdpMode, Error> {
        const ATTACH: &str = "attach to XDP";
        let name = &self.pins.interface;
        let ifindex = interfaces.index_of(name);
        if let Some((mode, link)) = self.pins.link()
            && let info = link.info().doing(ATTACH)?
            && matches!(info.info, LinkTypeInfo::Xdp(at) if Some(at.ifindex) == ifindex)
            && (may_be_native || mode == XdpMode::Generic)
        {
            if info.prog_id != self.program.id {
                replace_program(&link, &self.program).doing("replace the attached program")?;
            }
            return Ok(mode);
        }
        self.pins.detach()?;
        let ifindex = ifindex.ok_or("there is no such interface").doing(ATTACH)?;
        if !interfaces.has_ethernet_frames(name) {
            return Err("its frames are not Ethernet").doing(ATTACH);
        }
        let link = |mode, flags| {
            create_link(&self.program, ifindex, sys::BPF_XDP, flags).map(|it| (mode, it))
        };
        let linked = match may_be_native.then(|| link(XdpMode::Native, NATIVE)) {
            Some(Ok(linked)) => Ok(linked),
            _ => link(XdpMode::Generic, GENERIC),
        };
        let explain = |error: std::io::Error| match error.raw_os_error() {
            Some(libc::EBUSY | libc::EEXIST) => "another XDP program is there".into(),
            _ => error.to_string(),
        };
        let (mode, link) = linked.map_err(explain).doing(ATTACH)?;
        pin_link(&link, &self.pins.path(mode.name())).map(|()| mode)
    }

    /// Each until a time of [`since_boot`].
    pub fn ban(&self, bans: &[(IpAddr, Duration)]) -> Result<(), Error> {
        bans.chunks(BATCH as usize).try_for_each(|bans| {
            let (keys, ends): (Vec<_>, Vec<_>) = bans
                .iter()
                .map(|(address, until)| (address_words(*address), nanos(*until)))
                .unzip();
            let (count, any) = (bans.len().try_into().unwrap_or(BATCH), MapFlags::ANY);
            self.bans
                .update_batch(cast_slice(&keys), cast_slice(&ends), count, any, any)
                .doing("ban an address")
        })
    }

    pub fn lift(&self, addresses: &[IpAddr]) -> Result<(), Error> {
        addresses.chunks(BATCH as usize).try_for_each(|addresses| {
            let keys: Vec<_> = addresses.iter().copied().map(address_words).collect();
            let (count, any) = (keys.len().try_into().unwrap_or(BATCH), MapFlags::ANY);
            // A batch stops at the first that is not there.
            let one_by_one = |_| {
                keys.iter().try_for_each(|key| match self.bans.delete(bytes_of(key)) {
                    Err(error) if error.kind() == libbpf_rs::ErrorKind::NotFound => Ok(()),
                    deleted => deleted,
                })
            };
            self.bans
                .delete_batch(cast_slice(&keys), count, any, any)
                .or_else(one_by_one)
                .doing("lift a ban")
        })
    }

    /// With those that have ended and are not lifted yet.
    pub fn bans(&self) -> Result<impl Iterator<Item = (IpAddr, Duration)>, Error> {
        let all =
            self.bans.lookup_batch(BATCH, MapFlags::ANY, MapFlags::ANY).doing("list the bans")?;
        Ok(all.map(|(key, until)| {
            let address = Ipv6Addr::from(pod_read_unaligned::<[u8; 16]>(&key)).to_canonical();
            (address, Duration::from_nanos(pod_read_unaligned(&until)))
        }))
    }

    pub fn pause_until(&self, time: Duration) -> Result<(), Error> {
        self.pause.update(&FIRST, bytes_of(&nanos(time)), MapFlags::ANY).doing("pause the bans")
    }

    pub fn dropped(&self) -> Result<u64, Error> {
        let counts = self.dropped.lookup_percpu(&FIRST, MapFlags::ANY).doing("count the drops")?;
        Ok(counts.iter().flatten().map(|count| pod_read_unaligned::<u64>(count)).sum())
    }
}
