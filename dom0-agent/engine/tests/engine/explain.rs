use std::convert::Infallible;

use xfilter_engine::{Explanation, Fate, PartialSender, Processes, explain};
use xfilter_rules::{Process, Proto, Sender, Situation};

use crate::vm::*;

struct Running<'a>(&'a [Sender]);

impl Running<'_> {
    fn all(&self) -> impl Iterator<Item = Process> {
        self.0.iter().filter_map(Sender::process).cloned()
    }
}

impl Processes for Running<'_> {
    type Error = Infallible;

    fn with_pid(&mut self, pid: u32) -> Result<Option<Process>, Infallible> {
        Ok(self.all().find(|it| it.pid == pid))
    }

    fn fitting(&mut self, given: &PartialSender) -> Result<Vec<Process>, Infallible> {
        Ok(self.all().filter(|it| given.uid == Some(it.uid)).collect())
    }
}

fn ask(
    vm: &mut Vm,
    to: u16,
    (pid, uid): (Option<u32>, Option<u32>),
    running: &[Sender],
) -> Explanation {
    let flow = vm.first_packet(Proto::TCP, (host(to), 443)).flow;
    let given = PartialSender { pid, uid, ..PartialSender::default() };
    let Ok(answer) = explain(
        vm.engine.ruleset(),
        (flow, Situation::Initiated),
        Some(&given),
        Some(&mut Running(running)),
    );
    answer
}

#[test]
fn explain_agrees_with_what_happens() {
    let mut vm = Vm::with(|policy| policy.never_block = vec![target("ip 198.51.100.3")]);
    vm.add_rule("deny vm web uid 502 initiated");
    vm.add_rule("allow ip 198.51.100.2 uid 502");
    let running = [process(7, 501), process(8, 502), process(9, 501)];
    vm.scan(&running[2], host(1));
    let mut drops = Vec::new();
    for (sender, pid) in running.iter().zip(7..) {
        for to in 1..=4 {
            let fate = ask(&mut vm, to, (Some(pid), None), &running).fate;
            assert_eq!(fate == Fate::Pass, vm.reaches(sender, (host(to), 443)));
            drops.extend((fate == Fate::Drop).then_some((pid, to)));
        }
    }
    assert_eq!(drops, [(8, 1), (8, 4), (9, 1)]);
    vm.is_paused = true;
    vm.pass(STEP);
    assert_eq!(ask(&mut vm, 1, (Some(9), None), &running).fate, Fate::WouldDrop);
}

#[test]
fn explain_takes_nothing_that_is_not_given_for_no_match() {
    let mut vm = Vm::new();
    let id = vm.add_rule("deny uid 33 cgroup /php");
    let running = [in_cgroup(7, 33, "/php"), in_cgroup(8, 33, "/cron")];
    let [none, one, both] =
        [0, 1, 2].map(|count| ask(&mut vm, 1, (None, Some(33)), &running[..count]));
    assert!(none.fate == Fate::Depends && none.reason.contains("cgroup"));
    assert_eq!((one.fate, one.rule), (Fate::Drop, Some(id)));
    assert!(both.fate == Fate::Depends && both.notes[0].contains("2, of which 1 are denied"));
}
