mod guest;

use guest::*;
use xfilter_detectors::{Happening, Outcome, Traffic, Volume};
use xfilter_rules::{Culprit, Flow, Sender};

/// Plays the datapath for some seconds. Each stream is a sender, a port and packets a second.
fn run(guest: &mut Guest, secs: u32, streams: &[(Sender, u16, u32)], heard: u32) {
    let mut unsampled = vec![0; streams.len()];
    for _ in 0..10 * secs {
        let sent = streams.iter().map(|(.., rate)| rate / 10).sum();
        guest.see(
            flow(1, 0),
            Happening::Volume(Volume {
                packets: sent,
                bytes: 40 * sent,
                heard: heard / 10,
                ..Volume::empty(Traffic::Unasked)
            }),
            None,
        );
        let watch = guest.detectors.watch();
        for ((sender, port, rate), unsampled) in streams.iter().zip(&mut unsampled) {
            *unsampled = if watch.floods.is_empty() { 0 } else { *unsampled + rate / 10 };
            while *unsampled >= watch.floods_one_in.max(1) {
                *unsampled -= watch.floods_one_in.max(1);
                guest.sent += 1;
                let sample =
                    Happening::Sample { one_in: watch.floods_one_in, traffic: Traffic::Unasked };
                guest.see(flow(1, *port), sample, Some(sender));
            }
        }
        guest.wait(100);
    }
}

#[test]
fn a_flood_is_confirmed_from_as_many_samples_at_any_rate() {
    for rate in [25_000, 10_000_000] {
        let mut guest = Guest::new();
        run(&mut guest, 4, &[(process(8, 501), 53, 3000), (process(7, 501), 80, rate)], 0);
        assert!(guest.blames(7) && guest.sent < 350, "{rate}: {}", guest.sent);
        let stops = |flow: Flow| {
            let stops = |it: &Outcome| matches!(it, Outcome::Confirmed { target, .. } if target.matches(&flow));
            guest.outcomes.iter().any(stops)
        };
        assert!(stops(flow(1, 80)) && !stops(flow(1, 53)) && !stops(flow(2, 80)));
    }
}

#[test]
fn less_than_the_threshold_or_a_peer_that_takes_part_is_no_flood() {
    for (rate, heard) in [(19_000, 0), (500_000, 50_000)] {
        let mut guest = Guest::new();
        run(&mut guest, 20, &[(process(7, 501), 80, rate)], heard);
        assert_eq!(guest.outcomes, []);
    }
}

#[test]
fn a_burst_and_a_busy_peer_that_goes_down_only_raise_alerts() {
    let stream = [(process(7, 501), 80, 50_000)];
    let mut guest = Guest::new();
    run(&mut guest, 2, &stream, 0);
    guest.wait(5000);
    assert!(guest.culprit().is_none() && guest.is_unconfirmed());

    let mut guest = Guest::new();
    run(&mut guest, 5, &stream, 50_000);
    run(&mut guest, 300, &stream, 0);
    assert!(guest.culprit().is_none() && guest.is_unconfirmed());
}

#[test]
fn a_fast_sender_is_not_blamed_for_a_faster_one_that_has_no_name() {
    for (other, culprit) in
        [(Sender::Unknown, Some(&Culprit::Unattributed)), (Sender::Kernel, None)]
    {
        let mut guest = Guest::new();
        run(&mut guest, 10, &[(process(8, 501), 53, 15_000), (other, 80, 40_000)], 0);
        assert_eq!(guest.culprit(), culprit);
    }
}
