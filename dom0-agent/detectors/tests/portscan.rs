use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use xfilter_detectors::Happening::{Answered, Attempt, Refused};
use xfilter_detectors::*;
use xfilter_rules::{Culprit, Flow, Process, Proto, Sender};

fn flow(host: u32, port: u16) -> Flow {
    let address = |n| IpAddr::V4(Ipv4Addr::from(0xc633_0000_u32 + n));
    Flow {
        proto: Proto::TCP,
        src: address(0),
        dst: address(host),
        src_port: 40_000,
        dst_port: port,
    }
}

fn process(pid: u32, uid: u32) -> Sender {
    Sender::Process(Process { pid, uid, ..Process::default() })
}

/// Drives the detector as the agent does.
struct Guest {
    detector: PortScan,
    now: Duration,
    outcomes: Vec<Outcome>,
    sent: usize,
}

impl Guest {
    fn new() -> Self {
        Self {
            detector: PortScan::new(Thresholds::default()),
            now: Duration::ZERO,
            outcomes: Vec::new(),
            sent: 0,
        }
    }

    fn wait(&mut self, millis: u64) {
        self.now += Duration::from_millis(millis);
        self.outcomes
            .extend(self.detector.advance(self.now).into_iter().map(|finding| finding.outcome));
    }

    fn see(&mut self, flow: Flow, happening: Happening, sender: Option<&Sender>) {
        self.detector.observe(&Observation { time: self.now, flow, happening }, sender);
        self.wait(0);
    }

    fn send(&mut self, flow: Flow, sender: &Sender, reply: Option<Happening>) {
        while self.detector.should_wait(&flow, Some(sender)) {
            self.wait(100);
        }
        if self.culprit().is_none() {
            self.sent += 1;
            self.see(flow, Attempt, self.detector.wants_sender(&flow).then_some(sender));
            reply.into_iter().for_each(|reply| self.see(flow, reply, None));
        }
    }

    fn culprit(&self) -> Option<&Culprit> {
        self.outcomes.iter().find_map(|outcome| match outcome {
            Outcome::Confirmed { culprit, .. } => Some(culprit),
            _ => None,
        })
    }

    fn blames(&self, pid: u32) -> bool {
        matches!(self.culprit(), Some(Culprit::Process(process)) if process.pid == pid)
    }
}

#[test]
fn a_scan_is_confirmed_early_whether_refused_or_ignored() {
    for reply in [Some(Refused), None] {
        let mut guest = Guest::new();
        (1..1000).for_each(|port| guest.send(flow(1, port), &process(7, 501), reply));
        assert!(guest.blames(7) && guest.sent <= 40, "{} sent", guest.sent);

        let mut guest = Guest::new();
        (1..1000).for_each(|host| guest.send(flow(host, 22), &process(7, 501), reply));
        assert!(guest.blames(7) && guest.sent <= 160, "{} sent", guest.sent);
    }
}

#[test]
fn bystanders_are_not_blamed_even_when_they_fail_more_often() {
    let mut guest = Guest::new();
    for port in 1..1000 {
        (0..5).for_each(|_| guest.send(flow(1, 5000), &process(8, 501), Some(Refused)));
        guest.send(flow(1, 5001), &process(9, 502), Some(Answered));
        guest.send(flow(1, port), &process(7, 501), Some(Refused));
    }
    assert!(guest.blames(7));
}

#[test]
fn a_process_per_probe_is_traced_to_its_service_or_user() {
    for cgroup in [None, Some("/system.slice/php.service".to_owned())] {
        let mut guest = Guest::new();
        for port in 1..100 {
            let process =
                Process { pid: port.into(), uid: 33, cgroup: cgroup.clone(), ..Process::default() };
            guest.send(flow(1, port), &Sender::Process(process), Some(Refused));
        }
        assert_eq!(guest.culprit(), Some(&Culprit::User { uid: 33, cgroup }));
    }
}

#[test]
fn one_of_several_scanning_users_is_still_confirmed() {
    let mut guest = Guest::new();
    for port in 1..1000 {
        let n = u32::from(port % 3) + 1;
        guest.send(flow(1, port), &process(n, n), Some(Refused));
    }
    assert!((1..=3).any(|pid| guest.blames(pid)) && guest.sent <= 100);
}

#[test]
fn a_scan_without_a_sender_ends_unattributed() {
    let mut guest = Guest::new();
    (1..1000).for_each(|port| guest.send(flow(1, port), &Sender::Unknown, None));
    assert_eq!(guest.culprit(), Some(&Culprit::Unattributed));
}

#[test]
fn ordinary_clients_show_no_symptom() {
    let mut guest = Guest::new();
    let client = process(7, 501);
    for n in 1..5000 {
        guest.send(flow(1, n), &client, Some(Answered));
        guest.send(flow(2, 9), &client, Some(Refused));
        guest.send(flow(n.into(), 443), &client, (n % 3 != 0).then_some(Answered));
        guest.send(Flow { proto: Proto::UDP, ..flow(3, 33_434 + n % 90) }, &client, None);
    }
    assert_eq!(guest.outcomes, []);
}

#[test]
fn failures_spread_over_time_show_no_symptom() {
    let mut guest = Guest::new();
    for port in 1..200 {
        guest.send(flow(1, port), &process(7, 501), Some(Refused));
        guest.wait(4000);
    }
    assert_eq!(guest.outcomes, []);
}

#[test]
fn a_burst_to_a_slow_peer_is_cleared() {
    let mut guest = Guest::new();
    (1..=40).for_each(|port| guest.send(flow(1, port), &process(7, 501), None));
    assert!(guest.detector.should_wait(&flow(1, 41), Some(&process(7, 501))));
    assert!(!guest.detector.should_wait(&flow(1, 41), Some(&process(8, 501))));
    guest.wait(800);
    (1..=40).for_each(|port| guest.see(flow(1, port), Answered, None));
    assert_eq!(guest.outcomes, [Outcome::Suspected { silent: 20, needed: 20 }, Outcome::Cleared]);
}

#[test]
fn a_scan_that_stops_is_unconfirmed_and_does_not_taint_the_next_sender() {
    let mut guest = Guest::new();
    (1..=22).for_each(|port| guest.send(flow(1, port), &process(7, 501), Some(Refused)));
    guest.wait(20_000);
    (30..45).for_each(|port| guest.send(flow(1, port), &process(8, 502), Some(Refused)));
    assert_eq!(
        guest.outcomes,
        [Outcome::Suspected { silent: 20, needed: 20 }, Outcome::Unconfirmed]
    );
}

#[test]
fn memory_is_bounded_and_noise_does_not_hide_a_scan() {
    let mut guest = Guest::new();
    for n in 1..60_000 {
        guest.send(flow(n.into(), n), &process(8, 502), Some(Answered));
        if n > 50_000 && n % 100 == 0 {
            guest.send(flow(1, n), &process(7, 501), Some(Refused));
        }
        assert!(guest.detector.remembered() <= 6144);
    }
    assert!(guest.blames(7));
}

#[test]
fn a_wide_scan_in_random_order_is_confirmed() {
    let mut guest = Guest::new();
    (1..5000)
        .for_each(|n| guest.send(flow(u32::from(n) * 7919 % 65_536, n), &process(7, 501), None));
    assert!(guest.blames(7) && guest.sent <= 700, "{} sent", guest.sent);
}

#[test]
fn a_peer_to_peer_client_is_no_wide_scan() {
    let mut guest = Guest::new();
    (1..5000).for_each(|n| {
        guest.send(flow(n.into(), n), &process(7, 501), (n % 5 == 0).then_some(Answered))
    });
    assert_eq!(guest.outcomes, []);
}

#[test]
fn decoys_do_not_hide_a_scan() {
    let mut guest = Guest::new();
    for host in 1..=8 {
        (1..=20).for_each(|port| guest.send(flow(host, port), &process(host, host), Some(Refused)));
    }
    guest.wait(100);
    (1..1000).for_each(|port| guest.send(flow(9, port), &process(77, 501), Some(Refused)));
    assert!(guest.blames(77) && guest.sent <= 200);
}

#[test]
fn a_regular_client_is_not_convicted_by_an_outage_but_is_by_a_scan() {
    let mut guest = Guest::new();
    (1..50).for_each(|host| guest.send(flow(host, 25), &process(7, 8), Some(Answered)));
    (50..2000).for_each(|host| guest.send(flow(host, 25), &process(7, 8), None));
    assert!(guest.culprit().is_none() && guest.outcomes.contains(&Outcome::Unconfirmed));
    (2000..3000).for_each(|host| {
        guest.send(flow(host, 25), &process(7, 8), (host % 10 == 0).then_some(Refused))
    });
    assert!(guest.blames(7));
}
