//! `xfilter explain`: gives the engine a live VM's rules and processes, and adds what it cannot know.

use std::sync::Arc;

use anyhow::Result;
use xfilter_engine::{Explanation, Fate, PartialSender, Processes, explain};
use xfilter_guest::Guest;
use xfilter_inspector::Task;
use xfilter_model::OnFailure;
use xfilter_rules::{Flow, Process, Situation, VmId};

use crate::worker::process_of;
use crate::{Agent, Phase, Vms};

/// Of the processes that fit what is given, no more are looked at.
const MAX_PROCESSES: usize = 500;

impl Agent {
    /// `given` is `None` for a sender that cannot be found.
    pub fn explain(
        &self,
        name: &str,
        flow: (Flow, Situation),
        given: Option<&PartialSender>,
    ) -> Result<(VmId, Explanation)> {
        let status = self.vms.status(name)?;
        let (vm, policy) = (&status.vm, Arc::new(status.vm.policy()));
        let ruleset = self.rule_source.ruleset(&vm.id, Arc::clone(&policy), status.kernel.is_err());
        let mut notes = Vec::new();
        if status.is_unreadable() {
            notes.push("the guest cannot be read now, so every sender is unknown");
            if policy.on_failure == OnFailure::Closed {
                notes.push(
                    "until a new agent has reached the guest, on-failure drops what needs a sender",
                );
            }
        }
        notes.extend(match status.phase {
            Phase::Stopped => Some("the VM is not running"),
            Phase::Unfiltered => Some("no port of the VM is filtered; see xfilter vm show"),
            Phase::Detection | Phase::Inspection => None,
        });
        let is_readable = status.kernel.is_ok() && policy.reads_memory();
        let mut guest = is_readable.then_some(GuestProcesses { vms: &self.vms, name });
        let given = given.filter(|_| !status.is_unreadable());
        let mut explanation = explain(&ruleset, flow, given, guest.as_mut())?;
        explanation.fate = match (explanation.fate, status.phase) {
            (Fate::Drop, Phase::Unfiltered) => Fate::WouldDrop,
            (Fate::Limit, Phase::Unfiltered) => Fate::WouldLimit,
            (fate, _) => fate,
        };
        explanation.notes.splice(..0, notes.into_iter().map(Into::into));
        Ok((vm.id.clone(), explanation))
    }
}

struct GuestProcesses<'a> {
    vms: &'a Vms,
    name: &'a str,
}

impl Processes for GuestProcesses<'_> {
    type Error = anyhow::Error;

    fn with_pid(&mut self, pid: u32) -> Result<Option<Process>> {
        self.vms.read_guest(self.name, |guest| process_of(guest, pid))
    }

    fn fitting(&mut self, given: &PartialSender) -> Result<Vec<Process>> {
        self.vms.read_guest(self.name, |guest: &mut Guest| {
            let mut tasks = guest.processes()?;
            tasks.retain(|Task { uid, comm, .. }| {
                given.uid.is_none_or(|it| it == *uid)
                    && given.comm.as_ref().is_none_or(|it| it == comm)
            });
            let mut fitting = Vec::new();
            for task in tasks.iter().filter(|_| tasks.len() <= MAX_PROCESSES) {
                let found = process_of(guest, task.pid)?;
                let fits =
                    |given: &Option<String>, own: &Option<String>| given.is_none() || given == own;
                fitting.extend(
                    found.filter(|it| fits(&given.cgroup, &it.cgroup) && fits(&given.exe, &it.exe)),
                );
            }
            Ok(fitting)
        })
    }
}
