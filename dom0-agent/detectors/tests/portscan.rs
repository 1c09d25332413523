mod guest;

use guest::*;
use xfilter_detectors::Happening::{Answered, Refused};
use xfilter_detectors::Outcome::{Cleared, Suspected, Unconfirmed};
use xfilter_rules::{Culprit, Flow, Process, Proto, Sender};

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
fn syns_that_are_repeated_as_their_sockets_close_do_not_widen_the_blame() {
    let mut guest = Guest::new();
    (1..=20).for_each(|port| guest.send(flow(1, port), &process(7, 501), None));
    guest.wait(1000);
    let closed = Sender::User { uid: 501, cgroup: None };
    (11..=20).for_each(|port| guest.send(flow(1, port), &closed, None));
    (21..=30).for_each(|port| guest.send(flow(1, port), &process(7, 501), None));
    guest.wait(1100);
    assert!(guest.blames(7), "{:?}", guest.culprit());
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
fn failures_spread_over_time_are_left_to_the_detector_of_slow_scans() {
    let mut guest = Guest::with_only("portscan");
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
    assert!(guest.detectors.should_wait(&flow(1, 41), Some(&process(7, 501))));
    assert!(!guest.detectors.should_wait(&flow(1, 41), Some(&process(8, 501))));
    guest.wait(800);
    (1..=40).for_each(|port| guest.see(flow(1, port), Answered, None));
    assert!(matches!(guest.outcomes[..], [Suspected { count: 20, needed: 20, .. }, Cleared(_)]));
}

#[test]
fn a_scan_that_stops_is_unconfirmed_and_does_not_taint_the_next_sender() {
    let mut guest = Guest::new();
    (1..=22).for_each(|port| guest.send(flow(1, port), &process(7, 501), Some(Refused)));
    guest.wait(20_000);
    (30..45).for_each(|port| guest.send(flow(1, port), &process(8, 502), Some(Refused)));
    assert!(matches!(
        guest.outcomes[..],
        [Suspected { count: 20, needed: 20, .. }, Unconfirmed(_)]
    ));
}

#[test]
fn memory_is_bounded_and_noise_does_not_hide_a_scan() {
    let mut guest = Guest::with_only("portscan");
    for n in 1..60_000 {
        guest.send(flow(n.into(), n), &process(8, 502), Some(Answered));
        if n > 50_000 && n % 100 == 0 {
            guest.send(flow(1, n), &process(7, 501), Some(Refused));
        }
        assert!(guest.detectors.remembered() <= 6144);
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
    let mut guest = Guest::with_only("portscan");
    (1..50).for_each(|host| guest.send(flow(host, 25), &process(7, 8), Some(Answered)));
    (50..2000).for_each(|host| guest.send(flow(host, 25), &process(7, 8), None));
    assert!(guest.culprit().is_none() && guest.is_unconfirmed());
    (2000..3000).for_each(|host| {
        guest.send(flow(host, 25), &process(7, 8), (host % 10 == 0).then_some(Refused))
    });
    assert!(guest.blames(7));
}

#[test]
fn a_slow_scan_is_confirmed_down_to_three_ports_a_minute() {
    for (pause, is_found) in [(4000, true), (15_000, true), (20_000, true), (30_000, false)] {
        let mut guest = Guest::new();
        for port in 1..200 {
            guest.send(flow(1, 5000), &process(8, 501), Some(Refused));
            guest.send(flow(1, port), &process(7, 501), None);
            guest.wait(pause);
        }
        assert_eq!((guest.blames(7), guest.sent <= 104), (is_found, is_found), "{pause}");
    }
}

#[test]
fn polling_the_same_closed_ports_is_no_slow_scan() {
    let mut guest = Guest::new();
    for n in 0..2000 {
        guest.send(flow(1, n % 45), &process(7, 501), Some(Refused));
        guest.wait(5000);
    }
    assert_eq!(guest.culprit(), None);
}

#[test]
fn room_given_for_port_scans_holds_for_slow_ones_too() {
    let mut settings = xfilter_model::detection::Settings::default();
    let raised = xfilter_model::detection::Value::Threshold { suspect: Some(200), confirm: None };
    settings.set("portscan.ports-on-a-host", raised);
    let mut guest = Guest::with(&settings);
    for port in 0..300 {
        guest.send(flow(1, port), &process(7, 501), Some(Refused));
        guest.wait(1000);
    }
    assert_eq!(guest.outcomes, []);
}

#[test]
fn a_ping_sweep_is_confirmed_and_a_monitor_is_not_even_in_an_outage() {
    let ping = |host| Flow { proto: Proto::ICMP, ..flow(host, 0) };
    let mut guest = Guest::new();
    (1..1000).for_each(|n| guest.send(ping(n), &process(7, 0), (n % 8 == 0).then_some(Answered)));
    assert!(guest.blames(7) && guest.sent < 200);

    let mut guest = Guest::new();
    for is_up in [true, true, false, false, true] {
        for n in 1..400 {
            guest.send(ping(n), &process(7, 0), (is_up && n % 10 != 0).then_some(Answered));
        }
        guest.wait(300_000);
    }
    assert!(guest.culprit().is_none() && guest.is_unconfirmed());
}
