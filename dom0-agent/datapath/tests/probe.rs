//! The probe, on a made-up guest. Real ones are in `tests/test_probe.py`.

#[path = "rig/guest.rs"]
mod guest;
mod rig;

use std::cell::Cell;
use std::fs::File;
use std::num::NonZeroU32;
use std::time::Duration;

use guest::*;
use proptest::prelude::*;
use rig::Fate::*;
use rig::*;
use xfilter_datapath::Flags;
use xfilter_inspector::sys::*;
use xfilter_rules::{Flow, Parent, Process, Proto, Question, Sender, Situation, decide};

fn udp(port: u16) -> Vec<u8> {
    frame(&flow(Proto::UDP, "192.0.2.1", port), 0)
}

fn process(pid: u32, uid: u32) -> Process {
    Process { pid, uid, boot: BOOT, start_ns: pid.into(), ..Process::default() }
}

/// A made-up guest has one start of each program, and knows it by the length of its name.
fn image(comm: &str) -> NonZeroU32 {
    const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;
    let mixed = (comm.len() as u64).wrapping_mul(SPREAD).wrapping_mul(SPREAD);
    NonZeroU32::new((mixed >> 32) as u32 | 1).unwrap()
}

/// A socket that a new process of that user holds.
fn held_socket(guest: &mut Guest, uid: u32) -> u64 {
    let (task, sock) = (guest.spawn(&process(uid, uid)), guest.socket(uid, None));
    guest.open(sock, task, 3);
    sock
}

fn send(rig: &Rig, guest: &mut Guest, sock: u64, frame: &[u8]) -> Fate {
    guest.transmit(1, sock, frame);
    rig.review();
    let fate = rig.send(frame);
    guest.complete();
    fate
}

fn aimed(rules: &str, is_packed: bool) -> (Rig, Guest) {
    let (rig, guest) = (Rig::new(rules), Guest::new(is_packed));
    guest.aim(&rig.datapath);
    (rig, guest)
}

#[test]
fn two_users_on_one_flow_each_get_their_own_verdict_even_without_the_agent() {
    for is_packed in [false, true] {
        let (rig, mut guest) = aimed("deny uid 5", is_packed);
        let open = [5, 6].map(|uid| held_socket(&mut guest, uid));
        let closed = [5, 6].map(|uid| guest.socket(uid, None));
        for alive_until in [Duration::MAX, Duration::ZERO] {
            rig.datapath.control.beat(alive_until);
            // More than a ring has room for.
            for [denied, innocent] in [open, closed].repeat(30) {
                let fates =
                    [innocent, denied, innocent].map(|it| send(&rig, &mut guest, it, &udp(53)));
                assert_eq!(fates, [Pass, Drop, Pass]);
            }
        }
        assert_eq!(rig.datapath.counters().unwrap().unattended, 0);
    }
}

#[test]
fn identical_packets_in_one_batch_are_taken_in_their_order() {
    for is_packed in [false, true] {
        let (rig, mut guest) = aimed("deny uid 5", is_packed);
        let sockets = [5, 6].map(|uid| held_socket(&mut guest, uid));
        let senders: Vec<_> = (0..64_u32).map(|at| at.count_ones() as usize % 2).collect();
        senders.iter().for_each(|at| _ = guest.transmit(0, sockets[*at], &udp(53)));
        senders.iter().for_each(|at| assert_eq!(rig.send(&udp(53)), [Drop, Pass][*at]));
    }
}

#[test]
fn what_is_not_confirmed_is_held_with_its_socket() {
    let (mut rig, mut guest) = aimed("deny uid 5", false);
    rig.datapath.control.set_flags(Flags { observe: true, ..Flags::default() });
    let (task, sock) = (guest.spawn(&process(1, 6)), guest.socket(5, None));
    let file = guest.open(sock, task, 3);
    guest.set(file + field(XF_FILE_COUNT), 2);
    guest.transmit(0, sock, &udp(53));
    assert_eq!(rig.datapath.as_sent(&udp(53)).unwrap(), udp(53));
    let held = rig.datapath.receive().unwrap().unwrap();
    let finding = held.finding.unwrap();
    assert_eq!(
        (held.frame(), finding.sock, finding.uid, finding.process),
        (&udp(53)[..], sock, 5, 0)
    );

    rig.datapath.control.set_flags(Flags::default());
    assert_eq!(send(&rig, &mut guest, sock, &udp(54)), Hold);
    guest.set(file + field(XF_FILE_COUNT), 1);
    assert_eq!(send(&rig, &mut guest, sock, &udp(54)), Pass, "its holder's, and not its creator's");
}

#[test]
fn without_the_agent_a_shared_socket_is_its_users_unless_that_is_root() {
    let (rig, mut guest) = aimed("deny uid 5\ndeny uid 0", false);
    rig.datapath.control.beat(Duration::ZERO);
    for (uid, fate) in [(5, Drop), (6, Pass), (0, Pass)] {
        let (task, sock) = (guest.spawn(&process(1, 6)), guest.socket(uid, None));
        let file = guest.open(sock, task, 3);
        guest.set(file + field(XF_FILE_COUNT), 2);
        assert_eq!(send(&rig, &mut guest, sock, &udp(53)), fate, "{uid}");
    }
}

#[test]
fn without_the_agent_no_depth_of_parents_or_cgroups_frees_a_user_or_a_process() {
    let (rig, mut guest) = aimed("deny uid 5\ndeny pid 7\ndeny ancestor 1\ndeny cgroup /a", false);
    rig.datapath.control.beat(Duration::ZERO);
    for (pid, uid, fate) in [(5, 5, Drop), (7, 6, Drop), (6, 6, Pass)] {
        let parents = (100..120).map(|pid| Parent { pid, comm: String::new(), start_ns: 0 });
        let (parents, cgroup) = (parents.collect(), Some("/deep".repeat(20)));
        let task = guest.spawn(&Process { parents, cgroup, ..process(pid, uid) });
        let sock = guest.socket(uid, None);
        guest.open(sock, task, 3);
        assert_eq!(send(&rig, &mut guest, sock, &udp(53)), fate, "{pid}");
    }
}

#[test]
fn an_old_process_is_confirmed_once_it_has_been_suggested_wherever_its_descriptor_is() {
    let (rig, mut guest) = aimed("deny pid 1", false);
    let old = guest.spawn(&process(1, 5));
    (2..12).for_each(|pid| _ = guest.spawn(&process(pid, 5)));
    let [first, second] = [(); 2].map(|()| guest.socket(5, None));
    guest.open(first, old, 200);
    guest.open(second, old, 3);
    assert_eq!(send(&rig, &mut guest, first, &udp(53)), Hold);
    rig.datapath.probe.suggest(old);
    assert_eq!([first, second].map(|it| send(&rig, &mut guest, it, &udp(53))), [Drop; 2]);
}

#[test]
fn a_new_nic_is_found_and_a_reboot_stops_the_probe() {
    let (rig, mut guest) = aimed("deny uid 5", false);
    let sock = held_socket(&mut guest, 5);
    assert_eq!(send(&rig, &mut guest, sock, &udp(53)), Drop);
    guest.add_nic(true);
    guest.transmit(3, sock, &udp(54));
    assert!((0..1_000_000).any(|_| rig.send(&udp(54)) == Drop));
    guest.set(DIRECT_MAP + field(XF_NET_HASH_MIX), 1);
    assert_eq!(send(&rig, &mut guest, sock, &udp(53)), Hold);
}

#[test]
fn nothing_is_read_in_another_address_space_or_outside_the_guests_ram() {
    let (rig, mut guest) = aimed("deny uid 5", false);
    let sock = guest.socket(5, None);
    let skb = guest.transmit(0, sock, &udp(53));
    assert_eq!(rig.send(&udp(53)), Drop);

    let parent = format!("/proc/{}/stat", std::os::unix::process::parent_id());
    guest.aim_as(&rig.datapath, &File::open(parent).unwrap());
    assert_eq!(rig.send(&udp(53)), Hold);
    guest.aim(&rig.datapath);

    // A perfect socket, which lies just behind RAM.
    guest.allocated = RAM_BYTES;
    let outside = guest.socket(5, None);
    guest.set(outside + field(XF_SOCK_PROTOCOL), 17);
    let in_qemu = guest.memory.as_ptr() as u64 + RAM_BYTES;
    for (pointer, fate) in [(outside, Hold), (in_qemu, Hold), (sock, Drop)] {
        guest.set(skb + probe_field(XF_SKB_SOCK), pointer);
        assert_eq!(rig.send(&udp(53)), fate);
    }
}

#[test]
fn a_tunnels_packet_and_the_kernels_are_not_their_sockets() {
    let (rig, mut guest) = aimed("deny uid 5", false);
    let sock = held_socket(&mut guest, 5);
    let skb = guest.transmit(0, sock, &udp(53));
    guest.set(skb + probe_field(XF_SKB_INNER_NETWORK), 64);
    assert_eq!(rig.send(&udp(53)), Hold);
    guest.complete();
    for (name, value) in [(XF_SOCK_KERNEL_BIT, 1), (XF_SOCK_STATE, 6), (XF_SOCK_FAMILY, 1)] {
        let sock = held_socket(&mut guest, 5);
        guest.set(sock + field(name), value);
        assert_eq!(send(&rig, &mut guest, sock, &udp(53)), Hold, "{name}");
    }
}

#[test]
fn damage_to_rings_and_pointers_never_puts_the_blame_on_a_bystander() {
    let rig = Rig::new("deny uid 6\ndeny pid 6\ndeny cgroup /other\ndeny ancestor 6");
    let pristine = [false, true].map(|is_packed| {
        let mut guest = Guest::new(is_packed);
        let cgroup = Some("/own/job".into());
        let (task, sock) =
            (guest.spawn(&Process { cgroup, ..process(5, 5) }), guest.socket(5, None));
        guest.open(sock, task, 3);
        (0..3).for_each(|port| _ = guest.transmit(1, sock, &udp(51 + port)));
        let own = guest.allocated;
        let bystander = held_socket(&mut guest, 6);
        guest.transmit(1, bystander, &udp(54));
        (guest, own)
    });
    let (guests, fates) = (std::cell::RefCell::new(pristine), Cell::new([0; 3]));
    let edits = prop::collection::vec((any::<usize>(), 0..6_u8, any::<u64>()), 1..4);
    let check = |(is_packed, edits): (bool, Vec<(usize, u8, u64)>)| {
        let (guest, own) = &mut guests.borrow_mut()[usize::from(is_packed)];
        let words = (DIRECT_MAP..DIRECT_MAP + *own).step_by(8);
        let used: Vec<_> = words.map(|at| (at, guest.get(at))).filter(|it| it.1 != 0).collect();
        for (at, kind, random) in edits {
            let (at, elsewhere) = (used[at % used.len()].0, DIRECT_MAP + random % *own);
            let values =
                [0, random, !0, at, elsewhere & !4095, DIRECT_MAP + RAM_BYTES - random % 64];
            guest.set(at, values[usize::from(kind)]);
        }
        // It then lists the queues again.
        rig.datapath.probe.stop();
        guest.aim(&rig.datapath);
        rig.datapath.renew(rig.datapath.control.selection(), &Default::default());
        let fate = rig.send(&udp(53));
        used.iter().for_each(|(at, value)| guest.set(*at, *value));
        let mut counts = fates.get();
        counts[fate as usize] += 1;
        fates.set(counts);
        prop_assert_ne!(fate, Drop);
        Ok(())
    };
    runner(5000).run(&(any::<bool>(), edits), check).unwrap();
    assert!(fates.get()[Pass as usize] > 500 && fates.get()[Hold as usize] > 500, "{fates:?}");
}

#[test]
fn the_probe_decides_as_the_rules_do() {
    let rig = Rig::new("");
    let cgroup = r"(/|/a|/a/b|/ab|/system\.slice/a\\x2dlong-name\.service)";
    let generated = format!("( origin auto( process [78]:[12]:[12](:{})?)?)?", image("a"));
    let rule = format!(
        r"((deny|deny|deny|allow)( ip 192\.0\.2\.[12])?( port 5[34])?( vm web)?( pid [123])?( uid [56])?( cgroup {cgroup})?( ancestor [12])?( comm (a|ab))?{generated}\n){{1,6}}"
    );
    let sender =
        (1..4_u32, 5..7_u32, "a|ab", prop::option::of(prop::string::string_regex(cgroup).unwrap()));
    let cases = (
        prop::string::string_regex(&rule).unwrap(),
        prop::collection::vec(sender, 4),
        any::<bool>(),
    );
    let (next_port, decided) = (Cell::new(0_u16), Cell::new(0));
    type Drawn = (u32, u32, String, Option<String>);
    let check = |(text, senders, distrusts): (String, Vec<Drawn>, bool)| {
        let text = valid_lines(&text);
        let (rules, mut guest) = (numbered(&text), Guest::new(false));
        guest.aim(&rig.datapath);
        rig.set(&text);
        rig.datapath.control.set_flags(Flags { distrusts_unknown: distrusts, ..Flags::default() });
        let is_beyond_it =
            rules.iter().any(|(_, it)| it.sender.pid.zip(it.sender.ancestor).is_some());
        for (pid, uid, comm, cgroup) in senders {
            let parent = |pid: u32| Parent { pid, comm: String::new(), start_ns: pid.into() };
            let parents = (1..pid).rev().map(parent).collect();
            let process = Process {
                image: Some(image(&comm)),
                comm,
                cgroup: cgroup.clone(),
                parents,
                ..process(pid, uid)
            };
            let (task, open) = (guest.spawn(&process), guest.socket(0, None));
            guest.open(open, task, 3);
            let closed = guest.socket(uid, cgroup.as_deref());
            for (sock, sender) in
                [(open, Sender::Process(process)), (closed, Sender::User { uid, cgroup })]
            {
                for (proto, port) in [(Proto::TCP, 53), (Proto::UDP, 53), (Proto::UDP, 54)] {
                    next_port.set(next_port.get() % 60_000 + 1);
                    let flow = Flow { src_port: next_port.get(), ..flow(proto, "192.0.2.1", port) };
                    let is_unheld = sock == closed;
                    let distrusts_unknown = distrusts || (is_unheld && proto == Proto::TCP);
                    let question = Question {
                        flow,
                        situation: Situation::Initiated,
                        opens: true,
                        distrusts_unknown,
                        is_unheld,
                    };
                    let verdict =
                        decide(rules.iter().map(|(id, rule)| (*id, rule)), &question, &sender);
                    let fate = send(&rig, &mut guest, sock, &frame(&flow, SYN));
                    if fate != Hold || !is_beyond_it {
                        prop_assert_eq!(
                            fate,
                            if verdict.drops() { Drop } else { Pass },
                            "{:?} {}",
                            sender,
                            flow
                        );
                    }
                    decided.set(decided.get() + u32::from(fate == Drop));
                }
            }
        }
        Ok(())
    };
    runner(400).run(&cases, check).unwrap();
    assert!(decided.get() > 1000, "{decided:?}");
}

#[test]
fn a_limit_holds_its_sender_alone_by_open_and_closed_sockets_even_without_the_agent() {
    for alive_until in [Duration::MAX, Duration::ZERO] {
        let (rig, mut guest) =
            aimed("limit 3 flows/h port 1-99 uid 5\nlimit 1 packets/h port 100 uid 5", false);
        rig.datapath.control.beat(alive_until);
        let [limited, innocent] = [5, 6].map(|uid| held_socket(&mut guest, uid));
        let closed = guest.socket(5, None);
        let mut passed = |sockets: &[u64], ports: &[u16]| {
            let all = ports.iter().zip(sockets.iter().cycle());
            all.filter(|(port, sock)| send(&rig, &mut guest, **sock, &udp(**port)) == Pass).count()
        };
        assert_eq!(passed(&[limited, closed], &[1, 2, 3, 4, 5, 6]), 3);
        assert_eq!(passed(&[limited, closed], &[100; 6]), 1);
        assert_eq!(passed(&[innocent], &[7, 8, 9, 10, 100, 100, 100]), 7);
    }
}
