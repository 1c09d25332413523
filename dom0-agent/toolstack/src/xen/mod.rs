//! Hears of Xen's domains, from xenstore and from the hook in the vif scripts.

use std::collections::HashSet;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use uuid::Uuid;
use xfilter_config::Current;
use xfilter_guest::xen::{Summary, Watch, Xen as Dom0};
use xfilter_guest::{Error, Hardware};
use xfilter_model::{Domain, DomainReport, Event, Events, Health, Machine, State};

use crate::{Protected, Reached, Toolstack};

const POLL_EVERY: Duration = Duration::from_secs(1);
/// A guest can make its vif's keys change at will.
const SHORTEST_TURN: Duration = Duration::from_millis(100);
/// This makes up for anything that is missed.
const REVIEW_EVERY: Duration = Duration::from_secs(60);

/// Every domain, as Xen listed them at one time.
struct Listing {
    xen: &'static Dom0,
    asked: Instant,
    all: Vec<Summary>,
}

impl Listing {
    fn take(xen: &'static Dom0) -> Result<Self> {
        Ok(Self { xen, asked: Instant::now(), all: xen.summaries()? })
    }
}

struct Follower {
    xen: &'static Dom0,
    watch: Watch,
    last: HashSet<Summary>,
    next_review: Instant,
}

impl Follower {
    fn start() -> Result<Self> {
        let xen = Dom0::connect()?;
        Ok(Self { xen, watch: xen.watch()?, last: HashSet::new(), next_review: Instant::now() })
    }

    fn turn(&mut self, vms: &dyn Protected) -> Result<()> {
        let has_news = self.watch.wait(POLL_EVERY);
        let listing = Listing::take(self.xen)?;
        let now: HashSet<_> = listing.all.iter().cloned().collect();
        let last = std::mem::replace(&mut self.last, now.clone());
        if Instant::now() >= self.next_review {
            self.next_review = Instant::now() + REVIEW_EVERY;
            return review_all(vms);
        }
        let with_news = now.iter().filter(|summary| has_news(summary));
        let changed = last.symmetric_difference(&now).chain(with_news);
        let uuids: HashSet<_> = changed.map(|summary| summary.uuid).collect();
        all_of(uuids.into_iter().map(|uuid| Self::hear(vms, &listing, uuid)))
    }

    fn hear(vms: &dyn Protected, listing: &Listing, uuid: Uuid) -> Result<()> {
        let with_ports = || vms.report_of(uuid).filter(|report| !report.nics.is_empty());
        let before = with_ports().and_then(|report| report.number);
        if review(vms, listing, uuid)?
            && let Some(DomainReport { state: State::Running, number: Some(number), .. }) =
                with_ports()
            && before != Some(number)
        {
            vms.expect_announced(
                uuid,
                number,
                Event::HookMissed {
                    hook: "its vif script",
                    advice: "have the script run call_hooks vif post",
                },
            );
        }
        Ok(())
    }
}

/// Tries every one, and returns the first failure.
fn all_of(results: impl Iterator<Item = Result<()>>) -> Result<()> {
    results.collect::<Vec<_>>().into_iter().collect()
}

/// Known domains come last, so that one which has been created anew hands over its rules.
fn review_all(vms: &dyn Protected) -> Result<()> {
    let listing = Listing::take(Dom0::connect()?)?;
    let live = listing.all.iter().map(|summary| summary.uuid);
    let known = vms.domains(&Machine::Xen).into_iter().map(|(uuid, _)| uuid);
    let mut seen = HashSet::new();
    let uuids = live.chain(known).filter(|uuid| seen.insert(*uuid));
    all_of(uuids.map(|uuid| review(vms, &listing, uuid).map(drop)))
}

/// Returns whether the domain is protected.
fn review(vms: &dyn Protected, listing: &Listing, uuid: Uuid) -> Result<bool> {
    let Listing { xen, asked, ref all } = *listing;
    let review = || {
        let follow =
            |uuid, domain: Option<Domain>| vms.follow(&Machine::Xen, uuid, domain.as_ref(), asked);
        let domain = xen.domain(uuid, all)?;
        // A domain that bore the name may still run under another, and then keeps its rules.
        let is_namesake = |(other, name): &(Uuid, String)| {
            *other != uuid && domain.as_ref().is_some_and(|domain| domain.name == *name)
        };
        if let Some((other, _)) = vms.domains(&Machine::Xen).into_iter().find(is_namesake)
            && let Some(renamed) = xen.domain(other, all)?
        {
            follow(other, Some(renamed))?;
        }
        follow(uuid, domain)
    };
    review().with_context(|| format!("domain {uuid}"))
}

pub struct Xen {
    config: Current,
    events: Events,
    health: Health,
}

impl Xen {
    pub(crate) fn new(config: Current, events: Events) -> Self {
        Self { config, events, health: Health::default() }
    }

    /// For the hook: one of the domain's ports exists, and cannot be used yet. Returns whether it is protected.
    pub fn vif_starts(&self, domain: u16, vms: &dyn Protected) -> Result<bool> {
        if !self.is_needed(vms) {
            return Ok(false);
        }
        let xen = Dom0::connect()?;
        let number = xen.owner(domain)?;
        let listing = Listing::take(xen)?;
        let Some(summary) = listing.all.iter().find(|summary| summary.number == number) else {
            return Ok(false);
        };
        let is_protected = review(vms, &listing, summary.uuid)?;
        vms.announce(summary.uuid, number.into());
        Ok(is_protected)
    }
}

impl Toolstack for Xen {
    fn machine(&self) -> Machine {
        Machine::Xen
    }

    fn name(&self) -> String {
        "Xen".into()
    }

    fn reach(&self, uuid: Uuid, report: Option<&DomainReport>) -> Reached {
        let reach = || {
            let xen = Dom0::connect()?;
            let report = report.ok_or(Error::Unheard)?;
            Ok(Box::new(xen.machine(report.number.ok_or(Error::NotRunning)?, uuid)?)
                as Box<dyn Hardware>)
        };
        Reached { tap: None, hardware: reach() }
    }

    fn find(&self, name: &str) -> Result<Option<Domain>> {
        let xen = Dom0::connect()?;
        Ok(xen.find(name, &xen.summaries()?)?)
    }

    fn list(&self) -> Result<Vec<Domain>> {
        let Listing { xen, all, .. } = Listing::take(Dom0::connect()?)?;
        Ok(all
            .iter()
            .filter_map(|it| xen.domain(it.uuid, &all).transpose())
            .collect::<Result<_, _>>()?)
    }

    /// Unless its configuration has a UUID, xl draws one each time that it creates a domain.
    fn knows_only_running_domains(&self) -> bool {
        true
    }

    fn is_needed(&self, vms: &dyn Protected) -> bool {
        self.config.get().xen.has_patterns()
            || (vms.may_arrive() && Dom0::is_here())
            || vms.has_domains(&Machine::Xen)
    }

    fn problem(&self) -> Option<String> {
        self.health.problem()
    }

    fn review(&self, vms: &dyn Protected) {
        self.health.note(review_all(vms));
    }

    fn follow(&self, vms: &dyn Protected) {
        let mut follower = None;
        loop {
            if !self.is_needed(vms) {
                follower = None;
                sleep(POLL_EVERY);
                continue;
            }
            let turned = follower.take().map_or_else(Follower::start, Ok).and_then(|mut it| {
                it.turn(vms)?;
                follower = Some(it);
                Ok(())
            });
            sleep(if self.health.note(turned) { SHORTEST_TURN } else { POLL_EVERY });
            if let Some(problem) = self.health.take_news() {
                self.events.of_host(Event::XenFailed(problem));
            }
        }
    }
}
