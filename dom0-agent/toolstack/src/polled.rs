//! Follows a toolstack by looking at it: at once when a VM's tap comes or goes, and now and then besides.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use uuid::Uuid;
use xfilter_config::Current;
use xfilter_datapath::TapChange;
use xfilter_guest::{Error, Hardware, Qemu};
use xfilter_model::{Domain, DomainReport, Event, Events, Health, Machine, State};

use crate::{Process, Protected, Reached, Toolstack, choice_for};

/// That is how soon a rename, or a VM that is made or removed while it is stopped, is noticed.
const LIST_EVERY: Duration = Duration::from_secs(10);
/// For a domain that is changing, and after a failure.
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(250);
/// A QEMU may outlive its taps for a while, and has them before it runs.
const CHANGING_FOR: Duration = Duration::from_secs(3);

/// What a toolstack must tell to be followed so.
pub(crate) trait Inventory: Send + Sync {
    /// What it looks a domain up by.
    type Key: Clone + Ord + Send;

    const MACHINE: Machine;
    const NAME: &str;
    const FAILED: fn(String) -> Event;
    /// As [`Toolstack::hands_taps_over`].
    const HANDS_TAPS_OVER: bool;

    fn is_installed() -> bool;

    /// Hears which domains are protected, and by which names, before it lists them.
    fn recall(&self, _protected: &[(Uuid, String)]) {}

    fn all(&self) -> Result<Vec<(Self::Key, Domain)>>;

    fn one(&self, key: &Self::Key) -> Result<Option<Domain>>;

    /// By name, UUID or number.
    fn find(&self, name: &str) -> Result<Option<Domain>>;

    fn lasting_number(&self, _uuid: Uuid) -> Option<u32> {
        None
    }

    /// The domain that a tap's name, or else the QEMU that holds it, tells of.
    fn owner(&self, tap: &str, holder: Option<Process>) -> Option<Self::Key>;

    fn monitor(&self, uuid: Uuid, qemu: Process) -> Result<Qemu, Error>;
}

pub(crate) struct Polled<I: Inventory> {
    inventory: I,
    config: Current,
    events: Events,
    health: Health,
    /// `None` if any domain may have changed.
    news: Sender<Option<I::Key>>,
    inbox: Mutex<Receiver<Option<I::Key>>>,
    /// The domains whose taps have lately come or gone, or that are arriving, and since when.
    changing: Mutex<Vec<(I::Key, Instant)>>,
    /// Whose each tap is.
    owners: Mutex<HashMap<String, I::Key>>,
}

impl<I: Inventory> Polled<I> {
    pub fn new(inventory: I, config: Current, events: Events) -> Self {
        let (news, inbox) = channel();
        let (health, changing, owners) = Default::default();
        Self { inventory, config, events, health, news, inbox: Mutex::new(inbox), changing, owners }
    }

    fn note_change(&self, key: I::Key) {
        let mut changing = self.changing.lock();
        changing.retain(|(other, _)| *other != key);
        changing.push((key, Instant::now()));
    }

    fn tell(
        &self,
        vms: &dyn Protected,
        key: &I::Key,
        domain: &Domain,
        asked: Instant,
    ) -> Result<()> {
        if domain.state == State::Migrating {
            self.note_change(key.clone());
        }
        let taps = domain.interfaces.iter().filter_map(|it| it.tap.clone().ok());
        self.owners.lock().extend(taps.map(|tap| (tap, key.clone())));
        let followed = vms.follow(&I::MACHINE, domain.uuid, Some(domain), asked);
        followed.map(drop).with_context(|| format!("{:?}", domain.name))
    }

    /// Known ones come first, so that a name which one has given up is free. Those that have gone come
    /// last, so that one which has been made anew takes over from them.
    fn look_at_all(&self, vms: &dyn Protected) -> Result<()> {
        let known = vms.domains(&I::MACHINE);
        self.inventory.recall(&known);
        let (asked, mut all) = (Instant::now(), self.inventory.all()?);
        let known: HashSet<_> = known.into_iter().map(|(uuid, _)| uuid).collect();
        all.sort_by_key(|(_, domain)| !known.contains(&domain.uuid));
        let told: Vec<_> = all.iter().map(|(key, it)| self.tell(vms, key, it, asked)).collect();
        let listed: HashSet<_> = all.iter().map(|(_, domain)| domain.uuid).collect();
        let gone = vms.domains(&I::MACHINE).into_iter().filter(|(uuid, _)| !listed.contains(uuid));
        let dropped: Vec<_> =
            gone.map(|(it, _)| vms.follow(&I::MACHINE, it, None, asked).map(drop)).collect();
        told.into_iter().chain(dropped).collect()
    }

    /// Returns whether that has sufficed.
    fn look_at(&self, vms: &dyn Protected, key: &I::Key) -> Result<bool> {
        let (asked, domain) = (Instant::now(), self.inventory.one(key)?);
        // The domain that bore its name may have another now.
        let has_no_forerunner = |it: &Domain| {
            vms.report_of(it.uuid).is_some()
                || vms.domains(&I::MACHINE).iter().all(|(_, name)| *name != it.name)
        };
        domain
            .filter(has_no_forerunner)
            .map_or(Ok(false), |it| self.tell(vms, key, &it, asked).map(|()| true))
    }

    /// Returns whether all should be looked at.
    fn look_at_changes(&self, vms: &dyn Protected, news: Vec<Option<I::Key>>) -> bool {
        let mut has_lost_track = news.contains(&None);
        let fresh: BTreeSet<_> = news.into_iter().flatten().collect();
        fresh.iter().for_each(|key| self.note_change(key.clone()));
        let changing = self.changing.lock().clone();
        // Domains with news come first, and alone if there are any: their taps may be open.
        for (key, since) in changing.iter().filter(|(it, _)| fresh.is_empty() || fresh.contains(it))
        {
            let has_sufficed = self.look_at(vms, key).unwrap_or(false);
            has_lost_track |= !has_sufficed;
            if !has_sufficed || since.elapsed() >= CHANGING_FOR {
                self.changing.lock().retain(|it| *it != (key.clone(), *since));
            }
        }
        has_lost_track
    }
}

impl<I: Inventory> Toolstack for Polled<I> {
    fn machine(&self) -> Machine {
        I::MACHINE
    }

    fn name(&self) -> String {
        I::NAME.into()
    }

    fn reach(&self, uuid: Uuid, report: Option<&DomainReport>) -> Reached {
        let reach = || {
            let pid = report.ok_or(Error::Unheard)?.pid.ok_or(Error::NotRunning)?;
            let qemu = self.inventory.monitor(uuid, Process(pid))?;
            // Reading any other would blame that guest's processes for this one's packets.
            anyhow::ensure!(qemu.pid() == pid, Error::Gone);
            Ok(Box::new(qemu) as Box<dyn Hardware>)
        };
        Reached { tap: None, hardware: reach() }
    }

    fn find(&self, name: &str) -> Result<Option<Domain>> {
        self.inventory.find(name)
    }

    fn list(&self) -> Result<Vec<Domain>> {
        Ok(self.inventory.all()?.into_iter().map(|(_, domain)| domain).collect())
    }

    fn lasting_number(&self, uuid: Uuid) -> Option<u32> {
        self.inventory.lasting_number(uuid)
    }

    fn is_needed(&self, vms: &dyn Protected) -> bool {
        choice_for(&self.config.get(), &I::MACHINE).is_some_and(|choice| choice.has_patterns())
            || vms.has_domains(&I::MACHINE)
            || (vms.may_arrive() && I::is_installed())
    }

    fn problem(&self) -> Option<String> {
        self.health.problem()
    }

    fn review(&self, vms: &dyn Protected) {
        self.health.note(self.look_at_all(vms));
    }

    fn follow(&self, vms: &dyn Protected) {
        let (inbox, mut next_list) = (self.inbox.lock(), Instant::now());
        loop {
            let is_calm = self.changing.lock().is_empty();
            let pause = if is_calm {
                next_list.saturating_duration_since(Instant::now())
            } else {
                LOOK_AGAIN_AFTER
            };
            let news = inbox.recv_timeout(pause).into_iter().chain(inbox.try_iter()).collect();
            if !self.look_at_changes(vms, news) && Instant::now() < next_list {
                continue;
            }
            let is_well = !self.is_needed(vms) || self.health.note(self.look_at_all(vms));
            next_list = Instant::now() + if is_well { LIST_EVERY } else { 4 * LOOK_AGAIN_AFTER };
            self.health.take_news().into_iter().for_each(|it| self.events.of_host(I::FAILED(it)));
        }
    }

    fn hear_of_tap(&self, change: &TapChange) {
        let key = match change {
            TapChange::Added(tap) => self.inventory.owner(tap, None),
            TapChange::Removed(tap) => {
                self.owners.lock().remove(tap).or_else(|| self.inventory.owner(tap, None))
            }
            TapChange::Missed => return drop(self.news.send(None)),
        };
        key.into_iter().for_each(|key| drop(self.news.send(Some(key))));
    }

    fn hands_taps_over(&self) -> bool {
        I::HANDS_TAPS_OVER
    }

    fn hear_of_handover(&self, qemu: Process, tap: &str) {
        let key = self.inventory.owner(tap, Some(qemu));
        key.into_iter().for_each(|key| drop(self.news.send(Some(key))));
    }
}
