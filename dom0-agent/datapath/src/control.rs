//! The page of switches and clocks that the agent shares with the programs.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use libbpf_rs::MapHandle;
use memmap2::{MmapOptions, MmapRaw};
use nix::time::{ClockId, clock_gettime};

use crate::shared::{
    XF_FAIL_CLOSED, XF_JOURNAL, XF_MAX_PATTERNS, XF_OBSERVE, XF_UNBRAKED, xf_control, xf_patterns,
};
use crate::{Doing, Error, Pattern};

const _: () = assert!(xfilter_detectors::MAX_INQUIRIES <= XF_MAX_PATTERNS as usize);

/// How the programs carry out their verdicts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stance {
    /// Nothing is dropped, and the agent gets a copy of what would be held.
    pub observe: bool,
    /// Without the agent, what needs a sender is dropped.
    pub fail_closed: bool,
    /// No attempt waits for the agent to review those before it.
    pub unbraked: bool,
    /// The start of each flow is reported.
    pub journal: bool,
}

/// The clock that observations and the heartbeat use.
pub fn now() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock").into()
}

pub struct Control(MmapRaw);

macro_rules! field {
    ($control:expr, $atomic:ty, $name:ident) => {
        // SAFETY: the mapping holds an aligned `xf_control` for as long as `$control` lives, and
        // this side touches the field only atomically.
        unsafe { <$atomic>::from_ptr(&raw mut (*$control.shared()).$name) }
    };
}

impl Control {
    pub(crate) fn map(map: &MapHandle) -> Result<Self, Error> {
        let mapping = MmapOptions::new().len(size_of::<xf_control>()).map_raw(&map.as_fd());
        let control = Self(mapping.doing("map the control page")?);
        // After an upgrade this page is new and the cached verdicts are not, so it does not count from 1.
        let unused = 1 << 31 | now().subsec_nanos();
        let _ = field!(control, AtomicU32, generation).compare_exchange(0, unused, SeqCst, SeqCst);
        control.watch(&[]);
        control.set_attacked(&[]);
        control.drained(control.queued());
        Ok(control)
    }

    fn shared(&self) -> *mut xf_control {
        self.0.as_mut_ptr().cast()
    }

    pub(crate) fn generation(&self) -> u32 {
        field!(self, AtomicU32, generation).load(SeqCst)
    }

    pub(crate) fn epoch(&self) -> u32 {
        field!(self, AtomicU32, epoch).load(SeqCst)
    }

    pub(crate) fn set_rules(&self, has_rules: bool, has_deny: bool) {
        field!(self, AtomicU32, has_deny).store(has_deny.into(), SeqCst);
        field!(self, AtomicU32, has_rules).store(has_rules.into(), SeqCst);
        // Last, so that no verdict under the old flags carries the new generation. 0 marks a flow that has none.
        field!(self, AtomicU32, generation).store(self.generation().wrapping_add(1).max(1), SeqCst);
    }

    /// Starts the next epoch, and promises to serve held packets until `alive_until`.
    pub fn beat(&self, alive_until: Duration) {
        field!(self, AtomicU32, epoch).fetch_add(1, SeqCst);
        let nanos = alive_until.as_nanos().try_into().unwrap_or(u64::MAX);
        field!(self, AtomicU64, alive_until_ns).store(nanos, SeqCst);
    }

    /// Read this before taking the observations, and pass it to [`Self::reviewed`] after acting on them.
    pub fn unanswered(&self) -> u64 {
        field!(self, AtomicU64, unanswered).load(SeqCst)
    }

    pub fn reviewed(&self, unanswered: u64) {
        field!(self, AtomicU64, reviewed).store(unanswered, SeqCst);
    }

    /// When the first packet was held since the last call, if one was.
    pub fn take_held_since(&self) -> Option<Duration> {
        let nanos = field!(self, AtomicU64, held_since_ns).swap(0, SeqCst);
        (nanos != 0).then(|| Duration::from_nanos(nanos))
    }

    pub fn set_stance(&self, Stance { observe, fail_closed, unbraked, journal }: Stance) {
        let flags = [
            (observe, XF_OBSERVE),
            (fail_closed, XF_FAIL_CLOSED),
            (unbraked, XF_UNBRAKED),
            (journal, XF_JOURNAL),
        ];
        let bits: u32 = flags.into_iter().filter_map(|(is_set, bit)| is_set.then_some(bit)).sum();
        field!(self, AtomicU64, stance).store(bits.into(), SeqCst);
    }

    /// Read this before finding the queues empty, and then pass it to [`Self::drained`].
    pub fn queued(&self) -> u64 {
        field!(self, AtomicU64, queued).load(SeqCst)
    }

    pub fn drained(&self, queued: u64) {
        field!(self, AtomicU64, served).store(queued, SeqCst);
    }

    pub(crate) fn served_one(&self) {
        field!(self, AtomicU64, served).fetch_add(1, SeqCst);
    }

    /// Holds the attempts that fit these patterns.
    pub fn watch(&self, patterns: &[Pattern]) {
        // SAFETY: the field lies within the mapping. A program that reads it half written holds or
        // misses one packet, which changes no verdict.
        unsafe { (&raw mut (*self.shared()).watched).write_volatile(list(patterns)) };
    }

    /// Sheds what fits these patterns first. The most exact must come first.
    pub fn set_attacked(&self, patterns: &[Pattern]) {
        // SAFETY: as in `watch`.
        unsafe { (&raw mut (*self.shared()).attacked).write_volatile(list(patterns)) };
    }
}

fn list(patterns: &[Pattern]) -> xf_patterns {
    let mut list = xf_patterns::default();
    for (slot, pattern) in list.list.iter_mut().zip(patterns) {
        *slot = pattern.into();
        list.count += 1;
    }
    list
}
