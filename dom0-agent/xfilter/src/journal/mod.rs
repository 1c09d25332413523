//! The journal of flow starts: collects them from the VMs' threads, and writes them.

mod endpoint;
mod log;
mod lookup;

use std::path::PathBuf;

use anyhow::{Context, Result};
use jiff::Timestamp;
use parking_lot::Mutex;
use xfilter_journal::{Batch, Journal as Files, Micros};
use xfilter_rules::VmId;

pub use self::endpoint::{endpoint, proto};
pub use self::log::FlowLog;
use crate::agent::{BRIEFLY, Host, Vm};
use crate::health::Health;
use crate::worker::Worker;

/// After a failed write nothing is vouched for this long, so a full disk is not filled with stubs.
const DISTRUST: Micros = 10_000_000;
/// More time between two rounds is taken for a step of the clock, and is not vouched for.
const LONGEST_ROUND: Micros = 100_000_000;

fn now() -> Micros {
    Timestamp::now().as_microsecond()
}

#[derive(Default)]
struct State {
    /// `None` until they could be opened.
    files: Option<Files>,
    /// Up to when all VMs have been collected, while the journal is on.
    collected: Option<Micros>,
    distrusted_until: Micros,
}

pub struct Journal {
    folder: PathBuf,
    state: Mutex<State>,
    /// The last flows of VMs that are no longer protected.
    leftovers: Mutex<Vec<(VmId, Batch, Micros)>>,
    pub health: Health,
}

impl Journal {
    pub fn new(folder: PathBuf) -> Self {
        Self {
            folder,
            state: Mutex::default(),
            leftovers: Mutex::default(),
            health: Health::default(),
        }
    }

    fn opened<'a>(&self, files: &'a mut Option<Files>) -> std::io::Result<&'a mut Files> {
        match files {
            Some(files) => Ok(files),
            none => Ok(none.insert(Files::open(self.folder.clone())?)),
        }
    }

    pub fn with_files<T>(
        &self,
        action: impl FnOnce(&mut Files) -> std::io::Result<T>,
    ) -> Result<T> {
        let done = self.opened(&mut self.state.lock().files).and_then(action);
        done.with_context(|| format!("cannot use the journal in {:?}", self.folder))
    }

    /// For an agent that ends. Nothing is collected or vouched for after this.
    pub fn close(&self) {
        std::mem::forget(self.state.lock());
    }

    pub fn retire(&self, vm: &Vm) {
        let until = now();
        self.leftovers.lock().push((vm.id.clone(), vm.flows.take(until, true), until));
    }
}

impl Host {
    /// Writes every flow that has started so far, and returns the time up to which that is.
    pub fn collect_flows(&self) -> Timestamp {
        let journal = &self.shared.journal;
        let mut state = journal.state.lock();
        let config = self.shared.config();
        let (is_on, limits) = (config.journal.enabled.0, config.journal.limits());
        let from = state.collected.take();
        let leftovers = || std::mem::take(&mut *journal.leftovers.lock());
        if !is_on && from.is_none() {
            leftovers();
            journal.health.note(Ok(()));
            return Timestamp::now();
        }
        if from.is_none() {
            // The datapaths must know of it first. A VM's own thread reports a failure.
            let _ = self.sync_all();
        }
        let until = now();
        let is_whole = self.ask_all(|it| it.ask(Worker::report_flows), BRIEFLY).all_done().is_ok();
        let mut batches: Vec<_> = self
            .handles()
            .iter()
            .map(|handle| {
                (handle.vm.id.clone(), handle.vm.flows.take(until, from.is_some()), until)
            })
            .collect();
        batches.splice(..0, leftovers().into_iter().filter(|_| from.is_some()));

        let State { files, distrusted_until, .. } = &mut *state;
        let mut written = Ok(());
        for (vm, batch, until) in &batches {
            let appended = journal.opened(files).and_then(|f| f.append(vm, batch, *until, limits));
            journal.health.lose(if appended.is_ok() { 0 } else { batch.entries() });
            written = written.and(appended);
        }
        if written.is_ok() && is_whole && is_on && until >= *distrusted_until {
            let from = from.filter(|from| (*from..from + LONGEST_ROUND).contains(&until));
            written =
                journal.opened(files).and_then(|f| f.cover(from.unwrap_or(until), until, limits));
        }
        if written.is_err() {
            *distrusted_until = until + DISTRUST;
        }
        if written.is_err() || until >= *distrusted_until {
            let folder = &journal.folder;
            journal
                .health
                .note(written.with_context(|| format!("cannot write the journal in {folder:?}")));
        }
        state.collected = is_on.then_some(until);
        Timestamp::from_microsecond(until).unwrap_or_default()
    }
}
