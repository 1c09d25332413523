//! Holds the programs to the Rust that repeats their logic.

mod rig;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use ipnet::IpNet;
use proptest::prelude::*;
use rig::Fate::*;
use rig::*;
use xfilter_datapath::{Direction, Emulator, Frame};
use xfilter_detectors::{Histogram, Needs, Observation, Watch};
use xfilter_model::Field;
use xfilter_packets::{Kind, Packet, Parsed, parse};
use xfilter_rules::{Action, Flow, Proto, Question, Situation};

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
                let denied = flow.proto == Proto::ICMP
                    || (flow.proto.is_tcp_or_udp() && flow.dst_port == 53);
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
        r"((deny|deny|deny|allow) ip {network}(,10\.0\.0\.[49])?( port ([1-3]|[1-2]-[2-3]|3-65535)(,[24])?( proto (tcp|udp))?| proto (icmp|udp))?( uid 1)?( initiated)?( vm web origin auto spares 10\.0\.0\.[14]:[0-3](,10\.0\.0\.1:2|,\[2001:db8::3\]:[14])?)?\n){{0,12}}"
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
        let text = valid_lines(&text);
        rig.set(&text);
        let rules = numbered(&text);
        for (dst, port) in
            destinations.iter().flat_map(|dst| [0, 1, 2, 3, 4, 65_535].map(|port| (dst, port)))
        {
            for (proto, accepted) in
                [(Proto::TCP, false), (Proto::TCP, true), (Proto::UDP, false), (Proto::ICMP, false)]
            {
                next_port.set(next_port.get().wrapping_add(1));
                let port = if proto == Proto::ICMP { 0 } else { port };
                let flow = Flow { src_port: next_port.get(), ..flow(proto, dst, port) };
                let situation = if accepted { Situation::Accepted } else { Situation::Initiated };
                let question = Question {
                    flow,
                    situation,
                    opens: !accepted,
                    distrusts_unknown: false,
                    is_unheld: false,
                };
                let any = |action, by_sender| {
                    rules.iter().any(|(_, r)| {
                        r.action == action && r.names_sender() == by_sender && question.concerns(r)
                    })
                };
                let expected = match () {
                    () if any(Action::Allow, false) => Pass,
                    () if any(Action::Deny, false) && !any(Action::Allow, true) => Drop,
                    () if any(Action::Deny, false) || any(Action::Deny, true) => Hold,
                    () if !accepted && any(Action::Allow, true) => Hold,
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

/// Lists this long are searched through guides, which clusters of every size make several deep.
#[test]
fn long_lists_decide_rightly_on_both_sides_of_every_boundary() {
    let rig = Rig::new("");
    let cluster = (any::<bool>(), any::<u128>(), 0..128_u32, 1..120_usize);
    let check = |(clusters, seed): (Vec<(bool, u128, u32, usize)>, u64)| {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut denied: Vec<(IpNet, u16)> = Vec::new();
        for (is_ipv4, centre, spread, count) in clusters {
            for _ in 0..count {
                let bits = centre ^ (random.u128(..) >> spread);
                let address = match is_ipv4 {
                    true => IpAddr::from(*bits.to_be_bytes().first_chunk::<4>().unwrap()),
                    false => Ipv6Addr::from_bits(bits).into(),
                };
                let length = IpNet::from(address).prefix_len() - random.u8(..3);
                let port = random.u16(2..u16::MAX) >> (spread % 8) | 2;
                denied.push((IpNet::new(address, length).unwrap().trunc(), port));
            }
        }
        let rule = |(network, port): &(IpNet, u16)| format!("deny ip {network} port {port}\n");
        rig.set(&denied.iter().map(rule).collect::<String>());
        for (network, port) in &denied {
            let hosts = [network.network(), network.broadcast()];
            let beside = |host, step: i8| match host {
                IpAddr::V4(v4) => IpAddr::V4(v4.to_bits().wrapping_add_signed(step.into()).into()),
                IpAddr::V6(v6) => IpAddr::V6(v6.to_bits().wrapping_add_signed(step.into()).into()),
            };
            let probes = [beside(hosts[0], -1), hosts[0], hosts[1], beside(hosts[1], 1)];
            let ports = [port - 1, port.wrapping_add(1)].map(|port| (hosts[0], port));
            for (dst, port) in probes.map(|dst| (dst, *port)).into_iter().chain(ports) {
                let is_denied = denied.iter().any(|it| it.0.contains(&dst) && it.1 == port);
                rig.review();
                let fate = rig.send(&frame(&flow(Proto::TCP, &dst.to_string(), port), SYN));
                prop_assert_eq!(fate, if is_denied { Drop } else { Pass }, "{} {}", dst, port);
            }
        }
        Ok(())
    };
    runner(100).run(&(prop::collection::vec(cluster, 1..8), any::<u64>()), check).unwrap();
}

#[test]
fn the_twin_reports_what_the_programs_do() {
    let (rig, needs) = (Rig::new(""), Needs::default());
    let proto =
        prop::sample::select(vec![Proto::TCP, Proto::TCP, Proto::TCP, Proto::UDP, Proto::ICMP]);
    let flags = prop::sample::select(vec![SYN, SYN | ACK, ACK, FIN | ACK, RST, RST | ACK, FIN]);
    let steps = prop::collection::vec((any::<bool>(), flags), 0..14);
    let next_port = std::cell::Cell::new(0_u16);
    let check = |(proto, port, steps): (Proto, u16, Vec<(bool, u8)>)| {
        let mut emulator = Emulator::default();
        next_port.set(next_port.get() + 1);
        let flow = Flow { src_port: next_port.get(), ..flow(proto, "192.0.2.1", port) };
        rig.datapath.control.beat(Duration::MAX);
        for (is_sent, flags) in steps {
            let bytes = frame(&if is_sent { flow } else { back(&flow) }, flags);
            let frame = Frame::new(Duration::ZERO, &bytes, bytes.len());
            rig.review();
            if is_sent {
                emulator.sent(&frame, &needs, &Watch::default());
                prop_assert_eq!(rig.send(&bytes), Pass);
            } else {
                emulator.received(&frame);
                rig.datapath.dry_run(Direction::ToGuest, &bytes, 1).unwrap();
            }
        }
        // Volumes add up over all the cases.
        let told = rig.datapath.observations.take().filter(|it| it.flow.src == flow.src);
        let timeless = told.map(|it| Observation { time: Duration::ZERO, ..it });
        prop_assert_eq!(timeless.collect::<Vec<_>>(), emulator.observations);
        Ok(())
    };
    runner(3000).run(&(proto, 53..55_u16, steps), check).unwrap();
}

#[test]
fn the_twin_reads_each_field_as_the_programs_do() {
    let rig = Rig::new("");
    let proto = prop::sample::select(vec![Proto::TCP, Proto::UDP, Proto::ICMP]);
    let dst = prop::sample::select(vec!["192.0.2.1", "2001:db8::1"]);
    let flags = prop::sample::select(vec![SYN, SYN | ACK, ACK, RST]);
    let options = prop::collection::vec(prop::sample::select(vec![0, 1, 1, 2, 4, 8, 10, 77]), 20);
    let damage = || prop::collection::vec((14..100_usize, any::<u8>()), 0..3);
    let shape = (proto, dst, flags, options, 0..3_usize, prop::collection::vec(Just(60), 0..2));
    let cases = (shape, damage(), prop::sample::select(vec![2, 10, 256, 1024]));
    type Shape<'a> = (Proto, &'a str, u8, Vec<u8>, usize, Vec<u8>);
    let next_port = std::cell::Cell::new(0_u16);
    let check = |(shape, damage, bins): (Shape<'_>, Vec<(usize, u8)>, u32)| {
        let (proto, dst, flags, options, tags, extensions) = shape;
        next_port.set(next_port.get() + 1);
        let mut flow = flow(proto, dst, next_port.get());
        // Damage must not turn it into an earlier case's, which the programs remember.
        let own = u32::from(next_port.get()).wrapping_mul(0x9e37_79b1);
        flow.dst = match flow.dst {
            IpAddr::V4(_) => Ipv4Addr::from_bits(own).into(),
            IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits() + u128::from(own)).into(),
        };
        let mut bytes = frame(&flow, flags);
        if proto == Proto::TCP {
            let at = bytes.len() - 8;
            bytes[at] = 10 << 4;
        }
        bytes.extend(options);
        bytes[if flow.dst.is_ipv4() { 17 } else { 19 }] += 20;
        let mut frames = vec![dressed(bytes, tags, &extensions); 2];
        for (at, value) in damage {
            frames[1].get_mut(at).into_iter().for_each(|byte| *byte = value);
        }
        let needs = Needs { fields: Field::ALL.into(), bins, ..Needs::default() };
        rig.provide(&needs);
        let mut emulator = Emulator::default();
        for bytes in &frames {
            rig.review();
            prop_assert_eq!(rig.send(bytes), Pass);
            emulator.sent(
                &Frame::new(Duration::ZERO, bytes, bytes.len()),
                &needs,
                &Watch::default(),
            );
        }
        let sparse = |counts: Vec<(Field, Histogram)>| {
            let filled = |it: Histogram| it.bins.into_iter().enumerate().filter(|it| it.1 > 0);
            let sparse =
                counts.into_iter().map(|(field, it)| (field, it.changes, filled(it).collect()));
            sparse.collect::<Vec<(_, _, Vec<_>)>>()
        };
        prop_assert_eq!(
            sparse(rig.datapath.histograms.take(&needs)),
            sparse(emulator.take_histograms(&needs))
        );
        Ok(())
    };
    runner(1500).run(&cases, check).unwrap();
}
