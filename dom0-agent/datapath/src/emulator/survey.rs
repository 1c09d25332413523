//! The histograms of `bpf/histogram.h`.

use std::collections::BTreeMap;

use lru::LruCache;
use xfilter_detectors::{Happening, Histogram, Needs, Watch};
use xfilter_model::Field;
use xfilter_packets::Packet;
use xfilter_rules::Flow;

use super::fields::read;
use super::{Frame, put};
use crate::shared::XF_LAST_VALUES;

pub struct Survey {
    counts: BTreeMap<Field, Histogram>,
    /// By flow or destination: the latest value, and whether its bin was marked.
    last: LruCache<(Field, Flow), (u32, bool)>,
}

impl Survey {
    pub fn new() -> Self {
        Self { counts: BTreeMap::new(), last: LruCache::unbounded() }
    }

    pub fn remembered(&self) -> usize {
        self.last.len() + self.counts.values().map(|counts| counts.bins.len() / 8).sum::<usize>()
    }

    pub fn take(&mut self, Needs { fields, bins, .. }: &Needs) -> Vec<(Field, Histogram)> {
        let empty = |field: &Field| Histogram::new(field.bins(*bins));
        let mut of = |field| self.counts.remove(field).unwrap_or_else(|| empty(field));
        fields.iter().map(|field| (*field, of(field))).collect()
    }

    /// Returns the change, if it is one that the watch asks for.
    pub fn count(
        &mut self,
        (field, bins): (Field, u32),
        (frame, packet): (&Frame<'_>, Option<&Packet>),
        watch: &Watch,
    ) -> Option<Happening> {
        let reading = read(field, frame, packet)?;
        let counts = self.counts.entry(field).or_insert_with(|| Histogram::new(field.bins(bins)));
        let bin = field.bin_of(reading.value, counts.bins.len());
        counts.bins[bin] += 1;

        let ((value, in_flow), flow) = (reading.steady?, packet?.flow);
        let lane = if in_flow { flow } else { Flow { src: flow.dst, src_port: 0, ..flow } };
        let is_marked =
            watch.marks.iter().any(|(its, marks)| *its == field && marks.get(bin) == Some(&true));
        let last = put(&mut self.last, XF_LAST_VALUES, (field, lane), (value, is_marked));
        let (_, was_marked) = last.filter(|(last, _)| *last != value)?;
        counts.changes += 1;
        (is_marked || was_marked).then_some(Happening::Change { field, value, in_flow })
    }
}
