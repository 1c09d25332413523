//! Hears of Xen's domains, from xenstore and from the hook in the vif scripts.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::Value;
use uuid::Uuid;
use xfilter_guest::xen::{Summary, Watch, Xen};
use xfilter_guest::{Domain, State};

use super::{Host, Machine};
use crate::worker::Handle;

const POLL_EVERY: Duration = Duration::from_secs(1);
/// A guest can make its vif's keys change at will.
const SHORTEST_TURN: Duration = Duration::from_millis(100);
/// This makes up for anything that is missed.
const REVIEW_EVERY: Duration = Duration::from_secs(60);

/// Every domain, as Xen listed them at one time.
struct Roll {
    xen: &'static Xen,
    asked: Instant,
    all: Vec<Summary>,
}

impl Roll {
    fn call(xen: &'static Xen) -> Result<Self> {
        Ok(Self { xen, asked: Instant::now(), all: xen.summaries()? })
    }
}

struct Follower {
    xen: &'static Xen,
    watch: Watch,
    last: HashSet<Summary>,
    next_review: Instant,
}

impl Follower {
    fn start() -> Result<Self> {
        let xen = Xen::connect()?;
        Ok(Self { xen, watch: xen.watch()?, last: HashSet::new(), next_review: Instant::now() })
    }

    fn turn(&mut self, host: &Host) -> Result<()> {
        let has_news = self.watch.wait(POLL_EVERY);
        let roll = Roll::call(self.xen)?;
        let now: HashSet<_> = roll.all.iter().cloned().collect();
        let last = std::mem::replace(&mut self.last, now.clone());
        if Instant::now() >= self.next_review {
            self.next_review = Instant::now() + REVIEW_EVERY;
            return host.review_xen();
        }
        let with_news = now.iter().filter(|summary| has_news(summary));
        let changed = last.symmetric_difference(&now).chain(with_news);
        let uuids: HashSet<_> = changed.map(|summary| summary.uuid).collect();
        all_of(uuids.into_iter().map(|uuid| Self::hear(host, &roll, uuid)))
    }

    fn hear(host: &Host, roll: &Roll, uuid: Uuid) -> Result<()> {
        let with_ports =
            |handle: &Handle| handle.vm.report().filter(|report| !report.nics.is_empty());
        let known = host.handle_where(|vm| vm.id.uuid == Some(uuid));
        let before = known.and_then(|handle| with_ports(&handle)?.number);
        if let Some(handle) = host.review_xen_domain(roll, uuid)?
            && let Some(report) =
                with_ports(&handle).filter(|report| report.state == State::Running)
            && ![before, Some(handle.vm.announced.load(Relaxed))].contains(&report.number)
        {
            handle.vm.miss_hook("its vif script", "have the script run call_hooks vif post");
        }
        Ok(())
    }
}

/// Tries every one, and returns the first failure.
fn all_of(results: impl Iterator<Item = Result<()>>) -> Result<()> {
    results.collect::<Vec<_>>().into_iter().collect()
}

impl Host {
    pub(super) fn needs_xen(&self) -> bool {
        self.shared.config().xen.has_patterns()
            || (self.shared.fleet.host().is_some() && Xen::is_here())
            || self.handle_where(|vm| vm.machine == Machine::Xen).is_some()
    }

    pub(super) fn follow_xen(&self) {
        let mut follower = None;
        loop {
            if !self.needs_xen() {
                follower = None;
                sleep(POLL_EVERY);
                continue;
            }
            let turned = follower.take().map_or_else(Follower::start, Ok).and_then(|mut it| {
                it.turn(self)?;
                follower = Some(it);
                Ok(())
            });
            sleep(if self.shared.xen.note(turned) { SHORTEST_TURN } else { POLL_EVERY });
            if let Some(problem) = self.shared.xen.take_news() {
                self.shared.events.emit("xen-failed", None, problem, Value::Null);
            }
        }
    }

    /// Known domains come last, so that one which has been created anew hands over its rules.
    pub(super) fn review_xen(&self) -> Result<()> {
        let roll = Roll::call(Xen::connect()?)?;
        let live = roll.all.iter().map(|summary| summary.uuid);
        let known = self.handles().into_iter().filter(|handle| handle.vm.machine == Machine::Xen);
        let mut seen = HashSet::new();
        let uuids = live.chain(known.filter_map(|handle| handle.vm.id.uuid));
        let uuids = uuids.filter(|uuid| seen.insert(*uuid));
        all_of(uuids.map(|uuid| self.review_xen_domain(&roll, uuid).map(drop)))
    }

    fn review_xen_domain(&self, roll: &Roll, uuid: Uuid) -> Result<Option<Arc<Handle>>> {
        let Roll { xen, asked, ref all } = *roll;
        let review = || {
            let follow = |uuid, domain: Option<Domain>| {
                self.follow(&Machine::Xen, uuid, domain.as_ref(), asked)
            };
            let domain = xen.domain(uuid, all)?;
            // A domain that bore the name may still run under another, and then keeps its rules.
            let name = domain.as_ref().map(|domain| domain.name.clone());
            let namesake =
                self.handle_where(|vm| vm.machine == Machine::Xen && vm.record().domain == name);
            if let Some(other) =
                namesake.and_then(|it| it.vm.id.uuid).filter(|other| *other != uuid)
                && let Some(renamed) = xen.domain(other, all)?
            {
                follow(other, Some(renamed))?;
            }
            follow(uuid, domain)
        };
        review().with_context(|| format!("domain {uuid}"))
    }

    /// For the hook: one of the domain's ports exists, and cannot be used yet. Returns whether it is protected.
    pub fn vif_starts(&self, domain: u16) -> Result<bool> {
        if !self.needs_xen() {
            return Ok(false);
        }
        let xen = Xen::connect()?;
        let number = xen.owner(domain)?;
        let roll = Roll::call(xen)?;
        let summary = roll.all.iter().find(|summary| summary.number == number);
        let review = |summary: &Summary| self.review_xen_domain(&roll, summary.uuid);
        let handle = summary.map(review).transpose()?.flatten();
        Ok(handle.inspect(|handle| handle.vm.announced.store(number.into(), Relaxed)).is_some())
    }
}
