//! Many packets a second to one address, in which it takes no part.
//!
//! The datapath counts them. The second phase sees a random sample, so neither grows with the rate.

use std::collections::VecDeque;
use std::time::Duration;

use lru::LruCache;
use xfilter_model::detection::{Action, Key, Kind, Settings, Threshold};
use xfilter_rules::{Culprit, Flow, Proto, Sender};

use crate::blame::{Conviction, largest, nameless, narrowest};
use crate::contacts::Contacts;
use crate::detector::Detector;
use crate::inquiries::Inquiries;
use crate::symptom::{common_target, is_to_group};
use crate::{Happening, Observation, Outcome, Registration, Symptom, Watch, Wording};

/// A rate is measured over at least this long, and starts anew after a longer gap than the next.
const MEASURE: Duration = Duration::from_secs(1);
const GAP: Duration = Duration::from_secs(3);
/// The peer takes part if there is a sign of it for this many packets.
const ODDS: u64 = 10;
/// An address that took part at a tenth of the threshold is taken to be down if it stops.
const REGULAR_FOR: Duration = Duration::from_secs(3600);
const SAMPLES_PER_SECOND: usize = 100;
const MIN_SAMPLES: usize = 20;
const MAX_SAMPLES: usize = 512;
const SAMPLE_FOR: Duration = Duration::from_secs(2);
const INQUIRY_LIMIT: Duration = Duration::from_secs(30);
/// What was found not to be a flood, and goes on, is left alone for this long.
const REST: Duration = Duration::from_secs(60);
const MAX_ADDRESSES: usize = 512;
const MAX_INQUIRIES: usize = 8;

const PACKETS_PER_SECOND: Key = Key {
    name: "flood.packets-per-second",
    kind: Kind::Threshold {
        default: Threshold { suspect: 20_000, confirm: 10_000 },
        suspect: 500..=100_000_000,
        confirm: 250..=100_000_000,
    },
};

pub static DETECTOR: Registration = Registration {
    name: "flood",
    action: Action::Block,
    keys: &[PACKETS_PER_SECOND],
    wording: Wording {
        attack: "A flood",
        deed: "sent",
        symptom: |symptom| match symptom.target.proto {
            Some(Proto::TCP) => format!("a flood of tcp SYNs to {}", symptom.hosts()),
            _ => format!("a flood of {} to {}", symptom.proto_name(), symptom.hosts()),
        },
        suspicion: "packets a second went out, and the peer took no part",
        confirmation: "packets a second went on",
    },
    needs: |_, _| {},
    new: |settings| {
        let threshold = settings.threshold(&PACKETS_PER_SECOND);
        Box::new(Flood { threshold, meters: LruCache::unbounded(), inquiries: Vec::new() })
    },
};

#[derive(Default)]
struct Meter {
    since: Duration,
    last: Duration,
    sent: u64,
    heard: u64,
    regular_until: Duration,
}

impl Meter {
    /// Now and then, the packets a second and whether the peer took part.
    fn add(&mut self, sent: u32, heard: u32, now: Duration) -> Option<(usize, bool)> {
        let is_fresh = self.last.is_zero() || now > self.last + GAP;
        (self.last, self.sent, self.heard) =
            (now, self.sent + u64::from(sent), self.heard + u64::from(heard));
        let span = now.saturating_sub(self.since);
        if span < MEASURE && !is_fresh {
            return None;
        }
        self.since = now;
        let (sent, heard) = (std::mem::take(&mut self.sent), std::mem::take(&mut self.heard));
        (!is_fresh).then(|| (per_second(sent, span), ODDS * heard >= sent))
    }
}

fn per_second(count: u64, span: Duration) -> usize {
    (u128::from(count) * 1000 / span.as_millis().max(1)).try_into().unwrap_or(usize::MAX)
}

struct Sample {
    time: Duration,
    flow: Flow,
    sender: Sender,
    one_in: u32,
}

struct Inquiry {
    symptom: Symptom,
    opened: Duration,
    rate: usize,
    /// When the flood was last seen to go on.
    last: Duration,
    samples: VecDeque<Sample>,
    /// The samples are all of those since then.
    sampled_since: Duration,
}

impl Inquiry {
    fn weigh(&self, threshold: Threshold, now: Duration) -> Option<Outcome> {
        let all: Vec<_> = self.samples.iter().map(|it| &it.sender).enumerate().collect();
        let (unknown, named) = (nameless(&all), largest(&all, Sender::uid));
        let excused = all.iter().filter(|(_, sender)| **sender == Sender::Kernel).count();
        let (culprit, needed) = match named.filter(|(_, own)| own.len() > unknown.len()) {
            Some((uid, own)) => (narrowest(uid, &own), threshold.confirm),
            // An unattributed rule hits others too, so it takes the first phase's rate.
            None => (Culprit::Unattributed, threshold.suspect),
        };
        let own: Vec<_> = self.samples.iter().filter(|it| culprit.includes(&it.sender)).collect();
        let packets = own.iter().map(|sample| u64::from(sample.one_in)).sum();
        let count = per_second(packets, now.saturating_sub(self.sampled_since));
        // Beside another sender's larger stream, the lower threshold says nothing of this one.
        let needed = if own.len() < excused { threshold.suspect } else { needed };
        if own.len() >= MIN_SAMPLES && count >= needed {
            let target = common_target(&own[0].flow, own.iter().map(|it| &it.flow));
            return Some(Conviction { culprit, count, needed }.of(target));
        }
        (2 * excused > all.len().max(MIN_SAMPLES))
            .then_some(Outcome::Cleared("the guest's kernel sends it, or a rule covers it"))
    }
}

struct Flood {
    threshold: Threshold,
    meters: LruCache<Symptom, Meter>,
    inquiries: Vec<Inquiry>,
}

impl Flood {
    fn measure(
        &mut self,
        symptom: Symptom,
        sent: u32,
        heard: u32,
        now: Duration,
        inquiries: &mut Inquiries,
    ) {
        if self.meters.len() > MAX_ADDRESSES {
            self.meters.pop_lru();
        }
        let meter = self.meters.get_or_insert_mut(symptom, Meter::default);
        let Some((rate, takes_part)) = meter.add(sent, heard, now) else { return };
        if takes_part && rate >= self.threshold.suspect / 10 {
            meter.regular_until = now + REGULAR_FOR;
        }
        let was_regular = now < meter.regular_until;
        let Threshold { suspect, confirm } = self.threshold;
        if let Some(inquiry) = self.inquiries.iter_mut().find(|it| it.symptom == symptom) {
            inquiry.rate = rate;
            let outcome = match () {
                () if takes_part => Some(Outcome::Cleared("the peer takes part")),
                () if rate < confirm => return,
                () if now < inquiry.opened + SAMPLE_FOR => None,
                () => inquiry.weigh(self.threshold, now),
            };
            inquiry.last = now;
            let (outcome, rests) = match outcome {
                None => return,
                Some(Outcome::Confirmed { .. }) if was_regular => {
                    (Outcome::Outage("the peer took part before, so it may be down"), true)
                }
                Some(outcome) => {
                    (outcome.clone(), !takes_part && matches!(outcome, Outcome::Cleared(_)))
                }
            };
            if rests {
                inquiries.rest(symptom, now + REST);
            }
            self.close(symptom, outcome, inquiries);
        } else if rate >= suspect
            && !takes_part
            && self.inquiries.len() < MAX_INQUIRIES
            && inquiries.may_open(&symptom, now)
        {
            let earlier = vec![now.saturating_sub(MEASURE)];
            inquiries.report(
                symptom,
                Outcome::Suspected { count: rate, needed: suspect, confirm, earlier },
            );
            let samples = VecDeque::new();
            self.inquiries.push(Inquiry {
                symptom,
                opened: now,
                rate,
                last: now,
                samples,
                sampled_since: now,
            });
        }
    }

    fn close(&mut self, symptom: Symptom, outcome: Outcome, inquiries: &mut Inquiries) {
        self.inquiries.retain(|inquiry| inquiry.symptom != symptom);
        // What has been counted up to here must not raise a new suspicion.
        if let Some(meter) = self.meters.peek_mut(&symptom) {
            meter.last = Duration::ZERO;
        }
        inquiries.report(symptom, outcome);
    }
}

impl Detector for Flood {
    fn configure(&mut self, settings: &Settings) {
        self.threshold = settings.threshold(&PACKETS_PER_SECOND);
    }

    fn observe(
        &mut self,
        observation: &Observation,
        sender: Option<&Sender>,
        inquiries: &mut Inquiries,
    ) {
        let Observation { time, flow, happening } = *observation;
        let symptom = || Symptom::at(flow.proto, Some(flow.dst), None);
        match (happening, sender) {
            (Happening::Volume { sent, heard }, _) if !is_to_group(&flow) => {
                self.measure(symptom(), sent, heard, time, inquiries);
            }
            (Happening::Sample { one_in }, Some(sender)) => {
                for inquiry in self.inquiries.iter_mut().filter(|it| it.symptom == symptom()) {
                    if inquiry.samples.is_empty() {
                        // The agent may have heard of the flood late.
                        inquiry.sampled_since = time;
                        inquiry.opened = inquiry.opened.max(time.saturating_sub(SAMPLE_FOR / 4));
                    } else if inquiry.samples.len() == MAX_SAMPLES {
                        inquiry.sampled_since = inquiry.samples[0].time;
                        inquiry.samples.pop_front();
                    }
                    inquiry.samples.push_back(Sample {
                        time,
                        flow,
                        sender: sender.clone(),
                        one_in,
                    });
                    inquiries.cited.push(inquiry.symptom);
                }
            }
            _ => {}
        }
    }

    fn advance(&mut self, now: Duration, _: &Contacts, inquiries: &mut Inquiries) {
        let is_over = |it: &&Inquiry| now >= (it.last + GAP).min(it.opened + INQUIRY_LIMIT);
        while let Some(symptom) = self.inquiries.iter().find(is_over).map(|it| it.symptom) {
            self.close(
                symptom,
                Outcome::Unconfirmed("no one sender went on at that rate"),
                inquiries,
            );
        }
    }

    fn remembered(&self) -> usize {
        self.meters.len()
    }

    fn watch(&self, inquiries: &Inquiries, watch: &mut Watch) {
        let rate: usize = self.inquiries.iter().map(|inquiry| inquiry.rate).sum();
        watch.floods.extend(inquiries.symptoms());
        watch.floods_one_in = rate.div_ceil(SAMPLES_PER_SECOND).try_into().unwrap_or(u32::MAX);
    }

    fn wants_sender(&self, _: &Flow, _: &Inquiries) -> bool {
        false
    }

    fn spend(&mut self, symptom: &Symptom, inquiries: &mut Inquiries) {
        if self.inquiries.iter().any(|inquiry| inquiry.symptom == *symptom) {
            self.close(*symptom, Outcome::Cleared("it was found to be another attack"), inquiries);
        }
    }
}
