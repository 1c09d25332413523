//! A protected VM, as the host's threads and its own share it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use serde_json::Value;
use xfilter_datapath::{GuestPins, now};
use xfilter_guest::libvirt::Libvirt;
use xfilter_guest::xen::Xen;
use xfilter_guest::{Domain, Error, Hardware, Qemu, State};
use xfilter_inspector::printable;
use xfilter_rules::VmId;

use super::Shared;
use super::baselines::Learnt;
use crate::api::model::OpenStack;
use crate::config::{Mode, Overrides, Policy};
use crate::jails::Addresses;
use crate::journal::FlowLog;
use crate::metrics::VmMetrics;

/// A thread's first turn loads its programs, and all of a host's may do that at once.
const FIRST_TURN: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Machine {
    Qemu {
        qmp: PathBuf,
        tap: String,
    },
    /// These two are the domain with the VM's UUID.
    Libvirt,
    Xen,
}

impl Machine {
    pub fn is_domain(&self) -> bool {
        !matches!(self, Self::Qemu { .. })
    }
}

/// What is stored about a VM, and can change while it is protected.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// The configuration chose it, and no command.
    pub by_pattern: bool,
    /// From `--mode`, which beats the configuration and the VM's settings.
    pub mode: Option<Mode>,
    /// Its domain's name, which need not be fit for rules.
    pub domain: Option<String>,
    pub openstack: Option<OpenStack>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredVm {
    pub id: VmId,
    pub machine: Machine,
    pub record: Record,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Nic {
    /// Its tap's name, or failing that its MAC address.
    pub name: String,
    /// Or why it cannot be filtered.
    pub ifindex: Result<u32, String>,
}

/// What libvirt or Xen last said about a domain.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    /// When it was asked, so that a slow answer cannot undo a later one.
    pub asked: Instant,
    pub state: State,
    pub number: Option<u32>,
    pub nics: Vec<Nic>,
}

pub fn ifindex_of(tap: &str) -> Option<u32> {
    nix::net::if_::if_nametoindex(tap).ok()
}

pub fn no_such_tap(tap: &str) -> String {
    format!(
        "there is no {} here; run the agent in its network namespace",
        printable(tap.as_bytes())
    )
}

impl Report {
    /// Names are resolved at once, because another domain's tap may bear them later.
    pub fn new(domain: Option<&Domain>, asked: Instant) -> Self {
        let nics = domain.iter().flat_map(|domain| &domain.interfaces).map(|nic| Nic {
            name: printable(nic.tap.as_ref().unwrap_or(&nic.mac).as_bytes()),
            ifindex: nic
                .tap
                .clone()
                .and_then(|tap| ifindex_of(&tap).ok_or_else(|| no_such_tap(&tap))),
        });
        Self {
            asked,
            state: domain.map_or(State::Stopped, |domain| domain.state),
            number: domain.and_then(|domain| domain.number),
            nics: nics.collect(),
        }
    }
}

/// What `vm set` has given a VM: values by name, as the configuration would have them.
pub type VmSettings = BTreeMap<String, String>;

pub struct Vm {
    pub id: VmId,
    pub machine: Machine,
    pub shared: Arc<Shared>,
    pub pins: GuestPins,
    pub flows: FlowLog,
    pub metrics: VmMetrics,
    pub addresses: Addresses,
    pub baselines: Mutex<Learnt>,
    record: Mutex<Record>,
    report: Mutex<Option<Report>>,
    /// The store lacks its record as it is now.
    pub is_unsaved: AtomicBool,
    pub is_reported_unsaved: AtomicBool,
    /// The number under which a hook last announced the domain.
    pub announced: AtomicU32,
    settings: Mutex<Arc<VmSettings>>,
    /// Its guest is on this host, and is neither stopped nor on its way.
    pub runs_here: AtomicBool,
    /// The fleet has been told so.
    pub is_claimed: AtomicBool,
    last_turn: Mutex<Duration>,
    pub is_reported_stuck: AtomicBool,
}

impl Vm {
    pub fn new(
        StoredVm { id, machine, record }: StoredVm,
        report: Option<Report>,
        shared: Arc<Shared>,
    ) -> Self {
        let pins = shared.pins.guest(&id.name);
        let baselines =
            Learnt::load(&id).inspect_err(|error| shared.events.error(Some(&id.name), error));
        let settings =
            shared.fleet.settings_of(&id).inspect_err(|e| shared.events.error(Some(&id.name), e));
        Self {
            settings: Mutex::new(Arc::new(settings.unwrap_or_default())),
            runs_here: false.into(),
            is_claimed: false.into(),
            last_turn: Mutex::new(now() + FIRST_TURN),
            is_reported_stuck: false.into(),
            baselines: Mutex::new(baselines.unwrap_or_default()),
            flows: FlowLog::new(),
            addresses: Addresses::default(),
            metrics: VmMetrics::new(&id.name),
            id,
            machine,
            shared,
            pins,
            record: Mutex::new(record),
            report: Mutex::new(report),
            is_unsaved: false.into(),
            is_reported_unsaved: false.into(),
            announced: 0.into(),
        }
    }

    /// When its thread last came round, which it does at least once a second.
    pub fn last_turn(&self) -> Duration {
        *self.last_turn.lock()
    }

    pub fn note_turn(&self) {
        *self.last_turn.lock() = now();
    }

    pub fn record(&self) -> Record {
        self.record.lock().clone()
    }

    /// Returns whether it is another now.
    pub fn change_record(&self, change: impl FnOnce(&mut Record)) -> bool {
        let mut record = self.record.lock();
        let before = record.clone();
        change(&mut record);
        *record != before
    }

    pub fn stored(&self) -> StoredVm {
        StoredVm { id: self.id.clone(), machine: self.machine.clone(), record: self.record() }
    }

    pub fn settings(&self) -> Arc<VmSettings> {
        Arc::clone(&self.settings.lock())
    }

    pub fn set_settings(&self, settings: VmSettings) {
        *self.settings.lock() = Arc::new(settings);
    }

    /// `None` for a bare QEMU, and until libvirt or Xen has been heard.
    pub fn report(&self) -> Option<Report> {
        self.report.lock().clone()
    }

    pub fn set_report(&self, report: Report) {
        *self.report.lock() = Some(report);
    }

    /// What the configuration alone gives it. `mode` holds unless that sets one.
    pub fn configured(&self, mode: Mode) -> Policy {
        let name = self.record().domain.unwrap_or_else(|| self.id.name.clone());
        self.shared.config().policy(&name, self.id.uuid, mode)
    }

    pub fn policy(&self) -> Policy {
        let Record { by_pattern, mode, .. } = self.record();
        let mut policy = self.configured(if by_pattern { Mode::Observe } else { Mode::Enforce });
        for (name, value) in self.settings().iter() {
            let own = Overrides::from_assignment(&format!("{name}={value}"));
            own.iter().for_each(|own| own.apply(&mut policy));
        }
        policy.mode = mode.unwrap_or(policy.mode);
        policy
    }

    /// This can take long, so the VM's own thread never calls it.
    pub fn hardware(&self) -> Result<Box<dyn Hardware>, Error> {
        let uuid = self.id.uuid.unwrap_or_default();
        Ok(match &self.machine {
            Machine::Qemu { qmp, .. } => Box::new(Qemu::connect(qmp)?),
            // libvirtd serves only five requests of one connection at a time, and a stuck domain
            // keeps its own waiting, so none is shared.
            Machine::Libvirt => {
                Box::new(Arc::new(Libvirt::connect(&self.shared.config().libvirt.uri)?).qemu(uuid)?)
            }
            Machine::Xen => {
                let xen = Xen::connect()?;
                let report = self.report().ok_or(Error::Xen("it has not been heard yet".into()))?;
                Box::new(xen.machine(report.number.ok_or(Error::NotRunning)?, uuid)?)
            }
        })
    }

    pub(super) fn miss_hook(&self, hook: &str, advice: &str) {
        let message = format!(
            "it started without {hook} telling xFilter, so it may have sent unfiltered; {advice}"
        );
        self.flows.lose(xfilter_journal::Loss::Unfiltered);
        self.emit("hook-missed", message, Value::Null);
    }

    pub fn emit(&self, kind: &str, message: String, mut details: Value) {
        details["uuid"] = serde_json::json!(self.id.uuid);
        self.shared.events.emit(kind, Some(&self.id.name), message, details);
    }
}
