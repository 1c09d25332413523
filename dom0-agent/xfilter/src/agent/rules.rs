//! A set of rules, kept in step with the store.
//!
//! The VMs' threads use this while packets are held, so nothing they call waits for the disk.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;
use xfilter_rules::{Change, Entry, RuleId, Rulebook};

use super::{RuleTable, Store, lock};

/// Hit counts alone are not worth more frequent writes, and a failed write is not retried sooner.
const SAVE_EVERY: Duration = Duration::from_secs(30);

pub struct Rules {
    /// Held, before `state`, from planning a write until it is applied.
    store: Mutex<Arc<Store>>,
    table: RuleTable,
    state: Mutex<State>,
    version: AtomicU64,
}

struct State {
    book: Rulebook,
    /// What the store has yet to learn: rules that were hit or made, and rules that have gone.
    unsaved: HashSet<RuleId>,
    gone: Vec<Entry>,
    save_by: Instant,
}

impl Rules {
    pub(super) fn load(store: Arc<Store>, table: RuleTable) -> Result<Self> {
        let state = State {
            book: store.rulebook(table)?,
            unsaved: HashSet::new(),
            gone: Vec::new(),
            save_by: Instant::now(),
        };
        Ok(Self {
            store: Mutex::new(store),
            table,
            state: Mutex::new(state),
            version: AtomicU64::new(1),
        })
    }

    /// Changes whenever a rule does.
    pub fn version(&self) -> u64 {
        self.version.load(Ordering::SeqCst)
    }

    pub fn read<T>(&self, read: impl FnOnce(&Rulebook) -> T) -> T {
        read(&lock(&self.state).book)
    }

    /// An operator's change, which happens only if it can be stored.
    pub fn commit<E: Into<anyhow::Error>>(
        &self,
        plan: impl FnOnce(&Rulebook) -> Result<Change, E>,
    ) -> Result<Change> {
        let store = lock(&self.store);
        let mut state = lock(&self.state);
        let change = plan(&state.book).map_err(Into::into)?;
        state.book.reserve(&change);
        drop(state);
        store.apply(self.table, &change)?;
        lock(&self.state).book.apply(&change);
        self.version.fetch_add(1, Ordering::SeqCst);
        Ok(change)
    }

    /// The agent's own change, which must not depend on the disk. It is stored when next due.
    pub fn impose<E>(
        &self,
        plan: impl FnOnce(&Rulebook) -> Result<Change, E>,
    ) -> Result<Change, E> {
        let mut state = lock(&self.state);
        let change = plan(&state.book)?;
        if change != Change::default() {
            state.book.apply(&change);
            state.unsaved.extend(change.added.iter().map(|entry| entry.id));
            state.gone.extend(change.removed.iter().cloned());
            state.save_by = Instant::now();
            self.version.fetch_add(1, Ordering::SeqCst);
        }
        Ok(change)
    }

    pub fn record_hits(&self, hits: impl IntoIterator<Item = (RuleId, u64)>) {
        let mut hits = hits.into_iter().peekable();
        if hits.peek().is_none() {
            return;
        }
        let (mut state, now) = (lock(&self.state), Timestamp::now());
        for (id, count) in hits {
            state.book.record_hits(id, count, now);
            state.unsaved.insert(id);
        }
    }

    pub fn save_if_due(&self) -> Result<()> {
        let is_due = lock(&self.state).save_by <= Instant::now();
        if is_due { self.save() } else { Ok(()) }
    }

    pub fn save(&self) -> Result<()> {
        let store = lock(&self.store);
        let mut guard = lock(&self.state);
        let State { book, unsaved, gone, save_by } = &mut *guard;
        *save_by = Instant::now() + SAVE_EVERY;
        let added = unsaved.drain().filter_map(|id| book.get(id).cloned()).collect();
        let removed = gone.drain(..).filter(|entry| book.get(entry.id).is_none()).collect();
        drop(guard);
        let change = Change { added, removed };
        if change == Change::default() {
            return Ok(());
        }
        store.apply(self.table, &change).inspect_err(|_| {
            let mut state = lock(&self.state);
            state.unsaved.extend(change.added.iter().map(|entry| entry.id));
            state.gone.extend(change.removed.iter().cloned());
        })
    }
}
