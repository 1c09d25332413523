//! A VM as its thread knows it.

use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use xfilter_datapath::Hook;
use xfilter_guest::Source;
use xfilter_model::{Policy, State};

use super::{Driver, PortStatus, Worker};
use crate::Vm;
use crate::unfit_rules::Gap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Phase {
    Detection,
    Inspection,
    /// It has no port.
    Stopped,
    /// All its ports are refused.
    Unfiltered,
}

/// Where senders are found.
#[derive(Clone, Copy, Debug, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Inspector {
    Agent,
    Hypervisor,
    Helper,
}

pub struct KernelStatus {
    pub release: String,
    pub profile: Source,
    /// How its memory is read, in a word.
    pub memory: &'static str,
    pub inspector: Inspector,
    /// Why not in Xen, or what is wrong with the helper.
    pub inspector_note: Option<String>,
    /// Why the probe does not serve it.
    pub why_no_probe: Option<String>,
}

#[derive(Clone, Copy, Default)]
pub struct Counters {
    pub packets: u64,
    pub dropped: u64,
    pub limited: u64,
    pub held: u64,
    pub released: u64,
    pub overflowed: u64,
    pub cache_hits: u64,
    pub probe_verdicts: u64,
    pub lookups: u64,
    pub probed_lookups: u64,
    pub hypervisor_lookups: u64,
    pub helper_lookups: u64,
    pub unknown_senders: u64,
    pub malformed: u64,
    pub lost_observations: u64,
    pub unattended: u64,
    pub shed: u64,
    pub would_drop: u64,
    pub copied: u64,
    pub passed: u64,
    pub lost_flows: u64,
}

pub struct Status {
    pub vm: Arc<Vm>,
    pub phase: Phase,
    pub policy: Arc<Policy>,
    pub paused_until: Option<Timestamp>,
    /// Its domain's state and number, once its toolstack has been heard.
    pub run: Option<(State, Option<u32>)>,
    pub ports: Vec<PortStatus>,
    /// Or why none is recognised.
    pub kernel: Result<KernelStatus, String>,
    pub hook: Hook,
    pub counters: Counters,
}

impl Status {
    /// It runs, and its senders should be found and cannot be.
    pub fn is_unreadable(&self) -> bool {
        let runs = match self.vm.is_domain() {
            true => self.run.is_some_and(|(state, _)| state == State::Running),
            false => self.phase != Phase::Stopped,
        };
        runs && self.kernel.is_err() && self.policy.reads_memory()
    }
}

impl Worker {
    /// Nothing is known of a guest that does not run.
    pub(crate) fn gap(&mut self, with_cgroups: bool) -> Option<Gap> {
        let runs = self.is_running() && !self.ports.is_empty();
        if !self.policy.reads_memory() || (runs && self.kernel.is_unreadable()) {
            return Some(Gap::Everything(self.kernel.reason().into()));
        }
        Gap::of(with_cgroups.then(|| self.kernel.cgroups())??)
    }

    pub fn status(&mut self) -> Result<Status> {
        let phase = match &self.driver {
            _ if self.ports.is_empty() => Phase::Stopped,
            _ if self.ports.refusal().is_some() => Phase::Unfiltered,
            Some(driver) if driver.engine.is_inspecting() => Phase::Inspection,
            _ => Phase::Detection,
        };
        let kernel = self.kernel.guest().map(|guest| {
            let (inspector, inspector_note) = match guest {
                _ if self.kernel.uses_helper() => {
                    (Inspector::Helper, self.services.helper.problem())
                }
                _ if guest.is_inspected_in_xen() => (Inspector::Hypervisor, None),
                _ => (Inspector::Agent, guest.why_not_in_xen().map(Into::into)),
            };
            let (release, profile) =
                (guest.kernel.profile.build.release.clone(), guest.kernel.source.clone());
            let why_no_probe =
                self.driver.as_ref().map_or(Some("it has no port".into()), Driver::why_no_probe);
            KernelStatus {
                release,
                profile,
                memory: guest.access(),
                inspector,
                inspector_note,
                why_no_probe,
            }
        });
        Ok(Status {
            vm: Arc::clone(&self.vm),
            phase,
            policy: Arc::clone(&self.policy),
            paused_until: self.services.rules.pauses.until(Some(&self.vm.id)),
            run: self.run,
            ports: self.ports.describe(self.driver.as_ref().map(|driver| &driver.datapath)),
            kernel: kernel.ok_or_else(|| self.kernel.reason().into()),
            hook: self.services.ports.hook,
            counters: self.driver.as_mut().map(Driver::counters).transpose()?.unwrap_or_default(),
        })
    }
}
