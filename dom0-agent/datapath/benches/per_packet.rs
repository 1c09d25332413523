//! The datapath's time per packet, beside the floor program's. Needs root.

#[path = "../tests/rig/mod.rs"]
mod rig;

#[allow(clippy::all, clippy::undocumented_unsafe_blocks, clippy::cast_possible_truncation)]
mod floor {
    include!(concat!(env!("OUT_DIR"), "/floor.skel.rs"));
}

use std::mem::MaybeUninit;
use std::time::Duration;

use libbpf_rs::ProgramInput;
use libbpf_rs::skel::{OpenSkel, SkelBuilder};
use rig::*;
use xfilter_datapath::{Direction, Lifetime, Parsed, Ruling, parse};
use xfilter_detectors::{Field, Needs};
use xfilter_rules::Proto;

const REPEAT: i32 = 200_000;
const ROUNDS: usize = 31;
const TARGET: f64 = 1.5;

fn main() {
    let mut storage = MaybeUninit::uninit();
    let floor = floor::FloorSkelBuilder::default().open(&mut storage).unwrap().load().unwrap();
    let (idle, ruled) = (Rig::new(""), Rig::new("deny uid 501"));
    let counting = Rig::new("");
    counting.provide(&Needs { fields: Field::ALL.into(), bins: 256, ..Needs::default() });
    let [tcp, udp] =
        [Proto::TCP, Proto::UDP].map(|proto| frame(&flow(proto, "192.0.2.1", 80), ACK));
    for bytes in [&tcp, &udp] {
        let Parsed::Packet(packet) = parse(bytes) else { panic!("not a packet") };
        let ruling = Ruling {
            denied_by: None,
            accepted: false,
            lifetime: Lifetime::Flow,
            await_answer: false,
        };
        ruled.datapath.flows.record(&packet, &ruling, &ruled.datapath.control).unwrap();
    }
    let two_way = flow(Proto::UDP, "192.0.2.1", 443);
    let answered = frame(&two_way, 0);
    idle.send(&answered);
    idle.reply(&two_way, 0);
    let time_floor = || {
        let input = ProgramInput {
            data_in: Some(&tcp),
            repeat: REPEAT.cast_unsigned(),
            ..Default::default()
        };
        floor.progs.floor_program.test_run(input).unwrap().duration
    };

    println!(
        "Datapath, per packet (median of {ROUNDS} rounds of {REPEAT} runs, alternating with the floor)"
    );
    println!("{:<22}{:>9}{:>9}{:>8}  target {TARGET}", "case", "xFilter", "floor", "ratio");
    for (case, rig, direction, bytes) in [
        ("idle, TCP", &idle, Direction::FromGuest, &tcp),
        ("idle, UDP", &idle, Direction::FromGuest, &answered),
        ("idle, one-way UDP", &idle, Direction::FromGuest, &udp),
        ("cache hit, TCP", &ruled, Direction::FromGuest, &tcp),
        ("cache hit, UDP", &ruled, Direction::FromGuest, &udp),
        ("every histogram, TCP", &counting, Direction::FromGuest, &tcp),
        ("to the guest, TCP", &ruled, Direction::ToGuest, &tcp),
    ] {
        let round = |_| {
            let (action, time) = rig.datapath.dry_run(direction, bytes, REPEAT).unwrap();
            assert_eq!(action, -1, "{case}: the packet did not pass");
            (time, time_floor())
        };
        let (ours, floors): (Vec<_>, Vec<_>) = (0..ROUNDS).map(round).unzip();
        let (ours, floor) = (median(ours), median(floors));
        let ratio = ours.div_duration_f64(floor);
        let result = match ratio <= TARGET {
            _ if std::ptr::eq(rig, &counting) => "no target",
            true => "met",
            false => "MISSED",
        };
        println!(
            "{case:<22}{:>6} ns{:>6} ns{ratio:>8.2}  {result}",
            ours.as_nanos(),
            floor.as_nanos()
        );
    }
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}
