//! The two-phase port-scan detector.

use std::time::Duration;

use lru::LruCache;
use xfilter_rules::{Culprit, Flow, Sender};

use crate::inquiry::{Inquiry, PATIENCE};
use crate::tally::Tally;
use crate::{Aim, Happening, Observation, Symptom};

/// Symptoms beyond these wait for a place.
pub const MAX_INQUIRIES: usize = 8;
/// These two bound the detector's memory. The symptoms tried least lately are forgotten first.
const MAX_SYMPTOMS: usize = 2048;
const MAX_DESTINATIONS: usize = 4096;
/// An inquiry is given up after this long without a new attempt, and after the second in any case.
const QUIET_LIMIT: Duration = Duration::from_secs(15);
const INQUIRY_LIMIT: Duration = Duration::from_secs(120);

/// Counts of different destinations.
#[derive(Clone, Copy, Debug)]
pub struct Threshold {
    /// Failed or still unanswered within a minute, by the whole guest.
    pub suspect: usize,
    /// Failed since then, by one sender.
    pub confirm: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Thresholds {
    pub ports_on_a_host: Threshold,
    pub hosts_on_a_port: Threshold,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self {
            ports_on_a_host: Threshold { suspect: 20, confirm: 10 },
            hosts_on_a_port: Threshold { suspect: 100, confirm: 30 },
        }
    }
}

impl Thresholds {
    fn of(&self, symptom: &Symptom) -> Threshold {
        match symptom.aim {
            Aim::Host(_) => self.ports_on_a_host,
            Aim::Port(_) => self.hosts_on_a_port,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The inspection phase begins.
    Suspected {
        silent: usize,
    },
    Confirmed {
        culprit: Culprit,
        failed: usize,
    },
    /// The answers were only slow.
    Cleared,
    /// The attempts did fail, but no one sender went on with them.
    Unconfirmed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub symptom: Symptom,
    pub outcome: Outcome,
}

pub struct PortScan {
    thresholds: Thresholds,
    tallies: LruCache<Symptom, Tally>,
    destinations: usize,
    inquiries: Vec<(Symptom, Inquiry)>,
    findings: Vec<Finding>,
}

impl PortScan {
    pub fn new(thresholds: Thresholds) -> Self {
        Self {
            thresholds,
            tallies: LruCache::unbounded(),
            destinations: 0,
            inquiries: Vec::new(),
            findings: Vec::new(),
        }
    }

    /// The symptoms under inquiry.
    pub fn symptoms(&self) -> Vec<Symptom> {
        self.inquiries.iter().map(|(symptom, _)| *symptom).collect()
    }

    /// How many destinations are remembered, over all symptoms.
    pub fn remembered(&self) -> usize {
        self.destinations
    }

    /// The inquiries in which an attempt would be evidence. One to a destination that answers is none.
    fn concerned(&self, flow: &Flow) -> impl Iterator<Item = (usize, Aim)> {
        Symptom::of(flow).filter_map(|(symptom, destination)| {
            let index = self.inquiries.iter().position(|(open, _)| *open == symptom)?;
            let answers =
                self.tallies.peek(&symptom).is_some_and(|tally| tally.has_answered(&destination));
            (!answers).then_some((index, destination))
        })
    }

    pub fn wants_sender(&self, flow: &Flow) -> bool {
        self.concerned(flow).next().is_some()
    }

    /// Whether an attempt should be kept back until earlier ones are settled. Waiting, at most a
    /// second at a time, is what tells a slow peer from a silent one without letting a scan run on.
    pub fn should_wait(&self, flow: &Flow) -> bool {
        self.concerned(flow).any(|(index, _)| self.inquiries[index].1.is_saturated())
    }

    /// When [`Self::advance`] next has something to do.
    pub fn next_timeout(&self) -> Option<Duration> {
        self.inquiries.iter().filter_map(|(_, inquiry)| inquiry.next_timeout()).min()
    }

    /// Takes an observation, with its sender if that was looked up.
    pub fn observe(
        &mut self,
        &Observation { time, ref flow, happening }: &Observation,
        sender: Option<&Sender>,
    ) {
        if let (Happening::Attempt, Some(sender)) = (happening, sender) {
            for (index, destination) in self.concerned(flow).collect::<Vec<_>>() {
                self.inquiries[index].1.attempt(*flow, destination, sender, time);
            }
        }
        for (symptom, destination) in Symptom::of(flow) {
            if happening == Happening::Attempt {
                self.count(symptom, destination, time);
                continue;
            }
            if let (Happening::Answered, Some(tally)) = (happening, self.tallies.peek_mut(&symptom))
            {
                tally.answer(&destination);
            }
            if let Some((_, inquiry)) = self.inquiries.iter_mut().find(|(open, _)| *open == symptom)
            {
                inquiry.settle(flow, destination, happening);
            }
        }
    }

    fn count(&mut self, symptom: Symptom, destination: Aim, now: Duration) {
        let threshold = self.thresholds.of(&symptom);
        let tally = self.tallies.get_or_insert_mut(symptom, Tally::new);
        self.destinations -= tally.len();
        tally.attempt(destination, now, 4 * threshold.suspect);
        self.destinations += tally.len();

        let silent = tally.silent();
        let is_new = self.inquiries.iter().all(|(open, _)| *open != symptom);
        if silent >= threshold.suspect
            && tally.is_mostly_silent()
            && is_new
            && self.inquiries.len() < MAX_INQUIRIES
        {
            self.inquiries.push((symptom, Inquiry::new(threshold, now)));
            self.findings.push(Finding { symptom, outcome: Outcome::Suspected { silent } });
        }
        while self.tallies.len() > MAX_SYMPTOMS || self.destinations > MAX_DESTINATIONS {
            self.destinations -= self.tallies.pop_lru().map_or(0, |(_, tally)| tally.len());
        }
    }

    /// Lets time pass, and returns what has been found since the last call.
    pub fn advance(&mut self, now: Duration) -> Vec<Finding> {
        self.inquiries.retain_mut(|(symptom, inquiry)| {
            let suspect = self.thresholds.of(symptom).suspect;
            // Half the threshold, so that a symptom does not come and go with every packet.
            let has_faded = self
                .tallies
                .peek(symptom)
                .is_some_and(|tally| 2 * tally.silent() < suspect.max(tally.len()));
            let outcome = if let Some((culprit, failed)) = inquiry.conclude(now) {
                Outcome::Confirmed { culprit, failed }
            } else if has_faded {
                Outcome::Cleared
            } else if now
                >= (inquiry.last_attempt + PATIENCE + QUIET_LIMIT)
                    .min(inquiry.opened + INQUIRY_LIMIT)
            {
                Outcome::Unconfirmed
            } else {
                return true;
            };
            // Spent evidence must not count against the next sender.
            if outcome != Outcome::Cleared {
                self.destinations -= self.tallies.pop(symptom).map_or(0, |tally| tally.len());
            }
            self.findings.push(Finding { symptom: *symptom, outcome });
            false
        });
        std::mem::take(&mut self.findings)
    }
}
