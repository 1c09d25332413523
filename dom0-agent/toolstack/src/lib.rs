//! Which VMs exist, their ports, their memory and their changes, whatever runs them.
//!
//! A new toolstack is a folder that implements [`Toolstack`], a variant of [`Machine`] that the table
//! of VMs can store, and a field of [`Toolstacks`].

pub mod libvirt;
mod qemu;
mod xen;

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use uuid::Uuid;
use xfilter_config::Current;
use xfilter_datapath::Interfaces;
use xfilter_guest::Hardware;
use xfilter_inspector::printable;
use xfilter_model::{Domain, DomainReport, Event, Events, Machine, Nic, State};

pub use self::libvirt::Libvirt;
pub use self::qemu::BareQemu;
pub use self::xen::Xen;

/// The defaults are those of one that has no domains to tell of.
pub trait Toolstack: Send + Sync {
    /// What is stored with each of its VMs, to find it again.
    fn machine(&self) -> Machine;

    /// For messages.
    fn name(&self) -> String;

    /// Opens a VM's memory and vCPUs. This can take long, so the VM's own thread never calls it.
    fn reach(&self, uuid: Uuid, report: Option<&DomainReport>) -> Reached;

    /// The one port of a VM whose ports are not reported.
    fn fixed_tap(&self) -> Option<&str> {
        None
    }

    /// By name, UUID or number.
    fn find(&self, _name: &str) -> Result<Option<Domain>> {
        Ok(None)
    }

    /// Whether the configuration protects such a domain.
    fn chooses(&self, _name: &str, _uuid: Uuid) -> bool {
        false
    }

    /// If so, it is a domain's name that lasts from one start to the next, and not its UUID.
    fn knows_only_running_domains(&self) -> bool {
        false
    }

    /// Whether it has, or may come to have, a domain to protect.
    fn is_needed(&self, _vms: &dyn Protected) -> bool {
        false
    }

    /// Why its domains cannot be followed at present.
    fn problem(&self) -> Option<String> {
        None
    }

    /// Tells `vms` of every domain, as the patterns may have changed.
    fn review(&self, _vms: &dyn Protected) {}

    /// Tells `vms` of each change, for ever. It gets a thread of its own.
    fn follow(&self, _vms: &dyn Protected) {}
}

pub struct Reached {
    /// The index of its fixed tap, if its QEMU was seen to hold that.
    pub tap: Option<u32>,
    pub hardware: Result<Box<dyn Hardware>>,
}

/// The protected VMs, as a toolstack sees them.
pub trait Protected {
    /// Acts on what was said of a domain at `asked`, `None` if it has gone. Returns whether it is protected.
    fn follow(
        &self,
        machine: &Machine,
        uuid: Uuid,
        domain: Option<&Domain>,
        asked: Instant,
    ) -> Result<bool>;

    /// Those of one toolstack, with their domains' names.
    fn domains(&self, machine: &Machine) -> Vec<(Uuid, String)>;

    fn has_domains(&self, machine: &Machine) -> bool;

    fn report_of(&self, uuid: Uuid) -> Option<DomainReport>;

    fn has_filters(&self, uuid: Uuid) -> bool;

    /// Whether a domain that another host protects may migrate here.
    fn may_arrive(&self) -> bool;

    /// A hook has told of the domain before it ran under this number.
    fn announce(&self, uuid: Uuid, number: u32);

    /// It runs under this number now. If no hook has told of that, it may have sent unfiltered.
    fn expect_announced(&self, uuid: Uuid, number: u32, otherwise: Event);
}

pub struct Toolstacks {
    pub libvirt: Arc<Libvirt>,
    pub xen: Arc<Xen>,
}

impl Toolstacks {
    pub fn new(config: &Current, events: &Events) -> Self {
        Self {
            libvirt: Arc::new(Libvirt::new(config.clone(), events.clone())),
            xen: Arc::new(Xen::new(config.clone(), events.clone())),
        }
    }

    /// Those that have domains, each with a name for its thread.
    pub fn all(&self) -> [(&'static str, Arc<dyn Toolstack>); 2] {
        [("Xen", self.of(&Machine::Xen)), ("libvirt", self.of(&Machine::Libvirt))]
    }

    pub fn of(&self, machine: &Machine) -> Arc<dyn Toolstack> {
        match machine.clone() {
            Machine::Qemu { qmp, tap } => Arc::new(BareQemu { qmp, tap }),
            Machine::Libvirt => self.libvirt.clone(),
            Machine::Xen => self.xen.clone(),
        }
    }

    /// The one in which `vm protect NAME` looks.
    pub fn local(&self) -> Arc<dyn Toolstack> {
        self.of(if xfilter_guest::xen::Xen::is_here() { &Machine::Xen } else { &Machine::Libvirt })
    }
}

/// Taps' names are resolved at once, because another domain's tap may bear them later.
pub fn report(domain: Option<&Domain>, asked: Instant) -> DomainReport {
    let nics = domain.iter().flat_map(|domain| &domain.interfaces).map(|nic| Nic {
        name: printable(nic.tap.as_ref().unwrap_or(&nic.mac).as_bytes()),
        ifindex: nic.tap.clone().and_then(|tap| ifindex_of(&tap)),
    });
    DomainReport {
        asked,
        state: domain.map_or(State::Stopped, |domain| domain.state),
        number: domain.and_then(|domain| domain.number),
        nics: nics.collect(),
    }
}

fn ifindex_of(tap: &str) -> Result<u32, String> {
    let index = Interfaces::open().map_err(|error| error.to_string())?.index_of(tap);
    let tap = printable(tap.as_bytes());
    index.ok_or_else(|| format!("there is no {tap} here; run the agent in its network namespace"))
}
