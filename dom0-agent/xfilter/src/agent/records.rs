//! The thread that takes incidents and flows to the disk, and keeps them within their limits.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Host, Refusal, Shared};
use crate::api::model;
use crate::health::Health;
use crate::history::{self, Store};

const PRUNE_EVERY_SECS: u64 = 10;
const DEFAULT_LIMIT: usize = 100;
const MAX_LIMIT: usize = 10_000;

impl Shared {
    /// Each by the name that the metrics give it.
    pub fn outputs(&self) -> impl Iterator<Item = (&'static str, &Health)> {
        let own = [
            ("log", self.log.health()),
            ("history", &self.history.health),
            ("journal", &self.journal.health),
            ("retention", &self.retention),
            ("store", &self.checkpoints),
            ("metrics", &self.listener),
            ("owners", &self.owners),
            ("jail-sources", &self.jails.health),
            ("bans", &self.jails.bans.health),
            ("etcd", &self.fleet.link),
            ("etcd-writes", &self.fleet.refusals),
            ("fleet", &self.fleet.keeping),
            ("fleet-keys", &self.fleet.damage),
        ];
        own.into_iter().chain(self.events.alerts.health())
    }
}

impl Host {
    pub(super) fn keep_records(&self) {
        for second in 0u64.. {
            self.collect_flows();
            self.settle_history(false);
            if second.is_multiple_of(PRUNE_EVERY_SECS) {
                self.prune();
            }
            self.checkpoint();
            if let Some(damage) = self.shared.history.take_damage() {
                self.shared.events.emit("store-damaged", None, damage, Value::Null);
            }
            for (output, health) in self.shared.outputs() {
                if let Some(problem) = health.take_news() {
                    self.shared.events.emit(
                        "output-failed",
                        None,
                        problem,
                        json!({"output": output}),
                    );
                }
            }
            std::thread::sleep(Duration::from_secs(1));
        }
    }

    /// So that the `.db` files alone hold everything.
    pub(super) fn checkpoint(&self) {
        let Shared { store, fleet, history, checkpoints, .. } = &*self.shared;
        let results = [store.db.checkpoint(), fleet.checkpoint(), history.checkpoint()];
        checkpoints.note(results.into_iter().collect());
    }

    pub fn settle_history(&self, at_once: bool) {
        let shared = &self.shared;
        shared
            .history
            .settle(at_once, |table, id| shared.table(table).read(|book| book.get(id).cloned()));
    }

    pub(super) fn prune(&self) {
        let (shared, now) = (&self.shared, self.shared.clock.ageing_time());
        let config = shared.config();
        let (max_age, max_bytes) = (config.history.max_age.0, config.history.max_size.0);
        let cutoff = now.checked_sub(max_age).unwrap_or(Timestamp::MIN);
        shared.events.retain(|event| event.time >= cutoff);
        let results = [
            shared.history.delete(|store| store.prune(now, max_age, max_bytes)),
            shared
                .journal
                .with_files(|files| files.prune(now.as_microsecond(), config.journal.limits())),
            shared.events.alerts.prune(now),
            self.keep_baselines(cutoff),
        ];
        shared
            .retention
            .note(results.into_iter().collect::<Result<()>>().context("cannot drop old records"));
    }

    /// With everything that has happened so far.
    pub fn read_history<T>(&self, read: impl FnOnce(&mut Store) -> Result<T>) -> Result<T> {
        self.collect_hits();
        self.settle_history(true);
        self.shared.history.with_store(read)
    }

    pub fn incidents(&self, selection: &model::Selection) -> Result<Vec<model::Incident>> {
        let limit = limit(selection)?;
        if selection.fleet {
            return self.fleet_incidents(selection, limit);
        }
        self.read_history(|store| store.incidents(selection, limit))
    }

    pub fn audit_log(&self, selection: &model::Selection) -> Result<Vec<model::Act>> {
        let limit = limit(selection)?;
        if selection.fleet {
            return self.fleet_acts(selection, limit);
        }
        self.shared.history.with_store(|store| store.acts(selection, limit))
    }

    pub fn summary(&self, selection: &model::Selection) -> Result<Vec<model::SummaryRow>> {
        if selection.fleet {
            bail!(Refusal::Invalid(
                "a summary is of one host: the fleet has only the latest incidents".into()
            ));
        }
        self.read_history(|store| store.summary(selection))
    }

    /// With its capture.
    pub fn incident(&self, id: u64) -> Result<(model::Incident, Vec<u8>)> {
        self.read_history(|store| {
            let Some(incident) = store.incident(id)? else {
                bail!(Refusal::NotFound(format!(
                    "there is no incident {id}; see xfilter incident list"
                )));
            };
            let capture = history::pcapng(&incident, &store.packets(id)?)?;
            Ok((incident, capture))
        })
    }
}

fn limit(selection: &model::Selection) -> Result<usize, Refusal> {
    let limit = Some(selection.limit.unwrap_or(DEFAULT_LIMIT)).filter(|limit| *limit <= MAX_LIMIT);
    limit.ok_or_else(|| Refusal::Invalid(format!("the limit may be at most {MAX_LIMIT}")))
}
