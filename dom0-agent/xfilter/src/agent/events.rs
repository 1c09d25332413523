//! The latest events, kept in memory and written to the log.

use std::collections::VecDeque;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;
use tokio::sync::watch;

use crate::api::model::Event;

const KEPT: usize = 4096;
/// The kinds that an operator should hear of.
const ALERTS: [&str; 13] = [
    "attack-confirmed",
    "attack-unconfirmed",
    "brake-engaged",
    "config-refused",
    "error",
    "filter-restored",
    "header-only",
    "hook-missed",
    "libvirt-lost",
    "overloaded",
    "port-clash",
    "port-refused",
    "vm-replaced",
];

#[derive(Default)]
pub struct Events(watch::Sender<VecDeque<Event>>);

impl Events {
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
        self.0.send_modify(|events| {
            let seq = events.back().map_or(1, |last| last.seq + 1);
            if events.len() == KEPT {
                events.pop_front();
            }
            events.push_back(Event {
                seq,
                time: Timestamp::now(),
                kind: kind.into(),
                vm: vm.map(Into::into),
                alert,
                message,
                details,
            });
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
        let mut events = self.0.subscribe();
        let news = events.wait_for(|events| events.back().is_some_and(|last| last.seq > seq));
        drop(tokio::time::timeout(patience, news).await);
        events.borrow().iter().filter(|event| event.seq > seq).cloned().collect()
    }
}
