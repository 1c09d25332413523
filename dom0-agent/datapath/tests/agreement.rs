//! Holds the programs to the Rust that repeats their logic.

mod rig;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use rig::{Fate::*, *};
use xfilter_datapath::{Kind, Packet, Parsed, parse};
use xfilter_rules::{Action, Flow, Proto, Question, Situation};

fn runner(cases: u32) -> TestRunner {
    TestRunner::new(ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })
}

/// Wraps a plain frame in VLAN tags, and IPv4 options or IPv6 extension headers.
fn dressed(mut frame: Vec<u8>, tags: usize, extensions: &[u8]) -> Vec<u8> {
    let is_ipv4 = frame[12] == 8;
    for &kind in extensions {
        if is_ipv4 {
            frame.splice(34..34, [1; 4]);
            frame[14] += 1;
            frame[17] += 4;
        } else {
            let header = match kind {
                44 => vec![frame[20], 0, 0, 1, 0, 0, 0, 9],
                51 => [vec![frame[20], 2], vec![0; 14]].concat(),
                _ => [vec![frame[20], 1], vec![0; 14]].concat(),
            };
            frame[19] += u8::try_from(header.len()).unwrap();
            frame[20] = kind;
            frame.splice(54..54, header);
        }
    }
    for ethertype in [[0x81, 0], [0x88, 0xa8], [0x91, 0]].iter().take(tags) {
        frame.splice(12..12, [ethertype[0], ethertype[1], 0, 5]);
    }
    frame
}

/// A flow, its TCP flags, VLAN tags, extension headers, bytes to overwrite, and bytes to cut off.
type Damaged = (Flow, u8, usize, Vec<u8>, Vec<(usize, u8)>, usize);

fn flows() -> impl Strategy<Value = Flow> {
    let proto = prop::sample::select(vec![Proto::TCP, Proto::UDP]);
    (proto, prop::sample::select(vec!["192.0.2.1", "2001:db8::1"]), 52..55_u16)
        .prop_map(|(p, dst, port)| flow(p, dst, port))
}

#[test]
fn tags_options_and_extension_headers_hide_nothing() {
    let rig = Rig::new("deny port 53");
    for tags in 0..=2 {
        for extensions in [&[][..], &[0], &[60, 44], &[51, 43, 60, 0], &[60; 8]] {
            for (proto, dst) in [(Proto::TCP, "192.0.2.1"), (Proto::UDP, "2001:db8::1")] {
                for (port, fate) in [(53, Drop), (54, Pass)] {
                    rig.review();
                    let flow = flow(proto, dst, port);
                    let bytes = dressed(frame(&flow, SYN), tags, extensions);
                    assert_eq!(rig.send(&bytes), fate, "{flow} {tags} {extensions:?}");
                    assert!(matches!(parse(&bytes), Parsed::Packet(packet) if packet.flow == flow));
                }
            }
        }
    }
}

#[test]
fn both_parsers_read_damaged_frames_alike_and_none_slips_past_a_deny() {
    let rig = Rig::new("deny port 53\ndeny proto icmp");
    let extensions = prop::collection::vec(prop::sample::select(vec![0, 43, 44, 51, 60]), 0..10);
    let damage = prop::collection::vec((12..140_usize, prop_oneof![0..64_u8, any::<u8>()]), 0..4);
    let cases = (flows(), any::<u8>(), 0..4_usize, extensions, damage, 0..40_usize);
    let check = |case: Damaged| {
        let (flow, flags, tags, extensions, damage, cut) = case;
        let mut bytes = dressed(frame(&flow, flags), tags, &extensions);
        for (at, value) in damage {
            bytes.get_mut(at).into_iter().for_each(|byte| *byte = value);
        }
        // The kernel refuses to run a test frame whose ethertype promises more than it holds.
        let shortest = if bytes[12] == 8 { 34 } else { 54 };
        bytes.truncate((bytes.len() - cut.saturating_sub(15)).max(shortest));
        prop_assume!(bytes.len() >= shortest);
        rig.review();
        let malformed = rig.datapath.counters().unwrap().malformed;
        let fate = rig.send(&bytes);
        let parsed = parse(&bytes);
        prop_assert_eq!(
            rig.datapath.counters().unwrap().malformed > malformed,
            parsed == Parsed::Malformed
        );
        match parsed {
            Parsed::NotIp => prop_assert_eq!(fate, Pass),
            Parsed::Malformed => prop_assert_eq!(fate, Drop),
            Parsed::LaterFragment => {}
            Parsed::Packet(Packet { flow, kind, header_bytes, .. }) => {
                let Parsed::Packet(cut) = parse(&bytes[..header_bytes]) else {
                    panic!("no headers")
                };
                prop_assert_eq!(cut.flow, flow);
                let denied =
                    flow.proto == Proto::ICMP || (flow.proto.has_ports() && flow.dst_port == 53);
                prop_assert_eq!(fate, if denied { Drop } else { Pass });
                prop_assert!(denied || kind != Kind::Opening || rig.datapath.flows.contains(&flow));
            }
        }
        Ok(())
    };
    runner(20_000).run(&cases, check).unwrap();
}

#[test]
fn the_compiled_table_decides_as_the_rules_do() {
    let rig = Rig::new("");
    let network = r"(\*|0\.0\.0\.0/0|::/[01]|10\.0\.0\.0/(8|2[4-9]|3[0-2])|10\.0\.0\.[1-4]|2001:db8::/(32|12[5-8])|255\.255\.255\.255|ffff::/16)";
    let rule = format!(
        r"((deny|deny|deny|allow) ip {network}( port ([1-3]|[1-2]-[2-3]|3-65535)( proto (tcp|udp))?| proto (icmp|udp))?( uid 1)?( initiated)?\n){{0,12}}"
    );
    let destinations = [
        "10.0.0.0",
        "10.0.0.1",
        "10.0.0.4",
        "10.0.0.9",
        "10.1.0.0",
        "11.0.0.0",
        "255.255.255.255",
        "::2",
        "2001:db8::",
        "2001:db8::3",
        "ffff::1",
    ];
    let next_port = std::cell::Cell::new(0_u16);
    let check = |text: String| {
        rig.set(&text);
        let rules = numbered(&text);
        for (dst, port) in
            destinations.iter().flat_map(|dst| [0, 1, 2, 3, 4, 65_535].map(|port| (dst, port)))
        {
            for (proto, accepted) in
                [(Proto::TCP, false), (Proto::TCP, true), (Proto::UDP, false), (Proto::ICMP, false)]
            {
                next_port.set(next_port.get().wrapping_add(1));
                let flow = Flow { src_port: next_port.get(), ..flow(proto, dst, port) };
                let situation = if accepted { Situation::Accepted } else { Situation::Initiated };
                let question =
                    Question { flow, situation, opens: !accepted, distrusts_unknown: false };
                let any = |action, by_sender| {
                    rules.iter().any(|(_, r)| {
                        r.action == action && r.names_sender() == by_sender && question.concerns(r)
                    })
                };
                let is_attempt = !accepted && proto.has_ports();
                let expected = match () {
                    () if any(Action::Allow, false) => Pass,
                    () if any(Action::Deny, false) && !any(Action::Allow, true) => Drop,
                    () if any(Action::Deny, false) || any(Action::Deny, true) => Hold,
                    () if is_attempt && any(Action::Allow, true) => Hold,
                    () => Pass,
                };
                if accepted {
                    rig.reply(&flow, SYN);
                }
                rig.review();
                prop_assert_eq!(
                    rig.send(&frame(&flow, if accepted { ACK } else { SYN })),
                    expected,
                    "{}",
                    flow
                );
            }
        }
        Ok(())
    };
    runner(200).run(&prop::string::string_regex(&rule).unwrap(), check).unwrap();
}

#[test]
fn many_rules_and_deep_nesting_are_all_enforced() {
    let nested = (8..=32).map(|length| format!("deny ip 10.0.0.0/{length} port {length}\n"));
    let hosts = (0..20_000).map(|n| format!("deny ip 10.1.{}.{} port 80\n", n / 256, n % 256));
    let rig = Rig::new(&nested.chain(hosts).collect::<String>());
    let fate = |dst, port| rig.send(&frame(&flow(Proto::TCP, dst, port), SYN));
    assert!((8..=32).all(|port| fate("10.0.0.0", port) == Drop));
    assert_eq!(
        [fate("10.1.78.31", 80), fate("10.1.78.31", 8), fate("10.1.78.32", 80)],
        [Drop, Drop, Pass]
    );
}
