//! The histograms of a guest's header fields: their totals, and the baselines learnt from them.

use std::collections::BTreeMap;

use jiff::Timestamp;
use xfilter_detectors::{Baseline, Baselines, Histogram};
use xfilter_model::Field;

use crate::{Engine, Now};

/// With when each began.
pub(crate) type Totals = BTreeMap<Field, (Timestamp, Histogram)>;

pub struct FieldCounts {
    pub since: Timestamp,
    pub total: Histogram,
    pub baseline: Baseline,
}

impl Engine {
    /// Drops the totals of fields that are no longer counted, and empties the counts of those that
    /// are new: the datapath counted them at some other time, and perhaps in other bins.
    pub fn add_to_totals(&mut self, counts: &mut [(Field, Histogram)], now: Now) {
        let needs = &self.ruleset.needs;
        self.totals.retain(|field, (_, total)| {
            needs.fields.contains(field) && field.bins(needs.bins) == total.bins.len()
        });
        for (field, more) in counts {
            let (_, total) = self.totals.entry(*field).or_insert_with(|| {
                *more = Histogram::new(more.bins.len());
                (now.wall, Histogram::default())
            });
            total.add(more);
        }
    }

    /// Takes what has been counted since the last call, about once a second.
    pub fn review(&mut self, counts: &[(Field, Histogram)], now: Now) {
        self.detectors.review(counts, now.monotonic);
    }

    /// `None` while no detector keeps any.
    pub fn baselines(&mut self) -> Option<&mut Baselines> {
        self.detectors.baselines()
    }

    pub fn forget_histograms(&mut self) {
        self.totals.clear();
        self.baselines().into_iter().for_each(Baselines::clear);
    }

    pub fn counts_of(&mut self, field: Field) -> FieldCounts {
        let (since, total) = self.totals.get(&field).cloned().unwrap_or_default();
        let baseline = self.baselines().and_then(|all| all.get(&field).cloned());
        FieldCounts { since, total, baseline: baseline.unwrap_or_default() }
    }
}
