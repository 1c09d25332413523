//! A set of rules, kept in step with the store.
//!
//! The VMs' threads use this while packets are held, so nothing they call waits for the disk.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;
use parking_lot::{Mutex, RwLock};
use xfilter_model::RuleTable;
use xfilter_rules::{Change, Entry, Hits, Rule, RuleId, Rulebook, VmId, VmRef};
use xfilter_state::clock;

use crate::HostDb;

/// Hit counts alone are not worth more frequent writes, and a failed write is not retried sooner.
const SAVE_EVERY: Duration = Duration::from_secs(30);

pub struct Rules {
    /// Held, before `state`, from planning a write until it is applied.
    store: Mutex<Arc<HostDb>>,
    table: RuleTable,
    state: Mutex<State>,
    /// How often the rules that name each VM have changed, and under `None` those for all. So a VM's
    /// thread can tell that nothing concerns it without the lock on the book.
    versions: RwLock<HashMap<Option<VmRef>, u64>>,
}

struct State {
    book: Rulebook,
    /// What the store has yet to learn: rules that were hit or made, and rules that have gone.
    unsaved: HashSet<RuleId>,
    gone: Vec<Entry>,
    save_by: Instant,
    sharing: Option<Sharing>,
}

/// In a fleet the book follows the replica, but for the agent's own changes, which go the other way.
struct Sharing {
    own: Vec<Change>,
    /// Gets a message for each of them.
    wake: SyncSender<()>,
}

impl Rules {
    fn load(store: Arc<HostDb>, table: RuleTable) -> Result<Self> {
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
            versions: RwLock::default(),
        })
    }

    /// Changes whenever a rule does that applies to the VM.
    pub fn version_for(&self, vm: &VmId) -> u64 {
        let (versions, named) = (self.versions.read(), [None, Some(VmRef::Name(vm.name.clone()))]);
        let all = named.into_iter().chain(vm.uuid.map(|uuid| Some(VmRef::Uuid(uuid))));
        all.filter_map(|named| versions.get(&named).copied()).sum()
    }

    /// Changes whenever a rule does that names no VM. Within [`Self::read`] it is the book's.
    pub fn host_wide_version(&self) -> u64 {
        self.versions.read().get(&None).copied().unwrap_or(0)
    }

    pub fn entries_for(&self, vm: &VmId) -> Vec<Entry> {
        self.read(|book| book.entries_for(vm).cloned().collect())
    }

    pub fn get(&self, id: RuleId) -> Option<Entry> {
        self.read(|book| book.get(id).cloned())
    }

    /// A rule that keeps its id may have named another VM before.
    fn put_in_book(&self, book: &mut Rulebook, change: &Change) {
        let replaced = change.added.iter().filter_map(|entry| book.get(entry.id));
        let named = change.added.iter().chain(&change.removed).chain(replaced);
        let named: HashSet<_> = named.map(|entry| entry.rule.vm.clone()).collect();
        book.apply(change);
        let mut versions = self.versions.write();
        named.into_iter().for_each(|vm| *versions.entry(vm).or_default() += 1);
    }

    pub fn read<T>(&self, read: impl FnOnce(&Rulebook) -> T) -> T {
        read(&self.state.lock().book)
    }

    /// An operator's change, which happens only if it can be stored.
    pub(crate) fn commit<E: Into<anyhow::Error>>(
        &self,
        plan: impl FnOnce(&Rulebook) -> Result<Change, E>,
    ) -> Result<Change> {
        let store = self.store.lock();
        let mut state = self.state.lock();
        let change = plan(&state.book).map_err(Into::into)?;
        state.book.reserve(&change);
        drop(state);
        store.apply(self.table, &change)?;
        self.put_in_book(&mut self.state.lock().book, &change);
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
        if let Some(Sharing { own, wake }) = &mut state.sharing {
            let (mut news, now) = (change.clone(), clock::now());
            news.removed.retain(|entry| !entry.has_expired(now));
            if news != Change::default() {
                own.push(news);
                let _ = wake.try_send(());
            }
        }
        Ok(change)
    }

    /// The same, for a change that cannot be refused.
    pub(crate) fn revise(&self, plan: impl FnOnce(&Rulebook) -> Change) -> Change {
        let Ok(change) = self.impose(|book| Ok::<_, Infallible>(plan(book)));
        change
    }

    fn apply(&self, state: &mut State, change: &Change) {
        if *change != Change::default() {
            self.put_in_book(&mut state.book, change);
            state.unsaved.extend(change.added.iter().map(|entry| entry.id));
            state.gone.extend(change.removed.iter().cloned());
            state.save_by = Instant::now();
        }
    }

    /// Returns the rules so far. Later ones are numbered from `first_id`, and kept for [`Self::hand_in`].
    pub(crate) fn share(&self, first_id: RuleId, wake: SyncSender<()>) -> Vec<Entry> {
        let mut state = self.state.lock();
        state.book.share(Some(first_id));
        state.sharing = Some(Sharing { own: Vec::new(), wake });
        state.book.entries().cloned().collect()
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.state.lock().sharing.is_some()
    }

    pub(crate) fn stop_sharing(&self) {
        let mut state = self.state.lock();
        state.book.share(None);
        state.sharing = None;
    }

    /// The agent's own changes are kept until `store` has succeeded with them. One caller at a time.
    pub(crate) fn hand_in(&self, store: impl FnOnce(&[Change]) -> Result<()>) -> Result<()> {
        let own = self.state.lock().sharing.as_ref().map(|it| it.own.clone()).unwrap_or_default();
        store(&own)?;
        self.state.lock().sharing.iter_mut().for_each(|it| drop(it.own.drain(..own.len())));
        Ok(())
    }

    /// Makes these the rules, but for changes that are yet to be handed in, and for hits seen here.
    pub(crate) fn adopt(&self, mut wanted: HashMap<RuleId, Entry>, now: Timestamp) -> Change {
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

    pub fn record_hits(&self, hits: impl IntoIterator<Item = (RuleId, Hits)>) {
        let mut hits = hits.into_iter().peekable();
        if hits.peek().is_none() {
            return;
        }
        let (mut state, now) = (self.state.lock(), clock::now());
        for (id, more) in hits {
            state.book.record_hits(id, more, now);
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

pub struct RuleTables {
    pub in_force: Rules,
    pub observed: Rules,
}

impl RuleTables {
    pub fn load(db: &Arc<HostDb>) -> Result<Self> {
        let load = |table| Rules::load(Arc::clone(db), table);
        Ok(Self { in_force: load(RuleTable::InForce)?, observed: load(RuleTable::Observed)? })
    }

    pub fn get(&self, table: RuleTable) -> &Rules {
        match table {
            RuleTable::InForce => &self.in_force,
            RuleTable::Observed => &self.observed,
        }
    }

    pub fn both(&self) -> [&Rules; 2] {
        [&self.in_force, &self.observed]
    }

    pub fn any_names(&self, vm: &VmRef) -> bool {
        let is_its = |entry: &Entry| entry.rule.vm.as_ref() == Some(vm);
        self.both().iter().any(|rules| rules.read(|book| book.entries().any(is_its)))
    }

    /// For a VM that has a new UUID.
    pub fn reassign(&self, from: &VmRef, to: &VmRef) -> Result<()> {
        let moved = |entry: &Entry| Entry {
            rule: Rule { vm: Some(to.clone()), ..entry.rule.clone() },
            ..entry.clone()
        };
        let is_its = |entry: &&Entry| from != to && entry.rule.vm.as_ref() == Some(from);
        let saved = self.both().map(|rules| {
            rules.revise(|book| {
                let removed: Vec<_> = book.entries().filter(is_its).cloned().collect();
                Change { added: removed.iter().map(moved).collect(), removed }
            });
            rules.save()
        });
        saved.into_iter().collect()
    }
}
