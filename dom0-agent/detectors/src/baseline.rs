//! What a guest's header fields usually hold.

use std::collections::BTreeMap;
use std::time::Duration;

use xfilter_model::Field;

use crate::Histogram;

/// Counts are halved at this many packets, so that old habits fade.
const MAX_PACKETS: u64 = 1 << 32;
/// A smaller baseline counts as this large, so that a few odd packets do not make a habit.
const MIN_PACKETS: u64 = 1000;
/// Traffic is unusual at this many times its share of the baseline.
const UNUSUAL: u128 = 10;

pub type Baselines = BTreeMap<Field, Baseline>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Baseline {
    /// For how long the guest has been watched.
    pub millis: u64,

    pub counts: Histogram,
}

impl Baseline {
    pub fn age(&self) -> Duration {
        Duration::from_millis(self.millis)
    }

    pub(crate) fn absorb(&mut self, counts: &Histogram) {
        self.counts.add(counts);
        if self.counts.packets() >= MAX_PACKETS {
            self.counts.bins.iter_mut().for_each(|count| *count /= 2);
            self.counts.changes /= 2;
        }
    }

    /// Takes a count in `recent` and the same one here, and says whether the first is unusual.
    fn comparer(&self, recent: &Histogram) -> impl Fn(u64, u64) -> bool + use<> {
        let of_recent = u128::from(recent.packets());
        let of_usual = u128::from(self.counts.packets().max(MIN_PACKETS));
        move |count, usual| u128::from(count) * of_usual / UNUSUAL > u128::from(usual) * of_recent
    }

    pub(crate) fn has_fewer_changes_than(&self, recent: &Histogram) -> bool {
        self.comparer(recent)(recent.changes, self.counts.changes)
    }

    pub(crate) fn unusual_bins(&self, recent: &Histogram) -> Vec<bool> {
        let is_unusual = self.comparer(recent);
        let pairs = recent.bins.iter().zip(&self.counts.bins);
        pairs.map(|(count, usual)| is_unusual(*count, *usual)).collect()
    }
}
