//! The latest events, kept in memory, written to the log, and sent on if they are alerts.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::watch;
use xfilter_model::{Event, EventKind, Events, Subject};
use xfilter_rules::{VmId, VmRef};

use crate::Alerts;

const KEPT: usize = 4096;

#[derive(Debug)]
pub struct Recorded {
    /// Counts from 1 each time the agent starts.
    pub seq: u64,
    pub time: Timestamp,
    pub subject: Subject,
    pub event: Event,
}

impl Recorded {
    fn is_of(&self, vm: &VmId) -> bool {
        let is_it = |name: &String| VmRef::parse(name).is_some_and(|named| vm.is(&named));
        match (&self.subject, &self.event) {
            (Subject::Vm(its), _) => vm.is(&its.reference()),
            (Subject::Named(name), _) => is_it(name),
            (Subject::Host, Event::BrakeEngaged { vms, .. }) => vms.iter().any(is_it),
            (Subject::Host, _) => false,
        }
    }
}

#[derive(Default)]
struct State {
    latest: VecDeque<Arc<Recorded>>,
    last_seq: u64,
    counts: BTreeMap<EventKind, u64>,
}

pub struct EventLog {
    state: watch::Sender<State>,
    pub alerts: Alerts,
}

impl EventLog {
    pub fn new(alerts: Alerts) -> Self {
        // A rule on the increase of a count needs the zero before it.
        let counts = EventKind::ALERTS.iter().map(|kind| (*kind, 0)).collect();
        Self { state: watch::Sender::new(State { counts, ..State::default() }), alerts }
    }

    /// The way in, for all who emit events.
    pub fn intake(self: &Arc<Self>) -> Events {
        let log = Arc::clone(self);
        Events::new(move |subject, event| log.record(subject, event))
    }

    fn record(&self, subject: Subject, event: Event) {
        let (kind, name) = (event.kind(), subject.vm().unwrap_or("host"));
        if kind.is_alert() {
            tracing::warn!("{name}: {}: {event}", kind.name());
        } else {
            tracing::info!("{name}: {}: {event}", kind.name());
        }
        self.state.send_modify(|State { latest, last_seq, counts }| {
            *last_seq += 1;
            *counts.entry(kind).or_default() += 1;
            if latest.len() == KEPT {
                latest.pop_front();
            }
            let recorded = Recorded { seq: *last_seq, time: Timestamp::now(), subject, event };
            if kind.is_alert() {
                self.alerts.send(&recorded);
            }
            latest.push_back(Arc::new(recorded));
        });
    }

    pub fn counts(&self) -> BTreeMap<EventKind, u64> {
        self.state.borrow().counts.clone()
    }

    pub fn drop_before(&self, cutoff: Timestamp) {
        self.state.send_modify(|state| state.latest.retain(|event| event.time >= cutoff));
    }

    pub fn forget(&self, vm: &VmId) -> anyhow::Result<()> {
        self.state.send_modify(|state| state.latest.retain(|event| !event.is_of(vm)));
        self.alerts.forget(vm)
    }

    /// The events after `seq`, waiting up to `patience` for the first.
    pub async fn after(&self, seq: u64, patience: Duration) -> Vec<Arc<Recorded>> {
        let mut state = self.state.subscribe();
        drop(tokio::time::timeout(patience, state.wait_for(|state| state.last_seq > seq)).await);
        state.borrow().latest.iter().filter(|event| event.seq > seq).cloned().collect()
    }
}
