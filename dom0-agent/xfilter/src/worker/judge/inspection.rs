//! Feeds the detectors, and acts on what they find.

use std::sync::Arc;
use std::time::Duration;

use xfilter_datapath::{Packet, Sample, now};
use xfilter_detectors::{Baseline, Detectors, Field, Finding, Happening, Observation, Watch};
use xfilter_rules::{Sender, Verdict};

use super::{Case, Judge};
use crate::worker::findings::Reporter;
use crate::worker::senders::{self, Attribution};
use crate::worker::sight::Sight;

const MAX_EARLY_OUTCOMES: usize = 2048;
const SAMPLE_BATCH: usize = 8;

impl Judge {
    pub fn forget_evidence(&mut self) {
        self.datapath.observations.take().for_each(drop);
        self.histograms.save(&self.vm, &mut self.detectors);
        self.detectors = Detectors::new(&self.ruleset.policy.detection);
        self.evidence.keep_only(&[]);
        self.vm.addresses.clear();
        self.has_recalled_addresses = false;
        self.update_watch();
    }

    /// What is due once a tick.
    pub(super) fn review(&mut self) {
        self.histograms.review(&self.vm, &self.datapath, &self.ruleset.needs, &mut self.detectors);
        self.update_watch();
    }

    /// Hands the baselines to the thread that stores them.
    pub fn save_baselines(&mut self) {
        self.histograms.save(&self.vm, &mut self.detectors);
    }

    pub fn forget_baselines(&mut self) {
        self.histograms = Default::default();
        self.detectors.baselines().into_iter().for_each(|baselines| baselines.clear());
    }

    pub(super) fn update_watch(&mut self) {
        let mut watch = self.detectors.watch();
        // Until the datapath has a new rule, the attempts that it is meant for must still be held.
        if !self.ruleset.fresh.is_empty() {
            let ended = self.watch.attempts.iter().filter(|it| !watch.attempts.contains(it));
            watch.attempts.extend(ended.copied().collect::<Vec<_>>());
        }
        if !self.holds_attempts() {
            watch = Watch { attempts: Vec::new(), ..watch };
        }
        if watch != self.watch {
            self.datapath.watch(&watch);
            self.watch = watch;
        }
    }

    /// Returns whether its answer is yet to come.
    pub(super) fn observe_attempt(&mut self, case: &Case, packet: &Packet) -> bool {
        let (attribution, flow) = (case.attribution.as_ref(), packet.flow);
        let outcome = self.early_outcomes.pop(&flow).filter(|_| case.is_copy);
        // A socket that the answer has closed would have been found, had the packet been held.
        let is_too_late = |found: &&Attribution| {
            outcome.is_some() && found.sender == Sender::Unknown && found.blindness.is_none()
        };
        let sender =
            attribution.filter(|found| !is_too_late(found)).and_then(Attribution::looked_up);
        let frame = case.held.frame();
        self.vm.addresses.note(flow.src, false);
        for happening in [Some(Happening::Attempt), outcome].into_iter().flatten() {
            let cases =
                self.detectors.observe(&Observation { time: now(), flow, happening }, sender);
            if let Some(sender) = sender {
                self.evidence.note(&cases, (frame, frame.len()), packet, sender);
            }
        }
        outcome.is_none()
    }

    /// Samples are random, so those that a slow guest leaves no time for can be skipped.
    pub(super) fn inspect_samples(&mut self, sight: &mut Sight, deadline: Duration) {
        let samples: Vec<Sample> = self.datapath.samples.take().flatten().collect();
        self.lookups.note_held(samples.first().map(|sample| sample.observation.time));
        let mut found = Vec::new();
        while found.len() < samples.len() && (found.is_empty() || now() < deadline) {
            let query = |it: &Sample| {
                let known = self.datapath.flows.known(&it.packet, &self.datapath.control);
                let is_offloaded = it.packet.has_unfinished_checksum(&it.headers, it.frame_bytes);
                (it.packet.flow, senders::query(&it.packet, &known, is_offloaded))
            };
            let batch = samples[found.len()..].iter().take(if sight.is_remote() {
                SAMPLE_BATCH
            } else {
                1
            });
            let (flows, queries): (Vec<_>, Vec<_>) = batch.map(query).unzip();
            found.extend(self.lookups.find(&self.vm, sight, (&flows, &queries), None));
        }
        for (sample, attribution) in samples.iter().zip(&found) {
            self.weigh(sample, attribution, (found.len(), samples.len()));
        }
    }

    /// It is one of `inspected` samples, which stand for `taken`.
    fn weigh(
        &mut self,
        sample: &Sample,
        attribution: &Attribution,
        (inspected, taken): (usize, usize),
    ) {
        let Sample { mut observation, ref packet, ref headers, frame_bytes } = *sample;
        if let Happening::Sample { one_in } = &mut observation.happening {
            *one_in = (*one_in as usize * taken / inspected).try_into().unwrap_or(u32::MAX);
        }
        let known = self.datapath.flows.known(packet, &self.datapath.control);
        let is_covered = self.ruleset.ignores(&packet.flow)
            || self.ruleset.verdict(packet, &known, Some(attribution)) != Verdict::Pass;
        let sender = if is_covered { Some(&Sender::Kernel) } else { attribution.looked_up() };
        let cases = self.detectors.observe(&observation, sender);
        if let Some(sender) = sender {
            self.evidence.note(&cases, (headers, frame_bytes), packet, sender);
        }
    }

    pub(super) fn catch_up(&mut self, sight: &mut Sight) {
        // Read first: an answer that came before this moment is then among the observations.
        let time = now();
        let is_observing = self.is_observing();
        let sender = (!self.holds_attempts()).then_some(&Sender::Unknown);
        for observation in self.datapath.observations.take() {
            let Observation { flow, happening, .. } = observation;
            if matches!(happening, Happening::Volume { .. }) && self.ruleset.exempts(&flow) {
                continue;
            }
            self.detectors.observe(&observation, sender);
            let is_outcome = matches!(happening, Happening::Answered | Happening::Refused);
            if is_outcome || happening == Happening::Attempt {
                self.vm.addresses.note(flow.src, is_outcome);
            }
            if is_observing && is_outcome {
                self.early_outcomes.put(flow, happening);
                if self.early_outcomes.len() > MAX_EARLY_OUTCOMES {
                    self.early_outcomes.pop_lru();
                }
            }
        }
        let found = self.detectors.advance(time);
        if found.is_empty() {
            return;
        }
        let policy = Arc::clone(&self.ruleset.policy);
        let mut reporter = Reporter {
            evidence: &mut self.evidence,
            vm: &self.vm,
            policy: &policy,
            datapath: &self.datapath,
            candidates: &self.lookups.candidates,
            fresh: &mut self.ruleset.fresh,
            duty: self.ruleset.duty,
        };
        for finding in &found {
            reporter.act_on(finding, sight);
        }
        self.begin_update();
        self.update_watch();
        // Nothing else may come to wake the thread for the attempts that waited for this.
        self.waiting.append(&mut self.pending);
        std::mem::swap(&mut self.pending, &mut self.waiting);
        if found.iter().any(Finding::is_confirmed) {
            self.lookups.candidates.clear();
        }
    }

    pub fn baseline(&mut self, field: Field) -> Baseline {
        self.review();
        self.detectors.baselines().and_then(|all| all.get(&field).cloned()).unwrap_or_default()
    }
}
