//! A sender of which an operator has given only some fields. What is not given may be anything.

use xfilter_rules::{Process, Rule, Selector, Sender};

#[derive(Default)]
pub struct PartialSender {
    pub pid: Option<u32>,
    pub uid: Option<u32>,
    pub comm: Option<String>,
    pub cgroup: Option<String>,
    pub exe: Option<String>,
}

impl PartialSender {
    pub fn is_empty(&self) -> bool {
        self.pid.or(self.uid).is_none()
            && self.comm.is_none()
            && self.cgroup.is_none()
            && self.exe.is_none()
    }

    /// `process`, but for the fields that are given.
    pub(crate) fn over(&self, process: Process) -> Sender {
        Sender::Process(Process {
            pid: self.pid.unwrap_or(process.pid),
            uid: self.uid.unwrap_or(process.uid),
            comm: self.comm.clone().unwrap_or(process.comm),
            cgroup: self.cgroup.clone().or(process.cgroup),
            exe: self.exe.clone().or(process.exe),
            ..process
        })
    }

    /// One that only the rules match which need nothing more to be known.
    pub(crate) fn sender(&self) -> Sender {
        self.over(Process { pid: u32::MAX, uid: u32::MAX, ..Process::default() })
    }

    /// What is not known, and decides whether the rule matches. It is empty if the rule certainly
    /// does, or certainly does not.
    pub(crate) fn lacks_for(&self, rule: &Rule) -> Vec<&'static str> {
        let (mut known, mut lacking) = (rule.clone(), Vec::new());
        let Selector { pid, uid, cgroup, ancestor, comm, exe } = &mut known.sender;
        let mut lacks = |name, is_lacking| lacking.extend(Some(name).filter(|_| is_lacking));
        // Only the guest can tell a process's parents, and one process from another with its pid.
        lacks("pid", pid.take_if(|_| self.pid.is_none() || rule.identity().is_some()).is_some());
        lacks("uid", uid.take_if(|_| self.uid.is_none()).is_some());
        lacks("cgroup", cgroup.take_if(|_| self.cgroup.is_none()).is_some());
        lacks("ancestors", ancestor.take_if(|pid| self.pid != Some(*pid)).is_some());
        lacks("comm", comm.take_if(|_| self.comm.is_none()).is_some());
        lacks("exe", exe.take_if(|_| self.exe.is_none()).is_some());
        if known.matches_sender(&self.sender()) { lacking } else { Vec::new() }
    }
}

#[test]
fn what_is_not_given_is_open_unless_something_that_is_given_rules_it_out() {
    let lacks =
        |given: &PartialSender, rule| given.lacks_for(&xfilter_rules::parse_rule(rule).unwrap());
    let user = PartialSender { uid: Some(33), ..PartialSender::default() };
    assert_eq!(lacks(&user, "deny uid 33 cgroup /php comm php"), ["cgroup", "comm"]);
    assert_eq!(lacks(&user, "allow ancestor 7"), ["ancestors"]);
    assert_eq!(lacks(&PartialSender::default(), "deny pid 7 uid 33"), ["pid", "uid"]);
    assert!(lacks(&user, "deny uid 34 cgroup /php").is_empty());
    assert!(lacks(&user, "deny uid 33").is_empty());
}
