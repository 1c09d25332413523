//! Operators' pauses, which suspend enforcement, and the brake, which tells of an outage that many
//! VMs see at once. The brake withholds no rule: each VM's own evidence decides that.

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;
use parking_lot::Mutex;
use uuid::Uuid;
use xfilter_rules::VmId;

use crate::config::Brake;

/// When each pause ends, by [`pause_key`].
pub type Pauses = BTreeMap<String, Timestamp>;

pub fn pause_key(vm: Option<&VmId>) -> String {
    vm.map_or_else(|| "*".into(), |vm| vm.reference().to_string())
}

/// How the keys start of pauses that come from the fleet. No VM's name does.
pub const SHARED_PAUSE: &str = "fleet/";

pub fn shared_pause_key(vm: Option<Uuid>) -> String {
    format!("{SHARED_PAUSE}{}", vm.map_or("*".into(), |uuid| uuid.to_string()))
}

struct Trip {
    /// A tenant's VMs count as one where the tenant is known, so that it cannot engage the brake alone.
    owner: String,
    time: Timestamp,
}

#[derive(Default)]
struct State {
    pauses: Pauses,
    /// By the VM's name.
    trips: BTreeMap<String, Trip>,
    braked_until: Option<Timestamp>,
    /// The operator knows, and is not told again until then.
    dismissed_until: Option<Timestamp>,
}

pub struct Brakes(Mutex<State>);

impl Brakes {
    pub fn new(pauses: Pauses) -> Self {
        Self(Mutex::new(State { pauses, ..State::default() }))
    }

    pub fn paused_until(&self, vm: Option<&VmId>) -> Option<Timestamp> {
        let pauses = &self.0.lock().pauses;
        let shared = [None, vm.and_then(|vm| vm.uuid)].map(shared_pause_key);
        [None, vm]
            .map(pause_key)
            .iter()
            .chain(&shared)
            .filter_map(|key| pauses.get(key))
            .max()
            .copied()
    }

    pub fn change_pauses<T>(&self, change: impl FnOnce(&mut Pauses) -> T) -> T {
        change(&mut self.0.lock().pauses)
    }

    pub fn braked_until(&self) -> Option<Timestamp> {
        self.0.lock().braked_until
    }

    /// Returns whether the brake was on, and was due to come off by `time`.
    pub fn release(&self, time: Timestamp) -> bool {
        let mut state = self.0.lock();
        let released = state.braked_until.take_if(|until| *until <= time).is_some();
        if released {
            state.trips.clear();
        }
        released
    }

    /// Returns whether the brake was on.
    pub fn dismiss(&self, brake: &Brake, now: Timestamp) -> bool {
        let released = self.release(Timestamp::MAX);
        if released {
            self.0.lock().dismissed_until = now.checked_add(brake.hold()).ok();
        }
        released
    }

    /// The VM's evidence fits an outage. If that engages the brake, returns the VMs whose does.
    pub fn trip(
        &self,
        vm: &str,
        owner: &str,
        brake: &Brake,
        now: Timestamp,
    ) -> Option<Vec<String>> {
        let mut state = self.0.lock();
        state.trips.insert(vm.into(), Trip { owner: owner.into(), time: now });
        state
            .trips
            .retain(|_, trip| now.duration_since(trip.time).unsigned_abs() <= brake.within());
        let owners: HashSet<_> = state.trips.values().map(|trip| &trip.owner).collect();
        if owners.len() < brake.vms()? || Some(now) < state.dismissed_until {
            return None;
        }
        let until = now.checked_add(brake.hold()).unwrap_or(Timestamp::MAX);
        state.braked_until.replace(until).is_none().then(|| state.trips.keys().cloned().collect())
    }
}

#[test]
fn the_brake_counts_owners_that_have_tripped_lately() {
    let at = |secs| Timestamp::from_second(secs).unwrap();
    let (brakes, brake) = (Brakes::new(Pauses::new()), Brake::default());
    let trip = |vm, owner, secs| brakes.trip(vm, owner, &brake, at(secs));
    assert_eq!(trip("old", "old", 0), None);
    for vm in ["a1", "a2", "a3", "a4", "a5"] {
        assert_eq!(trip(vm, "a", 100), None, "one tenant");
    }
    for vm in ["b", "c", "d"] {
        assert_eq!(trip(vm, vm, 101), None, "four owners");
    }
    assert_eq!(trip("e", "e", 102).map(|vms| vms.len()), Some(9));
    assert_eq!(trip("f", "f", 103), None, "it is on already");
    assert!(!brakes.release(at(702)) && brakes.release(at(703)) && brakes.braked_until().is_none());

    let engages = |secs| ["b", "c", "d", "e", "f"].iter().any(|vm| trip(vm, vm, secs).is_some());
    assert!(engages(800) && brakes.dismiss(&brake, at(801)));
    assert!(!engages(815) && engages(1402), "the operator is left in peace for a time");
}
