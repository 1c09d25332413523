//! The brake, which tells of an outage that many VMs see at once. It withholds no rule: each VM's own
//! evidence decides that.

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;
use xfilter_model::{BrakeSettings, Event};

#[derive(Default)]
pub struct Brake {
    /// By the VM's name: its owner, and when it last saw an outage.
    outages: BTreeMap<String, (String, Timestamp)>,
    engaged_until: Option<Timestamp>,
    /// The operator knows, and is not told again until then.
    dismissed_until: Option<Timestamp>,
}

impl Brake {
    pub fn engaged_until(&self) -> Option<Timestamp> {
        self.engaged_until
    }

    /// If it was due to come off by `time`.
    pub fn release(&mut self, time: Timestamp) -> Option<Event> {
        self.engaged_until.take_if(|until| *until <= time)?;
        self.outages.clear();
        Some(Event::BrakeReleased)
    }

    pub fn dismiss(&mut self, settings: BrakeSettings, now: Timestamp) -> Option<Event> {
        let released = self.release(Timestamp::MAX)?;
        self.dismissed_until = now.checked_add(settings.hold).ok();
        Some(released)
    }

    /// The VM's evidence fits an outage. A tenant's VMs count as one, so that it cannot engage the
    /// brake alone.
    pub fn note_outage(
        &mut self,
        (vm, owner): (&str, &str),
        settings: BrakeSettings,
        now: Timestamp,
    ) -> Option<Event> {
        self.outages.insert(vm.into(), (owner.into(), now));
        self.outages.retain(|_, (_, at)| now.duration_since(*at).unsigned_abs() <= settings.within);
        let owners: HashSet<_> = self.outages.values().map(|(owner, _)| owner).collect();
        if owners.len() < settings.vms? || Some(now) < self.dismissed_until {
            return None;
        }
        let until = Some(now.checked_add(settings.hold).unwrap_or(Timestamp::MAX));
        let is_news = std::mem::replace(&mut self.engaged_until, until).is_none();
        is_news.then(|| Event::BrakeEngaged { vms: self.outages.keys().cloned().collect(), until })
    }
}

#[test]
fn the_brake_counts_owners_that_have_seen_an_outage_lately() {
    let (at, secs) = (|secs| Timestamp::from_second(secs).unwrap(), std::time::Duration::from_secs);
    let settings = BrakeSettings { vms: Some(5), within: secs(60), hold: secs(600) };
    let trip = |brake: &mut Brake, vm, owner, secs| {
        let Event::BrakeEngaged { vms, .. } = brake.note_outage((vm, owner), settings, at(secs))?
        else {
            panic!()
        };
        Some(vms.len())
    };
    let brake = &mut Brake::default();
    assert_eq!(trip(brake, "old", "old", 0), None);
    for vm in ["a1", "a2", "a3", "a4", "a5"] {
        assert_eq!(trip(brake, vm, "a", 100), None, "one tenant");
    }
    for vm in ["b", "c", "d"] {
        assert_eq!(trip(brake, vm, vm, 101), None, "four owners");
    }
    assert_eq!(trip(brake, "e", "e", 102), Some(9));
    assert_eq!(trip(brake, "f", "f", 103), None, "it is on already");
    assert!(brake.release(at(702)).is_none() && brake.release(at(703)).is_some());
    assert!(brake.engaged_until().is_none());

    let engages = |brake: &mut Brake, secs| {
        ["b", "c", "d", "e", "f"].iter().any(|vm| trip(brake, vm, vm, secs).is_some())
    };
    assert!(engages(brake, 800) && brake.dismiss(settings, at(801)).is_some());
    assert!(!engages(brake, 815) && engages(brake, 1402), "the operator is left in peace");
}
