//! Packets whose sender is in doubt.

use xfilter_engine::{Attribution, Blindness};
use xfilter_model::{FAILED_CLOSED, Known, OnFailure, UnknownSenders};
use xfilter_rules::{Parent, Process, Proto, Sender, Verdict};

use crate::vm::*;

fn verdict(vm: &mut Vm, to: u16, known: &Known, attribution: &Attribution) -> Verdict {
    let packet = vm.first_packet(Proto::TCP, (host(to), 80));
    vm.judge(&packet, known, attribution)
}

#[test]
fn unknown_senders_pass_a_manual_rule_unless_the_policy_denies_them() {
    for (setting, drops) in [(UnknownSenders::Pass, false), (UnknownSenders::Deny, true)] {
        let mut vm = Vm::with(|policy| policy.unknown_senders = setting);
        vm.add_rule("deny ip 198.51.100.1 vm web uid 666");
        assert_eq!(verdict(&mut vm, 1, &OPENING, &found(&Sender::Unknown)).drops(), drops);
        assert!(
            vm.reaches(&Sender::Unknown, (host(2), 80))
                && vm.reaches(&process(7, 501), (host(1), 80))
        );
    }
}

#[test]
fn a_rule_drops_if_it_denies_every_candidate_and_not_if_it_spares_one() {
    let candidate = |pid, comm: &str, parent| {
        let parents = vec![Parent { pid: parent, comm: "sh".into(), start_ns: 0 }];
        Sender::Process(Process { pid, uid: 501, comm: comm.into(), parents, ..Process::default() })
    };
    for rule in ["comm evade", "ancestor 5"] {
        let mut vm = Vm::new();
        vm.add_rule(&format!("deny vm web {rule}"));
        let mut among = |other| {
            let suspects = vec![candidate(7, "evade", 5), other];
            let user = found(&Sender::User { uid: 501, cgroup: None });
            verdict(&mut vm, 1, &OPENING, &Attribution { suspects, ..user }).drops()
        };
        assert!(among(candidate(8, "evade", 5)) && !among(candidate(8, "cron", 1)), "{rule}");
    }
}

#[test]
fn a_syn_whose_socket_is_gone_is_dropped_only_where_a_senders_rule_could_match() {
    let mut vm = Vm::new();
    let id = vm.add_rule("deny ip 198.51.100.1 vm web uid 501");
    let abandoned = Attribution { is_abandoned: true, ..found(&Sender::Unknown) };
    assert_eq!(verdict(&mut vm, 1, &OPENING, &abandoned), Verdict::Deny(id));
    assert_eq!(verdict(&mut vm, 2, &OPENING, &abandoned), Verdict::Pass);
}

#[test]
fn on_failure_decides_only_new_flows_that_need_a_sender() {
    for blindness in [Blindness::Awaited, Blindness::Helperless] {
        for (setting, new) in
            [(OnFailure::Open, Verdict::Pass), (OnFailure::Closed, Verdict::Deny(FAILED_CLOSED))]
        {
            let (mut vm, blind) =
                (Vm::with(|policy| policy.on_failure = setting), Attribution::blind(blindness));
            let id = vm.add_rule("deny ip 198.51.100.1 vm web uid 666");
            assert_eq!(verdict(&mut vm, 1, &OPENING, &blind), new);
            assert_eq!(verdict(&mut vm, 2, &OPENING, &blind), Verdict::Pass);
            for last in [Verdict::Pass, Verdict::Deny(id)] {
                let running =
                    Known { opens: false, seen: true, last_verdict: Some(last), ..OPENING };
                assert_eq!(verdict(&mut vm, 1, &running, &blind), last);
            }
        }
    }
}

#[test]
fn a_guest_that_is_still_migrating_opens_no_flow_that_a_rule_could_deny() {
    let (mut vm, arriving) = (Vm::new(), Attribution::blind(Blindness::Arriving));
    vm.add_rule("deny ip 198.51.100.1 vm web uid 666");
    assert!(verdict(&mut vm, 1, &OPENING, &arriving).drops());
    assert!(!verdict(&mut vm, 1, &Known { opens: false, ..OPENING }, &arriving).drops());
}

#[test]
fn a_guest_that_can_never_be_read_is_not_cut_off_by_failing_closed() {
    let mut vm = Vm::with(|policy| policy.on_failure = OnFailure::Closed);
    vm.world.is_unreadable = true;
    vm.add_rule("deny vm web uid 666");
    assert_eq!(
        verdict(&mut vm, 1, &OPENING, &Attribution::blind(Blindness::Unreadable)),
        Verdict::Pass
    );
}

#[test]
fn a_blocked_process_gains_nothing_by_closing_its_sockets_and_other_users_lose_nothing() {
    let mut vm = Vm::new();
    vm.scan(&process(7, 501), host(1));
    assert_eq!(vm.in_force().len(), 1);
    let mut drops = |to, uid, is_unheld| {
        let user = found(&Sender::User { uid, cgroup: None });
        verdict(&mut vm, to, &OPENING, &Attribution { is_unheld, ..user }).drops()
    };
    assert!(drops(1, 501, true));
    assert!(!drops(1, 502, true) && !drops(2, 501, true) && !drops(1, 501, false));
}
