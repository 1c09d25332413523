//! libvirt's daemon among this host's processes, and whether it can run the hook.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::Process;

pub const HOOK: &str = "/etc/libvirt/hooks/qemu.d/xfilter";
const SETTINGS: &str = "/etc/libvirt";

/// The one that runs QEMUs, if it runs now.
pub struct Daemon(Process);

impl Daemon {
    pub fn find() -> Option<Self> {
        let is_it = |it: &Process| {
            ["libvirtd", "virtqemud"].contains(&&*it.name())
                && it.shares_our_network()
                && it.is_roots()
        };
        Process::all().find(is_it).map(Self)
    }

    /// As under Kolla. It then has settings and hooks of its own.
    pub fn is_in_container(&self) -> bool {
        let identity = |path: &Path| fs::metadata(path).map(|it| (it.dev(), it.ino())).ok();
        identity(&self.0.sees(SETTINGS)).is_some_and(|its| Some(its) != identity(SETTINGS.as_ref()))
    }

    /// QEMUs are found by the ids that they tell.
    pub fn shares_our_pids(&self) -> bool {
        self.0.shares_namespace("pid")
    }

    pub(super) fn has_hook(&self) -> bool {
        self.0.sees(HOOK).exists()
    }
}
