//! Drives the detectors as the agent does.
#![allow(dead_code, reason = "each test program uses its own part")]

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use xfilter_detectors::*;
use xfilter_model::detection::{Action, Settings};
use xfilter_rules::{Culprit, Flow, Process, Proto, Sender};

pub fn flow(host: u32, port: u16) -> Flow {
    let address = |n| IpAddr::V4(Ipv4Addr::from(0xc633_0000_u32 + n));
    Flow {
        proto: Proto::TCP,
        src: Ipv4Addr::new(192, 0, 2, 10).into(),
        dst: address(host),
        src_port: 40_000,
        dst_port: port,
    }
}

pub fn process(pid: u32, uid: u32) -> Sender {
    Sender::Process(Process { pid, uid, ..Process::default() })
}

pub struct Guest {
    pub detectors: Detectors,
    pub now: Duration,
    pub outcomes: Vec<Outcome>,
    pub sent: usize,
}

impl Guest {
    pub fn new() -> Self {
        Self::with(&Settings::default())
    }

    pub fn with(settings: &Settings) -> Self {
        let (detectors, now) = (Detectors::new(settings), Duration::from_secs(1));
        Self { detectors, now, outcomes: Vec::new(), sent: 0 }
    }

    pub fn with_only(name: &str) -> Self {
        let mut settings = Settings::default();
        ALL.iter()
            .filter(|it| it.name != name)
            .for_each(|it| settings.set_action(it.name, Action::Off));
        Self::with(&settings)
    }

    pub fn wait(&mut self, millis: u64) {
        self.now += Duration::from_millis(millis);
        self.outcomes.extend(self.detectors.advance(self.now).into_iter().map(|it| it.outcome));
    }

    pub fn see(&mut self, flow: Flow, happening: Happening, sender: Option<&Sender>) {
        self.detectors.observe(&Observation { time: self.now, flow, happening }, sender);
        self.wait(0);
    }

    pub fn send(&mut self, flow: Flow, sender: &Sender, reply: Option<Happening>) {
        while self.detectors.should_wait(&flow, Some(sender)) {
            self.wait(100);
        }
        if self.culprit().is_none() {
            self.sent += 1;
            self.see(
                flow,
                Happening::Attempt,
                self.detectors.wants_sender(&flow).then_some(sender),
            );
            reply.into_iter().for_each(|reply| self.see(flow, reply, None));
        }
    }

    pub fn culprit(&self) -> Option<&Culprit> {
        self.outcomes.iter().find_map(|outcome| match outcome {
            Outcome::Confirmed { culprit, .. } => Some(culprit),
            _ => None,
        })
    }

    pub fn blames(&self, pid: u32) -> bool {
        matches!(self.culprit(), Some(Culprit::Process(process)) if process.pid == pid)
    }

    /// It may have been inspected, but nothing came of that.
    pub fn is_left_alone(&self) -> bool {
        self.culprit().is_none() && !self.is_unconfirmed()
    }

    pub fn is_unconfirmed(&self) -> bool {
        self.outcomes
            .iter()
            .any(|outcome| matches!(outcome, Outcome::Unconfirmed(_) | Outcome::Outage(_)))
    }
}
