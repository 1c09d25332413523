//! Takes incidents and flows to the disk, and keeps them within their limits.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use xfilter_model::{Event, Health};
use xfilter_records::history::{History, HistoryDb};
use xfilter_records::journal::Journal;
use xfilter_records::{EventLog, baselines};
use xfilter_rulestore::LocalVms;

use crate::{Agent, Vms};

const PRUNE_EVERY_SECS: u64 = 10;

pub struct Recorder {
    pub events: Arc<EventLog>,
    pub history: Arc<History>,
    pub journal: Arc<Journal>,
    vms: Arc<Vms>,
    lost_log_lines: Box<dyn Fn() -> u64 + Send + Sync>,
    log: Health,
    retention: Health,
    checkpoints: Health,
}

impl Recorder {
    pub(crate) fn new(
        events: Arc<EventLog>,
        (history, journal): (Arc<History>, Arc<Journal>),
        vms: Arc<Vms>,
        lost_log_lines: impl Fn() -> u64 + Send + Sync + 'static,
    ) -> Self {
        let ((log, retention, checkpoints), lost_log_lines) =
            (Default::default(), Box::new(lost_log_lines));
        Self { events, history, journal, vms, lost_log_lines, log, retention, checkpoints }
    }

    /// Writes every flow that has started so far, and returns the time up to which that is.
    pub fn collect_flows(&self) -> Timestamp {
        self.journal.collect(&*self.vms)
    }

    /// With everything that has happened so far.
    pub fn read_history<T>(&self, read: impl FnOnce(&mut HistoryDb) -> Result<T>) -> Result<T> {
        self.vms.collect_hits();
        self.history.settle(true);
        self.history.with_db(read)
    }

    pub(crate) fn outputs(&self) -> impl Iterator<Item = (&'static str, &Health)> {
        self.log.lose_in_all((self.lost_log_lines)());
        let own = [
            ("log", &self.log),
            ("history", &self.history.health),
            ("journal", &self.journal.health),
            ("retention", &self.retention),
            ("store", &self.checkpoints),
        ];
        own.into_iter().chain(self.events.alerts.health())
    }

    /// Ages are counted up to `now`.
    fn prune(&self, now: Timestamp, max_age: Duration, max_bytes: u64) {
        let cutoff = now.checked_sub(max_age).unwrap_or(Timestamp::MIN);
        self.events.drop_before(cutoff);
        let results = [
            self.history.delete(|db| db.prune(now, max_age, max_bytes)),
            self.journal.prune(now),
            self.events.alerts.prune(now),
            baselines::prune(cutoff, &self.vms.ids()),
            self.vms.handles().iter().try_for_each(|it| it.vm.baselines.save(&it.vm.id)),
        ];
        self.retention
            .note(results.into_iter().collect::<Result<()>>().context("cannot drop old records"));
    }
}

impl Agent {
    /// For ever, on a thread of its own.
    pub(crate) fn keep_records(&self) {
        for second in 0u64.. {
            self.recorder.collect_flows();
            self.recorder.history.settle(false);
            if second.is_multiple_of(PRUNE_EVERY_SECS) {
                self.prune();
            }
            self.checkpoint();
            if let Some(damage) = self.recorder.history.take_damage() {
                self.events.of_host(Event::StoreDamaged(damage));
            }
            for (output, health) in self.outputs() {
                if let Some(problem) = health.take_news() {
                    self.events.of_host(Event::OutputFailed { output, problem });
                }
            }
            std::thread::sleep(Duration::from_secs(1));
        }
    }

    pub(crate) fn prune(&self) {
        let limits = &self.config.get().history;
        self.recorder.prune(self.clock.ageing_time(), limits.max_age.0, limits.max_size.0);
    }

    /// So that the `.db` files alone hold everything.
    pub(crate) fn checkpoint(&self) {
        let results = [
            self.db.db.checkpoint(),
            self.stores.in_force.replica.checkpoint(),
            self.recorder.history.checkpoint(),
        ];
        self.recorder.checkpoints.note(results.into_iter().collect());
    }
}
