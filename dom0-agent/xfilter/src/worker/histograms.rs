//! A VM's histograms, between the datapath, the detectors, the stored baselines and the API.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail};
use jiff::Timestamp;
use xfilter_datapath::{Datapath, now};
use xfilter_detectors::{Detectors, Field, Histogram, Needs};

use super::Worker;
use crate::agent::{Refusal, Vm};
use crate::api::model;

const SAVE_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Histograms {
    /// With when each began.
    totals: BTreeMap<Field, (Timestamp, Histogram)>,
    saved: Duration,
}

impl Histograms {
    pub fn review(
        &mut self,
        vm: &Vm,
        datapath: &Datapath,
        needs: &Needs,
        detectors: &mut Detectors,
    ) {
        let is_kept =
            |field: &Field, bins| needs.fields.contains(field) && field.bins(needs.bins) == bins;
        self.totals.retain(|field, (_, total)| is_kept(field, total.bins.len()));
        if needs.fields.is_empty() {
            return;
        }
        let mut counts = datapath.histograms.take(needs);
        for (field, more) in &mut counts {
            // What was there before was counted at some other time, and perhaps in other bins.
            let (_, total) = self.totals.entry(*field).or_insert_with(|| {
                *more = Histogram::new(more.bins.len());
                (Timestamp::now(), Histogram::default())
            });
            total.add(more);
        }
        if let Some(baselines) = detectors.baselines().filter(|baselines| baselines.is_empty()) {
            baselines.clone_from(&vm.baselines.lock().all);
        }
        detectors.review(&counts, now());
        if now() >= self.saved + SAVE_EVERY {
            self.save(vm, detectors);
        }
    }

    pub fn save(&mut self, vm: &Vm, detectors: &mut Detectors) {
        self.saved = now();
        if let Some(baselines) = detectors.baselines().filter(|baselines| !baselines.is_empty()) {
            vm.baselines.lock().set(baselines);
        }
    }
}

impl Worker {
    pub fn histogram(&mut self, field: Field) -> Result<model::Histogram> {
        let (name, needs) = (&self.vm.id.name, self.policy.detection.needs());
        if !needs.fields.contains(&field) {
            bail!(Refusal::Conflict(format!(
                "{name}: {field} is not counted; add it to covert.fields, with covert.action not off"
            )));
        }
        let Some(judge) = &mut self.judge else {
            bail!(Refusal::Conflict(format!("{name}: it has no port now, so nothing is counted")));
        };
        let baseline = judge.baseline(field);
        let (since, total) = judge.histograms.totals.get(&field).cloned().unwrap_or_default();
        let bin = |(index, packets): (usize, &u64)| {
            let (first, last) = field.values_in(index, total.bins.len()).into_inner();
            let baseline = baseline.counts.bins.get(index).copied().unwrap_or(0);
            model::Bin { first, last, packets: *packets, baseline }
        };
        Ok(model::Histogram {
            vm: name.clone(),
            field: field.to_string(),
            since,
            packets: total.packets(),
            changes: total.changes,
            baseline: model::Baseline {
                secs: baseline.age().as_secs(),
                is_learnt: baseline.age() >= needs.learning,
                packets: baseline.counts.packets(),
                changes: baseline.counts.changes,
            },
            bins: total.bins.iter().enumerate().map(bin).collect(),
        })
    }

    pub fn forget_baselines(&mut self) -> Result<()> {
        *self.vm.baselines.lock() = Default::default();
        self.judge.iter_mut().for_each(|judge| judge.forget_baselines());
        Ok(())
    }
}
