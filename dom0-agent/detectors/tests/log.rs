//! Lines of a log, and whom they convict.

mod guest;

use std::collections::HashMap;
use std::time::Duration;

use guest::*;
use xfilter_detectors::{GuestView, LogLine};
use xfilter_rules::{Flow, Proto, Sender, Target};

#[derive(Default)]
struct Sockets {
    open: HashMap<Flow, Sender>,
    is_partly_exempt: bool,
}

impl GuestView for Sockets {
    fn flows(&mut self, target: &Target) -> Vec<Flow> {
        self.open.keys().filter(|flow| target.matches(flow)).copied().collect()
    }

    fn sender(&mut self, flow: &Flow, _: Duration) -> Option<Sender> {
        self.open.get(flow).cloned()
    }

    fn is_partly_exempt(&self, _: &Target) -> bool {
        self.is_partly_exempt
    }
}

fn from_port(src_port: u16) -> Flow {
    Flow { src_port, ..flow(1, 25) }
}

fn line(port: Option<u16>) -> LogLine {
    let Flow { src, dst, dst_port, proto, .. } = from_port(0);
    LogLine {
        jail: "relay".into(),
        maxretry: 5,
        findtime: Duration::from_secs(60),
        address: Some(src),
        port,
        target: Target { ip: Some(dst.into()), port: Some(dst_port.into()), proto: Some(proto) },
        is_address_shared: false,
    }
}

fn tell(guest: &mut Guest, line: &LogLine, sockets: &mut Sockets) {
    guest.detectors.take_log_line(line, guest.now, sockets);
    guest.wait(100);
}

#[test]
fn a_line_counts_against_the_flow_that_it_names_and_not_the_busiest() {
    let (mut guest, mut sockets) = (Guest::with_only("log"), Sockets::default());
    for port in (1000..3000).step_by(10) {
        (1..10).for_each(|more| guest.send(from_port(port + more), &process(8, 8), None));
        guest.send(from_port(port), &process(7, 33), None);
        tell(&mut guest, &line(Some(port)), &mut sockets);
    }
    assert!(guest.blames(7));
}

#[test]
fn a_flow_that_was_open_before_the_lines_is_traced() {
    let (mut guest, mut sockets) = (Guest::with_only("log"), Sockets::default());
    sockets.open = [(from_port(1), process(7, 33)), (from_port(2), process(8, 8))].into();
    for lines in 1..=9 {
        assert!(guest.culprit().is_none(), "after {lines} lines");
        tell(&mut guest, &line(Some(1)), &mut sockets);
    }
    assert!(guest.blames(7));
}

#[test]
fn lines_about_flows_that_the_guest_never_had_convict_nobody() {
    let (mut guest, mut sockets) = (Guest::with_only("log"), Sockets::default());
    for port in 1..1500 {
        guest.send(from_port(port), &process(8, 8), None);
        tell(&mut guest, &line(Some(port + 30_000)), &mut sockets);
    }
    assert!(guest.culprit().is_none() && guest.is_unconfirmed());
}

#[test]
fn forged_datagrams_from_every_port_do_not_convict_whoever_holds_some() {
    let (mut guest, mut sockets) = (Guest::with_only("log"), Sockets::default());
    let held = (100..1000).step_by(20).map(|port| Flow { proto: Proto::UDP, ..from_port(port) });
    sockets.open = held.map(|flow| (flow, process(8, 8))).collect();
    for port in 1..1000 {
        let mut line = line(Some(port));
        line.target.proto = Some(Proto::UDP);
        tell(&mut guest, &line, &mut sockets);
    }
    assert!(guest.culprit().is_none());
}

#[test]
fn a_port_that_has_just_changed_hands_convicts_neither_holder() {
    let (mut guest, mut sockets) = (Guest::with_only("log"), Sockets::default());
    for port in 1..500 {
        guest.send(from_port(port), &process(7, 33), None);
        guest.send(from_port(port), &process(8, 8), None);
        tell(&mut guest, &line(Some(port)), &mut sockets);
    }
    assert!(guest.culprit().is_none());
}

#[test]
fn lines_without_a_port_convict_only_a_sender_that_nothing_else_explains() {
    let convicts = |change: fn(&mut LogLine, &mut Sockets)| {
        let (mut guest, mut sockets, mut line) =
            (Guest::with_only("log"), Sockets::default(), line(None));
        change(&mut line, &mut sockets);
        for port in 1..100 {
            guest.send(
                Flow { proto: line.target.proto.unwrap(), ..from_port(port) },
                &process(7, 33),
                None,
            );
            tell(&mut guest, &line, &mut sockets);
        }
        assert_eq!(guest.culprit().is_some(), guest.blames(7));
        guest.blames(7)
    };
    assert!(convicts(|_, _| {}));
    assert!(!convicts(|_, sockets| _ = sockets.open.insert(from_port(999), process(8, 8))));
    assert!(!convicts(|_, sockets| sockets.is_partly_exempt = true));
    assert!(!convicts(|line, _| line.is_address_shared = true));
    assert!(!convicts(|line, _| line.target.proto = Some(Proto::UDP)));
}
