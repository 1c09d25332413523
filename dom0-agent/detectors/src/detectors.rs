//! All of one guest's detectors, driven as one.

use std::net::SocketAddr;
use std::time::Duration;

use xfilter_model::Field;
use xfilter_model::detection::{Action, Settings};
use xfilter_rules::{Flow, Proto, Sender};

use crate::contacts::Contacts;
use crate::detector::Detector;
use crate::inquiries::Inquiries;
use crate::{
    Baselines, Finding, Gravity, GuestView, Histogram, LogLine, Manner, Observation, Outcome,
    Registration, Remedy, Suspicion, Usual, Watch,
};

/// With no rule to end it, an attack would be reported over and over.
const ALERT_EVERY: Duration = Duration::from_secs(300);

struct Member {
    detector: Box<dyn Detector>,
    inquiries: Inquiries,
    action: Action,
}

pub struct Detectors {
    members: Vec<Member>,
    contacts: Contacts,
}

impl Detectors {
    pub fn new(settings: &Settings) -> Self {
        let mut detectors = Self { members: Vec::new(), contacts: Contacts::new() };
        detectors.configure(settings);
        detectors
    }

    /// The inquiries of a detector that is switched off end without a finding.
    pub fn configure(&mut self, settings: &Settings) {
        let mut old = std::mem::take(&mut self.members);
        for registration in Registration::enabled(settings) {
            let action = registration.action_in(settings);
            let kept =
                old.extract_if(.., |it| it.inquiries.detector.name == registration.name).next();
            self.members.push(match kept {
                Some(mut member) => {
                    member.detector.configure(settings);
                    Member { action, ..member }
                }
                None => {
                    let detector = (registration.new)(settings);
                    Member { detector, inquiries: Inquiries::new(registration), action }
                }
            });
        }
    }

    /// The inquiries under way.
    pub fn suspicions(&self) -> impl Iterator<Item = Suspicion> {
        self.members.iter().flat_map(|Member { inquiries, .. }| {
            inquiries.symptoms().map(|it| inquiries.suspicion(it))
        })
    }

    pub fn watch(&self) -> Watch {
        let mut watch = Watch::default();
        self.members.iter().for_each(|member| member.detector.watch(&member.inquiries, &mut watch));
        watch
    }

    pub fn wants_sender(&self, flow: &Flow) -> bool {
        self.members.iter().any(|member| member.detector.wants_sender(flow, &member.inquiries))
    }

    /// Whether an attempt should be kept back until earlier ones are settled. Waiting, at most a
    /// second at a time, is what tells a slow peer from a silent one without letting a scan run on.
    pub fn should_wait(&self, flow: &Flow, sender: Option<&Sender>) -> bool {
        let mut blocking = self.members.iter().filter(|member| member.action.makes_rules());
        blocking.any(|member| member.detector.should_wait(flow, sender))
    }

    /// When [`Self::advance`] has something to do that cannot wait a second.
    pub fn next_timeout(&self) -> Option<Duration> {
        self.members.iter().filter_map(|member| member.detector.next_timeout()).min()
    }

    pub fn remembered(&self) -> usize {
        let own: usize = self.members.iter().map(|member| member.detector.remembered()).sum();
        own + self.contacts.remembered()
    }

    /// Takes an observation, with its sender if that was looked up. The kernel stands for a sender
    /// that a rule has dealt with. Returns the suspicions in which it is evidence.
    pub fn observe(
        &mut self,
        observation: &Observation,
        sender: Option<&Sender>,
    ) -> Vec<Suspicion> {
        let mut suspicions = Vec::new();
        for Member { detector, inquiries, .. } in &mut self.members {
            // An attempt that could not be kept back must not push out the evidence before it.
            let sender = sender.filter(|_| !detector.should_wait(&observation.flow, sender));
            detector.observe(observation, sender, &self.contacts, inquiries);
            let detector = inquiries.detector;
            suspicions
                .extend(inquiries.cited.drain(..).map(|symptom| Suspicion { detector, symptom }));
        }
        self.contacts.observe(observation);
        suspicions
    }

    /// Takes what the histograms have counted since the last call.
    pub fn review(&mut self, counts: &[(Field, Histogram)], now: Duration) {
        self.members
            .iter_mut()
            .for_each(|member| member.detector.review(counts, now, &mut member.inquiries));
    }

    /// Takes a jail's line about the guest.
    pub fn take_log_line(&mut self, line: &LogLine, now: Duration, guest: &mut dyn GuestView) {
        self.members
            .iter_mut()
            .for_each(|it| it.detector.take_log_line(line, now, guest, &mut it.inquiries));
    }

    /// `None` while no detector keeps any.
    pub fn baselines(&mut self) -> Option<&mut Baselines> {
        self.members.iter_mut().find_map(|member| member.detector.baselines())
    }

    pub fn usual(&mut self) -> &mut Usual {
        &mut self.contacts.usual
    }

    /// The usual destinations that a rule against this finding should spare, the most valued first.
    pub fn spared_from(&self, finding: &Finding) -> Vec<SocketAddr> {
        let (
            Outcome::Confirmed { target, remedy: Remedy { victims: Some(victims), .. }, .. },
            Some(began),
        ) = (&finding.outcome, finding.began)
        else {
            return Vec::new();
        };
        let is_of_its_kind = |proto: Proto| match target.proto {
            Some(Proto::TCP | Proto::UDP) => proto.is_tcp_or_udp(),
            its => proto == Proto::ICMP && its == Some(proto),
        };
        let usual = self.contacts.usual.at(began).filter(|(proto, ..)| is_of_its_kind(*proto));
        usual
            .map(|(_, ip, port)| (ip, port))
            .filter(|it| !victims.contains(it))
            .map(Into::into)
            .collect()
    }

    pub fn has_findings(&self) -> bool {
        self.members.iter().any(|member| !member.inquiries.findings.is_empty())
    }

    /// Lets time pass, and returns what has been found since the last call.
    pub fn advance(&mut self, now: Duration) -> Vec<Finding> {
        let mut found = Vec::new();
        for Member { detector, inquiries, action } in &mut self.members {
            detector.advance(now, &self.contacts, inquiries);
            for mut finding in std::mem::take(&mut inquiries.findings) {
                let (symptom, mut action) = (finding.suspicion.symptom, *action);
                if let Outcome::Confirmed { target, remedy, .. } = &mut finding.outcome {
                    let is_forwarder = |began| self.contacts.usual.is_forwarder(target, began);
                    if symptom.manner == Manner::Requests && finding.began.is_some_and(is_forwarder)
                    {
                        remedy.gravity = Gravity::Inseparable;
                    }
                    action = remedy.action(action, false);
                    if action == Action::Alert {
                        inquiries.rest(symptom, now + ALERT_EVERY);
                    }
                }
                found.push((finding, action));
            }
        }
        for (Finding { outcome, began, .. }, action) in &found {
            let Outcome::Confirmed { target, remedy, .. } = outcome else { continue };
            began.iter().for_each(|began| self.contacts.disown(target, *began));
            // One packet to a listed destination says nothing of what else goes there.
            if action.makes_rules() && remedy.victims.is_some() {
                self.members.iter_mut().for_each(|it| it.detector.spend(target, &mut it.inquiries));
            }
        }
        found.into_iter().map(|(finding, _)| finding).collect()
    }
}
