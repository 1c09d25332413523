//! A VM: why it is protected, and what its toolstack says of it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Instant;

use strum::{AsRefStr, Display, EnumString};
use uuid::Uuid;
use xfilter_rules::VmId;

use crate::Mode;

/// What runs a VM. Only the `toolstack` crate and the table of VMs tell these apart.
#[derive(Clone, Debug, PartialEq, Eq, AsRefStr, EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Machine {
    Qemu { qmp: PathBuf, tap: String },
    Libvirt,
    Xen,
    Proxmox,
    Incus,
}

/// What can change about a VM while it is protected.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Protection {
    /// The configuration chose it, and no command.
    pub by_pattern: bool,
    /// From `--mode`, which beats the configuration and the VM's settings.
    pub mode: Option<Mode>,
    /// Its domain's name, which need not be fit for rules.
    pub domain: Option<String>,
    pub openstack: Option<OpenStack>,
}

impl Protection {
    pub fn of(self, domain: &Domain) -> Self {
        Self { domain: Some(domain.name.clone()), openstack: domain.openstack.clone(), ..self }
    }
}

/// All that it takes to protect a VM again after a restart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProtectedVm {
    pub id: VmId,
    pub machine: Machine,
    pub protection: Protection,
}

/// What `vm set` has given a VM: values by name, as the configuration would have them.
pub type VmSettings = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display)]
#[strum(serialize_all = "kebab-case")]
pub enum State {
    Stopped,
    /// QEMU is being started, or is loading the guest's memory.
    Starting,
    Running,
    Paused,
    /// Paused on its way to this host; under libvirt, also on its way out.
    #[strum(to_string = "paused")]
    Migrating,
}

/// A guest that a toolstack manages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Domain {
    /// As its toolstack has it, which may be any text.
    pub name: String,
    pub uuid: Uuid,
    /// Proxmox's lasts. libvirt and Xen give a new one each time it is started or restored.
    pub number: Option<u32>,
    /// Of its QEMU, where no number tells one start from the next.
    pub pid: Option<i32>,
    pub state: State,
    /// None while it is stopped.
    pub interfaces: Vec<Interface>,
    pub openstack: Option<OpenStack>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// What it is called if it has no tap, such as its MAC address.
    pub name: String,
    /// The tap or vif, or why the interface has none.
    pub tap: Result<String, String>,
}

impl Interface {
    pub fn on_tap(tap: &str) -> Self {
        Self { name: tap.into(), tap: Ok(tap.into()) }
    }
}

/// Tenants choose these names, so they are escaped for display.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OpenStack {
    pub instance: Option<String>,
    pub project: Option<String>,
    pub project_id: Option<String>,
}

/// What a toolstack last said about a domain.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DomainReport {
    /// When it was asked, so that a slow answer cannot undo a later one.
    pub asked: Instant,
    pub state: State,
    pub number: Option<u32>,
    pub pid: Option<i32>,
    pub nics: Vec<Nic>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Nic {
    /// Its tap's name, or failing that its own.
    pub name: String,
    /// Or why it cannot be filtered.
    pub ifindex: Result<u32, String>,
}
