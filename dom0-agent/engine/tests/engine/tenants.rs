//! A VM with honest work in it, and an attack beside that or through it.

use std::net::IpAddr;
use std::time::Duration;

use xfilter_model::detection::{Action, Value};
use xfilter_model::{EventKind, Mode, Outcome, RuleTable};
use xfilter_rules::{Parent, Process, Proto, Sender};

use crate::vm::*;

const MINUTE: Duration = Duration::from_secs(60);
const PHP: &str = "/system.slice/php-fpm.service";
const POSTFIX: &str = "/system.slice/postfix.service";

fn program(pid: u32, uid: u32, comm: &str, cgroup: &str, parents: &[(u32, &str)]) -> Sender {
    let parent =
        |&(pid, comm): &(u32, &str)| Parent { pid, comm: comm.into(), start_ns: pid.into() };
    let parents = parents.iter().chain(&[(1, "init")]).map(parent).collect();
    let (comm, cgroup) = (comm.into(), Some(cgroup.into()));
    Sender::Process(Process {
        pid,
        uid,
        comm,
        cgroup,
        parents,
        start_ns: pid.into(),
        ..Process::default()
    })
}

fn worker(pid: u32) -> Sender {
    program(pid, 33, "php-fpm", PHP, &[(10, "php-fpm")])
}

fn sweep(vm: &mut Vm, sender: &Sender, port: u16, peer: Peer) -> usize {
    vm.probe(sender, (1000..1600).map(|n| (host(n), port)), peer)
}

/// Its payment service has answered, two minutes ago.
fn shop() -> (Vm, (IpAddr, u16)) {
    let (mut vm, payments) = (Vm::new(), (host(1), 443));
    assert!(vm.session(&worker(11), payments, 3000));
    vm.pass(2 * MINUTE);
    (vm, payments)
}

#[test]
fn a_workers_sweep_is_stopped_for_its_whole_pool_and_payments_go_on() {
    let (mut vm, payments) = shop();
    assert!(vm.reaches(&worker(11), (host(2), 443)), "it answers the sweep");
    assert!(sweep(&mut vm, &worker(11), 443, Peer::Ignores) < 200);
    assert_eq!(
        vm.in_force(),
        [format!("deny ip * port 443 vm web pid * uid 33 cgroup {PHP} initiated")]
    );
    assert_eq!(sweep(&mut vm, &worker(12), 443, Peer::Ignores), 0);
    assert!(vm.reaches(&worker(11), payments) && !vm.reaches(&worker(12), (host(2), 443)));
    assert!(
        vm.said(EventKind::AttackConfirmed)[0]
            .ends_with("is kept from any address on port 443, except one usual destination")
    );
}

#[test]
fn usual_destinations_outlast_a_restart_and_a_crawl_and_not_a_week() {
    let (mut old, payments) = shop();
    old.session(&worker(11), payments, 3000);
    old.probe(&process(7, 7), (2000..5000).map(|n| (host(n), 80)), Peer::Accepts);
    let stored = old.engine.take_usual(old.now()).unwrap();
    for (days, is_spared) in [(6, true), (8, false)] {
        let mut vm = Vm::new();
        vm.pass(days * 24 * 60 * MINUTE);
        vm.engine.restore_usual(&stored, vm.now());
        sweep(&mut vm, &worker(11), 443, Peer::Refuses);
        assert_eq!(vm.reaches(&worker(11), payments), is_spared);
    }
}

#[test]
fn what_has_answered_one_attack_is_not_spared_from_the_next() {
    let (mut vm, found) = (Vm::new(), (host(2), 22));
    vm.reaches(&process(7, 501), found);
    for pid in [7, 8] {
        sweep(&mut vm, &process(pid, 501), 22, Peer::Refuses);
        assert!(!vm.reaches(&process(pid, 501), found));
        vm.pass(5 * MINUTE);
    }
}

#[test]
fn a_usual_service_that_is_flooded_is_not_spared() {
    let (mut vm, payments) = shop();
    vm.flood(Proto::TCP, payments.0, &[(&worker(11), payments.1, 30_000)]);
    assert!(!vm.reaches(&worker(12), payments));
}

#[test]
fn a_sweep_is_denied_and_the_crawler_that_hides_it_is_untouched_at_any_rates() {
    let mut dice = fastrand::Rng::with_seed(1);
    for run in 0..12 {
        // The sweep tries 5 to 40 hosts a second and the crawler 2 to 80.
        let (sweeps, crawls) = (dice.u32(5..=40), dice.u32(2..=80));
        let (sweeper, crawler) = (process(9, 501), process(7, 501 + run % 2));
        let (mut vm, mut hosts, mut swept) = (Vm::new(), (1..).map(host), 0);
        for _ in 0..9000 {
            if dice.u32(..100) < sweeps {
                swept += vm
                    .open(&sweeper, Proto::TCP, (hosts.next().unwrap(), 80), Peer::Ignores)
                    .iter()
                    .count();
            }
            if dice.u32(..100) < crawls {
                let peer = if dice.u8(..10) == 0 { Peer::Ignores } else { Peer::Accepts };
                assert!(vm.open(&crawler, Proto::TCP, (hosts.next().unwrap(), 80), peer).is_some());
            }
            vm.pass(Duration::from_millis(9));
        }
        assert_eq!(vm.in_force(), ["deny ip * port 80 vm web pid 9 uid 501"], "{sweeps} {crawls}");
        assert!(
            swept < 330 && vm.incidents.len() == 1,
            "{sweeps} {crawls}: {swept} {:?}",
            vm.said(EventKind::AttackUnconfirmed)
        );
    }
}

/// Each mail is handed over by PHP, and delivered by another of Postfix's processes.
fn mail(vm: &mut Vm, servers: impl Iterator<Item = u16>) -> usize {
    let delivers = |(n, server): &(u32, u16)| {
        let callers = [(3000 + n, "sh"), (11, "php-fpm")];
        vm.world.processes.retain(|it| it.comm != "sendmail");
        vm.world.start(&worker(11));
        vm.world.start(&program(5000 + n, 33, "sendmail", PHP, &callers));
        vm.session(
            &program(100 + n % 20, 104, "smtp", POSTFIX, &[(20, "master")]),
            (host(*server), 25),
            2000,
        )
    };
    (0..).zip(servers).filter(delivers).count()
}

#[test]
fn a_mail_server_is_limited_and_the_incident_names_who_feeds_it() {
    for (servers, limit, most) in [(500, 15, 250), (5, 40, 600)] {
        let mut vm = Vm::new();
        mail(&mut vm, [900].into_iter());
        vm.pass(2 * MINUTE);
        assert!(mail(&mut vm, (1..=servers).cycle().take(1000)) < most);
        assert_eq!(
            vm.in_force(),
            [format!(
                "limit {limit} flows/min ip * port 25 vm web pid * uid 104 cgroup {POSTFIX} initiated"
            )]
        );
        let [incident] = &vm.incidents[..] else { panic!("{:?}", vm.events) };
        let origin = incident.origin.as_ref().unwrap();
        assert_eq!(
            (incident.outcome, incident.relay.as_deref()),
            (Outcome::Limited, Some("mail server"))
        );
        assert_eq!((origin.pid, origin.cgroup.as_deref()), (Some(11), Some(PHP)));
        assert_eq!(mail(&mut vm, [900; 50].into_iter()), 50, "its usual server");
        assert!(vm.reaches(&worker(11), (host(1), 25)), "no rule is made from a guess");
        vm.pass(MINUTE);
        assert_eq!(mail(&mut vm, [901].into_iter()), 1, "late, and not lost");
    }
}

#[test]
fn a_resolver_or_proxy_is_limited_where_any_other_program_is_denied() {
    for (listens, port, relay) in
        [(53, 53, Some("resolver")), (3128, 23, Some("proxy")), (53, 23, None), (8000, 53, None)]
    {
        let (mut vm, server) = (Vm::new(), process(7, 105));
        vm.world.give_socket(&server, listens, None);
        (11..16).for_each(|pid| vm.world.give_socket(&worker(pid), 40_000, Some(listens)));
        vm.world.give_socket(&process(8, 8), 40_001, Some(listens));
        sweep(&mut vm, &server, port, Peer::Ignores);
        let [incident] = &vm.incidents[..] else { panic!("{:?}", vm.events) };
        assert_eq!(
            (incident.relay.as_deref(), incident.outcome == Outcome::Limited),
            (relay, relay.is_some())
        );
        let origin = incident.origin.as_ref().map(ToString::to_string);
        assert_eq!(origin, relay.map(|_| format!("processes of uid 33 in \"{PHP}\"")));
    }
}

#[test]
fn a_resolver_is_limited_in_its_service_even_if_its_sockets_cannot_be_walked() {
    let server = program(7, 105, "unbound", "/system.slice/dns.service", &[(6, "supervisor")]);
    for (is_hidden, sender) in [(false, "pid * uid 105 cgroup"), (true, "pid 7")] {
        let mut vm = Vm::new();
        vm.world.give_socket(&server, 53, None);
        vm.world.has_too_many_sockets = is_hidden;
        sweep(&mut vm, &server, 53, Peer::Ignores);
        let [rule] = &vm.in_force()[..] else { panic!("{:?}", vm.events) };
        assert!(rule.starts_with("limit") && rule.contains(sender), "{rule}");
    }
}

#[test]
fn a_scan_that_keeps_to_one_port_loses_only_that_port_whichever_symptom_finds_it() {
    let never = Value::Threshold { suspect: Some(2000), confirm: Some(1000) };
    let mut vm = Vm::with(|policy| policy.detection.set("portscan.hosts-on-a-port", never));
    let server = process(7, 105);
    vm.world.give_socket(&server, 53, None);
    vm.probe(&server, (1000..1800).map(|n| (host(n), 53)), Peer::Refuses);
    assert_eq!(vm.in_force(), ["limit 250 flows/min ip * port 53 vm web pid 7 uid 105"]);
}

#[test]
fn a_flood_of_lookups_is_limited_unless_all_of_the_vms_lookups_go_there() {
    for (server, outcome) in [(1, Outcome::Withheld), (2, Outcome::Limited)] {
        let mut vm = Vm::new();
        for known in [1, 2] {
            vm.open(&worker(11), Proto::UDP, (host(known), 53), Peer::Accepts);
            vm.pass(2 * MINUTE);
        }
        (0..6).for_each(|_| vm.ask(host(server), (&worker(11), 53, 1000)));
        assert!(matches!(&vm.incidents[..], [only, ..] if only.outcome == outcome), "{server}");
        assert_eq!(vm.in_force().is_empty(), vm.incidents.len() == 1 && server == 1);
    }
}

#[test]
fn in_a_guest_that_cannot_be_read_mail_and_dns_are_taken_for_a_relays() {
    for (port, outcome) in [(25, Outcome::Limited), (53, Outcome::Limited), (23, Outcome::Blocked)]
    {
        let mut vm = Vm::new();
        vm.world.is_unreadable = true;
        sweep(&mut vm, &Sender::Unknown, port, Peer::Refuses);
        assert_eq!(vm.incidents[0].outcome, outcome);
    }
}

#[test]
fn an_allowed_mail_server_leaves_one_withheld_incident_even_if_the_allow_is_narrower() {
    for allow in ["allow vm web uid 104", "allow port 25", "allow ip 198.51.0.0/16 uid 104"] {
        let mut vm = Vm::new();
        vm.add_rule(allow);
        assert_eq!(mail(&mut vm, 1..1000), 999);
        assert!(
            matches!(&vm.incidents[..], [only] if only.outcome == Outcome::Withheld),
            "{allow}"
        );
        assert_eq!(vm.in_force().len(), 1);
    }
}

#[test]
fn a_limit_becomes_a_deny_only_on_new_evidence() {
    let listed = Value::Destinations(vec![target("ip 198.51.100.7")]);
    let mut vm = Vm::with(|policy| {
        policy.detection.set_action("portscan", Action::Limit);
        policy.detection.set("listed.destinations", listed);
    });
    let sender = process(9, 501);
    for round in 0..20 {
        vm.probe(&sender, (0..300).map(|n| (host(1000 + 300 * round + n), 22)), Peer::Refuses);
        vm.pass(MINUTE);
    }
    assert_eq!(vm.in_force(), ["limit 50 flows/min ip * port 22 vm web pid 9 uid 501"]);
    assert!(!vm.reaches(&sender, (host(7), 22)));
    let outcomes: Vec<_> = vm.incidents.iter().map(|it| it.outcome).collect();
    assert_eq!(outcomes, [Outcome::Limited, Outcome::Blocked]);
}

#[test]
fn honest_work_keeps_no_resolvers_limit_alive_and_a_queue_of_mail_keeps_its_own() {
    for (port, rules) in [(53, 0), (25, 1)] {
        let (mut vm, server) = (Vm::new(), process(7, 105));
        vm.world.give_socket(&server, port, None);
        sweep(&mut vm, &server, port, Peer::Ignores);
        for round in 0..32 {
            vm.pass(MINUTE);
            vm.probe(
                &server,
                (0..100).map(|n| (host(2000 + 100 * round + n), port)),
                Peer::Accepts,
            );
        }
        assert_eq!((vm.in_force().len(), vm.incidents.len()), (rules, 1));
    }
}

#[test]
fn a_manual_limit_hides_no_scan_and_what_it_refuses_is_no_evidence() {
    let mut vm = Vm::new();
    vm.add_rule("limit 200 flows/min uid 501");
    assert_eq!(sweep(&mut vm, &process(7, 501), 80, Peer::Accepts), 203);
    assert!(vm.events.is_empty() && vm.rules(RuleTable::InForce)[0].hits == 397);
    vm.pass(MINUTE);
    assert!(vm.scan(&process(9, 501), host(1)) <= 35);
}

#[test]
fn observing_records_the_limit_that_would_have_been_made() {
    let mut vm = Vm::with(|policy| policy.mode = Mode::Observe);
    assert_eq!(mail(&mut vm, 1..500), 499);
    assert!(matches!(&vm.incidents[..], [only] if only.outcome == Outcome::WouldLimit));
    assert!(vm.in_force().is_empty() && vm.rules(RuleTable::Observed)[0].hits > 200);
}

#[test]
fn one_site_may_be_called_five_times_as_often_if_it_is_usual() {
    for (site, rules) in [(1, 0), (2, 1)] {
        let (mut vm, _) = shop();
        (0..3000).for_each(|_| _ = vm.session(&worker(11), (host(site), 443), 3000));
        assert_eq!(vm.in_force().len(), rules);
    }
}

#[test]
fn private_networks_that_do_not_exist_are_abuse_at_any_rate() {
    let existing = Value::Networks(vec!["10.20.0.0/16".parse().unwrap()]);
    let mut vm = Vm::with(|policy| policy.detection.set("listed.private-networks", existing));
    let mut reaches = |address: &str| vm.reaches(&process(7, 501), (address.parse().unwrap(), 80));
    assert!(
        !["10.21.0.0", "10.19.255.255", "192.168.1.1", "172.16.0.1", "100.64.0.1", "fd00::1"]
            .into_iter()
            .any(&mut reaches)
    );
    assert!(
        ["10.20.0.0", "10.20.255.255", "169.254.169.254", "198.51.100.1"].into_iter().all(reaches)
    );
    assert!(Vm::new().reaches(&process(7, 501), ([192, 168, 1, 1].into(), 80)));
}

#[test]
fn a_rule_ends_with_its_process_and_its_forks_and_still_counts_towards_a_merge() {
    let of = |pid| {
        Sender::Process(Process {
            pid,
            uid: 501,
            start_ns: pid.into(),
            image: Some(7.try_into().unwrap()),
            ..Process::default()
        })
    };
    let wait = |vm: &mut Vm| (0..9).for_each(|_| vm.pass(Duration::from_secs(5)));
    let mut vm = Vm::new();
    vm.scan(&of(100), host(1));
    vm.world.processes.clear();
    assert_eq!(vm.scan(&of(101), host(1)), 0, "it has daemonized");
    wait(&mut vm);
    assert_eq!(vm.in_force().len(), 1);
    for pid in 102..106 {
        vm.world.processes.clear();
        wait(&mut vm);
        assert!(vm.in_force().is_empty());
        vm.probe(
            &process(pid, 501),
            (0..50).map(|n| (host(1), 100 * u16::try_from(pid).unwrap() + n)),
            Peer::Refuses,
        );
    }
    assert_eq!(vm.in_force(), ["deny ip 198.51.100.1 port * vm web pid * uid 501 initiated"]);
}

#[test]
fn a_processes_rule_ends_with_its_boot_but_not_while_the_guest_cannot_be_read() {
    let mut vm = Vm::new();
    vm.scan(&process(9, 501), host(1));
    (vm.world.boot, vm.world.is_unreadable) = (2, true);
    (0..5).for_each(|_| vm.pass(MINUTE));
    assert_eq!(vm.in_force().len(), 1);
    vm.world.is_unreadable = false;
    vm.pass(MINUTE);
    assert!(vm.in_force().is_empty() && vm.said(EventKind::RuleExpired).len() == 1);
}

#[test]
fn a_ping_sweeps_rule_names_no_port() {
    let mut vm = Vm::new();
    for n in 1000..1400 {
        vm.open(&process(7, 501), Proto::ICMP, (host(n), 0), Peer::Ignores);
    }
    vm.pass(MINUTE);
    assert_eq!(vm.in_force(), ["deny ip * port * proto icmp vm web pid 7 uid 501"]);
}
