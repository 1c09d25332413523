//! Many packets or bits a second to one network that takes no part, or very many requests to one host.
//!
//! The datapath counts them. The second phase sees a random sample, so neither grows with the rate.

mod inquiry;
mod meter;
mod terms;

use std::time::Duration;

use lru::LruCache;
use xfilter_model::detection::{Action, Settings, Threshold};
use xfilter_rules::{Flow, Proto, Sender, Target};

use self::inquiry::{Inquiry, Sample};
use self::meter::{GAP, MEASURE, Meter};
use self::terms::{MEGABITS, PACKETS, REQUESTS, Terms, Thresholds};
use crate::contacts::Contacts;
use crate::detector::Detector;
use crate::inquiries::Inquiries;
use crate::sessions::Sessions;
use crate::symptom::is_to_group;
use crate::{
    Happening, Manner, Observation, Outcome, Registration, Symptom, Traffic, Volume, Watch,
    Wording, network_of,
};

/// A network that took part at a tenth of the threshold is taken to be down if it stops.
const REGULAR_FOR: Duration = Duration::from_secs(3600);
/// A speed test agrees on its datagrams over a connection, which speaks for them so long.
const AGREED_FOR: Duration = Duration::from_secs(60);
const SAMPLES_PER_SECOND: usize = 100;
const INQUIRY_LIMIT: Duration = Duration::from_secs(30);
/// What was found not to be a flood, and goes on, is left alone for this long.
const REST: Duration = Duration::from_secs(60);
const MAX_METERS: usize = 512;
const MAX_INQUIRIES: usize = 8;
const ANOTHER_ATTACK: Outcome = Outcome::Cleared("it was found to be another attack");

pub static DETECTOR: Registration = Registration {
    name: "flood",
    action: Action::Block,
    keys: &[PACKETS, MEGABITS, REQUESTS],
    wording: Wording {
        attack: "A flood",
        deed: "sent",
        symptom: |symptom| {
            let kind = match (symptom.manner, symptom.target.proto) {
                (Manner::Requests, Some(Proto::TCP)) => " connections",
                (Manner::Requests, _) => " requests",
                (Manner::Flood(Traffic::Unasked), Some(Proto::TCP)) => " SYNs",
                (Manner::Flood(Traffic::Replies), _) => " replies",
                (_, Some(Proto::TCP)) => " ACKs or resets",
                _ => "",
            };
            let name = symptom.proto_name();
            let article = if name.parse::<u8>().is_ok() { "protocol " } else { "" };
            format!("a flood of {article}{name}{kind} to {}", symptom.hosts())
        },
        suspicion: "packets a second went out",
        confirmation: "packets a second went on",
    },
    needs: |_, _| {},
    new: |settings| {
        Box::new(Flood {
            thresholds: Thresholds::of(settings),
            meters: LruCache::unbounded(),
            sessions: Sessions::new(),
            inquiries: Vec::new(),
        })
    },
};

/// The packets that count in one volume.
type Stream = (Target, Traffic);

fn stream_of(flow: &Flow, traffic: Traffic) -> Stream {
    (Target { ip: Some(network_of(flow.dst)), port: None, proto: Some(flow.proto) }, traffic)
}

impl Inquiry {
    fn stream(&self) -> Stream {
        (self.symptom.target, self.traffic)
    }
}

struct Flood {
    thresholds: Thresholds,
    meters: LruCache<Stream, Meter>,
    sessions: Sessions,
    /// At most one for each stream.
    inquiries: Vec<Inquiry>,
}

impl Flood {
    fn is_agreed(&self, flow: &Flow, now: Duration) -> bool {
        let mut with_peer = self.sessions.open().filter(|(its, _)| its.dst == flow.dst);
        flow.proto.is_udp()
            && with_peer.any(|(_, began)| (began + MEASURE..began + AGREED_FOR).contains(&now))
    }

    fn measure(&mut self, flow: &Flow, volume: &Volume, now: Duration, inquiries: &mut Inquiries) {
        let stream @ (target, traffic) = stream_of(flow, volume.traffic);
        if self.meters.len() > MAX_METERS {
            self.meters.pop_lru();
        }
        let meter = self.meters.get_or_insert_mut(stream, Meter::default);
        let Some(reading) = meter.add(volume, now) else { return };
        if reading.takes_part && reading.packets >= self.thresholds.packets.suspect / 10 {
            meter.regular_until = now + REGULAR_FOR;
        }
        let was_regular = now < meter.regular_until;
        let is_one_sided =
            !(reading.takes_part || (traffic == Traffic::Running && self.is_agreed(flow, now)));
        let flood = is_one_sided.then(|| self.thresholds.for_flood(flow, traffic, &reading));
        let requests = self.thresholds.for_requests(flow).filter(|_| traffic == Traffic::Unasked);
        let manners = [
            (Manner::Flood(traffic), flood, reading.packets),
            (Manner::Requests, requests, reading.answered),
        ];
        let mut reached = manners.into_iter().filter_map(|(manner, terms, rate)| {
            let threshold = terms?.threshold;
            (rate >= threshold.suspect).then_some((
                Symptom::from(target).in_manner(manner),
                threshold,
                rate,
            ))
        });
        let worst = reached.find(|(symptom, ..)| {
            inquiries.may_open(symptom, now)
                || self.inquiries.iter().any(|it| it.symptom == *symptom)
        });

        if let Some(inquiry) = self.inquiries.iter_mut().find(|it| it.stream() == stream) {
            let (symptom, is_requests) =
                (inquiry.symptom, inquiry.symptom.manner == Manner::Requests);
            inquiry.rate = reading.packets;
            if !is_requests || worst.is_none_or(|(worst, ..)| worst == symptom) {
                let (_, terms, rate) = manners[usize::from(is_requests)];
                return self.go_on(
                    symptom,
                    terms.map(|terms| (terms, rate)),
                    was_regular && !is_requests,
                    now,
                    inquiries,
                );
            }
            self.inquiries.retain(|it| it.symptom != symptom);
            inquiries.report(symptom, ANOTHER_ATTACK);
        }
        if let Some((symptom, Threshold { suspect: needed, confirm }, count)) = worst
            && self.inquiries.len() < MAX_INQUIRIES
        {
            let earlier = vec![now.saturating_sub(MEASURE)];
            inquiries.report(symptom, Outcome::Suspected { count, needed, confirm, earlier });
            self.inquiries.push(Inquiry::new(symptom, traffic, reading.packets, now));
        }
    }

    /// `measured` has the rate, and is `None` if the peer takes part.
    fn go_on(
        &mut self,
        symptom: Symptom,
        measured: Option<(Terms, usize)>,
        was_regular: bool,
        now: Duration,
        inquiries: &mut Inquiries,
    ) {
        let Some((terms, rate)) = measured else {
            return self.close(symptom, Outcome::Cleared("the peer takes part"), inquiries);
        };
        let inquiry = self.inquiries.iter_mut().find(|it| it.symptom == symptom);
        let Some(inquiry) = inquiry.filter(|_| rate >= terms.threshold.confirm) else { return };
        inquiry.last = now;
        let outcome = match inquiry.weigh(terms, now) {
            None => return,
            Some(Outcome::Confirmed { .. }) if was_regular => {
                Outcome::Outage("the peer took part before, so it may be down")
            }
            Some(outcome) => outcome,
        };
        if !matches!(outcome, Outcome::Confirmed { .. }) {
            inquiries.rest(symptom, now + REST);
        }
        self.close(symptom, outcome, inquiries);
    }

    fn close(&mut self, symptom: Symptom, outcome: Outcome, inquiries: &mut Inquiries) {
        for inquiry in self.inquiries.extract_if(.., |inquiry| inquiry.symptom == symptom) {
            self.meters.peek_mut(&inquiry.stream()).into_iter().for_each(Meter::start_over);
        }
        inquiries.report(symptom, outcome);
    }
}

impl Detector for Flood {
    fn configure(&mut self, settings: &Settings) {
        self.thresholds = Thresholds::of(settings);
    }

    fn observe(
        &mut self,
        observation: &Observation,
        sender: Option<&Sender>,
        _: &Contacts,
        inquiries: &mut Inquiries,
    ) {
        let Observation { time, flow, happening } = *observation;
        self.sessions.observe(observation);
        match (happening, sender) {
            (Happening::Volume(volume), _) if !is_to_group(&flow) => {
                self.measure(&flow, &volume, time, inquiries);
            }
            (Happening::Sample { one_in, traffic }, Some(sender)) => {
                let stream = stream_of(&flow, traffic);
                for inquiry in self.inquiries.iter_mut().filter(|it| it.stream() == stream) {
                    inquiry.add(Sample { time, flow, sender: sender.clone(), one_in });
                    inquiries.cited.push(inquiry.symptom);
                }
            }
            _ => {}
        }
    }

    fn advance(&mut self, now: Duration, _: &Contacts, inquiries: &mut Inquiries) {
        let is_over = |it: &&Inquiry| now >= (it.last + GAP).min(it.opened + INQUIRY_LIMIT);
        while let Some(symptom) = self.inquiries.iter().find(is_over).map(|it| it.symptom) {
            let outcome = match symptom.manner {
                Manner::Requests => Outcome::Cleared("it was only a burst"),
                _ => Outcome::Unconfirmed("no one sender went on at that rate"),
            };
            self.close(symptom, outcome, inquiries);
        }
    }

    fn remembered(&self) -> usize {
        self.meters.len() + self.sessions.len()
    }

    fn watch(&self, _: &Inquiries, watch: &mut Watch) {
        let rate: usize = self.inquiries.iter().map(|inquiry| inquiry.rate).sum();
        watch.floods.extend(self.inquiries.iter().map(Inquiry::stream));
        watch.floods_one_in = rate.div_ceil(SAMPLES_PER_SECOND).try_into().unwrap_or(u32::MAX);
    }

    fn wants_sender(&self, _: &Flow, _: &Inquiries) -> bool {
        false
    }

    fn spend(&mut self, target: &Target, inquiries: &mut Inquiries) {
        let is_moot =
            |it: &&Inquiry| it.traffic == Traffic::Unasked && target.overlaps(&it.symptom.target);
        while let Some(symptom) = self.inquiries.iter().find(is_moot).map(|it| it.symptom) {
            self.close(symptom, ANOTHER_ATTACK, inquiries);
        }
    }
}
