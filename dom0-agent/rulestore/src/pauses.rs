//! Pauses, which suspend enforcement. Beginning and ending them works on a full disk too.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use uuid::Uuid;
use xfilter_model::{Event, Subject};
use xfilter_rules::VmId;
use xfilter_state::clock;

use crate::{HostDb, InForce};

/// How the keys start of pauses that come from the fleet. No VM's name does.
const SHARED: &str = "fleet/";

fn own_key(vm: Option<&VmId>) -> String {
    vm.map_or_else(|| "*".into(), |vm| vm.reference().to_string())
}

fn shared_key(vm: Option<Uuid>) -> String {
    format!("{SHARED}{}", vm.map_or("*".into(), |uuid| uuid.to_string()))
}

/// What holds after a pause or a resume.
#[derive(Debug)]
pub struct Paused {
    pub vm: Option<String>,
    /// `None` if it is not paused.
    pub until: Option<Timestamp>,
    pub warnings: Vec<String>,
}

/// When each pause that concerns this host ends.
pub struct Pauses {
    ends: Mutex<BTreeMap<String, Timestamp>>,
    db: Arc<HostDb>,
}

impl Pauses {
    pub fn load(db: Arc<HostDb>) -> Result<Self> {
        Ok(Self { ends: Mutex::new(db.pauses()?), db })
    }

    /// Without a VM, of the host as a whole.
    pub fn until(&self, vm: Option<&VmId>) -> Option<Timestamp> {
        let ends = self.ends.lock();
        if ends.is_empty() {
            return None;
        }
        let shared = [None, vm.and_then(|vm| vm.uuid)].map(shared_key);
        [None, vm].map(own_key).iter().chain(&shared).filter_map(|key| ends.get(key)).max().copied()
    }

    pub fn erase(&self, aliases: &[VmId]) -> Result<()> {
        aliases.iter().for_each(|vm| _ = self.ends.lock().remove(&own_key(Some(vm))));
        self.save()
    }

    /// A fleet's go by the other hosts' clocks, and stay.
    pub(crate) fn shift(&self, by: SignedDuration) -> Result<()> {
        for (_, until) in self.ends.lock().iter_mut().filter(|(key, _)| !key.starts_with(SHARED)) {
            *until = until.saturating_add(by).unwrap_or(Timestamp::MAX);
        }
        self.save()
    }

    fn save(&self) -> Result<()> {
        self.db.set_pauses(|| self.ends.lock().clone())
    }
}

impl InForce {
    /// On this host alone.
    pub(crate) fn pause(&self, vm: Option<VmId>, until: Timestamp) -> Result<Paused> {
        let key = own_key(vm.as_ref());
        self.pauses.ends.lock().insert(key.clone(), until);
        self.events.emit(self.subject_of(&key), Event::Paused { until });
        self.apply_pauses(vm)
    }

    pub(crate) fn resume(&self, vm: Option<VmId>) -> Result<Paused> {
        self.end_pauses(|key, _| {
            !key.starts_with(SHARED) && (vm.is_none() || key == own_key(vm.as_ref()))
        });
        self.apply_pauses(vm)
    }

    fn apply_pauses(&self, vm: Option<VmId>) -> Result<Paused> {
        let (enforced, stored) = (self.vms.enforce(), self.pauses.save());
        enforced?;
        let warning = |error| format!("this is in force, but a restart would undo it: {error:#}");
        let (until, warnings) =
            (self.pauses.until(vm.as_ref()), Vec::from_iter(stored.err().map(warning)));
        Ok(Paused { vm: vm.map(|vm| vm.name), until, warnings })
    }

    /// Makes these the pauses that come from the fleet: of single VMs, and of all.
    pub(crate) fn adopt_pauses(&self, wanted: Vec<(Option<Uuid>, Timestamp)>) {
        let wanted: BTreeMap<_, _> =
            wanted.into_iter().map(|(vm, until)| (shared_key(vm), until)).collect();
        self.end_pauses(|key, _| key.starts_with(SHARED) && !wanted.contains_key(key));
        for (key, until) in wanted {
            let before = self.pauses.ends.lock().insert(key.clone(), until);
            if before != Some(until) {
                self.events.emit(self.subject_of(&key), Event::Paused { until });
            }
        }
    }

    pub fn expire_pauses(&self) {
        let now = clock::now();
        // The disk is left alone: a pause that is over does no harm there.
        if self.end_pauses(|_, until| until <= now) {
            self.vms.enforce_soon();
        }
    }

    fn end_pauses(&self, ends: impl Fn(&str, Timestamp) -> bool) -> bool {
        let mut ended = Vec::new();
        self.pauses.ends.lock().retain(|key, until| {
            let is_over = ends(key, *until);
            ended.extend(is_over.then(|| key.clone()));
            !is_over
        });
        ended.iter().for_each(|key| self.events.emit(self.subject_of(key), Event::Resumed));
        !ended.is_empty()
    }

    fn subject_of(&self, key: &str) -> Subject {
        let is_of =
            |vm: Option<&VmId>| key == own_key(vm) || key == shared_key(vm.and_then(|vm| vm.uuid));
        if is_of(None) {
            return Subject::Host;
        }
        let vm = self.vms.ids().into_iter().find(|vm| is_of(Some(vm)));
        Subject::Named(vm.map_or_else(|| key.trim_start_matches(SHARED).into(), |vm| vm.name))
    }
}
