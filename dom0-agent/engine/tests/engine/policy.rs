use std::time::Duration;

use xfilter_model::{EventKind, Mode, Outcome, Preset, RuleTable};
use xfilter_rules::Width;

use crate::vm::*;

const SCANNERS_RULE: &str = "deny ip 198.51.100.1 port * vm web pid 9 uid 501";

#[test]
fn observing_records_the_rule_once_and_drops_nothing() {
    for peer in [Peer::Refuses, Peer::Ignores] {
        let mut vm = Vm::with(|policy| policy.mode = Mode::Observe);
        assert_eq!(vm.probe(&process(9, 501), (1..=3000).map(|port| (host(1), port)), peer), 3000);
        assert_eq!((vm.in_force(), vm.observed()), (vec![], vec![SCANNERS_RULE.into()]));
        assert!(vm.rules(RuleTable::Observed)[0].hits > 0);
        assert!(matches!(&vm.incidents[..], [only] if only.outcome == Outcome::WouldBlock));
    }
}

#[test]
fn a_pause_blocks_nothing_keeps_watching_and_leaves_no_rule_in_force() {
    let mut vm = Vm::new();
    vm.is_paused = true;
    vm.add_rule("deny vm web uid 666");
    assert!(vm.reaches(&process(6, 666), (host(2), 80)));
    assert_eq!(vm.scan(&process(9, 501), host(1)), 300);
    assert!(vm.said(EventKind::RuleObserved)[0].contains("but for a pause"));
    assert_eq!(vm.observed(), [SCANNERS_RULE]);

    vm.is_paused = false;
    vm.pass(STEP);
    assert!(!vm.reaches(&process(6, 666), (host(2), 80)));
    assert!(vm.reaches(&process(9, 501), (host(1), 80)), "an observed rule never drops");
}

#[test]
fn ignored_destinations_are_no_evidence_but_rules_still_hold_for_them() {
    let mut vm = Vm::with(|policy| policy.ignore = vec![target("ip 198.51.100.128/25")]);
    vm.add_rule("deny vm web uid 666");
    assert_eq!(vm.scan(&process(9, 501), host(200)), 300);
    assert!(vm.events.is_empty() && !vm.reaches(&process(6, 666), (host(200), 80)));
    assert!(vm.scan(&process(9, 501), host(1)) <= 35);
}

#[test]
fn never_block_beats_every_rule() {
    let mut vm = Vm::with(|policy| policy.never_block = vec![target("ip 198.51.100.1 port 53")]);
    vm.scan(&process(9, 501), host(1));
    vm.add_rule("deny vm web uid 666");
    for sender in [process(9, 501), process(6, 666)] {
        assert!(vm.reaches(&sender, (host(1), 53)) && !vm.reaches(&sender, (host(1), 54)));
    }
}

#[test]
fn thresholds_width_and_expiry_are_the_vms_own() {
    let mut vm = Vm::with(|policy| {
        policy.detection.set("portscan.ports-on-a-host", threshold(200, 50));
        policy.generation.lifetime = Duration::from_secs(4);
        policy.generation.widest = Width::Process;
    });
    let arrived = vm.probe(&process(9, 501), (1..=1000).map(|port| (host(1), port)), Peer::Refuses);
    assert!((250..=330).contains(&arrived), "{arrived}");
    assert_eq!(vm.in_force(), [SCANNERS_RULE]);
    vm.pass(Duration::from_secs(4));
    assert!(vm.in_force().is_empty());

    for port in 1001..=1400 {
        vm.probe(&process(port.into(), 501), [(host(2), port)], Peer::Refuses);
    }
    assert!(vm.said(EventKind::RuleWithheld)[0].contains("wider rule") && vm.in_force().is_empty());
}

#[test]
fn a_router_only_raises_alerts_and_keeps_manual_rules() {
    let mut vm = Vm::with(|policy| policy.preset = Preset::Router);
    vm.add_rule("deny ip 198.51.100.2");
    assert_eq!(vm.scan(&process(9, 501), host(1)), 300);
    assert!(vm.incidents[0].sender.is_none());
    assert!(vm.said(EventKind::RuleObserved)[0].contains("router preset"));
    assert_eq!((vm.in_force().len(), vm.lookups), (1, 0));
    assert!(!vm.reaches(&process(9, 501), (host(2), 80)));
}

#[test]
fn with_introspection_off_a_rule_that_names_a_sender_does_not_apply() {
    let mut vm = Vm::with(|policy| policy.introspection = false);
    vm.add_rule("deny vm web uid 666");
    assert!(vm.reaches(&process(6, 666), (host(1), 80)) && vm.lookups == 0);
}

#[test]
fn a_new_allow_lifts_the_generated_rule_and_the_scan_goes_on() {
    let mut vm = Vm::new();
    vm.scan(&process(9, 501), host(1));
    vm.add_rule("allow vm web uid 501");
    assert_eq!(vm.scan(&process(9, 501), host(1)), 300);
    assert_eq!(vm.in_force(), ["allow ip * port * vm web pid * uid 501"]);
}
