//! The latest events, kept in memory, written to the log, and sent on if they are alerts.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;
use tokio::sync::watch;

use crate::alerts::Alerts;
use crate::api::model::Event;

const KEPT: usize = 4096;
/// The kinds that an operator should hear of.
const ALERTS: &[&str] = &[
    "attack-confirmed",
    "attack-unconfirmed",
    "brake-engaged",
    "clock-stepped",
    "config-refused",
    "error",
    "filter-restored",
    "header-only",
    "helper-lost",
    "hook-missed",
    "libvirt-lost",
    "output-failed",
    "overloaded",
    "pattern-unsupported",
    "port-clash",
    "port-refused",
    "store-damaged",
    "unattended",
    "vm-replaced",
    "xdp-fallback",
    "xen-failed",
];

#[derive(Default)]
struct State {
    latest: VecDeque<Event>,
    last_seq: u64,
    counts: BTreeMap<String, u64>,
}

pub struct Events {
    state: watch::Sender<State>,
    pub alerts: Alerts,
}

impl Events {
    pub fn new(alerts: Alerts) -> Self {
        // A rule on the increase of a count needs the zero before it.
        let counts = ALERTS.iter().map(|kind| ((*kind).into(), 0)).collect();
        Self { state: watch::Sender::new(State { counts, ..State::default() }), alerts }
    }

    pub fn counts(&self) -> BTreeMap<String, u64> {
        self.state.borrow().counts.clone()
    }

    pub fn retain(&self, keeps: impl Fn(&Event) -> bool) {
        self.state.send_modify(|state| state.latest.retain(keeps));
    }

    /// `details` is an object whose members join the event's own, or null.
    pub fn emit(&self, kind: &str, vm: Option<&str>, message: String, details: Value) {
        let (alert, subject) = (ALERTS.contains(&kind), vm.unwrap_or("host"));
        if alert {
            tracing::warn!("{subject}: {kind}: {message}");
        } else {
            tracing::info!("{subject}: {kind}: {message}");
        }
        let details = match details {
            Value::Object(members) => members,
            _ => serde_json::Map::new(),
        };
        self.state.send_modify(|State { latest, last_seq, counts }| {
            *last_seq += 1;
            *counts.entry(kind.into()).or_default() += 1;
            if latest.len() == KEPT {
                latest.pop_front();
            }
            let event = Event {
                seq: *last_seq,
                time: Timestamp::now(),
                kind: kind.into(),
                vm: vm.map(Into::into),
                alert,
                message,
                details,
            };
            if alert {
                self.alerts.send(event.clone());
            }
            latest.push_back(event);
        });
    }

    pub fn error(&self, vm: Option<&str>, error: &anyhow::Error) {
        self.emit("error", vm, format!("{error:#}"), Value::Null);
    }

    /// For a failure that must not stop the caller.
    pub fn failed(&self, vm: Option<&str>, result: anyhow::Result<()>) {
        if let Err(error) = result {
            self.error(vm, &error);
        }
    }

    /// The events after `seq`, waiting up to `patience` for the first.
    pub async fn after(&self, seq: u64, patience: Duration) -> Vec<Event> {
        let mut state = self.state.subscribe();
        drop(tokio::time::timeout(patience, state.wait_for(|state| state.last_seq > seq)).await);
        state.borrow().latest.iter().filter(|event| event.seq > seq).cloned().collect()
    }
}
