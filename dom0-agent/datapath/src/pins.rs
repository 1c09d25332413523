//! The BPF file system in which programs and maps outlive the agent.
//!
//! A guest has a folder, `v4-NAME`, with its maps and a folder `ifINDEX` for each port's attachments.
//! Layouts 2 and 3 differ in some maps alone. In layout 1 a guest had one port, and everything lay in `v1-ifINDEX`.

use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::mount::{MsFlags, mount, umount};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use crate::attach::{Side, detach};
use crate::shared::XF_LAYOUT_VERSION;
use crate::{Doing, Error};

const LAYOUT_1_PREFIX: &str = "v1-if";
/// The maps that differ in every older layout, or that are gone. None holds a verdict.
const CHANGED_MAPS: [&str; 4] = ["xf_control", "xf_counters", "xf_hold_device", "xf_observations"];

pub struct Pins {
    pub(crate) mount_point: PathBuf,
}

impl Pins {
    /// The file system, if it is mounted.
    pub fn find(mount_point: PathBuf) -> Option<Self> {
        let is_mounted = statfs(&mount_point).is_ok_and(|at| at.filesystem_type() == BPF_FS_MAGIC);
        is_mounted.then_some(Self { mount_point })
    }

    /// Mounts the file system, unless systemd or an earlier agent has.
    pub fn mount(mount_point: PathBuf) -> Result<Self, Error> {
        if let Some(pins) = Self::find(mount_point.clone()) {
            return Ok(pins);
        }
        fs::create_dir_all(&mount_point).doing("create the folder for BPF pins")?;
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
        mount(Some("xfilter"), &mount_point, Some("bpf"), flags, Some("mode=0700"))
            .doing("mount a BPF file system (the agent must run as root)")?;
        Ok(Self { mount_point })
    }

    pub fn guest(&self, name: &str) -> GuestPins {
        self.in_layout(XF_LAYOUT_VERSION, name)
    }

    fn in_layout(&self, layout: u32, name: &str) -> GuestPins {
        // This file system allows no dot in a name.
        GuestPins(self.mount_point.join(format!("v{layout}-{}", name.replace('.', ","))))
    }

    /// Every guest that has pins, in any layout.
    pub fn guests(&self) -> Vec<GuestPins> {
        folders(&self.mount_point).map(GuestPins).collect()
    }

    /// Those that belong to none of these guests.
    pub fn guests_but(&self, names: &[String]) -> Vec<GuestPins> {
        let known: Vec<_> = names.iter().map(|name| self.guest(name)).collect();
        self.guests().into_iter().filter(|pins| !known.contains(pins)).collect()
    }

    /// Gives a guest what an older layout has under its name, or on its one port. Its programs run
    /// on, and its flows are kept. If this is cut short, calling it again finishes it.
    pub fn upgrade(&self, name: &str, port: Option<u32>) -> Result<(), Error> {
        let guest = self.guest(name);
        if guest.0.exists() {
            return Ok(());
        }
        let mut older = (2..XF_LAYOUT_VERSION).map(|layout| self.in_layout(layout, name));
        let upgraded = match (older.find(|old| old.0.exists()), port) {
            (Some(old), _) => old.hand_over(&guest),
            (None, Some(ifindex)) => self.upgrade_layout_1(ifindex, &guest),
            (None, None) => Ok(()),
        };
        upgraded.doing("take over an older release's BPF pins")
    }

    fn upgrade_layout_1(&self, ifindex: u32, guest: &GuestPins) -> io::Result<()> {
        let old = GuestPins(self.mount_point.join(format!("{LAYOUT_1_PREFIX}{ifindex}")));
        if !old.0.exists() {
            return Ok(());
        }
        let port = old.port(ifindex).folder;
        fs::create_dir_all(&port)?;
        for name in Side::BOTH.map(Side::pin_name).iter().filter(|name| old.0.join(name).exists()) {
            fs::rename(old.0.join(name), port.join(name))?;
        }
        old.hand_over(guest)
    }

    /// Under systemd the agent may not unmount, and need not.
    pub fn unmount_if_empty(&self) {
        if self.guests().is_empty() && self.gates().is_empty() {
            let _ = umount(&self.mount_point);
        }
    }
}

fn folders(parent: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| path.is_dir())
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GuestPins(PathBuf);

impl GuestPins {
    pub(crate) fn folder(&self) -> &Path {
        &self.0
    }

    fn hand_over(&self, to: &Self) -> io::Result<()> {
        let changed = CHANGED_MAPS.iter().map(|name| self.0.join(name));
        changed.filter(|map| map.exists()).try_for_each(fs::remove_file)?;
        fs::rename(&self.0, &to.0)
    }

    pub(crate) fn port(&self, ifindex: u32) -> PortPins {
        PortPins { folder: self.0.join(format!("if{ifindex}")), ifindex }
    }

    fn port_pins(&self) -> impl Iterator<Item = PortPins> {
        let named = |folder: PathBuf, prefix| {
            let ifindex = folder.file_name()?.to_str()?.strip_prefix(prefix)?.parse().ok()?;
            Some(PortPins { folder, ifindex })
        };
        let ports = folders(&self.0).filter_map(move |folder| named(folder, "if"));
        ports.chain(named(self.0.clone(), LAYOUT_1_PREFIX))
    }

    /// The interfaces that programs were attached to. Some may have gone.
    pub fn ports(&self) -> Vec<u32> {
        self.port_pins().map(|port| port.ifindex).collect()
    }

    /// Takes the programs off every port and frees their maps.
    pub fn remove(&self) -> Result<(), Error> {
        self.port_pins().try_for_each(|port| port.remove())?;
        remove_folder(&self.0)
    }
}

pub(crate) struct PortPins {
    pub folder: PathBuf,
    pub ifindex: u32,
}

impl PortPins {
    pub fn remove(&self) -> Result<(), Error> {
        detach(self);
        remove_folder(&self.folder)
    }
}

fn remove_folder(folder: &Path) -> Result<(), Error> {
    if folder.exists() { fs::remove_dir_all(folder).doing("remove BPF pins") } else { Ok(()) }
}
