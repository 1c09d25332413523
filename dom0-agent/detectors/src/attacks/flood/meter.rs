//! Turns the datapath's volumes into rates.

use std::time::Duration;

use crate::{Traffic, Volume};

/// A rate is measured over at least this long, and starts anew after a longer gap than the next.
pub(super) const MEASURE: Duration = Duration::from_secs(1);
pub(super) const GAP: Duration = Duration::from_secs(3);
/// The peer takes part if there is a sign of it for so many packets that it has not asked for...
const UNASKED_PER_SIGN: u64 = 10;
/// ...or for so many of a flow that is under way...
const RUNNING_PER_SIGN: u64 = 100;
/// ...or if its requests have a byte for so many of the replies'.
const AMPLIFICATION: u64 = 10;

/// Its counts are for one second.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    pub packets: usize,
    pub answered: usize,
    pub mean_bytes: usize,
    pub takes_part: bool,
}

#[derive(Default)]
struct Sums {
    packets: u64,
    bytes: u64,
    heard: u64,
    heard_bytes: u64,
    answered: u64,
}

#[derive(Default)]
pub(super) struct Meter {
    since: Duration,
    last: Option<Duration>,
    sums: Sums,
    /// The peer has taken part at a high rate, so until then its silence is taken for a fault.
    pub regular_until: Duration,
}

impl Meter {
    /// Returns a reading now and then.
    pub fn add(&mut self, volume: &Volume, now: Duration) -> Option<Reading> {
        let is_fresh = self.last.replace(now).is_none_or(|last| now > last + GAP);
        self.sums.packets += u64::from(volume.packets);
        self.sums.bytes += u64::from(volume.bytes);
        self.sums.heard += u64::from(volume.heard);
        self.sums.heard_bytes += u64::from(volume.heard_bytes);
        self.sums.answered += u64::from(volume.answered);
        let span = now.saturating_sub(self.since);
        if span < MEASURE && !is_fresh {
            return None;
        }
        self.since = now;
        let Sums { packets, bytes, heard, heard_bytes, answered } = std::mem::take(&mut self.sums);
        (!is_fresh).then(|| Reading {
            packets: per_second(packets, span),
            answered: per_second(answered, span),
            mean_bytes: (bytes / packets.max(1)).try_into().unwrap_or(usize::MAX),
            takes_part: match volume.traffic {
                Traffic::Unasked => UNASKED_PER_SIGN * heard >= packets,
                Traffic::Running | Traffic::Stray => RUNNING_PER_SIGN * heard >= packets,
                Traffic::Replies => AMPLIFICATION * heard_bytes >= bytes,
            },
        })
    }

    /// What has been counted up to here makes no reading.
    pub fn start_over(&mut self) {
        self.last = None;
    }
}

pub(super) fn per_second(count: u64, span: Duration) -> usize {
    (u128::from(count) * 1000 / span.as_millis().max(1)).try_into().unwrap_or(usize::MAX)
}
