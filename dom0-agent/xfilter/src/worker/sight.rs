//! Keeps a current view of the guest's kernel, through boots and restarts of its QEMU.
//!
//! Searching talks to QEMU's monitor, which may be slow or taken, so it runs on a thread of its own.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use nix::sys::eventfd::EventFd;
use serde_json::{Value, json};
use xfilter_datapath::now;
use xfilter_guest::{Error, Guest, Health, Qemu, Sources, recognise};

use super::{Scene, ifindex_of};
use crate::paths;

/// A kernel's clock moves before it sends. One that has stood still for longer sent nothing lately,
/// and may be what a reboot left in RAM.
const TRUSTED_WHILE_STILL: Duration = Duration::from_secs(1);
/// An idle guest's clock stands still too, so vCPUs are asked only after this long.
const CONFIRM_WHEN_STILL: Duration = Duration::from_secs(2);
/// How long a held packet waits for a search.
const PATIENCE: Duration = Duration::from_secs(1);
/// A guest that sends, and still has no kernel after this many waits, runs something else.
const MAX_VAIN_WAITS: u32 = 3;
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// One attempt to recognise the guest.
struct Search {
    qmp: PathBuf,
    tap: String,
    sources: Sources,
}

struct Sighting {
    /// The tap's index, if that QEMU holds it.
    tap: Option<u32>,
    guest: Result<Guest>,
}

impl Search {
    fn run(self) -> Sighting {
        let mut tap = None;
        let mut search = || {
            let mut qemu = Qemu::connect(&self.qmp)?;
            if !qemu.taps()?.contains(&self.tap) {
                return Err(anyhow!("the QEMU at {:?} does not hold {}", self.qmp, self.tap));
            }
            tap = ifindex_of(&self.tap);
            Ok(recognise(&mut qemu, &self.sources)?)
        };
        let guest = search();
        Sighting { tap, guest }
    }
}

pub struct Sight {
    scene: Arc<Scene>,
    bell: Arc<EventFd>,
    guest: Option<Guest>,
    reason: String,
    tap: Option<u32>,
    sources: Sources,
    library_modified: Option<SystemTime>,
    searching: Option<Receiver<Sighting>>,
    waiters: Vec<Sender<()>>,
    last_search: Duration,
    /// Grows while searches bring nothing new.
    pause: Duration,
    /// The last search failed in a way that waiting is unlikely to cure.
    hopeless: bool,
    vain_waits: u32,
}

impl Sight {
    pub(super) fn new(scene: Arc<Scene>, bell: Arc<EventFd>) -> Self {
        let sources = Sources {
            last: None,
            guest_ram: !scene.shared.settings.no_discovery,
            library: Some(paths::profiles()),
        };
        Self {
            scene,
            bell,
            guest: None,
            reason: "the guest has not been looked at yet".into(),
            tap: None,
            sources,
            library_modified: None,
            searching: None,
            waiters: Vec::new(),
            last_search: Duration::ZERO,
            pause: Duration::ZERO,
            hopeless: false,
            vain_waits: 0,
        }
    }

    pub fn guest(&self) -> Option<&Guest> {
        self.guest.as_ref()
    }

    pub fn reason(&self) -> &str {
        &self.reason
    }

    pub fn tap(&self) -> Option<u32> {
        self.tap
    }

    /// A way for another thread to get a view that is not stale.
    pub fn view(&mut self) -> impl FnOnce() -> Result<Guest> + use<> {
        let is_current = self.is_current();
        let (guest, search) = (self.guest.clone(), self.search());
        move || match guest {
            Some(guest) if is_current => Ok(guest),
            _ => search.run().guest.or_else(|error| guest.filter(|_| is_busy(&error)).ok_or(error)),
        }
    }

    fn is_current(&mut self) -> bool {
        self.still_for().is_some_and(|still| still < TRUSTED_WHILE_STILL)
    }

    fn is_ticking(&mut self) -> bool {
        self.still_for().is_some_and(|still| still < SHORTEST_PAUSE)
    }

    fn search(&self) -> Search {
        let vm = &self.scene.vm;
        Search { qmp: vm.qmp.clone(), tap: vm.tap.clone(), sources: self.sources.clone() }
    }

    /// How long the guest's clock has stood still, or `None` if the view is of no use.
    fn still_for(&mut self) -> Option<Duration> {
        match self.guest.as_mut()?.check(now()) {
            Health::Running { still_for } => return Some(still_for),
            Health::Outgrown => self.pause = Duration::ZERO,
            Health::Ended => self.lose("the kernel has stopped or rebooted".into()),
        }
        None
    }

    pub fn tick(&mut self) {
        if self.hopeless {
            let modified = paths::profiles().modified();
            if std::mem::replace(&mut self.library_modified, modified) != modified {
                self.pause = Duration::ZERO;
            }
        }
        match self.still_for() {
            Some(still) if still < CONFIRM_WHEN_STILL => self.pause = SHORTEST_PAUSE,
            _ => self.search_after(self.pause),
        }
    }

    /// The guest, if it can be trusted to be the one that has just sent a packet.
    pub fn current(&mut self) -> Option<&mut Guest> {
        if !self.is_current() {
            if self.hopeless || self.vain_waits >= MAX_VAIN_WAITS {
                return None;
            }
            self.search_after(SHORTEST_PAUSE);
            self.vain_waits += u32::from(self.searching.is_some());
            self.collect(PATIENCE.saturating_sub(now() - self.last_search));
            if !self.is_current() {
                return None;
            }
        }
        self.guest.as_mut()
    }

    /// Memory did not read as it should, so the map of RAM may be out of date.
    pub fn doubt(&mut self) {
        self.search_after(CONFIRM_WHEN_STILL);
    }

    pub fn look(&mut self) -> Receiver<()> {
        let (waiter, done) = channel();
        if self.guest.is_none() {
            self.waiters.push(waiter);
            self.search_after(Duration::ZERO);
        }
        done
    }

    fn search_after(&mut self, pause: Duration) {
        if self.searching.is_some() || now() < self.last_search + pause {
            return;
        }
        let (search, bell, (report, reports)) = (self.search(), Arc::clone(&self.bell), channel());
        self.last_search = now();
        self.searching = Some(reports);
        // If no thread can be had, the channel closes and `collect` says so.
        let _ = std::thread::Builder::new().spawn(move || {
            let _ = report.send(search.run());
            let _ = bell.write(1);
        });
    }

    /// Takes the result of a search, if one comes within `patience`.
    pub fn collect(&mut self, patience: Duration) {
        let sighting = match self.searching.as_ref().map(|reports| reports.recv_timeout(patience)) {
            None | Some(Err(RecvTimeoutError::Timeout)) => return,
            Some(Err(RecvTimeoutError::Disconnected)) => {
                Sighting { tap: None, guest: Err(anyhow!("the search for the kernel failed")) }
            }
            Some(Ok(sighting)) => sighting,
        };
        self.searching = None;
        self.waiters.clear();
        self.tap = sighting.tap;
        self.pause = (2 * self.pause).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        match sighting.guest {
            Ok(guest) => self.see(guest),
            Err(error) => self.miss(&error),
        }
    }

    fn see(&mut self, guest: Guest) {
        if self.guest.as_ref().is_none_or(|old| old.kernel.boot != guest.kernel.boot) {
            let release = &guest.kernel.profile.build.release;
            self.scene.emit(
                "kernel-recognised",
                format!("Linux {release}"),
                json!({"kernel": release}),
            );
        }
        (self.hopeless, self.vain_waits) = (false, 0);
        self.sources.last = Some((Arc::clone(&guest.kernel.profile), guest.kernel.source.clone()));
        self.guest = Some(guest);
    }

    fn miss(&mut self, error: &anyhow::Error) {
        // A kernel whose clock moves is running, whatever kept the search from seeing it.
        if (is_busy(error) && self.guest.is_some()) || (self.tap.is_some() && self.is_ticking()) {
            return;
        }
        let pause = self.pause;
        self.lose(format!("{error:#}"));
        self.hopeless =
            matches!(error.downcast_ref(), Some(Error::NoProfile(_) | Error::Refused { .. }));
        self.pause = if self.hopeless { pause } else { pause.min(CONFIRM_WHEN_STILL) };
    }

    fn lose(&mut self, reason: String) {
        if self.guest.take().is_some() {
            self.scene.emit(
                "kernel-lost",
                format!("{reason}; only header rules apply"),
                Value::Null,
            );
        }
        self.pause = Duration::ZERO;
        self.reason = reason;
    }
}

/// A monitor that is taken says nothing about the kernel.
fn is_busy(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Busy(_)))
}
