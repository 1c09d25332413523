//! What a source's thread does with its lines.

use std::net::IpAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Sender;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, anyhow};
use foldhash::HashSet;
use xfilter_datapath::since_boot;
use xfilter_model::Health;

use super::delivery::Delivery;
use super::spared::Spared;
use crate::jails::Counts;
use crate::settings::{Action, Jail, Source};
use crate::{Filter, Jails, MAX_LINE_BYTES, Strikes, sources};

const RETRY_AFTER: Duration = Duration::from_millis(250);
const REVIEW_EVERY: Duration = Duration::from_secs(1);
/// For each jail.
const MAX_POSTPONED: usize = 100_000;

/// A jail's state.
struct JailState {
    /// Among the configuration's jails.
    index: usize,
    filter: Filter,
    strikes: Strikes,
    counts: Arc<Counts>,
    /// The batch's, with their times. Counted in one go, they overlap their waits for memory.
    failures: Vec<(IpAddr, Duration)>,
    /// Bans that are due, and wait for the list of those who are spared.
    postponed: HashSet<IpAddr>,
}

pub struct Reader {
    jails: Arc<Jails>,
    source: Source,
    health: Arc<Health>,
    /// Dropped after the first try to open the source.
    opening: Option<Sender<()>>,
    configured: Arc<[Jail]>,
    states: Vec<JailState>,
    delivery: Delivery,
    spared: Spared,
    /// When the batch began.
    now: Duration,
    reviewed: Duration,
    lines: u64,
    /// Whether the source's health says that bans are postponed.
    is_postponing: bool,
}

impl Reader {
    pub fn new(
        jails: Arc<Jails>,
        source: Source,
        health: Arc<Health>,
        opening: Sender<()>,
    ) -> Self {
        let (configured, states, delivery, spared, now, reviewed, lines) = Default::default();
        Self {
            jails,
            source,
            health,
            opening: Some(opening),
            configured,
            states,
            delivery,
            spared,
            now,
            reviewed,
            lines,
            is_postponing: false,
        }
    }

    pub fn run(mut self) {
        let source = self.source.clone();
        let (kind, path) = source.parts();
        let mut progress = sources::Progress::default();
        while self.is_wanted() {
            // A line that provokes a fault must not end the jail.
            let follow = AssertUnwindSafe(|| sources::follow(&source, &mut self, &mut progress));
            let followed = catch_unwind(follow)
                .unwrap_or_else(|_| Err(anyhow!("internal fault; see the agent's log")))
                .with_context(|| format!("cannot read the {kind} {path:?}"));
            // Postponed bans do not wait for the source too.
            self.finish();
            if !self.health.note(followed) {
                self.opening = None;
                sleep(RETRY_AFTER);
            }
        }
    }

    /// If it is not, the thread must end.
    fn is_wanted(&mut self) -> bool {
        let jails = Arc::clone(&self.jails);
        let mut sources = jails.sources.lock();
        self.begin() || sources.remove(&self.source).is_none()
    }

    /// The source was not there to be opened at first, so all that it holds is new.
    pub fn is_reopening(&self) -> bool {
        self.opening.is_none()
    }

    pub fn opened(&mut self) {
        self.health.note(Ok(()));
        self.opening = None;
    }

    /// Begins a batch, and returns whether any jail still reads the source.
    pub fn begin(&mut self) -> bool {
        self.now = since_boot();
        let configured = self.jails.configured();
        if !Arc::ptr_eq(&configured, &self.configured) {
            self.configure(configured);
        }
        !self.states.is_empty()
    }

    fn configure(&mut self, configured: Arc<[Jail]>) {
        let mut old = std::mem::take(&mut self.states);
        for (index, jail) in
            configured.iter().enumerate().filter(|(_, it)| it.source == self.source)
        {
            let namesake = old.iter_mut().find(|it| self.configured[it.index].name == jail.name);
            let mut postponed =
                namesake.map(|it| std::mem::take(&mut it.postponed)).unwrap_or_default();
            postponed.retain(|address| !jail.ignores(*address));
            let counts_alike = |state: &mut JailState| {
                let was = &self.configured[state.index];
                (&was.name, was.maxretry, was.findtime)
                    == (&jail.name, jail.maxretry, jail.findtime)
            };
            let kept = old.extract_if(.., counts_alike).next().map(|state| state.strikes);
            self.states.push(JailState {
                index,
                filter: jail.filter.clone(),
                strikes: kept.unwrap_or_else(|| Strikes::new(jail.maxretry, jail.findtime)),
                counts: self.jails.counts(&jail.name),
                failures: Vec::new(),
                postponed,
            });
        }
        self.configured = configured;
    }

    pub fn take(&mut self, line: &[u8], age: Duration) {
        if line.len() > MAX_LINE_BYTES {
            return self.lose(1);
        }
        self.lines += 1;
        for state in &mut self.states {
            let jail = &self.configured[state.index];
            let Some(failure) = state.filter.find(line).filter(|_| age <= jail.findtime) else {
                continue;
            };
            if failure.address.is_some_and(|address| jail.ignores(address)) {
                state.counts.ignored.fetch_add(1, Relaxed);
                continue;
            }
            state.counts.failures.fetch_add(1, Relaxed);
            match (&jail.action, failure.address) {
                (Action::Inspect { destination }, _) => {
                    let is_taken = self.delivery.add(jail, destination, failure, (self.now, age));
                    state.counts.undelivered.fetch_add((!is_taken).into(), Relaxed);
                }
                (_, address) => {
                    state.failures.extend(address.zip(Some(self.now.saturating_sub(age))))
                }
            }
        }
    }

    pub fn lose(&self, lines: u64) {
        self.health.lose(lines);
        self.jails.health.lose(lines);
    }

    /// Acts on the batch.
    pub fn finish(&mut self) {
        let is_review_due = self.now >= self.reviewed + REVIEW_EVERY;
        let mut listed = None;
        for JailState { index, strikes, counts, failures, postponed, .. } in &mut self.states {
            counts.lines.fetch_add(self.lines, Relaxed);
            let due = failures.drain(..).filter(|(address, time)| strikes.add(*address, *time));
            let mut due: Vec<_> = due.map(|(address, _)| address).collect();
            let has_bans = !due.is_empty() || !postponed.is_empty();
            if has_bans
                && listed
                    .get_or_insert_with(|| self.spared.refresh(&*self.jails.vms, self.now))
                    .is_err()
            {
                for address in due {
                    if postponed.len() < MAX_POSTPONED {
                        postponed.insert(address);
                    } else if !postponed.contains(&address) {
                        self.jails.bans.health.lose(1);
                    }
                }
            } else if has_bans {
                due.extend(std::mem::take(postponed));
                let spared = due.extract_if(.., |it| self.spared.contains(*it)).count();
                counts.ignored.fetch_add(spared as u64, Relaxed);
                let banned = self.jails.bans.ban(&self.configured[*index], &due);
                counts.bans.fetch_add(banned as u64, Relaxed);
            }
            if is_review_due {
                strikes.expire(self.now);
                self.reviewed = self.now;
            }
        }
        let listed = listed.unwrap_or(Ok(()));
        if self.is_postponing || listed.is_err() {
            self.is_postponing = !self.health.note(listed.context("bans are postponed"));
        }
        self.lines = 0;
        self.delivery.deliver(&self.jails, self.now);
    }

    /// How long the source may wait for a line.
    pub fn patience(&self) -> Duration {
        if self.delivery.is_empty() {
            Duration::from_millis(250)
        } else {
            Duration::from_millis(20)
        }
    }
}
