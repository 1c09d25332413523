//! `xfilter explain`: a verdict on a flow that nobody has sent, by the code that decides real ones.

use std::sync::Arc;

use anyhow::{Result, bail};
use xfilter_inspector::printable;
use xfilter_rules::{
    Action, Flow, Process, Proto, Question, Rule, RuleId, Sender, Situation, Verdict, decide,
};

use super::Worker;
use super::ruleset::{Duty, Ruleset, table_of};
use super::senders::Attribution;
use crate::agent::{Host, Refusal, RuleTable, shown};
use crate::api::model::{self, Explain};
use crate::config::{OnFailure, UnknownSenders};
use crate::journal::proto;

const MAX_LISTED: usize = 20;

impl Host {
    pub fn explain(&self, name: &str, request: &Explain) -> Result<model::Explanation> {
        let handle = self.find(name)?;
        let (vm, status) = (&handle.vm, handle.call(Worker::status)?);
        let ruleset = Ruleset::current(vm, Arc::new(vm.policy()));
        let policy = &ruleset.policy;
        let question = question(request, policy.unknown_senders == UnknownSenders::Deny)?;
        let mut notes = Vec::new();
        let sender = if status.is_unreadable() {
            notes.push("the guest cannot be read now, so every sender is unknown".into());
            if policy.on_failure == OnFailure::Closed {
                notes.push(
                    "until a new agent has reached the guest, on-failure drops what needs a sender"
                        .into(),
                );
            }
            Sender::Unknown
        } else {
            let is_readable = status.kernel.is_some() && policy.reads_memory();
            self.suppose(name, request, is_readable, &mut notes)?
        };

        let rules = || ruleset.rules.iter().map(|(id, rule)| (*id, rule));
        let verdict = decide(rules(), &question, &sender);
        let id = match verdict {
            Verdict::Pass => None,
            Verdict::Allow(id) | Verdict::Deny(id) => Some(id),
        };
        let show = |id| {
            let (table, id) = table_of(id)?;
            let entry = vm.shared.table(table).read(|book| book.get(id).cloned())?;
            Some(shown(entry, std::slice::from_ref(&vm.id)))
        };
        let list = |fits: fn(Verdict) -> bool| {
            let alone = |(id, rule)| decide([(id, rule)], &question, &sender);
            let others = rules().filter(|(its, rule)| Some(*its) != id && question.concerns(rule));
            let fitting = others.filter(|rule| fits(alone(*rule)));
            fitting.filter_map(|(id, _)| show(id)).take(MAX_LISTED).collect()
        };
        let (duty, why) = Duty::of(vm, policy);
        let is_unfiltered = status.phase == "unfiltered";
        let spared = Question { situation: Situation::Initiated, ..question };
        notes.extend(match status.phase.as_str() {
            "stopped" => Some("the VM is not running".into()),
            _ if is_unfiltered => Some("no port of the VM is filtered; see xfilter vm show".into()),
            _ => None,
        });
        notes.extend(
            (duty == Duty::Observe).then(|| format!("nothing is dropped, because of {why}")),
        );
        notes.extend(
            (duty == Duty::Alert).then(|| format!("no new rule is made, because of {why}")),
        );
        if !policy.reads_memory() {
            notes.push("introspection is off, so rules that name a sender do not apply".into());
        }
        if verdict == Verdict::Pass && ruleset.ignores(&question.flow) {
            notes.push("detectors ignore this destination".into());
        }
        if verdict == Verdict::Pass && matches!(decide(rules(), &spared, &sender), Verdict::Deny(_))
        {
            notes.push("a rule would deny any other flow that the guest opened to there".into());
        }
        Ok(model::Explanation {
            vm: vm.id.name.clone(),
            sender: describe(&sender, request),
            verdict: match verdict {
                Verdict::Deny(_) if duty == Duty::Observe || is_unfiltered => "would-drop",
                Verdict::Deny(_) => "drop",
                _ => "pass",
            }
            .into(),
            reason: reason(rules().find(|(its, _)| Some(*its) == id), &sender),
            rule: id.and_then(show),
            observed: id.and_then(table_of).is_some_and(|(table, _)| table == RuleTable::Observed),
            also_denied_by: list(|alone| matches!(alone, Verdict::Deny(_))),
            for_other_senders: list(|alone| alone == Verdict::Pass),
            notes,
        })
    }

    fn suppose(
        &self,
        name: &str,
        request: &Explain,
        is_readable: bool,
        notes: &mut Vec<String>,
    ) -> Result<Sender> {
        let Explain { pid, uid, comm, cgroup, unknown_sender, .. } = request;
        let is_named = pid.or(*uid).is_some() || comm.is_some() || cgroup.is_some();
        match (is_named, unknown_sender.unwrap_or(false)) {
            (true, true) => {
                bail!(Refusal::Invalid("an unknown sender has no pid, uid, comm or cgroup".into()))
            }
            (false, true) => return Ok(Sender::Unknown),
            (false, false) => return Ok(Sender::Kernel),
            (true, false) => {}
        }
        let mut process =
            Process { pid: pid.unwrap_or(u32::MAX), uid: u32::MAX, ..Process::default() };
        if let Some(pid) = pid.filter(|_| is_readable) {
            let read = |guest: &mut xfilter_guest::Guest| {
                Ok(guest
                    .process(pid)?
                    .map(|found| Attribution::new(found, Proto::TCP, guest.kernel.boot)))
            };
            match self.read_guest(name, read)? {
                Some(Attribution { sender: Sender::Process(found), .. }) => process = found,
                _ => notes
                    .push(format!("the guest has no process {pid}, so only what you gave counts")),
            }
        }
        process.uid = uid.unwrap_or(process.uid);
        process.comm = comm.as_deref().map_or(process.comm, |comm| printable(comm.as_bytes()));
        process.cgroup =
            cgroup.as_deref().map(|path| printable(path.as_bytes())).or(process.cgroup);
        Ok(Sender::Process(process))
    }
}

fn question(request: &Explain, distrusts_unknown: bool) -> Result<Question, Refusal> {
    let proto = request.proto.as_deref().map_or(Ok(Proto::TCP), proto).map_err(Refusal::Invalid)?;
    if proto.has_ports() != request.port.is_some() {
        return Err(Refusal::Invalid(
            "give a port for tcp and udp, and none for other protocols".into(),
        ));
    }
    let (dst, dst_port) = (request.ip.to_canonical(), request.port.unwrap_or(0));
    let situation = match request.accepted {
        _ if proto == Proto::UDP && dst_port == if dst.is_ipv6() { 547 } else { 67 } => {
            Situation::Essential
        }
        Some(true) => Situation::Accepted,
        _ => Situation::Initiated,
    };
    // No rule looks at the source.
    let flow = Flow { proto, src: dst, dst, src_port: 0, dst_port };
    Ok(Question { flow, situation, opens: situation != Situation::Accepted, distrusts_unknown })
}

fn describe(sender: &Sender, request: &Explain) -> String {
    let Sender::Process(Process { uid, comm, cgroup, .. }) = sender else {
        return if *sender == Sender::Unknown { "unknown" } else { "one that no rule names" }
            .into();
    };
    let parts = [
        (!comm.is_empty()).then(|| format!("\"{comm}\"")),
        request.pid.map(|pid| format!("pid {pid}")),
        (*uid != u32::MAX).then(|| format!("uid {uid}")),
        cgroup.as_ref().map(|cgroup| format!("cgroup \"{cgroup}\"")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn reason(rule: Option<(RuleId, &Rule)>, sender: &Sender) -> String {
    let Some((id, rule)) = rule else {
        return "no rule matches".into();
    };
    let name = match table_of(id) {
        Some((RuleTable::InForce, id)) => format!("rule {id}"),
        Some((RuleTable::Observed, _)) => "an observed rule".into(),
        None => return format!("the policy never blocks {}", rule.target),
    };
    match rule.action {
        Action::Allow => format!("{name} allows it"),
        Action::Deny if rule.matches_sender(sender) => format!("{name} denies it"),
        Action::Deny => {
            format!("{name} denies it, as the unknown sender could be the one that it names")
        }
    }
}
