//! The BPF file system in which programs and maps outlive the agent.
//!
//! A guest has a folder, `v4-NAME`, with its maps and a folder `ifINDEX` for each port's attachments.

use std::fs;
use std::path::{Path, PathBuf};

use nix::mount::{MsFlags, mount, umount};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use crate::attach::detach;
use crate::hold::{PARKED, remove_parked};
use crate::shared::XF_LAYOUT_VERSION;
use crate::{Doing, Error};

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
        // This file system allows no dot in a name.
        GuestPins(self.mount_point.join(format!("v{XF_LAYOUT_VERSION}-{}", name.replace('.', ","))))
    }

    /// Every guest that has pins.
    pub fn guests(&self) -> Vec<GuestPins> {
        folders(&self.mount_point).map(GuestPins).collect()
    }

    /// Those that belong to none of these guests.
    pub fn guests_but(&self, names: &[String]) -> Vec<GuestPins> {
        let known: Vec<_> = names.iter().map(|name| self.guest(name)).collect();
        self.guests().into_iter().filter(|pins| !known.contains(pins)).collect()
    }

    /// Under systemd the agent may not unmount, and need not.
    pub fn unmount_if_empty(&self) {
        if self.guests().is_empty() && self.ban_filters().is_empty() {
            let _ = umount(&self.mount_point);
        }
    }
}

fn folders(parent: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| path.is_dir())
}

/// The folders that are named by a prefix and an interface's index.
fn interfaces_in(parent: &Path, prefix: &'static str) -> impl Iterator<Item = PortPins> + use<> {
    folders(parent).filter_map(move |folder| {
        let ifindex = folder.file_name()?.to_str()?.strip_prefix(prefix)?.parse().ok()?;
        Some(PortPins { folder, ifindex })
    })
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GuestPins(PathBuf);

impl GuestPins {
    pub(crate) fn folder(&self) -> &Path {
        &self.0
    }

    pub(crate) fn port(&self, ifindex: u32) -> PortPins {
        PortPins { folder: self.0.join(format!("if{ifindex}")), ifindex }
    }

    fn port_pins(&self) -> impl Iterator<Item = PortPins> {
        interfaces_in(&self.0, "if")
    }

    /// The interfaces that programs were attached to. Some may have gone.
    pub fn ports(&self) -> Vec<u32> {
        self.port_pins().map(|port| port.ifindex).collect()
    }

    /// For a guest that gets another name. Nothing changes on its ports.
    pub fn move_to(&self, new: &Self) -> Result<(), Error> {
        if self == new || !self.0.exists() {
            return Ok(());
        }
        new.remove()?;
        fs::rename(&self.0, &new.0).doing("rename the guest's BPF pins")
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
    /// The hold device that an agent has left for the next.
    pub fn parked(&self) -> Option<Self> {
        interfaces_in(&self.folder, PARKED).next()
    }

    pub fn remove(&self) -> Result<(), Error> {
        detach(self);
        self.parked().iter().for_each(remove_parked);
        remove_folder(&self.folder)
    }
}

fn remove_folder(folder: &Path) -> Result<(), Error> {
    if folder.exists() { fs::remove_dir_all(folder).doing("remove BPF pins") } else { Ok(()) }
}
