//! The BPF file system in which programs and maps outlive the agent.

use std::fs;
use std::path::{Path, PathBuf};

use nix::mount::{MsFlags, mount, umount};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use crate::attach::{Side, detach};
use crate::shared::XF_LAYOUT_VERSION;
use crate::{Doing, Error};

pub struct Pins {
    mount_point: PathBuf,
}

impl Pins {
    /// Mounts the file system, unless an earlier agent left it there.
    pub fn mount(mount_point: PathBuf) -> Result<Self, Error> {
        fs::create_dir_all(&mount_point).doing("create the folder for BPF pins")?;
        if statfs(&mount_point).doing("look at the folder for BPF pins")?.filesystem_type()
            != BPF_FS_MAGIC
        {
            let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
            mount(Some("xfilter"), &mount_point, Some("bpf"), flags, Some("mode=0700"))
                .doing("mount a BPF file system (the agent must run as root)")?;
        }
        Ok(Self { mount_point })
    }

    pub fn port(&self, ifindex: u32) -> PortPins {
        PortPins {
            folder: self.mount_point.join(format!("v{XF_LAYOUT_VERSION}-if{ifindex}")),
            ifindex,
        }
    }

    /// Every port that has pins.
    pub fn ports(&self) -> Vec<PortPins> {
        let entries = fs::read_dir(&self.mount_point).into_iter().flatten().flatten();
        let port = |entry: fs::DirEntry| {
            let ifindex = entry.file_name().to_str()?.split_once("-if")?.1.parse().ok()?;
            Some(PortPins { folder: entry.path(), ifindex })
        };
        entries.filter_map(port).collect()
    }

    pub fn unmount_if_empty(&self) -> Result<(), Error> {
        if self.ports().is_empty() {
            umount(&self.mount_point).doing("unmount the BPF file system")
        } else {
            Ok(())
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortPins {
    folder: PathBuf,
    ifindex: u32,
}

impl PortPins {
    pub fn ifindex(&self) -> u32 {
        self.ifindex
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    /// Takes the programs off the port and frees their maps.
    pub fn remove(&self) -> Result<(), Error> {
        if !self.folder.exists() {
            return Ok(());
        }
        for side in Side::BOTH {
            detach(self.ifindex, side, &self.folder.join(side.pin_name()));
        }
        fs::remove_dir_all(&self.folder).doing("remove the port's BPF pins")
    }
}
