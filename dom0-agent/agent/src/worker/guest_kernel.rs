//! Keeps a current view of the guest's kernel, through boots and restarts of its machine.
//!
//! Searching talks to QEMU's monitor, which may be slow or taken, so it runs on a thread of its own.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use xfilter_config::paths;
use xfilter_datapath::now;
use xfilter_engine::Blindness;
use xfilter_guest::{Error, Guest, Hardware, Kernel, Liveness, Reader, Source, Sources, recognise};
use xfilter_inspector::Cgroups;
use xfilter_model::{Backend, Event, Policy};
use xfilter_profiles::Profile;
use xfilter_toolstack::Reached;

use super::migration::Migration;
use super::waker::Waker;
use crate::{Flags, Vm, last_profiles};

/// A kernel's clock moves before it sends. One that has stood still for longer sent nothing lately,
/// and may be what a reboot left in RAM.
const TRUSTED_WHILE_STILL: Duration = Duration::from_secs(1);
/// An idle guest's clock stands still too, so vCPUs are asked only after this long.
const CONFIRM_WHEN_STILL: Duration = Duration::from_secs(2);
/// How long a held packet waits for a search.
const PATIENCE: Duration = Duration::from_millis(1500);
/// After a wait in vain, none follows for this many times as long: the guest may run something else.
const REST_PER_VAIN_WAIT: u32 = 10;
/// A guest that has run for this long without a kernel being recognised is not just booting.
const ALERT_WHEN_BLIND: Duration = Duration::from_secs(30);
pub const INTROSPECTION_OFF: &str = "its policy has introspection off";
const NOT_LOOKED_AT: &str = "the guest has not been looked at yet";
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Whether and how the policy lets a guest be read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ReadPolicy {
    is_allowed: bool,
    backend: Backend,
    may_discover: bool,
}

impl ReadPolicy {
    pub fn of(policy: &Policy, flags: &Flags) -> Self {
        Self {
            is_allowed: policy.reads_memory(),
            backend: policy.backend,
            may_discover: !flags.no_discovery,
        }
    }
}

fn reader_for(backend: Backend) -> Reader {
    match backend {
        // Xen makes a helper's copies too.
        Backend::Auto | Backend::Helper => Reader::Fastest,
        Backend::Agent => Reader::Own,
        Backend::Libvmi => Reader::LibVmi,
    }
}

/// All that a VM's profile may come from at present, but for its last.
pub fn sources_for(vm: &Vm, backend: Backend) -> Sources {
    Sources {
        library: Some(paths::profiles()),
        btf_folder: vm.config().profiles.btf.as_ref().map(|folder| folder.0.clone()),
        reader: reader_for(backend),
        ..Sources::default()
    }
}

/// One attempt to recognise the guest.
struct Search {
    vm: Arc<Vm>,
    /// `None` if memory must not be read.
    sources: Option<Sources>,
}

struct Searched {
    /// A bare QEMU's tap, if it holds it.
    tap: Option<u32>,
    guest: Result<Guest>,
}

impl Search {
    fn run(self) -> Searched {
        let Reached { tap, hardware } = self.vm.reach();
        let guest = hardware.and_then(|mut hardware| match &self.sources {
            Some(sources) => Ok(self.recognise(&mut *hardware, sources.clone())?),
            None => {
                hardware.require_settled()?;
                Err(anyhow!(INTROSPECTION_OFF))
            }
        });
        Searched { tap, guest }
    }

    fn recognise(&self, hardware: &mut dyn Hardware, mut sources: Sources) -> Result<Guest, Error> {
        if sources.last.is_none() && sources.guest_ram {
            sources.last = last_profiles::recall(&self.vm.id);
        }
        let guest = recognise(hardware, &sources)?;
        let Kernel { profile, source, .. } = &guest.kernel;
        if !matches!(source, Source::Stored(_))
            && sources.last.is_none_or(|last| (&last.0, &last.1) != (profile, source))
        {
            last_profiles::keep(&self.vm.id, profile, source);
        }
        Ok(guest)
    }
}

pub struct KernelTracker {
    vm: Arc<Vm>,
    waker: Arc<Waker>,
    read_policy: ReadPolicy,
    /// Its domain is known not to run.
    is_stopped: bool,
    guest: Option<Guest>,
    /// Changes whenever `guest` does, or whether there can be one.
    view_number: u64,
    reason: String,
    tap: Option<u32>,
    /// The profile that fitted it last.
    last: Option<(Arc<Profile>, Source)>,
    library_modified: Option<SystemTime>,
    searching: Option<Receiver<Searched>>,
    waiters: Vec<Sender<()>>,
    /// Until then, a search is made only for whoever waits for it.
    first_search: Duration,
    last_search: Duration,
    /// Grows while searches bring nothing new.
    pause: Duration,
    /// The last search failed in a way that waiting is unlikely to cure.
    hopeless: bool,
    /// Until then, no packet waits for a search.
    next_wait: Duration,
    /// Until then, no symptom brings that forward.
    next_favour: Duration,
    /// Some search has got through to the guest.
    has_looked: bool,
    migration: Migration,
    /// When running without a kernel raises an alert. `Duration::MAX` once it has.
    alert_at: Option<Duration>,
}

impl KernelTracker {
    pub(super) fn new(vm: Arc<Vm>, waker: Arc<Waker>, read_policy: ReadPolicy) -> Self {
        Self {
            first_search: vm.first_search,
            vm,
            waker,
            read_policy,
            is_stopped: false,
            guest: None,
            view_number: 0,
            reason: NOT_LOOKED_AT.into(),
            tap: None,
            last: None,
            library_modified: None,
            searching: None,
            waiters: Vec::new(),
            last_search: Duration::ZERO,
            pause: Duration::ZERO,
            hopeless: false,
            next_wait: Duration::ZERO,
            next_favour: Duration::ZERO,
            has_looked: false,
            migration: Migration::None,
            alert_at: None,
        }
    }

    /// Forgets the guest without a word, as its domain has stopped or has a new QEMU.
    pub fn start_over(&mut self, is_active: bool) {
        let fresh = Self::new(Arc::clone(&self.vm), Arc::clone(&self.waker), self.read_policy);
        *self = Self {
            view_number: self.view_number + 1,
            is_stopped: !is_active,
            tap: self.tap,
            last: self.last.clone(),
            first_search: Duration::ZERO,
            ..fresh
        };
    }

    pub fn allow(&mut self, read_policy: ReadPolicy) {
        if std::mem::replace(&mut self.read_policy, read_policy) != read_policy {
            self.start_over(!self.is_stopped);
        } else if self.hopeless {
            // The configuration may name a folder of BTF now.
            self.hurry();
        }
    }

    /// Something has changed, so the next search need not wait.
    pub fn hurry(&mut self) {
        self.pause = Duration::ZERO;
    }

    /// A guest may attack the moment it has booted, however many waits were in vain before.
    pub fn expect_lookups(&mut self) {
        self.first_search = Duration::ZERO;
        if self.guest.is_none() && now() >= self.next_favour {
            (self.next_wait, self.next_favour) = (Duration::ZERO, now() + LONGEST_PAUSE);
        }
    }

    /// A guest that has been seen is on its way out, and not in.
    pub fn expect_arrival(&mut self) {
        if self.guest.is_none() && self.migration == Migration::None {
            (self.migration, self.reason) =
                (Migration::Arriving(None), Error::Arriving.to_string());
        }
    }

    /// Why the sender of a packet that has just come cannot be looked up.
    fn blindness(&mut self) -> Blindness {
        match self.can_look().then(|| self.migration.blindness(now())) {
            Some(Some(blindness)) => blindness,
            Some(None) if !self.has_looked => Blindness::Awaited,
            _ => Blindness::Unreadable,
        }
    }

    /// Whether no sender can be named, and not just for a moment.
    pub fn is_unreadable(&mut self) -> bool {
        self.guest.is_none() && self.blindness() == Blindness::Unreadable
    }

    pub fn vouch_for(&mut self, tap: Option<u32>) {
        self.tap = tap;
    }

    fn can_look(&self) -> bool {
        self.read_policy.is_allowed && !self.is_stopped
    }

    pub fn is_looking(&self) -> bool {
        self.can_look()
            && self.guest.is_none()
            && self.pause <= CONFIRM_WHEN_STILL
            && now() + Duration::from_secs(1) >= self.first_search
    }

    pub fn guest(&self) -> Option<&Guest> {
        self.guest.as_ref()
    }

    pub fn view_number(&self) -> u64 {
        self.view_number
    }

    /// Whether no search has got through to a guest that may be readable.
    pub fn is_awaited(&self) -> bool {
        self.can_look() && !self.has_looked
    }

    pub fn backend(&self) -> Backend {
        self.read_policy.backend
    }

    /// Only for an operator's rule that names one.
    pub fn cgroups(&mut self) -> Option<Cgroups> {
        self.guest.as_mut().map(Guest::cgroups)
    }

    pub fn uses_helper(&self) -> bool {
        self.read_policy.backend == Backend::Helper
    }

    /// Whether a lookup is a request to Xen or a helper, and so cheaper in a batch.
    pub fn is_remote(&self) -> bool {
        self.uses_helper() || self.guest().is_some_and(Guest::is_inspected_in_xen)
    }

    pub fn reason(&self) -> &str {
        match self {
            Self { is_stopped: true, .. } => "the domain is not running",
            Self { read_policy: ReadPolicy { is_allowed: false, .. }, .. } => INTROSPECTION_OFF,
            Self { reason, .. } => reason,
        }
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
        Search {
            vm: Arc::clone(&self.vm),
            sources: self.read_policy.is_allowed.then(|| Sources {
                last: self.last.clone(),
                guest_ram: self.read_policy.may_discover,
                ..sources_for(&self.vm, self.read_policy.backend)
            }),
        }
    }

    /// How long the guest's clock has stood still, or `None` if the view is of no use.
    fn still_for(&mut self) -> Option<Duration> {
        let guest = self.guest.as_mut()?;
        match guest.check(now()) {
            Liveness::Running { still_for } => {
                self.view_number += u64::from(guest.learn_modules());
                return Some(still_for);
            }
            Liveness::Outgrown => self.pause = Duration::ZERO,
            Liveness::Ended => self.lose("the kernel has stopped or rebooted".into()),
        }
        None
    }

    pub fn tick(&mut self, is_running: bool, has_ports: bool) {
        // Memory may take any time to arrive, as long as the guest does not run without it.
        let is_expected = self.migration.is_elsewhere();
        let waits_its_turn = has_ports && now() < self.first_search && !self.has_looked;
        self.alert_if_blind(is_running && has_ports && !is_expected && !waits_its_turn);
        let is_known = self.has_looked || self.vm.is_domain();
        let is_here = self.migration == Migration::None;
        self.vm.runs_here.store(is_running && has_ports && is_known && is_here, Relaxed);
        if waits_its_turn {
            return;
        }
        if !self.read_policy.is_allowed {
            // Only its QEMU can tell whether a new tap of that name is the guest's, or it has arrived.
            if self.vm.is_domain() {
                self.migration = Migration::None;
            } else if !has_ports || !self.has_looked || is_expected {
                self.search_after(CONFIRM_WHEN_STILL);
            }
            return;
        }
        if self.hopeless {
            let modified = paths::profiles().modified();
            if std::mem::replace(&mut self.library_modified, modified) != modified {
                self.pause = Duration::ZERO;
            }
        }
        match self.still_for() {
            Some(still) if still < CONFIRM_WHEN_STILL => self.pause = SHORTEST_PAUSE,
            _ if is_running => self.search_after(self.pause),
            _ => {}
        }
    }

    fn alert_if_blind(&mut self, is_active: bool) {
        if !is_active || !self.read_policy.is_allowed || self.guest.is_some() {
            self.alert_at = None;
            return;
        }
        let at = *self.alert_at.get_or_insert(now() + ALERT_WHEN_BLIND);
        if at != Duration::MAX && (self.hopeless || now() >= at) {
            self.alert_at = Some(Duration::MAX);
            self.vm.emit(Event::HeaderOnly { reason: self.reason.clone() });
        }
    }

    /// The guest, if it can be trusted to be the one that has just sent a packet.
    pub fn current(&mut self) -> Result<&mut Guest, Blindness> {
        if !self.is_current() && !self.await_search() {
            return Err(self.blindness());
        }
        self.guest.as_mut().ok_or(Blindness::Unreadable)
    }

    /// Returns whether that has brought a current view.
    fn await_search(&mut self) -> bool {
        let start = now();
        if !self.can_look() || self.hopeless || start < self.next_wait {
            return false;
        }
        // A search that is under way may have come too early.
        self.collect(PATIENCE);
        if !self.is_current() {
            self.search_after(Duration::ZERO);
            self.collect(PATIENCE.saturating_sub(now() - start));
        }
        let is_current = self.is_current();
        if !is_current {
            self.next_wait = now() + SHORTEST_PAUSE.max(REST_PER_VAIN_WAIT * (now() - start));
        }
        is_current
    }

    /// Memory did not read as it should, so the map of RAM may be out of date.
    pub fn doubt(&mut self) {
        self.search_after(CONFIRM_WHEN_STILL);
    }

    pub fn look(&mut self) -> Receiver<()> {
        let (waiter, done) = channel();
        if self.guest.is_none() && self.can_look() {
            self.waiters.push(waiter);
            self.search_after(Duration::ZERO);
        }
        done
    }

    fn search_after(&mut self, pause: Duration) {
        if self.searching.is_some() || now() < self.last_search + pause {
            return;
        }
        let (search, waker, (report, reports)) =
            (self.search(), Arc::clone(&self.waker), channel());
        self.last_search = now();
        self.searching = Some(reports);
        // If no thread can be had, the channel closes and `collect` says so.
        let _ = std::thread::Builder::new().spawn(move || {
            // No budget covers this, so it gets no priority either.
            super::set_niceness(0);
            let _ = report.send(search.run());
            waker.wake();
        });
    }

    /// Takes the result of a search, if one comes within `patience`.
    pub fn collect(&mut self, patience: Duration) {
        let searched = match self.searching.as_ref().map(|reports| reports.recv_timeout(patience)) {
            None | Some(Err(RecvTimeoutError::Timeout)) => return,
            Some(Err(RecvTimeoutError::Disconnected)) => {
                Searched { tap: None, guest: Err(anyhow!("the search for the kernel failed")) }
            }
            Some(Ok(searched)) => searched,
        };
        self.searching = None;
        self.waiters.clear();
        // Only a monitor that answered can say that the tap is no longer the guest's.
        if !searched.guest.as_ref().is_err_and(is_busy) {
            (self.tap, self.has_looked) = (searched.tap, true);
            if self.migration.learn(searched.guest.as_ref().err(), now()) {
                self.pause = Duration::ZERO;
            }
        }
        self.pause = (2 * self.pause).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        match searched.guest {
            Ok(guest) => self.see(guest),
            Err(error) => self.miss(&error),
        }
    }

    fn see(&mut self, guest: Guest) {
        if self.guest.as_ref().is_none_or(|old| old.kernel.boot != guest.kernel.boot) {
            let release = guest.kernel.profile.build.release.clone();
            self.vm.emit(Event::KernelRecognised { release });
        }
        (self.hopeless, self.next_wait) = (false, Duration::ZERO);
        self.last = Some((Arc::clone(&guest.kernel.profile), guest.kernel.source.clone()));
        self.guest = Some(guest);
        self.view_number += 1;
    }

    fn miss(&mut self, error: &anyhow::Error) {
        // A kernel whose clock moves is running, whatever kept the search from seeing it.
        let is_its_machine = self.tap.is_some() || self.vm.is_domain();
        if (is_busy(error) && self.guest.is_some()) || (is_its_machine && self.is_ticking()) {
            return;
        }
        let pause = self.pause;
        self.lose(format!("{error:#}"));
        self.hopeless = error.downcast_ref().is_some_and(Error::is_lasting);
        let is_booting = !self.hopeless && self.alert_at != Some(Duration::MAX);
        self.pause = if is_booting { pause.min(CONFIRM_WHEN_STILL) } else { pause };
    }

    fn lose(&mut self, reason: String) {
        if self.guest.take().is_some() {
            self.vm.emit(Event::KernelLost { reason: reason.clone() });
        }
        self.pause = Duration::ZERO;
        self.reason = reason;
        self.view_number += 1;
    }
}

/// A monitor that is taken, or a toolstack that is away, says nothing about the kernel.
fn is_busy(error: &anyhow::Error) -> bool {
    matches!(
        error.downcast_ref(),
        Some(
            Error::Busy(_)
                | Error::Libvirt(_)
                | Error::LibvirtUnreachable { .. }
                | Error::Xen(_)
                | Error::Unheard
        )
    )
}
