//! What hosts share through etcd: rules, VMs' settings, pauses, tokens and recent records.
//!
//! Changes go to the [`ledger`] on this host's disk, and the [`link`] exchanges them with etcd when it
//! can. The [`keeper`] puts what concerns this host into force. VMs' threads touch none of it.

mod claims;
mod etcd;
mod keeper;
pub mod keys;
mod ledger;
mod link;
mod membership;
mod pauses;
mod records;
mod rules;
mod settings;
mod status;
#[cfg(test)]
mod tests;
mod tokens;
mod transport;

use std::path::Path;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use parking_lot::{Mutex, MutexGuard};
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, watch};
use xfilter_rules::RuleId;

use self::etcd::{Etcd, Refused};
use self::keys::{RULE_IDS, STATE, Scope};
pub use self::ledger::FORMAT as LEDGER_FORMAT;
use self::ledger::{Edit, Ledger};
pub use self::link::run as follow_etcd;
use self::rules::Directory;
pub use self::tokens::Bearer;
use crate::agent::Refusal;
use crate::config::Endpoint;
use crate::health::Health;

/// How long a command waits for etcd to take its change: without any progress, and in all.
const PATIENCE: Duration = Duration::from_secs(3);
const LONGEST_WAIT: Duration = Duration::from_secs(45);

pub const UNSENT: &str = "etcd has not taken this yet, so no other host knows of it; it is stored here, and is sent when it can be";

#[derive(Clone)]
struct Line {
    etcd: Etcd,
    endpoint: Endpoint,
    runtime: tokio::runtime::Handle,
}

pub struct Fleet {
    ledger: Ledger,
    /// This host's name, while it is in a fleet.
    host: Mutex<Option<String>>,
    /// Held from reading the ledger until what follows from that is written, and is in the rule book.
    turn: Mutex<()>,
    line: watch::Sender<Option<Line>>,
    /// Why the last connection failed.
    failure: watch::Sender<String>,
    /// The revision up to which etcd's changes are in force here.
    applied: watch::Sender<i64>,
    queued: Notify,
    called: Notify,
    reconfigured: Notify,
    /// Wakes the keeper.
    bell: SyncSender<()>,
    pub link: Health,
    pub refusals: Health,
    pub keeping: Health,
    /// Keys that are skipped, because they cannot be understood.
    pub damage: Health,
}

impl Fleet {
    pub fn open(path: &Path) -> Result<(Self, Receiver<()>)> {
        let (ledger, (bell, rings)) = (Ledger::open(path)?, sync_channel(1));
        let fleet = Self {
            host: Mutex::new(ledger.membership()?.map(|membership| membership.host)),
            ledger,
            turn: Mutex::default(),
            line: watch::Sender::new(None),
            failure: watch::Sender::new("it has not answered yet".into()),
            applied: watch::Sender::new(0),
            queued: Notify::new(),
            called: Notify::new(),
            reconfigured: Notify::new(),
            bell,
            link: Health::default(),
            refusals: Health::default(),
            keeping: Health::default(),
            damage: Health::default(),
        };
        Ok((fleet, rings))
    }

    pub fn host(&self) -> Option<String> {
        self.host.lock().clone()
    }

    pub fn checkpoint(&self) -> Result<()> {
        self.ledger.0.checkpoint()
    }

    pub fn require_host(&self) -> Result<String> {
        let refusal = "this host is in no fleet; start the agent with --etcd";
        Ok(self.host().ok_or(Refusal::Conflict(refusal.into()))?)
    }

    pub fn is_connected(&self) -> bool {
        self.line.borrow().is_some()
    }

    pub fn unsent(&self) -> Result<u64> {
        Ok(if self.host().is_some() { self.ledger.unsent()?.len() as u64 } else { 0 })
    }

    /// For an agent that ends. Its VMs then seem to be gone, which must not take their rules away.
    pub fn freeze(&self) {
        std::mem::forget(self.turn());
    }

    fn turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock()
    }

    /// `None` for a damaged value too.
    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        Ok(self.ledger.get(key)?.and_then(|value| keys::decode(&value).ok()))
    }

    /// Each with its scope and the rest of its key, but for damaged ones.
    fn find<T: DeserializeOwned>(&self, pattern: &str) -> Result<Vec<(Scope, String, T)>> {
        let read = |(key, value): (String, String)| {
            let (scope, leaf) = Scope::of(STATE, &key)?;
            Some((scope, leaf.into(), keys::decode(&value).ok()?))
        };
        Ok(self.ledger.find(pattern)?.into_iter().filter_map(read).collect())
    }

    fn edit(&self, edits: &[Edit]) -> Result<()> {
        if !edits.is_empty() {
            self.ledger.edit(edits)?;
            self.queued.notify_one();
        }
        Ok(())
    }

    /// Who is asking, for the other hosts.
    fn sign(&self, by: &str) -> String {
        self.host().map_or_else(|| by.into(), |host| format!("{by} on {host}"))
    }

    /// From a thread that may wait.
    fn ask<T>(&self, ask: impl AsyncFnOnce(&Etcd) -> Result<T>) -> Result<T> {
        let line = self.line.borrow().clone();
        let Some(Line { etcd, endpoint, runtime }) = line else {
            bail!(Refusal::Unavailable(format!(
                "cut off from the fleet: {}",
                *self.failure.borrow()
            )));
        };
        runtime.block_on(ask(&etcd)).map_err(|error| {
            match error.is::<Refused>() {
                true => {
                    Refusal::Forbidden(format!("etcd refuses this host: {error}; see its roles"))
                }
                false => Refusal::Unavailable(format!("etcd at {endpoint}: {error:#}")),
            }
            .into()
        })
    }

    /// Refuses a command whose change etcd is known not to allow. Returns whether etcd could be asked.
    fn check_allowed(&self, scopes: impl IntoIterator<Item = Scope>) -> Result<bool> {
        let keys: std::collections::BTreeSet<_> =
            scopes.into_iter().map(|it| it.key("check")).collect();
        match self.ask(async |etcd| etcd.check_writable(&Vec::from_iter(keys)).await) {
            Err(error) if matches!(error.downcast_ref(), Some(Refusal::Forbidden(_))) => Err(error),
            asked => Ok(asked.is_ok()),
        }
    }

    /// Waits a little for etcd to take the edits, and returns a warning if it has not.
    fn await_sent(&self, edits: &[Edit]) -> Result<Option<String>> {
        let (start, mut progress) = (Instant::now(), (0, Instant::now()));
        for Edit { key, .. } in edits.iter().filter(|_| self.host().is_some()) {
            while self.ledger.is_unsent(key)? {
                let revision = *self.applied.borrow();
                if revision != progress.0 {
                    progress = (revision, Instant::now());
                }
                let is_stuck = progress.1.elapsed() > PATIENCE || start.elapsed() > LONGEST_WAIT;
                if is_stuck || self.link.problem().is_some() && !self.is_connected() {
                    return Ok(Some(UNSENT.into()));
                }
                std::thread::sleep(Duration::from_millis(2));
            }
        }
        Ok(None)
    }
}

fn random<const BYTES: usize>() -> [u8; BYTES] {
    let mut bytes = [0; BYTES];
    openssl::rand::rand_bytes(&mut bytes).expect("the kernel gives random numbers");
    bytes
}

fn random_hex<const BYTES: usize>() -> String {
    hex::encode(random::<BYTES>())
}

/// The first of a run of ids.
fn random_rule_id() -> RuleId {
    const ROOM: RuleId = 1 << 32;
    RULE_IDS.start + RuleId::from_le_bytes(random()) % (RULE_IDS.end - RULE_IDS.start - ROOM)
}

/// Going through all of a fleet's keys takes many small blocks, which glibc would keep.
fn return_freed_memory() {
    // SAFETY: the call takes no pointer.
    unsafe { nix::libc::malloc_trim(0) };
}
