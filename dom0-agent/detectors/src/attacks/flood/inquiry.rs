//! The second phase: a random sample of one volume's packets, with their senders.

use std::collections::VecDeque;
use std::time::Duration;

use itertools::Itertools;
use xfilter_rules::{Culprit, Flow, Proto, Sender, Target};

use super::meter::per_second;
use super::terms::Terms;
use crate::blame::{Conviction, largest, nameless, narrowest};
use crate::remedy::victims_among;
use crate::symptom::common_target;
use crate::{Gravity, Manner, Outcome, Remedy, Symptom, Traffic};

const MIN_SAMPLES: usize = 20;
const MAX_SAMPLES: usize = 512;
const SAMPLE_FOR: Duration = Duration::from_secs(2);
/// Honest programs make bursts of requests.
const SAMPLE_REQUESTS_FOR: Duration = Duration::from_secs(5);

pub(super) struct Sample {
    pub time: Duration,
    pub flow: Flow,
    pub sender: Sender,
    pub one_in: u32,
}

pub(super) struct Inquiry {
    pub symptom: Symptom,
    pub traffic: Traffic,
    pub opened: Duration,
    /// In packets a second.
    pub rate: usize,
    /// When the flood was last seen to go on.
    pub last: Duration,
    samples: VecDeque<Sample>,
    /// The samples are all of those since then.
    sampled_since: Duration,
}

impl Inquiry {
    pub fn new(symptom: Symptom, traffic: Traffic, rate: usize, now: Duration) -> Self {
        let samples = VecDeque::new();
        Self { symptom, traffic, opened: now, rate, last: now, samples, sampled_since: now }
    }

    pub fn add(&mut self, sample: Sample) {
        if self.samples.is_empty() {
            // The agent may have heard of the flood late.
            self.sampled_since = sample.time;
            self.opened = self.opened.max(sample.time.saturating_sub(SAMPLE_FOR / 4));
        } else if self.samples.len() == MAX_SAMPLES {
            self.sampled_since = self.samples[0].time;
            self.samples.pop_front();
        }
        self.samples.push_back(sample);
    }

    pub fn weigh(&self, terms: Terms, now: Duration) -> Option<Outcome> {
        let is_requests = self.symptom.manner == Manner::Requests;
        if now < self.opened + if is_requests { SAMPLE_REQUESTS_FOR } else { SAMPLE_FOR } {
            return None;
        }
        let all: Vec<_> = self.samples.iter().map(|it| &it.sender).enumerate().collect();
        let (unknown, named) = (nameless(&all), largest(&all, Sender::uid));
        let excused = all.iter().filter(|(_, sender)| **sender == Sender::Kernel).count();
        let (culprit, needed) = match named.filter(|(_, own)| own.len() > unknown.len()) {
            Some((uid, own)) => (narrowest(uid, &own), terms.threshold.confirm),
            // An unattributed rule hits others too, so it takes the first phase's rate.
            None => (Culprit::Unattributed, terms.threshold.suspect),
        };
        let mut own: Vec<_> =
            self.samples.iter().filter(|it| culprit.includes(&it.sender)).collect();
        let by_host = own.iter().map(|it| it.flow.dst).counts();
        let busiest = by_host.into_iter().max_by_key(|(host, count)| (*count, *host));
        let host = busiest.filter(|(_, count)| is_requests || 10 * count >= 9 * own.len());
        own.retain(|it| host.is_none_or(|(host, _)| it.flow.dst == host));

        let packets = own.iter().map(|sample| u64::from(sample.one_in)).sum();
        let count = per_second(packets, now.saturating_sub(self.sampled_since));
        // Beside another sender's larger stream, the lower threshold says nothing of this one.
        let is_minor = own.len() < excused || (is_requests && 2 * own.len() < all.len());
        let needed = if is_minor { terms.threshold.suspect } else { needed };
        if own.len() < MIN_SAMPLES || count < needed {
            return match () {
                () if all.len() < MIN_SAMPLES => None,
                () if 2 * excused > all.len() => Some(Outcome::Cleared(
                    "the guest's kernel or a connection sends it, or a rule covers it",
                )),
                () => is_requests
                    .then_some(Outcome::Cleared("no one sender asks one host that often")),
            };
        }
        let flows = || own.iter().map(|it| &it.flow);
        let ip = host.map(|(host, _)| host.into()).or(self.symptom.target.ip);
        let target = Target { ip, ..common_target(&own[0].flow, flows()) };
        // Without its sender, it may be a real connection whose other half takes another way.
        let may_be_connection = culprit == Culprit::Unattributed
            && target.proto == Some(Proto::TCP)
            && self.traffic != Traffic::Unasked;
        let is_certain = terms.certain_at.is_some_and(|least| count >= least) && !may_be_connection;
        let gravity = if is_certain { Gravity::Certain } else { Gravity::Doubtful };
        let remedy = Remedy { gravity, rate: terms.limit, victims: Some(victims_among(flows())) };
        Some(Conviction { culprit, count, needed }.of(target, remedy))
    }
}
