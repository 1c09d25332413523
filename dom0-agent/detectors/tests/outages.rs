//! An outage makes no rule, and nothing but an outage passes for one.

mod guest;

use std::net::Ipv4Addr;

use guest::{Guest, flow, process};
use xfilter_detectors::Happening::Answered;
use xfilter_detectors::Outcome;
use xfilter_rules::Flow;

const RESOLVER: u32 = 60_000;

fn saw_outage(guest: &Guest) -> bool {
    guest.outcomes.iter().any(|outcome| matches!(outcome, Outcome::Outage(_)))
}

fn neighbour() -> Flow {
    Flow { dst: Ipv4Addr::new(10, 0, 0, 5).into(), ..flow(0, 5432) }
}

/// Tries a new destination every 10 ms, and does `beside` before every tenth.
fn try_in_vain(guest: &mut Guest, nth: impl Fn(u16) -> Flow, beside: impl Fn(&mut Guest)) {
    for n in 100..1100 {
        if n % 10 == 0 {
            beside(guest);
        }
        guest.send(nth(n), &process(7, 8), None);
        guest.wait(10);
    }
}

fn shapes() -> [fn(u16) -> Flow; 2] {
    [|n| flow(n.into(), 25), |n| flow(1, n)]
}

#[test]
fn a_regular_client_of_hosts_or_of_ports_is_spared_while_its_neighbours_answer() {
    for nth in shapes() {
        let mut guest = Guest::new();
        (1..50).for_each(|n| guest.send(nth(n), &process(7, 8), Some(Answered)));
        try_in_vain(&mut guest, nth, |it| it.send(neighbour(), &process(9, 9), Some(Answered)));
        assert!(guest.culprit().is_none() && saw_outage(&guest));
    }
}

#[test]
fn a_job_that_starts_in_an_outage_is_spared_if_the_resolver_has_gone_silent_too() {
    for nth in shapes() {
        let mut guest = Guest::new();
        guest.send(flow(RESOLVER, 53), &process(9, 9), Some(Answered));
        try_in_vain(&mut guest, nth, |it| it.send(flow(RESOLVER, 53), &process(9, 9), None));
        assert!(guest.culprit().is_none() && saw_outage(&guest));
    }
}

#[test]
fn silence_is_no_outage_if_nothing_that_used_to_answer_shares_it() {
    for nth in shapes() {
        let mut guest = Guest::new();
        guest.send(flow(RESOLVER, 53), &process(9, 9), Some(Answered));
        guest.send(nth(1), &process(7, 8), Some(Answered));
        try_in_vain(&mut guest, nth, |_| {});
        assert!(guest.blames(7) && !saw_outage(&guest) && guest.sent < 200);
    }
}

#[test]
fn a_regular_client_that_turns_scanner_is_convicted_while_anything_else_gets_through() {
    for nth in shapes() {
        let mut guest = Guest::new();
        (1..50).for_each(|n| guest.send(nth(n), &process(7, 8), Some(Answered)));
        let look_up = |it: &mut Guest| it.send(flow(RESOLVER, 53), &process(9, 9), Some(Answered));
        try_in_vain(&mut guest, nth, look_up);
        assert!(guest.blames(7) && guest.sent < 400);
    }
}

#[test]
fn what_is_under_way_when_an_outage_ends_convicts_nobody() {
    for last in 300..460 {
        let mut guest = Guest::new();
        for host in 1..800 {
            let is_up = !(50..last).contains(&host);
            guest.send(flow(host, 443), &process(7, 8), is_up.then_some(Answered));
            guest.wait(5);
        }
        assert!(guest.culprit().is_none(), "{last}");
    }
}

#[test]
fn hosts_that_used_to_answer_are_no_evidence_when_only_they_are_cut_off() {
    let mut guest = Guest::new();
    for is_up in [true, false, false] {
        for host in 1..400 {
            guest.send(flow(RESOLVER, 53), &process(9, 9), Some(Answered));
            guest.send(flow(host, 443), &process(7, 8), is_up.then_some(Answered));
        }
        guest.wait(300_000);
    }
    assert!(guest.culprit().is_none());
}

#[test]
fn an_outage_that_begins_during_an_inquiry_convicts_nobody() {
    let mut guest = Guest::new();
    (1..106).for_each(|host| guest.send(flow(host, 25), &process(7, 8), None));
    guest.wait(2000);
    assert!(matches!(guest.outcomes[..], [Outcome::Suspected { .. }]));
    guest.send(flow(RESOLVER, 53), &process(9, 9), Some(Answered));
    try_in_vain(
        &mut guest,
        |n| flow(u32::from(n) + 100, 25),
        |it| it.send(flow(RESOLVER, 53), &process(9, 9), None),
    );
    assert!(guest.culprit().is_none() && saw_outage(&guest));
}
