//! Limits, in the real programs. Their periods are hours, so that no bucket refills during a test.

mod rig;

use std::cell::Cell;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use rig::Fate::*;
use rig::*;
use xfilter_datapath::{Direction, Flags, Limit, Probed};
use xfilter_model::{HitCount, Lifetime, Ruling};
use xfilter_packets::{Parsed, parse};
use xfilter_rules::{Flow, Process, Proto, Question, Sender, Situation, Unit, Verdict, decide};

fn to(proto: Proto, dst_port: u16, src_port: u16) -> Flow {
    Flow { src_port, ..flow(proto, "192.0.2.1", dst_port) }
}

fn opened(rig: &Rig, dst_port: u16, src_ports: std::ops::Range<u16>) -> usize {
    let passes = |src_port: &u16| {
        rig.review();
        rig.send(&frame(&to(Proto::TCP, dst_port, *src_port), SYN)) == Pass
    };
    src_ports.filter(passes).count()
}

fn verdict(rules: &str, flow: Flow, sender: &Sender) -> Verdict {
    let question = Question {
        flow,
        situation: Situation::Initiated,
        opens: true,
        distrusts_unknown: false,
        is_unheld: false,
    };
    decide(numbered(rules).iter().map(|(id, rule)| (*id, rule)), &question, sender)
}

#[test]
fn a_limit_on_flows_has_one_periods_burst_for_all_that_it_matches_and_leaves_open_ones_alone() {
    let rig = Rig::new("limit 10 flows/h port 22,23");
    assert_eq!(
        (opened(&rig, 22, 1..7), opened(&rig, 23, 1..7), opened(&rig, 24, 1..21)),
        (6, 4, 20)
    );
    assert_eq!(opened(&rig, 22, 1..7), 6, "SYNs that are sent again");
    assert!((0..1000).all(|_| rig.send(&frame(&to(Proto::TCP, 22, 1), ACK)) == Pass));
    assert_eq!(rig.datapath.take_hits().unwrap(), [(1, HitCount { all: 2, novel: 1 })]);

    rig.set("limit 10 flows/h port 22,23\ndeny port 9");
    assert_eq!(opened(&rig, 22, 100..110), 0, "a change of other rules refills nothing");
    rig.datapath.control.set_flags(Flags { observe: true, ..Flags::default() });
    assert_eq!((opened(&rig, 22, 200..205), rig.datapath.counters().unwrap().would_drop), (5, 5));
}

#[test]
fn what_passes_is_the_rate_and_a_tenth_of_a_second_more() {
    // A datagram has 36 bytes.
    for rule in ["limit 2000 packets/s", "limit 576 kbit/s", "limit 120000 packets/min"] {
        let (rig, datagram) = (Rig::new(rule), frame(&to(Proto::UDP, 53, 1), 0));
        let passed = || rig.datapath.counters().unwrap().passed as f64;
        let start = Instant::now();
        for _ in 0..2 {
            rig.datapath.dry_run(Direction::FromGuest, &datagram, 10_000).unwrap();
            std::thread::sleep(Duration::from_millis(150));
        }
        let most = 2000.0 * (start.elapsed().as_secs_f64() + 0.1) + 1.0;
        assert!((400.0..=most).contains(&passed()), "{rule}: {}", passed());
        assert!(rig.datapath.counters().unwrap().dropped > 10_000);
    }
}

#[test]
fn every_fragment_is_paid_for_and_a_datagram_that_has_begun_leaves_whole() {
    let rig = Rig::new("limit 100 packets/h proto 47");
    let passed = |proto: Proto, id, fragments| {
        let passes = |offset: &u8| {
            let mut bytes = frame(&to(proto, 0, 0), 0);
            bytes[18..22].copy_from_slice(&[0, id, 0x20, *offset]);
            bytes[23] = proto.number();
            rig.send(&bytes) == Pass
        };
        (0..fragments).filter(passes).count()
    };
    assert_eq!((passed(Proto::new(47), 1, 44), passed(Proto::new(47), 2, 44)), (44, 0));
    assert_eq!(passed(Proto::new(50), 1, 200), 200, "another flow's");
    rig.set("limit 99 packets/h proto 47");
    assert!(passed(Proto::new(47), 3, 200) < 50, "more than a datagram has");
}

#[test]
fn the_programs_pick_the_limits_that_the_rules_do() {
    let (rig, next_port) = (Rig::new(""), Cell::new(0_u16));
    let rule = r"((allow|deny|(limit [1-4] (flows|packets)/h)|(limit [1-4] flows/h))( ip (192\.0\.2\.1|192\.0\.2\.0/24|10\.0\.0\.1))?( port (5[34]|53,55|1-60))?\n){1,6}";
    let check = |text: String| {
        rig.set("");
        rig.set(&text);
        let (rules, limits) =
            (numbered(&text), verdict(&text, to(Proto::UDP, 53, 0), &Sender::Kernel));
        let count = |unit| {
            limits
                .limits()
                .on(unit)
                .map(|id| rules[usize::try_from(id).unwrap() - 1].1.action.rate().unwrap().count)
        };
        let expected = match (limits.drops(), count(Unit::Packets)) {
            (true, _) => 0,
            (_, Some(_)) => 1,
            _ => count(Unit::Flows).unwrap_or(6),
        };
        let passes = |_: &u8| {
            next_port.set(next_port.get() + 1);
            rig.review();
            rig.send(&frame(&to(Proto::UDP, 53, next_port.get()), 0)) == Pass
        };
        prop_assert_eq!((0..6).filter(passes).count() as u64, expected);
        let mut hit: Vec<_> =
            rig.datapath.take_hits().unwrap().into_iter().map(|it| it.0).collect();
        hit.retain(|id| {
            limits.rule() != Some(*id) && limits.limits().rules().all(|its| its != *id)
        });
        prop_assert!(hit.is_empty() || !matches!(limits, Verdict::Limit(_)), "{:?}", hit);
        Ok(())
    };
    runner(150).run(&prop::string::string_regex(rule).unwrap(), check).unwrap();
}

#[test]
fn a_held_flow_spends_from_the_same_buckets() {
    let text = "limit 3 flows/h port 22\nlimit 1 packets/h port 53 uid 5";
    let (rig, rules) = (Rig::new(text), numbered(text));
    let spend = || rig.datapath.table_slots.buckets.spend_flow(Limit::of(1, &rules[0].1).unwrap());
    assert_eq!((spend(), opened(&rig, 22, 1..2), spend()), (true, 1, true));
    assert_eq!((spend(), opened(&rig, 22, 2..9)), (false, 0));

    let datagram = frame(&to(Proto::UDP, 53, 1), 0);
    assert_eq!(rig.send(&datagram), Hold);
    let Parsed::Packet(packet) = parse(&datagram) else { panic!() };
    let verdict =
        verdict(text, packet.flow, &Sender::Process(Process { uid: 5, ..Process::default() }));
    let ruling = Ruling {
        verdict,
        accepted: false,
        lifetime: Lifetime::Flow,
        await_answer: true,
        is_muted: false,
    };
    rig.datapath.flows.record(&packet, Probed::NOT, &ruling, &rig.datapath.control).unwrap();
    assert_eq!([(); 3].map(|()| rig.send(&datagram)), [Pass, Drop, Drop]);
}

#[test]
fn detectors_see_what_is_allowed_or_limited_until_it_has_been_dealt_with() {
    let rig = Rig::new(
        "allow port 1\nlimit 99 flows/h port 2\nlimit 99 flows/h port 3 vm web origin auto",
    );
    let told = |src_port| {
        (1..=3).for_each(|port| _ = opened(&rig, port, src_port..src_port + 1));
        rig.datapath.observations.take().map(|it| it.flow.dst_port).collect::<Vec<_>>()
    };
    assert_eq!(told(1), [1, 2]);
    rig.datapath.control.mute([1]);
    assert_eq!(told(2), [2]);
}

#[test]
fn retries_are_told_from_a_scan_among_a_rules_hits() {
    let rig = Rig::new("deny port 1-500");
    (1..=100).for_each(|port| _ = opened(&rig, port, 1..2));
    assert_eq!(rig.datapath.take_hits().unwrap(), [(1, HitCount { all: 100, novel: 100 })]);
    opened(&rig, 443, 1..101);
    assert_eq!(rig.datapath.take_hits().unwrap(), [(1, HitCount { all: 100, novel: 1 })]);
}
