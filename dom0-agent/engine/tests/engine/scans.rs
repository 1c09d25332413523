use std::time::Duration;

use xfilter_model::{Event, EventKind, Known, Outcome, RuleTable};
use xfilter_packets::{Kind, Packet};
use xfilter_rules::{Proto, Sender, Situation};

use crate::vm::*;

const FIVE: &str = "198.51.100.1,198.51.100.2,198.51.100.3,198.51.100.4,198.51.100.5";
const MINUTE: Duration = Duration::from_secs(60);

#[test]
fn a_scan_goes_from_symptom_to_merged_rule_to_expiry() {
    let (mut vm, neighbour) = (Vm::new(), process(7, 501));
    assert!((30..=35).contains(&vm.scan(&process(101, 501), host(1))));
    let kinds: Vec<_> = vm.events.iter().map(Event::kind).collect();
    assert_eq!(
        kinds,
        [EventKind::AttackSuspected, EventKind::AttackConfirmed, EventKind::RuleGenerated]
    );
    assert_eq!(vm.in_force(), ["deny ip 198.51.100.1 port * vm web pid 101 uid 501"]);
    assert_eq!(
        (vm.incidents[0].detector.as_str(), vm.incidents[0].outcome),
        ("portscan", Outcome::Blocked)
    );
    assert!(vm.reaches(&neighbour, (host(1), 80)), "its user's other processes");

    (102..=105).for_each(|pid| assert!(vm.scan(&process(pid, 501), host(1)) <= 35));
    assert_eq!(vm.in_force(), ["deny ip 198.51.100.1 port * vm web pid * uid 501 initiated"]);
    assert!(
        matches!(vm.events.last(), Some(Event::RuleGenerated { merged, .. }) if merged.len() == 4)
    );
    assert_eq!(vm.scan(&process(106, 501), host(1)), 0);
    assert!(vm.reaches(&process(8, 502), (host(1), 80)) && vm.reaches(&neighbour, (host(2), 80)));

    // While the scan goes on it gets another half hour, and a bystander's retries give it none.
    for round in 1..=3 {
        vm.pass(29 * MINUTE);
        let more = (0..20).map(|port| (host(1), 1000 * round + port));
        assert_eq!(vm.probe(&process(106, 501), more, Peer::Refuses), 0);
    }
    for _ in 0..29 {
        vm.pass(MINUTE);
        assert_eq!(vm.probe(&neighbour, [(host(1), 80); 20], Peer::Accepts), 0);
    }
    vm.pass(MINUTE);
    assert!(vm.in_force().is_empty() && vm.reaches(&neighbour, (host(1), 80)));
    assert_eq!(vm.incidents.len(), 5);
}

#[test]
fn a_scanner_is_stopped_early_among_bystanders_whether_refused_or_ignored() {
    for peer in [Peer::Refuses, Peer::Ignores] {
        let (mut vm, mut arrived) = (Vm::new(), 0);
        for port in 1..=1000 {
            arrived += vm.open(&process(9, 501), Proto::TCP, (host(1), port), peer).iter().count();
            for bystander in [process(7, 501), process(8, 502)] {
                assert!(vm.reaches(&bystander, (host(1), 8000)));
            }
        }
        assert!((1..=100).contains(&arrived), "{arrived} of those that it {peer:?}");
        assert_eq!(vm.in_force(), ["deny ip 198.51.100.1 port * vm web pid 9 uid 501"]);
    }
}

#[test]
fn a_sweep_of_one_port_gets_a_rule_for_that_port() {
    let mut vm = Vm::new();
    let arrived = vm.probe(&process(9, 501), (1..=250).map(|n| (host(n), 22)), Peer::Refuses);
    assert_eq!(vm.in_force(), ["deny ip * port 22 vm web pid 9 uid 501"]);
    assert!((100..=180).contains(&arrived), "{arrived}");
}

#[test]
fn five_scans_of_different_hosts_by_a_user_become_one_rule_that_spares_the_rest() {
    let mut vm = Vm::new();
    (1..=5).for_each(|n| _ = vm.scan(&process(n.into(), 501), host(n)));
    assert_eq!(vm.in_force(), [format!("deny ip {FIVE} port * vm web pid * uid 501 initiated")]);
    assert_eq!(vm.scan(&process(6, 501), host(5)), 0);
    assert!(
        vm.reaches(&process(7, 502), (host(5), 80)) && vm.reaches(&process(8, 501), (host(6), 80))
    );
    assert!(answers(&mut vm, &process(8, 501)));
}

#[test]
fn scans_by_five_users_become_one_rule_for_the_vm() {
    let mut vm = Vm::new();
    (1..=5).for_each(|n| _ = vm.scan(&process(n.into(), 500 + u32::from(n)), host(n)));
    assert_eq!(vm.in_force(), [format!("deny ip {FIVE} port * vm web pid * uid * initiated")]);
    assert!(!vm.reaches(&process(7, 600), (host(5), 80)));
    assert!(answers(&mut vm, &process(8, 501)));
}

/// Whether a server's reply to a visitor gets out.
fn answers(vm: &mut Vm, server: &Sender) -> bool {
    let reply = vm.first_packet(Proto::TCP, (host(1), 40_000));
    let reply = Packet { kind: Kind::SynAck, syn: None, ..reply };
    let known = Known { situation: Some(Situation::Accepted), opens: false, ..OPENING };
    !vm.judge(&reply, &known, &found(server)).drops()
}

#[test]
fn scans_from_one_service_merge_into_a_rule_for_that_service() {
    let (mut vm, shop) = (Vm::new(), "/system.slice/shop.service");
    (1..=5).for_each(|pid| _ = vm.scan(&in_cgroup(pid, 33, shop), host(1)));
    let [entry] = &vm.rules(RuleTable::InForce)[..] else { panic!("{:?}", vm.in_force()) };
    let sender = &entry.rule.sender;
    assert_eq!((sender.pid, sender.uid, sender.cgroup.as_deref()), (None, Some(33), Some(shop)));
    assert!(!vm.reaches(&in_cgroup(6, 33, shop), (host(1), 80)));
    assert!(vm.reaches(&in_cgroup(7, 33, "/system.slice/blog.service"), (host(1), 80)));
}

#[test]
fn busy_and_retrying_clients_make_no_rule_and_cost_no_lookup() {
    let (mut vm, client) = (Vm::new(), process(7, 501));
    // Many ports on one host and one port on many hosts: a scan in all but its success.
    let spread = (0..2000).map(|n| (host(1 + n % 200), 8000 + n / 10));
    assert_eq!(vm.probe(&client, spread, Peer::Accepts), 2000);
    assert_eq!(vm.probe(&client, [(host(1), 81); 500], Peer::Refuses), 500);
    assert!(vm.events.is_empty() && vm.in_force().is_empty());
    assert_eq!(vm.lookups, 0);
}

#[test]
fn an_allowed_user_may_scan_and_another_may_not() {
    let mut vm = Vm::new();
    vm.add_rule("allow ip 198.51.100.1 vm web uid 998");
    assert_eq!(vm.scan(&process(7, 998), host(1)), 300);
    assert!(vm.scan(&process(8, 501), host(1)) <= 35);
    assert_eq!(vm.scan(&process(7, 998), host(1)), 300);
    let outcomes: Vec<_> =
        vm.incidents.iter().map(|it| (it.outcome, it.reason.as_deref())).collect();
    assert_eq!(outcomes, [(Outcome::Withheld, Some("rule 1 allows it")), (Outcome::Blocked, None)]);
}

#[test]
fn a_scan_that_stops_short_raises_an_alert_and_makes_no_rule() {
    let mut vm = Vm::new();
    vm.probe(&process(7, 501), (1..=24).map(|port| (host(1), port)), Peer::Refuses);
    assert!(vm.engine.is_inspecting());
    (0..600).for_each(|_| vm.pass(STEP));
    assert!(EventKind::AttackUnconfirmed.is_alert());
    assert_eq!(vm.said(EventKind::AttackUnconfirmed).len(), 1);
    assert!(vm.in_force().is_empty() && !vm.engine.is_inspecting());
}

#[test]
fn a_slow_scan_is_stopped_by_the_default_settings() {
    let (mut vm, mut arrived) = (Vm::new(), 0);
    for port in 1..=100 {
        arrived += vm.probe(&process(9, 501), [(host(1), port)], Peer::Refuses);
        assert!(vm.reaches(&process(7, 501), (host(1), 8000)));
        vm.pass(Duration::from_millis(3400));
    }
    assert_eq!(vm.in_force(), ["deny ip 198.51.100.1 port * vm web pid 9 uid 501"]);
    assert!((50..=55).contains(&arrived), "{arrived}");
    assert!(matches!(&vm.incidents[..], [only] if only.detector == "slowscan"));
}

#[test]
fn an_unattributed_rule_stops_only_what_has_no_name() {
    let mut vm = Vm::new();
    assert!(vm.scan(&Sender::Unknown, host(1)) <= 100);
    assert!(matches!(&vm.rules(RuleTable::InForce)[..], [only] if only.rule.is_unattributed()));
    assert!(
        vm.reaches(&process(7, 501), (host(1), 80)) && !vm.reaches(&Sender::Unknown, (host(1), 80))
    );
}
