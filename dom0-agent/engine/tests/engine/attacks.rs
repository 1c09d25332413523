use xfilter_model::detection::{Action, Value};
use xfilter_model::{EventKind, Mode, Outcome, RuleTable};
use xfilter_rules::{Proto, Sender};

use crate::vm::*;

fn detectors(vm: &Vm) -> Vec<&str> {
    vm.incidents.iter().map(|it| it.detector.as_str()).collect()
}

#[test]
fn spam_is_stopped_and_a_mail_server_beside_it_delivers() {
    for (port, most) in [(587, 60), (465, 60), (25, 215)] {
        let (mut vm, mut delivered) = (Vm::new(), 0);
        for server in 2..=253 {
            delivered += usize::from(vm.session(&process(9, 33), (host(server), port), 2000));
            assert!(vm.session(&process(7, 8), (host(1), port), 2000));
        }
        assert_eq!(vm.in_force(), [format!("deny ip * port {port} vm web pid 9 uid 33")]);
        assert!(delivered <= most, "{delivered} to port {port}");
        assert_eq!(detectors(&vm), ["spam"]);
    }
}

#[test]
fn many_short_logins_are_stopped_and_the_same_users_sessions_are_not() {
    for port in [22, 3389] {
        let mut vm = Vm::new();
        let tried =
            (0..400).filter(|_| vm.session(&process(9, 501), (host(1), port), 3000)).count();
        assert_eq!(
            vm.in_force(),
            [format!("deny ip 198.51.100.1 port {port} vm web pid 9 uid 501")]
        );
        assert!((140..=200).contains(&tried), "{tried}");
        assert!(vm.session(&process(7, 501), (host(1), port), 1 << 20));
        assert_eq!(detectors(&vm), ["bruteforce"]);
    }
}

#[test]
fn observing_short_logins_names_their_sender() {
    let mut vm = Vm::with(|policy| policy.mode = Mode::Observe);
    assert!((0..400).all(|_| vm.session(&process(9, 501), (host(1), 22), 3000)));
    assert_eq!(vm.observed(), ["deny ip 198.51.100.1 port 22 vm web pid 9 uid 501"]);
}

#[test]
fn a_flood_is_stopped_and_a_steady_sender_beside_it_is_not() {
    let (mut vm, steady, flooder) = (Vm::new(), process(7, 501), process(9, 501));
    vm.flood(Proto::UDP, host(1), &[(&steady, 8000, 200), (&flooder, 53, 30_000)]);
    assert_eq!(vm.in_force(), ["deny ip 198.51.100.1 port 53 vm web pid 9 uid 501"]);
    assert!(vm.open(&steady, Proto::UDP, (host(1), 53), Peer::Ignores).is_some());
    assert_eq!(detectors(&vm), ["flood"]);
}

#[test]
fn a_flood_with_no_sender_gets_a_header_rule_at_the_default_rate() {
    for (proto, port) in [(Proto::TCP, 80), (Proto::UDP, 53), (Proto::ICMP, 0)] {
        let mut vm = Vm::new();
        vm.flood(proto, host(1), &[(&Sender::Unknown, port, 19_000)]);
        assert!(vm.events.is_empty());
        vm.flood(proto, host(2), &[(&Sender::Unknown, port, 30_000)]);
        let [entry] = &vm.rules(RuleTable::InForce)[..] else { panic!("{:?}", vm.events) };
        let port = if port == 0 { "*".into() } else { port.to_string() };
        assert_eq!(
            entry.rule.target,
            target(&format!("ip 198.51.100.2 port {port} proto {proto}")).into()
        );
        assert!(entry.rule.is_unattributed());
        assert_eq!(vm.incidents[0].suspicion.threshold, 20_000);
    }
}

#[test]
fn a_detector_can_block_only_alert_or_be_switched_off() {
    let contact = |action| {
        let mut vm = Vm::with(|policy| {
            policy
                .detection
                .set("listed.destinations", Value::Destinations(vec![target("ip 198.51.100.1")]));
            policy.detection.set_action("listed", action);
        });
        let arrived = vm.probe(&process(7, 501), [(host(1), 80); 2], Peer::Accepts);
        (arrived, vm)
    };
    let (arrived, off) = contact(Action::Off);
    assert_eq!((arrived, off.lookups, off.events.len()), (2, 0, 0));

    let (arrived, alert) = contact(Action::Alert);
    let [incident] = &alert.incidents[..] else { panic!("{:?}", alert.events) };
    assert_eq!(
        (arrived, incident.sender.as_ref().unwrap().uid, incident.outcome),
        (2, 501, Outcome::Withheld)
    );
    assert!(alert.in_force().is_empty() && alert.said(EventKind::AttackConfirmed).len() == 1);

    let (arrived, block) = contact(Action::Block);
    assert_eq!(
        (arrived, block.incidents[0].outcome, block.in_force().len()),
        (0, Outcome::Blocked, 1)
    );
}
