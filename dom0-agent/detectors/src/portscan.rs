//! The two-phase port-scan detector.

use std::time::Duration;

use lru::LruCache;
use xfilter_rules::{Culprit, Flow, Sender};

use crate::inquiry::{Inquiry, PATIENCE};
use crate::symptom::destination;
use crate::tally::Tally;
use crate::{Aim, Happening, Observation, Symptom};

/// A further symptom takes the place of one that has gone quiet.
pub const MAX_INQUIRIES: usize = 8;
/// These two bound the detector's memory. The symptoms tried least lately are forgotten first.
const MAX_SYMPTOMS: usize = 2048;
const MAX_DESTINATIONS: usize = 6144;
/// An inquiry is given up after this long without a new attempt, and after the second in any case.
const QUIET_LIMIT: Duration = Duration::from_secs(15);
const INQUIRY_LIMIT: Duration = Duration::from_secs(120);
const GIVES_WAY_AFTER: Duration = Duration::from_millis(100);

/// Counts of different destinations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Threshold {
    /// Failed or still unanswered within a minute, by the whole guest.
    pub suspect: usize,
    /// Failed since then, by one sender.
    pub confirm: usize,
    /// For each destination that answers, this many must not. A busy client has failures too.
    pub odds: usize,
}

impl Threshold {
    pub(crate) fn remembered(&self) -> usize {
        (4 * self.suspect).min(self.suspect + 500)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Thresholds {
    pub ports_on_a_host: Threshold,
    pub hosts_on_a_port: Threshold,
    pub anywhere: Threshold,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self {
            ports_on_a_host: Threshold { suspect: 20, confirm: 10, odds: 2 },
            hosts_on_a_port: Threshold { suspect: 100, confirm: 30, odds: 2 },
            // Peer-to-peer clients fail on most of their peers, but not on nine in ten.
            anywhere: Threshold { suspect: 500, confirm: 100, odds: 9 },
        }
    }
}

impl Thresholds {
    pub fn of(&self, symptom: &Symptom) -> Threshold {
        match symptom.aim {
            Aim::Host(_) => self.ports_on_a_host,
            Aim::Port(_) => self.hosts_on_a_port,
            Aim::Anywhere => self.anywhere,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The inspection phase begins.
    Suspected {
        silent: usize,
        needed: usize,
    },
    Confirmed {
        culprit: Culprit,
        failed: usize,
        needed: usize,
    },
    /// The answers were only slow.
    Cleared,
    /// The attempts did fail, but no one sender went on with them, or the network seems to be down.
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

    /// Inquiries under way keep theirs.
    pub fn set_thresholds(&mut self, thresholds: Thresholds) {
        self.thresholds = thresholds;
    }

    /// The symptoms under inquiry.
    pub fn symptoms(&self) -> Vec<Symptom> {
        self.inquiries.iter().map(|(symptom, _)| *symptom).collect()
    }

    /// When each of a symptom's destinations that has not answered was last tried.
    pub fn silent_attempts(&self, symptom: &Symptom) -> impl Iterator<Item = Duration> {
        self.tallies.peek(symptom).into_iter().flat_map(Tally::silent_attempts)
    }

    /// How many destinations are remembered, over all symptoms.
    pub fn remembered(&self) -> usize {
        self.destinations
    }

    /// The inquiries in which an attempt would be evidence. One to a destination that answers is none.
    fn concerned(&self, flow: &Flow) -> impl Iterator<Item = usize> {
        Symptom::of(flow).filter_map(|symptom| {
            let index = self.inquiries.iter().position(|(open, _)| *open == symptom)?;
            let answers = self
                .tallies
                .peek(&symptom)
                .is_some_and(|tally| tally.has_answered(&destination(flow)));
            (!answers).then_some(index)
        })
    }

    pub fn wants_sender(&self, flow: &Flow) -> bool {
        self.concerned(flow).next().is_some()
    }

    /// Whether an attempt should be kept back until earlier ones are settled. Waiting, at most a
    /// second at a time, is what tells a slow peer from a silent one without letting a scan run on.
    pub fn should_wait(&self, flow: &Flow, sender: Option<&Sender>) -> bool {
        self.concerned(flow).any(|index| self.inquiries[index].1.is_saturated_for(sender))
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
            for index in self.concerned(flow).collect::<Vec<_>>() {
                self.inquiries[index].1.attempt(*flow, sender, time);
            }
        }
        for symptom in Symptom::of(flow) {
            if happening == Happening::Attempt {
                self.count(symptom, flow, time);
                continue;
            }
            if let (Happening::Answered, Some(tally)) = (happening, self.tallies.peek_mut(&symptom))
            {
                tally.answer(&destination(flow));
            }
            if let Some((_, inquiry)) = self.inquiries.iter_mut().find(|(open, _)| *open == symptom)
            {
                inquiry.settle(flow, happening);
            }
        }
    }

    fn count(&mut self, symptom: Symptom, flow: &Flow, now: Duration) {
        let threshold = self.thresholds.of(&symptom);
        let tally = self.tallies.get_or_insert_mut(symptom, Tally::new);
        self.destinations -= tally.len();
        tally.attempt(destination(flow), now, threshold.remembered());
        self.destinations += tally.len();

        let (silent, needed) =
            (tally.silent(), threshold.suspect.max(threshold.odds * tally.answered()));
        if silent >= needed
            && self.inquiries.iter().all(|(open, _)| *open != symptom)
            && self.make_room(now)
        {
            self.inquiries.push((symptom, Inquiry::new(threshold, now)));
            self.findings.push(Finding { symptom, outcome: Outcome::Suspected { silent, needed } });
        }
        while self.tallies.len() > MAX_SYMPTOMS || self.destinations > MAX_DESTINATIONS {
            self.destinations -= self.tallies.pop_lru().map_or(0, |(_, tally)| tally.len());
        }
    }

    /// Inquiries with nothing pending give way, so that decoys cannot keep a real scan from being seen.
    fn make_room(&mut self, now: Duration) -> bool {
        if self.inquiries.len() < MAX_INQUIRIES {
            return true;
        }
        let settled = self
            .inquiries
            .iter()
            .enumerate()
            .filter(|(_, (_, inquiry))| inquiry.next_timeout().is_none());
        let quietest = settled.min_by_key(|(_, (_, inquiry))| inquiry.last_attempt);
        let Some((index, _)) =
            quietest.filter(|(_, (_, inquiry))| now >= inquiry.last_attempt + GIVES_WAY_AFTER)
        else {
            return false;
        };
        self.close(index, Outcome::Unconfirmed);
        true
    }

    /// Lets time pass, and returns what has been found since the last call.
    pub fn advance(&mut self, now: Duration) -> Vec<Finding> {
        for index in (0..self.inquiries.len()).rev() {
            if let Some(outcome) = self.outcome(index, now) {
                self.close(index, outcome);
            }
        }
        std::mem::take(&mut self.findings)
    }

    fn outcome(&mut self, index: usize, now: Duration) -> Option<Outcome> {
        let (symptom, inquiry) = &mut self.inquiries[index];
        let tally = self.tallies.peek(symptom);
        if let Some((culprit, failed, needed)) = inquiry.conclude(now) {
            // A mail server or proxy goes on trying host after host when its uplink fails.
            let is_outage = !matches!(symptom.aim, Aim::Host(_))
                && !inquiry.has_heard
                && tally.is_some_and(|tally| tally.was_regular);
            return Some(if is_outage {
                Outcome::Unconfirmed
            } else {
                Outcome::Confirmed { culprit, failed, needed }
            });
        }
        // Half the threshold, so that a symptom does not come and go with every packet.
        if tally.is_some_and(|tally| {
            2 * tally.silent() < self.thresholds.of(symptom).suspect.max(tally.len())
        }) {
            return Some(Outcome::Cleared);
        }
        let deadline =
            (inquiry.last_attempt + PATIENCE + QUIET_LIMIT).min(inquiry.opened + INQUIRY_LIMIT);
        (now >= deadline).then_some(Outcome::Unconfirmed)
    }

    fn close(&mut self, index: usize, outcome: Outcome) {
        let (symptom, _) = self.inquiries.remove(index);
        // Spent evidence must not count against the next sender.
        let spent = match outcome {
            Outcome::Confirmed { .. } => vec![symptom, Symptom { aim: Aim::Anywhere, ..symptom }],
            Outcome::Unconfirmed => vec![symptom],
            _ => Vec::new(),
        };
        for symptom in spent {
            self.destinations -= self.tallies.peek_mut(&symptom).map_or(0, Tally::forget_silent);
        }
        self.findings.push(Finding { symptom, outcome });
    }
}
