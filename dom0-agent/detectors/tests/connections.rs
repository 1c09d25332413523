//! Spam, brute force and listed destinations.

mod guest;

use guest::*;
use xfilter_detectors::Happening::{Answered, Closed, Established, Refused};
use xfilter_detectors::{Traffic, Volume};
use xfilter_model::detection::{Settings, Value};
use xfilter_rules::{Culprit, Flow, Proto, Sender, parse_rule};

#[test]
fn spam_is_confirmed_sooner_on_the_ports_for_submission() {
    for (port, needed) in [(25, 200), (465, 45), (587, 45)] {
        let mut guest = Guest::new();
        for host in 2..1000 {
            guest.send(flow(1, port), &process(8, 8), Some(Answered));
            guest.send(flow(host, port), &process(7, 33), Some(Answered));
        }
        assert!(guest.blames(7) && guest.sent / 2 <= needed, "{port}: {}", guest.sent);
    }
}

#[test]
fn a_modest_mail_server_is_not_blamed_for_a_burst_that_has_ended() {
    let mut guest = Guest::new();
    (1..=150).for_each(|host| guest.send(flow(host, 25), &process(7, 33), Some(Answered)));
    for host in 1000..3000 {
        guest.send(flow(host, 25), &process(8, 8), Some(Answered));
        guest.wait(2500);
    }
    assert!(guest.culprit().is_none() && guest.is_unconfirmed());
}

fn log_in(guest: &mut Guest, flow: Flow, sender: &Sender, (millis, bytes): (u64, u32)) {
    guest.send(flow, sender, Some(Answered));
    guest.see(flow, Established { position: u32::MAX - 9 }, None);
    guest.wait(millis);
    guest.see(flow, Closed { position: Some(bytes.wrapping_sub(10)) }, None);
}

#[test]
fn only_many_short_and_small_connections_are_brute_force_and_other_ports_take_more() {
    for (port, shape, is_found) in [
        (22, (500, 5000), true),
        (3389, (10, 0), true),
        (22, (1500, 5000), false),
        (22, (10, 100_000), false),
        (443, (10, 50), false),
        (443, (100, 500), false),
        (443, (10, 500), true),
    ] {
        let mut guest = Guest::new();
        for src_port in 1..1000 {
            log_in(&mut guest, Flow { src_port, ..flow(1, port) }, &process(7, 501), shape);
        }
        assert_eq!(guest.blames(7), is_found, "{port} {shape:?}");
        assert!(is_found || guest.outcomes.is_empty());
    }
}

#[test]
fn spraying_is_found_but_not_a_deployment_that_also_copies_files() {
    let mut guest = Guest::new();
    (1..2000).for_each(|host| log_in(&mut guest, flow(host, 22), &process(7, 501), (10, 5000)));
    assert!(guest.blames(7) && guest.sent == 700);

    let mut guest = Guest::new();
    for src_port in 1..5000 {
        let bytes = if src_port % 3 == 0 { 150_000 } else { 5000 };
        log_in(&mut guest, Flow { src_port, ..flow(1, 22) }, &process(7, 501), (10, bytes));
    }
    assert!(guest.is_left_alone());
}

#[test]
fn one_packet_to_a_listed_destination_convicts() {
    let target =
        |text: &str| parse_rule(&format!("deny {text}")).unwrap().target.each().next().unwrap();
    let mut settings = Settings::default();
    let listed = ["ip 198.51.1.0/24", "ip 198.51.0.7 port 80", "port 445 proto udp"].map(target);
    settings.set("listed.destinations", Value::Destinations(listed.into()));
    let udp = Flow { proto: Proto::UDP, ..flow(1, 445) };
    for (flow, is_listed) in [
        (flow(300, 1), true),
        (flow(7, 80), true),
        (udp, true),
        (flow(7, 81), false),
        (flow(1, 445), false),
    ] {
        let mut guest = Guest::with(&settings);
        guest.send(flow, &process(7, 501), Some(Refused));
        assert_eq!(guest.blames(7), is_listed, "{flow}");
    }
    let mut guest = Guest::with(&settings);
    guest.send(udp, &Sender::Unknown, None);
    assert_eq!(guest.culprit(), Some(&Culprit::Unattributed));
}

#[test]
fn a_million_destinations_leave_every_detector_bounded() {
    let (mut guest, mut most) = (Guest::new(), 0);
    for n in 0..1_000_000_u32 {
        let (proto, port) = [(6, 25), (6, 22), (17, n % 60_000), (1, 0)][n as usize % 4];
        let flow = Flow { proto: Proto::new(proto), ..flow(n, port.try_into().unwrap()) };
        let volume = xfilter_detectors::Happening::Volume(Volume {
            packets: 256,
            ..Volume::empty(Traffic::Unasked)
        });
        for happening in
            [xfilter_detectors::Happening::Attempt, Answered, Established { position: 0 }, volume]
        {
            guest.see(flow, happening, None);
        }
        most = most.max(guest.detectors.remembered());
    }
    assert!(most < 30_000, "{most}");
}
