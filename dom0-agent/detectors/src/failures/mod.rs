//! Both phases, for attacks that consist of many destinations which do not answer.

mod inquiry;

use std::time::Duration;

use xfilter_model::detection::Settings;
use xfilter_rules::{Flow, Sender, Target};

pub use self::inquiry::PATIENCE;
use self::inquiry::{Inquiry, Terms};
use crate::contacts::Contacts;
use crate::detector::Detector;
use crate::inquiries::Inquiries;
use crate::symptom::{destination, is_to_group};
use crate::tally::{Bar, Tallies};
use crate::{Happening, Observation, Outcome, Remedy, Symptom};

const GIVES_WAY_AFTER: Duration = Duration::from_millis(100);
const NOBODY_WENT_ON: &str = "no one sender went on";
const ALL_SUCCEED: &str = "every sender that fails succeeds too often for a scan";
const FEW_PRIVATE: &str = "few new private hosts fail";
const NETWORK_IS_DOWN: &str =
    "what used to answer is silent and nothing else gets through, so the network may be down";

/// By the part of the destinations that stays the same. `None` is not looked for.
#[derive(Default)]
pub(crate) struct Bars {
    pub one_host: Option<Bar>,
    pub one_port: Option<Bar>,
    pub anywhere: Option<Bar>,
}

pub(crate) struct Method {
    pub counts: fn(&Flow) -> bool,
    pub bars: fn(&Settings) -> Bars,
    /// Whether half of the suspicion must be older than a fifteenth of its window, and only new
    /// destinations confirm it. Then nothing is gained by making attempts wait.
    pub is_slow: bool,
    pub max_destinations: usize,
    /// A further symptom takes the place of one that has gone quiet.
    pub max_inquiries: usize,
}

pub(crate) struct Failures {
    method: &'static Method,
    bars: Bars,
    tallies: Tallies,
    inquiries: Vec<(Symptom, Inquiry)>,
}

impl Failures {
    pub fn boxed(method: &'static Method, settings: &Settings) -> Box<dyn Detector> {
        let (bars, tallies) = ((method.bars)(settings), Tallies::new(method.max_destinations));
        Box::new(Self { method, bars, tallies, inquiries: Vec::new() })
    }

    /// The symptoms that a flow could be part of.
    fn symptoms_of(&self, flow: &Flow) -> impl Iterator<Item = (Symptom, Bar)> + use<> {
        let counts = (self.method.counts)(flow) && !is_to_group(flow);
        let shapes = [
            (Some(flow.dst), None, self.bars.one_host),
            (None, Some(flow.dst_port), self.bars.one_port),
            (None, None, self.bars.anywhere),
        ];
        let proto = flow.proto;
        let shapes = shapes.into_iter().filter(move |_| counts);
        shapes.filter_map(move |(ip, port, bar)| Some((Symptom::at(proto, ip, port), bar?)))
    }

    /// The inquiries in which an attempt would be evidence. One to a destination that answers is none.
    fn concerned(&self, flow: &Flow) -> impl Iterator<Item = usize> {
        self.symptoms_of(flow).filter_map(|(symptom, _)| {
            let index = self.inquiries.iter().position(|(open, _)| *open == symptom)?;
            match self.tallies.get(&symptom).and_then(|it| it.is_innocent(&destination(flow))) {
                None => Some(index),
                Some(answers) => {
                    let takes_retries =
                        !self.method.is_slow && !self.inquiries[index].1.terms.is_masked;
                    (!answers && takes_retries).then_some(index)
                }
            }
        })
    }

    fn attempt(
        &mut self,
        flow: &Flow,
        sender: Option<&Sender>,
        now: Duration,
        inquiries: &mut Inquiries,
    ) {
        if let Some(sender) = sender {
            for index in self.concerned(flow).collect::<Vec<_>>() {
                let (symptom, inquiry) = &mut self.inquiries[index];
                // The kernel repeats a SYN after a second, just as a scanner gives up on it. Those from before
                // the inquiry would accuse its whole user, a moment before its new ones name it.
                let is_stale_retry = matches!(sender, Sender::User { .. })
                    && now < inquiry.opened + 2 * PATIENCE
                    && self
                        .tallies
                        .get(symptom)
                        .is_some_and(|it| it.is_innocent(&destination(flow)).is_some());
                if !is_stale_retry {
                    inquiry.attempt(*flow, sender, now);
                    inquiries.cited.push(*symptom);
                }
            }
        }
        for (symptom, bar) in self.symptoms_of(flow) {
            let tally = self.tallies.count(symptom, destination(flow), &bar, now);
            let is_old = |time: Duration| now.saturating_sub(time) > bar.window / 15;
            let is_masked = !tally.reaches(&bar);
            if (!is_masked || tally.could_hide(&bar, PATIENCE, now))
                && inquiries.may_open(&symptom, now)
                && (!self.method.is_slow
                    || tally.times().nth(bar.threshold.suspect / 2).is_some_and(is_old))
                && self.make_room(now, inquiries)
                && let Some(tally) = self.tallies.get(&symptom)
            {
                let Target { ip, port, .. } = symptom.target;
                let (is_sweep, is_slow) = (ip.is_none(), self.method.is_slow);
                let is_strict = is_slow || (is_sweep && flow.proto.has_ports());
                let admits_doubt = port.is_some() && !is_slow;
                let terms = Terms { bar, is_sweep, is_strict, admits_doubt, is_masked };
                self.inquiries.push((symptom, Inquiry::new(terms, now)));
                inquiries.report(symptom, tally.suspicion(&bar));
            }
        }
    }

    /// Inquiries with nothing pending give way, so that decoys cannot keep a real scan from being seen.
    fn make_room(&mut self, now: Duration, inquiries: &mut Inquiries) -> bool {
        if self.inquiries.len() < self.method.max_inquiries {
            return true;
        }
        let settled = self
            .inquiries
            .iter()
            .enumerate()
            .filter(|(_, (_, inquiry))| inquiry.next_timeout().is_none());
        let quietest = settled.min_by_key(|(_, (_, inquiry))| inquiry.last_attempt);
        let patience =
            |it: &Inquiry| if self.method.is_slow { quiet_limit(it) } else { GIVES_WAY_AFTER };
        let Some((index, _)) =
            quietest.filter(|(_, (_, inquiry))| now >= inquiry.last_attempt + patience(inquiry))
        else {
            return false;
        };
        self.close(index, given_up(&self.inquiries[index].1), now, inquiries);
        true
    }

    fn outcome(&mut self, index: usize, now: Duration, contacts: &Contacts) -> Option<Outcome> {
        let (symptom, inquiry) = &mut self.inquiries[index];
        let tally = self.tallies.get(symptom);
        // A mail server or proxy goes on trying host after host when its uplink fails.
        inquiry.time_out(now, contacts, tally.is_some_and(|tally| tally.was_regular));
        let (Terms { bar, is_masked, .. }, has_news) = (inquiry.terms, inquiry.take_news());
        if has_news && let Some((conviction, gravity)) = inquiry.conviction() {
            let remedy = Remedy { gravity, rate: bar.limit(), victims: Some(Vec::new()) };
            let mut target = symptom.target;
            // A burst on one port raises the widest symptom too.
            if target.ip.is_none() && target.port.is_none() {
                target.port = inquiry.main_port(&conviction.culprit).map(Into::into);
            }
            return Some(conviction.of(target, remedy));
        }
        if inquiry.is_outage(contacts) {
            return Some(Outcome::Outage(NETWORK_IS_DOWN));
        }
        if has_news && inquiry.is_explained() {
            return Some(Outcome::Cleared(ALL_SUCCEED));
        }
        if !is_masked && tally.is_some_and(|tally| tally.has_subsided(&bar)) {
            return Some(Outcome::Cleared("few destinations fail any more"));
        }
        let quiet_until = inquiry.last_attempt + PATIENCE + quiet_limit(inquiry);
        let deadline = quiet_until.min(inquiry.opened + 2 * bar.window);
        (now >= deadline).then(|| given_up(inquiry))
    }

    fn close(&mut self, index: usize, outcome: Outcome, now: Duration, inquiries: &mut Inquiries) {
        let (symptom, Inquiry { terms, .. }) = self.inquiries.remove(index);
        match outcome {
            Outcome::Confirmed { .. } => self.spend(&symptom.target, inquiries),
            Outcome::Cleared(ALL_SUCCEED) => {
                self.tallies.explain(&symptom, now + terms.bar.window / 2)
            }
            Outcome::Unconfirmed(_) | Outcome::Outage(_) | Outcome::Cleared(FEW_PRIVATE) => {
                self.tallies.spend(&symptom)
            }
            _ => {}
        }
        inquiries.report(symptom, outcome);
    }
}

fn given_up(inquiry: &Inquiry) -> Outcome {
    match (inquiry.terms.is_masked, inquiry.is_mostly_private()) {
        (true, _) => Outcome::Cleared(ALL_SUCCEED),
        (_, true) => Outcome::Cleared(FEW_PRIVATE),
        _ => Outcome::Unconfirmed(NOBODY_WENT_ON),
    }
}

/// An inquiry is given up after this long without a new attempt.
fn quiet_limit(inquiry: &Inquiry) -> Duration {
    inquiry.terms.bar.window / 4
}

impl Detector for Failures {
    /// Inquiries under way keep their bars.
    fn configure(&mut self, settings: &Settings) {
        self.bars = (self.method.bars)(settings);
    }

    fn observe(
        &mut self,
        observation: &Observation,
        sender: Option<&Sender>,
        contacts: &Contacts,
        inquiries: &mut Inquiries,
    ) {
        let Observation { time, ref flow, happening } = *observation;
        match happening {
            Happening::Attempt if contacts.is_polled(flow, time) => {}
            Happening::Attempt => self.attempt(flow, sender, time, inquiries),
            Happening::Answered | Happening::Refused => {
                for (symptom, _) in self.symptoms_of(flow) {
                    if happening == Happening::Answered {
                        self.tallies.excuse(&symptom, &destination(flow));
                    }
                    for (_, inquiry) in self.inquiries.iter_mut().filter(|it| it.0 == symptom) {
                        inquiry.settle(flow, happening);
                    }
                }
            }
            _ => {}
        }
    }

    fn advance(&mut self, now: Duration, contacts: &Contacts, inquiries: &mut Inquiries) {
        for index in (0..self.inquiries.len()).rev() {
            if let Some(outcome) = self.outcome(index, now, contacts) {
                self.close(index, outcome, now, inquiries);
            }
        }
    }

    fn remembered(&self) -> usize {
        self.tallies.items()
    }

    fn wants_sender(&self, flow: &Flow, _: &Inquiries) -> bool {
        self.concerned(flow).next().is_some()
    }

    fn should_wait(&self, flow: &Flow, sender: Option<&Sender>) -> bool {
        !self.method.is_slow
            && self.concerned(flow).any(|index| self.inquiries[index].1.is_saturated_for(sender))
    }

    fn next_timeout(&self) -> Option<Duration> {
        self.inquiries.iter().filter_map(|(_, inquiry)| inquiry.next_timeout()).min()
    }

    fn spend(&mut self, target: &Target, _: &mut Inquiries) {
        self.tallies
            .spend(&Target { port: target.port.filter(|_| target.ip.is_none()), ..*target }.into());
        self.tallies.spend(&Target { proto: target.proto, ..Target::default() }.into());
    }
}
