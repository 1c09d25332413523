//! What the agent hears of does not grow with a flood.

mod rig;

use std::time::{Duration, Instant};

use rig::Fate::*;
use rig::*;
use xfilter_datapath::{Denials, Direction, Emulator, Frame};
use xfilter_detectors::{Happening, Needs, Traffic, Volume, Watch, network_of};
use xfilter_rules::{Flow, Proto, Target};

fn to(proto: Proto, src_port: u16) -> Flow {
    Flow { src_port, ..flow(proto, "192.0.2.1", 80) }
}

fn volumes(happenings: impl Iterator<Item = Happening>) -> Vec<(u32, u32)> {
    all_volumes(happenings)
        .iter()
        .filter(|it| it.traffic == Traffic::Unasked)
        .map(|it| (it.packets, it.heard))
        .collect()
}

fn all_volumes(happenings: impl Iterator<Item = Happening>) -> Vec<Volume> {
    happenings
        .filter_map(|it| if let Happening::Volume(it) = it { Some(it) } else { None })
        .collect()
}

#[test]
fn a_million_packets_make_few_observations_that_count_them_all() {
    for proto in [Proto::TCP, Proto::UDP, Proto::ICMP] {
        let (rig, start) = (Rig::new(""), Instant::now());
        rig.datapath.control.beat(Duration::ZERO);
        let send =
            |count| rig.datapath.dry_run(Direction::FromGuest, &frame(&to(proto, 1), SYN), count);
        send(4096 * 256).unwrap();
        std::thread::sleep(Duration::from_millis(110));
        send(256).unwrap();
        let told: Vec<_> = rig.datapath.observations.take().map(|it| it.happening).collect();
        assert!(told.len() as u128 <= 65 + start.elapsed().as_millis() / 100, "{proto}");
        assert_eq!(volumes(told.into_iter()).iter().map(|it| it.0).sum::<u32>(), 4097 * 256);
    }
}

#[test]
fn the_peers_part_is_counted_alike_by_the_programs_and_their_twin() {
    // The steps of one exchange, each with whether the guest sends it; and the first report.
    type Case<'a> = (Proto, bool, &'a [(bool, u8)], Option<(u32, u32)>);
    let cases: [Case<'_>; 8] = [
        (Proto::TCP, true, &[(true, SYN), (false, SYN | ACK), (true, RST)], Some((256, 0))),
        (Proto::TCP, true, &[(true, SYN), (false, RST | ACK)], Some((256, 0))),
        (
            Proto::TCP,
            true,
            &[(true, SYN), (false, SYN | ACK), (false, FIN | ACK)],
            Some((256, 255)),
        ),
        (Proto::TCP, true, &[(true, SYN), (false, SYN | ACK), (true, RST | ACK)], Some((256, 255))),
        (Proto::UDP, true, &[(true, 0), (false, 0)], Some((256, 255))),
        (Proto::UDP, false, &[(true, 0), (false, 0)], None),
        (Proto::UDP, true, &[(false, 0), (true, 0)], None),
        (Proto::ICMP, false, &[(true, 0), (false, 0)], Some((256, 0))),
    ];
    for case @ (proto, has_new_ports, steps, expected) in cases {
        let (rig, mut emulator, needs) = (Rig::new(""), Emulator::default(), Needs::default());
        rig.datapath.control.beat(Duration::ZERO);
        for n in 1..300 {
            let flow = to(proto, if has_new_ports { n } else { 1 });
            for &(is_sent, flags) in steps {
                let bytes = frame(&if is_sent { flow } else { back(&flow) }, flags);
                let frame = Frame::new(Duration::ZERO, &bytes, bytes.len());
                if is_sent {
                    assert_eq!(rig.send(&bytes), Pass);
                    emulator.sent(&frame, &needs, &Watch::default());
                } else {
                    rig.reply(&flow, flags);
                    emulator.received(&frame);
                }
            }
        }
        let told = volumes(rig.datapath.observations.take().map(|it| it.happening));
        assert_eq!(told, expected.as_slice(), "{case:?}");
        assert_eq!(told, volumes(emulator.observations.iter().map(|it| it.happening)));
    }
}

#[test]
fn datagrams_fall_into_the_same_volumes_in_the_programs_and_their_twin() {
    // The guest's port, the peer's, who begins, and how many the guest sends for each of the peer's.
    for (ports, is_peer_first, ratio, expected) in [
        ((40_000, 53), false, 1, Traffic::Unasked),
        ((40_000, 443), false, 1000, Traffic::Running),
        ((443, 40_000), true, 10, Traffic::Running),
        ((11_211, 80), true, 10, Traffic::Replies),
    ] {
        for dst in ["198.51.100.7", "2001:db8:1::7"] {
            let (rig, mut emulator) = (Rig::new(""), Emulator::default());
            let flow = Flow { src_port: ports.0, ..flow(Proto::UDP, dst, ports.1) };
            let [sent, received] = [flow, back(&flow)].map(|flow| frame(&flow, 0));
            for n in 0..400 {
                if n % ratio == u32::from(!is_peer_first) % ratio && (n > 0 || is_peer_first) {
                    rig.reply(&flow, 0);
                    emulator.received(&Frame::new(Duration::ZERO, &received, 0));
                }
                assert_eq!(rig.send(&sent), Pass);
                emulator.sent(
                    &Frame::new(Duration::ZERO, &sent, 0),
                    &Needs::default(),
                    &Watch::default(),
                );
            }
            let told = all_volumes(rig.datapath.observations.take().map(|it| it.happening));
            assert_eq!(told, all_volumes(emulator.observations.iter().map(|it| it.happening)));
            assert!(matches!(told[..], [only] if only.traffic == expected), "{told:?}");
        }
    }
}

#[test]
fn a_connections_packets_are_counted_apart_from_stray_ones_with_their_answers() {
    let (rig, known, stray) = (Rig::new(""), to(Proto::TCP, 1), to(Proto::TCP, 2));
    rig.send(&frame(&known, SYN));
    rig.reply(&known, SYN | ACK);
    for _ in 0..2 {
        for flow in [known, stray] {
            rig.datapath.dry_run(Direction::FromGuest, &frame(&flow, ACK), 100_000).unwrap();
        }
        rig.datapath.dry_run(Direction::ToGuest, &frame(&back(&known), ACK), 20_000).unwrap();
        rig.datapath.dry_run(Direction::ToGuest, &frame(&back(&stray), RST), 20_000).unwrap();
        std::thread::sleep(Duration::from_millis(110));
    }
    let told = all_volumes(rig.datapath.observations.take().map(|it| it.happening));
    let sum = |traffic, of: fn(&Volume) -> u32| {
        told.iter().filter(|it| it.traffic == traffic).map(of).sum::<u32>()
    };
    assert!(
        [Traffic::Running, Traffic::Stray]
            .iter()
            .all(|it| (99_000..=200_000).contains(&sum(*it, |it| it.packets)))
    );
    assert!((15_000..25_000).contains(&sum(Traffic::Running, |it| it.heard)));
    assert_eq!(sum(Traffic::Stray, |it| it.heard), 0);
}

#[test]
fn a_first_fragment_counts_for_its_whole_datagram() {
    let (rig, mut emulator) = (Rig::new(""), Emulator::default());
    let mut bytes = frame(&to(Proto::UDP, 1), 0);
    bytes[20] = 0x20;
    bytes[38..40].copy_from_slice(&65_000_u16.to_be_bytes());
    for _ in 0..6 {
        assert_eq!(rig.send(&bytes), Pass);
        emulator.sent(
            &Frame::new(Duration::ZERO, &bytes, 50),
            &Needs::default(),
            &Watch::default(),
        );
    }
    assert_eq!(volumes(rig.datapath.observations.take().map(|it| it.happening)), [(6 * 44, 0)]);
    assert_eq!(volumes(emulator.observations.iter().map(|it| it.happening)), [(6 * 44, 0)]);
}

#[test]
fn samples_are_taken_of_the_watched_network_alone() {
    let rig = Rig::new("");
    let flood = to(Proto::UDP, 1);
    let floods = vec![(
        Target { ip: Some(network_of(flood.dst)), port: None, proto: Some(Proto::UDP) },
        Traffic::Unasked,
    )];
    rig.datapath.watch(&Watch { floods, floods_one_in: 1000, ..Watch::default() });
    for flow in [flood, flow(Proto::UDP, "198.51.100.1", 80)] {
        rig.datapath.dry_run(Direction::FromGuest, &frame(&flow, 0), 50_000).unwrap();
    }
    let samples: Vec<_> = rig.datapath.samples.take().flatten().collect();
    assert!((10..105).contains(&samples.len()), "{}", samples.len());
    assert!(samples.iter().all(|(it, _)| it.packet.flow == flood && it.headers.len() == 42));
}

#[test]
fn a_blocked_flood_is_rationed_and_packets_of_another_length_are_not() {
    let (rig, mut denials) = (Rig::new("deny uid 5"), Denials::default());
    let attacked = (0..64).find_map(|n| denials.note(to(Proto::TCP, n), 40)).unwrap();
    rig.datapath.control.set_attacked(&attacked);
    let start = Instant::now();
    let held = (0..30_000).filter(|n| rig.send(&frame(&to(Proto::TCP, *n), SYN)) == Hold).count();
    assert!((64..=70 + start.elapsed().as_millis()).contains(&(held as u128)), "{held}");
    let longer = |n, more| [frame(&to(Proto::TCP, n), SYN), vec![0; more]].concat();
    assert!((0..1000).all(|n| rig.send(&longer(n, 4)) == Hold));

    let attacked = (0..64).find_map(|n| denials.note(to(Proto::TCP, n), 60)).unwrap();
    rig.datapath.control.set_attacked(&attacked);
    let with_options = |n| {
        let mut bytes = longer(n, 20);
        bytes[46] = 10 << 4;
        bytes
    };
    assert!((0..1000).any(|n| rig.send(&longer(n, 20)) == Drop), "a payload");
    assert!((0..1000).all(|n| rig.send(&with_options(n)) == Hold), "what connect() makes");
}

#[test]
fn an_unfinished_checksum_is_told_from_a_whole_one() {
    for (dst, at, partial) in [("192.0.2.1", 50, 0x84e4_u16), ("2001:db8::1", 70, 0x5d8d)] {
        let mut bytes = frame(&flow(Proto::TCP, dst, 80), 0);
        let xfilter_packets::Parsed::Packet(packet) = xfilter_packets::parse(&bytes) else {
            panic!()
        };
        assert!(!packet.has_unfinished_checksum(&bytes, bytes.len()));
        bytes[at..at + 2].copy_from_slice(&partial.to_be_bytes());
        assert!(packet.has_unfinished_checksum(&bytes, bytes.len()), "{dst}");
    }
}

#[test]
fn a_connections_size_includes_what_comes_with_its_fin() {
    let (rig, flow) = (Rig::new(""), flow(Proto::TCP, "192.0.2.1", 443));
    rig.send(&frame(&flow, SYN));
    rig.reply(&flow, SYN | ACK);
    let mut last = frame(&back(&flow), FIN | ACK);
    last.resize(last.len() + 1000, 0);
    last[16..18].copy_from_slice(&1040_u16.to_be_bytes());
    rig.datapath.dry_run(Direction::ToGuest, &last, 1).unwrap();
    let positions = rig.datapath.observations.take().filter_map(|it| match it.happening {
        Happening::Established { position } => Some(position),
        Happening::Closed { position } => position,
        _ => None,
    });
    assert_eq!(positions.collect::<Vec<_>>(), [1, 1001]);
}
