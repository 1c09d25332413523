//! The page of switches and clocks that the agent shares with the programs.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use libbpf_rs::MapHandle;
use memmap2::{MmapOptions, MmapRaw};
use nix::time::{ClockId, clock_gettime};
use xfilter_detectors::{Aim, Symptom};

use crate::flows::{address_words, byte};
use crate::shared::{XF_AIM_ANYWHERE, XF_AIM_PORT, XF_MAX_WATCHES, xf_control, xf_watch};
use crate::{Doing, Error};

const _: () = assert!(xfilter_detectors::MAX_INQUIRIES <= XF_MAX_WATCHES as usize);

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
        // Generation 0 marks a flow that has no verdict.
        field!(control, AtomicU32, generation).fetch_max(1, SeqCst);
        control.watch(&[]);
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
        // Last, so that no verdict under the old flags carries the new generation.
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

    /// Holds the attempts that fit these symptoms.
    pub fn watch(&self, symptoms: &[Symptom]) {
        let mut count = 0;
        for (symptom, index) in symptoms.iter().zip(0..XF_MAX_WATCHES) {
            let mut watch = xf_watch { proto: symptom.proto.number(), ..xf_watch::default() };
            match symptom.aim {
                Aim::Host(address) => watch.dst = address_words(address),
                Aim::Port(port) => (watch.dst_port, watch.aim) = (port, byte(XF_AIM_PORT)),
                Aim::Anywhere => watch.aim = byte(XF_AIM_ANYWHERE),
            }
            // SAFETY: the index is within the array. A program that reads a half-written watch holds
            // or misses one packet, which changes no verdict.
            unsafe { (&raw mut (*self.shared()).watches[index as usize]).write_volatile(watch) };
            count = index + 1;
        }
        field!(self, AtomicU32, watch_count).store(count, SeqCst);
    }
}
