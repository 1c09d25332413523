//! A protected VM, as the host's threads and its own share it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use parking_lot::Mutex;
use xfilter_config::{Config, Current, Overrides};
use xfilter_datapath::{GuestPins, now};
use xfilter_jail::Addresses;
use xfilter_model::{
    DomainReport, Event, Events, Machine, Mode, Policy, ProtectedVm, Protection, VmSettings,
};
use xfilter_records::baselines::Learnt;
use xfilter_records::journal::FlowLog;
use xfilter_rules::VmId;
use xfilter_toolstack::{Reached, Toolstack};

use crate::vm_metrics::VmMetrics;

/// A thread's first turn loads its programs, and all of a host's may do that at once.
const FIRST_TURN: Duration = Duration::from_secs(120);

pub struct Vm {
    pub id: VmId,
    pub machine: Machine,
    pub metrics: VmMetrics,
    pub(crate) toolstack: Arc<dyn Toolstack>,
    pub(crate) pins: GuestPins,
    pub(crate) flows: Arc<FlowLog>,
    pub(crate) addresses: Arc<Addresses>,
    pub(crate) baselines: Learnt,
    pub(crate) events: Events,
    config: Current,
    protection: Mutex<Protection>,
    report: Mutex<Option<DomainReport>>,
    settings: Mutex<Arc<VmSettings>>,
    /// The disk lacks its protection as it is now.
    pub(crate) is_unsaved: AtomicBool,
    pub(crate) is_reported_unsaved: AtomicBool,
    /// The number under which a hook last announced the domain.
    pub(crate) announced: AtomicU32,
    /// Its guest is on this host, and is neither stopped nor on its way.
    pub(crate) runs_here: AtomicBool,
    /// When its guest is first looked at, unless that is needed sooner.
    pub(crate) first_search: Duration,
    last_turn: Mutex<Duration>,
    pub(crate) is_reported_stuck: AtomicBool,
}

impl Vm {
    pub(crate) fn new(
        ProtectedVm { id, machine, protection }: ProtectedVm,
        toolstack: Arc<dyn Toolstack>,
        pins: GuestPins,
        config: Current,
        events: Events,
        first_search: Duration,
    ) -> Self {
        Self {
            first_search,
            metrics: VmMetrics::new(&id.name),
            baselines: events.report(Some(&id), Learnt::load(&id)).unwrap_or_default(),
            id,
            machine,
            toolstack,
            pins,
            flows: Arc::default(),
            addresses: Arc::default(),
            events,
            config,
            protection: Mutex::new(protection),
            report: Mutex::default(),
            settings: Mutex::default(),
            is_unsaved: false.into(),
            is_reported_unsaved: false.into(),
            announced: 0.into(),
            runs_here: false.into(),
            last_turn: Mutex::new(now() + FIRST_TURN),
            is_reported_stuck: false.into(),
        }
    }

    /// Whether a toolstack tells of its state and its ports.
    pub(crate) fn is_domain(&self) -> bool {
        self.toolstack.fixed_tap().is_none()
    }

    /// Its domain's, which some toolstacks' UUIDs tell before they have been heard.
    pub fn number(&self) -> Option<u32> {
        let lasting = || self.toolstack.lasting_number(self.id.uuid?);
        self.report().and_then(|report| report.number).or_else(lasting)
    }

    pub(crate) fn reach(&self) -> Reached {
        self.toolstack.reach(self.id.uuid.unwrap_or_default(), self.report().as_ref())
    }

    /// When its thread last came round, which it does at least once a second.
    pub(crate) fn last_turn(&self) -> Duration {
        *self.last_turn.lock()
    }

    pub(crate) fn note_turn(&self) {
        *self.last_turn.lock() = now();
    }

    pub fn protection(&self) -> Protection {
        self.protection.lock().clone()
    }

    /// Returns whether it is another now.
    pub(crate) fn change_protection(&self, change: impl FnOnce(&mut Protection)) -> bool {
        let mut protection = self.protection.lock();
        let before = protection.clone();
        change(&mut protection);
        *protection != before
    }

    pub fn settings(&self) -> Arc<VmSettings> {
        Arc::clone(&self.settings.lock())
    }

    pub(crate) fn set_settings(&self, settings: VmSettings) {
        *self.settings.lock() = Arc::new(settings);
    }

    /// `None` for a bare QEMU, and until its toolstack has been heard.
    pub(crate) fn report(&self) -> Option<DomainReport> {
        self.report.lock().clone()
    }

    pub(crate) fn set_report(&self, report: Option<DomainReport>) {
        *self.report.lock() = report;
    }

    pub(crate) fn config(&self) -> Arc<Config> {
        self.config.get()
    }

    /// What the configuration alone gives it. `mode` holds unless that sets one.
    pub(crate) fn configured(&self, mode: Mode) -> Policy {
        let name = self.protection().domain.unwrap_or_else(|| self.id.name.clone());
        self.config().policy(self.toolstack.names(&name, self.id.uuid), mode)
    }

    pub fn policy(&self) -> Policy {
        let Protection { by_pattern, mode, .. } = self.protection();
        let mut policy = self.configured(if by_pattern { Mode::Observe } else { Mode::Enforce });
        for (name, value) in self.settings().iter() {
            let own = Overrides::from_assignment(&format!("{name}={value}"));
            own.iter().for_each(|own| own.apply(&mut policy));
        }
        policy.mode = mode.unwrap_or(policy.mode);
        policy
    }

    pub(crate) fn emit(&self, event: Event) {
        self.events.of_vm(&self.id, event);
    }
}
