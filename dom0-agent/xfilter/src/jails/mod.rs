//! Jails: each source of log lines has a thread, which bans addresses or tips off a VM's detectors.

mod addresses;
mod bans;
mod desk;
mod requests;
mod sources;
mod spared;
mod tips;

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::mpsc::channel;
use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};
use parking_lot::Mutex;
use serde_json::json;

pub use self::addresses::Addresses;
pub use self::bans::{Bans, StoredBans};
use self::desk::Desk;
use crate::agent::{Host, plain};
use crate::config::Source;
use crate::health::Health;

/// For a source to be open, so that a line written after a reload is read.
const OPENING_PATIENCE: Duration = Duration::from_secs(2);

/// Since the agent started.
#[derive(Default)]
struct Counts {
    lines: AtomicU64,
    failures: AtomicU64,
    ignored: AtomicU64,
    undelivered: AtomicU64,
    bans: AtomicU64,
}

pub struct Jails {
    pub bans: Bans,
    /// Of all sources.
    pub health: Health,
    host: OnceLock<Weak<Host>>,
    /// Those that have a thread.
    sources: Mutex<BTreeMap<Source, Arc<Health>>>,
    counts: Mutex<BTreeMap<Arc<str>, Arc<Counts>>>,
}

impl Jails {
    pub fn new(bans: Bans) -> Self {
        let (health, host, sources, counts) = Default::default();
        Self { bans, health, host, sources, counts }
    }

    fn counts(&self, jail: &Arc<str>) -> Arc<Counts> {
        Arc::clone(self.counts.lock().entry(Arc::clone(jail)).or_default())
    }
}

impl Host {
    pub fn start_jails(self: &Arc<Self>) -> Result<()> {
        self.shared.jails.host.get_or_init(|| Arc::downgrade(self));
        self.follow_jails()
    }

    /// Brings bans and threads into line with the configuration.
    pub fn follow_jails(&self) -> Result<()> {
        let (jails, config) = (&self.shared.jails, self.shared.config());
        let Some(host) = jails.host.get().and_then(Weak::upgrade) else { return Ok(()) };
        jails.bans.follow(&self.shared);
        jails.counts.lock().retain(|name, _| config.jails.iter().any(|jail| jail.name == *name));
        let (opening, opened) = channel::<()>();
        for jail in &config.jails {
            for unsupported in &jail.filter.unsupported {
                let message = format!("jail {}: {}", jail.name, plain(&unsupported.to_string()));
                self.shared.events.emit(
                    "pattern-unsupported",
                    None,
                    message,
                    json!({"jail": &*jail.name}),
                );
            }
            let mut sources = jails.sources.lock();
            if !sources.contains_key(&jail.source) {
                let health = Arc::<Health>::default();
                let desk = Desk::new(
                    Arc::clone(&host),
                    jail.source.clone(),
                    Arc::clone(&health),
                    opening.clone(),
                );
                thread::Builder::new().name("jail".into()).spawn(|| desk.run())?;
                sources.insert(jail.source.clone(), health);
            }
        }
        drop(opening);
        let _ = opened.recv_timeout(OPENING_PATIENCE);
        self.note_sources();
        Ok(())
    }

    fn note_sources(&self) {
        let jails = &self.shared.jails;
        let problem = jails.sources.lock().values().find_map(|health| health.problem());
        jails.health.note(problem.map_or(Ok(()), |problem| Err(anyhow!(problem))));
    }

    /// Once a second.
    pub fn keep_jails(&self, second: u64) {
        if second.is_multiple_of(60) {
            self.shared.events.failed(None, self.shared.store.prune_bans(|_| true));
        }
        let bans = &self.shared.jails.bans;
        if second.is_multiple_of(10) && bans.lacks_a_list() {
            bans.follow(&self.shared);
        }
        bans.keep(&self.shared);
        self.note_sources();
    }
}
