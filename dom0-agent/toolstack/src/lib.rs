//! Which VMs exist, their ports, their memory and their changes, whatever runs them.
//!
//! A new toolstack is a folder that implements [`Toolstack`], a variant of [`Machine`] that the table
//! of VMs can store, and a field of [`Toolstacks`].

mod incus;
pub mod libvirt;
mod polled;
mod process;
mod proxmox;
mod qemu;
mod taps;
mod xen;

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use uuid::Uuid;
use xfilter_config::{Choice, Config, Current, Names};
use xfilter_datapath::{Hook, Interfaces, TapChange};
use xfilter_guest::Hardware;
use xfilter_inspector::printable;
use xfilter_model::{Domain, DomainReport, Event, Events, Machine, Nic, Refusal, State};

use self::incus::Incus;
pub use self::libvirt::Libvirt;
use self::polled::{Inventory, Polled};
pub use self::process::Process;
use self::proxmox::Proxmox;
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

    /// Every domain of this host, running or not.
    fn list(&self) -> Result<Vec<Domain>> {
        Ok(Vec::new())
    }

    /// The domain's number, if that lasts. It then tells domains apart, and their names need not.
    fn lasting_number(&self, _uuid: Uuid) -> Option<u32> {
        None
    }

    fn names<'a>(&self, name: &'a str, uuid: Option<Uuid>) -> Names<'a> {
        Names { name, uuid, number: uuid.and_then(|uuid| self.lasting_number(uuid)) }
    }

    /// Whether the configuration protects such a domain.
    fn chooses(&self, config: &Config, name: &str, uuid: Uuid) -> bool {
        choice_for(config, &self.machine())
            .is_some_and(|it| it.includes(self.names(name, Some(uuid))))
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

    /// It must not wait.
    fn hear_of_tap(&self, _change: &TapChange) {}

    /// Whether only the QEMU that comes to hold a new tap tells whose it is.
    fn hands_taps_over(&self) -> bool {
        false
    }

    /// That QEMU, which may be another toolstack's, holds a new tap. It must not wait.
    fn hear_of_handover(&self, _qemu: Process, _tap: &str) {}
}

/// The toolstacks that this host has.
pub fn installed(config: &Config) -> Vec<Machine> {
    let all = [
        (Machine::Xen, xfilter_guest::xen::Xen::is_here()),
        (Machine::Proxmox, Proxmox::is_installed()),
        (Machine::Incus, Incus::is_installed()),
        (Machine::Libvirt, libvirt::is_installed(config)),
    ];
    all.into_iter().filter_map(|(machine, is_here)| is_here.then_some(machine)).collect()
}

/// The configuration's table for a toolstack.
pub fn choice_for<'a>(config: &'a Config, machine: &Machine) -> Option<&'a Choice> {
    match machine {
        Machine::Qemu { .. } => None,
        Machine::Libvirt => Some(&config.libvirt.domains),
        Machine::Xen => Some(&config.xen),
        Machine::Proxmox => Some(&config.proxmox),
        Machine::Incus => Some(&config.incus),
    }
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
    proxmox: Arc<Polled<Proxmox>>,
    incus: Arc<Polled<Incus>>,
    config: Current,
}

impl Toolstacks {
    pub fn new(config: &Current, events: &Events, hook: Hook) -> Self {
        Self {
            libvirt: Arc::new(Libvirt::new(config.clone(), events.clone())),
            xen: Arc::new(Xen::new(config.clone(), events.clone())),
            proxmox: Arc::new(Polled::new(Proxmox::new(hook), config.clone(), events.clone())),
            incus: Arc::new(Polled::new(Incus::default(), config.clone(), events.clone())),
            config: config.clone(),
        }
    }

    /// Those that have domains.
    pub fn all(&self) -> [Arc<dyn Toolstack>; 4] {
        [Machine::Xen, Machine::Proxmox, Machine::Incus, Machine::Libvirt].map(|it| self.of(&it))
    }

    pub fn of(&self, machine: &Machine) -> Arc<dyn Toolstack> {
        match machine.clone() {
            Machine::Qemu { qmp, tap } => Arc::new(BareQemu { qmp, tap }),
            Machine::Libvirt => self.libvirt.clone(),
            Machine::Xen => self.xen.clone(),
            Machine::Proxmox => self.proxmox.clone(),
            Machine::Incus => self.incus.clone(),
        }
    }

    pub fn installed(&self) -> Vec<Arc<dyn Toolstack>> {
        installed(&self.config.get()).iter().map(|it| self.of(it)).collect()
    }

    /// Those in which a command looks for its domain. libvirt says best what is missing if there is none.
    pub fn local(&self) -> Vec<Arc<dyn Toolstack>> {
        Some(self.installed())
            .filter(|it| !it.is_empty())
            .unwrap_or_else(|| vec![self.libvirt.clone()])
    }

    /// A toolstack that fails is passed over if another has the domain.
    pub fn find(&self, name: &str) -> Result<Option<(Arc<dyn Toolstack>, Domain)>> {
        let (mut found, mut failure) = (None::<(Arc<dyn Toolstack>, _)>, Ok(()));
        for toolstack in self.local() {
            match (toolstack.find(name), &found) {
                (Ok(Some(_)), Some((other, _))) => bail!(Refusal::Conflict(format!(
                    "both {} and {} have a domain {name:?}; give its UUID",
                    other.name(),
                    toolstack.name()
                ))),
                (Ok(Some(domain)), None) => found = Some((toolstack, domain)),
                (Err(error), _) if matches!(error.downcast_ref(), Some(Refusal::Conflict(_))) => {
                    return Err(error);
                }
                (other, _) => failure = failure.and(other.map(drop)),
            }
        }
        if found.is_some() { Ok(found) } else { failure.map(|()| None) }
    }

    /// It gets a thread of its own, and returns only if it fails.
    pub fn follow_taps(&self, vms: &dyn Protected) -> Result<()> {
        taps::follow(&self.all(), vms)
            .context("cannot watch for new taps, so they are filtered late")
    }
}

/// Taps' names are resolved at once, because another domain's tap may bear them later.
pub fn report(domain: Option<&Domain>, asked: Instant) -> DomainReport {
    let nics = domain.iter().flat_map(|domain| &domain.interfaces).map(|nic| Nic {
        name: printable(nic.tap.as_ref().unwrap_or(&nic.name).as_bytes()),
        ifindex: nic.tap.clone().and_then(|tap| ifindex_of(&tap)),
    });
    DomainReport {
        asked,
        state: domain.map_or(State::Stopped, |domain| domain.state),
        number: domain.and_then(|domain| domain.number),
        pid: domain.and_then(|domain| domain.pid),
        nics: nics.collect(),
    }
}

fn ifindex_of(tap: &str) -> Result<u32, String> {
    let index = Interfaces::open().map_err(|error| error.to_string())?.index_of(tap);
    let tap = printable(tap.as_bytes());
    index.ok_or_else(|| format!("there is no {tap} here; run the agent in its network namespace"))
}
