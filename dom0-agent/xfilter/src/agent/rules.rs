//! The rules in force, kept in step with the store.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use jiff::Timestamp;
use xfilter_rules::{Change, RuleId, Rulebook};

use super::{Store, lock};

pub struct Rules {
    store: Arc<Store>,
    state: Mutex<State>,
    version: AtomicU64,
}

struct State {
    book: Rulebook,
    /// What the store has yet to learn: rules that were hit or made, and rules that have gone.
    unsaved: HashSet<RuleId>,
    gone: Vec<xfilter_rules::Entry>,
}

impl Rules {
    pub fn load(store: Arc<Store>) -> Result<Self> {
        let state = State { book: store.rulebook()?, unsaved: HashSet::new(), gone: Vec::new() };
        Ok(Self { store, state: Mutex::new(state), version: AtomicU64::new(1) })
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
        let mut state = lock(&self.state);
        let change = plan(&state.book).map_err(Into::into)?;
        self.store.apply(&change)?;
        state.book.apply(&change);
        self.version.fetch_add(1, Ordering::SeqCst);
        Ok(change)
    }

    /// The agent's own change, which must not depend on the disk. [`Self::save`] stores it.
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

    pub fn save(&self) -> Result<()> {
        let mut state = lock(&self.state);
        if state.unsaved.is_empty() && state.gone.is_empty() {
            return Ok(());
        }
        let added = state
            .book
            .entries()
            .filter(|entry| state.unsaved.contains(&entry.id))
            .cloned()
            .collect();
        self.store.apply(&Change { added, removed: state.gone.clone() })?;
        state.unsaved.clear();
        state.gone.clear();
        Ok(())
    }
}
