//! A set of rules, kept in step with the store.
//!
//! The VMs' threads use this while packets are held, so nothing they call waits for the disk.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;
use parking_lot::Mutex;
use xfilter_rules::{Change, Entry, RuleId, Rulebook};

use super::{RuleTable, Store};
use crate::clock;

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
    sharing: Option<Sharing>,
}

/// In a fleet the book follows the ledger, but for the agent's own changes, which go the other way.
struct Sharing {
    own: Vec<Change>,
    /// Rung for each of them.
    bell: SyncSender<()>,
}

impl Rules {
    pub(super) fn load(store: Arc<Store>, table: RuleTable) -> Result<Self> {
        let state = State {
            book: store.rulebook(table)?,
            unsaved: HashSet::new(),
            gone: Vec::new(),
            save_by: Instant::now(),
            sharing: None,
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
        read(&self.state.lock().book)
    }

    /// An operator's change, which happens only if it can be stored.
    pub fn commit<E: Into<anyhow::Error>>(
        &self,
        plan: impl FnOnce(&Rulebook) -> Result<Change, E>,
    ) -> Result<Change> {
        let store = self.store.lock();
        let mut state = self.state.lock();
        let change = plan(&state.book).map_err(Into::into)?;
        state.book.reserve(&change);
        drop(state);
        store.apply(self.table, &change)?;
        self.state.lock().book.apply(&change);
        self.version.fetch_add(1, Ordering::SeqCst);
        Ok(change)
    }

    /// The agent's own change, which must not depend on the disk. It is stored when next due.
    pub fn impose<E>(
        &self,
        plan: impl FnOnce(&Rulebook) -> Result<Change, E>,
    ) -> Result<Change, E> {
        let mut state = self.state.lock();
        let change = plan(&state.book)?;
        self.apply(&mut state, &change);
        if let Some(Sharing { own, bell }) = &mut state.sharing {
            let (mut news, now) = (change.clone(), clock::now());
            news.removed.retain(|entry| !entry.has_expired(now));
            if news != Change::default() {
                own.push(news);
                let _ = bell.try_send(());
            }
        }
        Ok(change)
    }

    fn apply(&self, state: &mut State, change: &Change) {
        if *change != Change::default() {
            state.book.apply(change);
            state.unsaved.extend(change.added.iter().map(|entry| entry.id));
            state.gone.extend(change.removed.iter().cloned());
            state.save_by = Instant::now();
            self.version.fetch_add(1, Ordering::SeqCst);
        }
    }

    /// Returns the rules so far. Later ones are numbered from `first_id`, and kept for [`Self::hand_in`].
    pub fn share(&self, first_id: RuleId, bell: SyncSender<()>) -> Vec<Entry> {
        let mut state = self.state.lock();
        state.book.share(Some(first_id));
        state.sharing = Some(Sharing { own: Vec::new(), bell });
        state.book.entries().cloned().collect()
    }

    pub fn stop_sharing(&self) {
        let mut state = self.state.lock();
        state.book.share(None);
        state.sharing = None;
    }

    pub fn is_shared(&self) -> bool {
        self.state.lock().sharing.is_some()
    }

    /// The agent's own changes are kept until `store` has succeeded with them. One caller at a time.
    pub fn hand_in(&self, store: impl FnOnce(&[Change]) -> Result<()>) -> Result<()> {
        let own = self.state.lock().sharing.as_ref().map(|it| it.own.clone()).unwrap_or_default();
        store(&own)?;
        self.state.lock().sharing.iter_mut().for_each(|it| drop(it.own.drain(..own.len())));
        Ok(())
    }

    /// Makes these the rules, but for changes that are yet to be handed in, and for hits seen here.
    pub fn adopt(&self, mut wanted: HashMap<RuleId, Entry>, now: Timestamp) -> Change {
        let mut state = self.state.lock();
        let own = state.sharing.iter().flat_map(|sharing| &sharing.own);
        let own: HashSet<_> =
            own.flat_map(|it| it.added.iter().chain(&it.removed)).map(|it| it.id).collect();
        wanted.retain(|id, _| !own.contains(id));
        let (mut change, mut recounted) = (Change::default(), Change::default());
        for entry in state.book.entries().filter(|entry| !own.contains(&entry.id)) {
            let Some(mut shared) = wanted.remove(&entry.id) else {
                change.removed.push(entry.clone());
                continue;
            };
            shared.take_hits_of(entry);
            if shared != *entry {
                if shared.rule == entry.rule { &mut recounted } else { &mut change }
                    .added
                    .push(shared);
            }
        }
        change.added.extend(wanted.into_values().filter(|entry| !entry.has_expired(now)));
        state.book.apply(&recounted);
        self.apply(&mut state, &change);
        change
    }

    pub fn record_hits(&self, hits: impl IntoIterator<Item = (RuleId, u64)>) {
        let mut hits = hits.into_iter().peekable();
        if hits.peek().is_none() {
            return;
        }
        let (mut state, now) = (self.state.lock(), clock::now());
        for (id, count) in hits {
            state.book.record_hits(id, count, now);
            state.unsaved.insert(id);
        }
    }

    pub fn save_if_due(&self) -> Result<()> {
        let is_due = self.state.lock().save_by <= Instant::now();
        if is_due { self.save() } else { Ok(()) }
    }

    pub fn save(&self) -> Result<()> {
        let store = self.store.lock();
        let mut guard = self.state.lock();
        let State { book, unsaved, gone, save_by, .. } = &mut *guard;
        *save_by = Instant::now() + SAVE_EVERY;
        let added = unsaved.drain().filter_map(|id| book.get(id).cloned()).collect();
        let removed = gone.drain(..).filter(|entry| book.get(entry.id).is_none()).collect();
        drop(guard);
        let change = Change { added, removed };
        if change == Change::default() {
            return Ok(());
        }
        store.apply(self.table, &change).inspect_err(|_| {
            let mut state = self.state.lock();
            state.unsaved.extend(change.added.iter().map(|entry| entry.id));
            state.gone.extend(change.removed.iter().cloned());
        })
    }
}
