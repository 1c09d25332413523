//! `xfilter explain`: a verdict on a flow that nobody has sent, by the code that decides real ones.

use std::collections::{BTreeSet, HashSet};
use std::mem::discriminant;
use std::sync::Arc;

use anyhow::{Result, bail};
use xfilter_guest::Guest;
use xfilter_inspector::Task;
use xfilter_rules::{
    Action, Flow, Process, Proto, Question, Rule, RuleId, Sender, Situation, Verdict, decide,
};

use super::Worker;
use super::ruleset::{Duty, Ruleset, table_of};
use super::senders;
use super::supposition::Supposition;
use crate::agent::{Host, Refusal, RuleTable, shown};
use crate::api::model::{self, Explain};
use crate::config::{OnFailure, UnknownSenders};
use crate::journal::proto;

const MAX_LISTED: usize = 20;
/// Of the processes that fit what is given, no more are looked at.
const MAX_PROCESSES: usize = 500;

impl Host {
    pub fn explain(&self, name: &str, request: &Explain) -> Result<model::Explanation> {
        let handle = self.find(name)?;
        let (vm, status) = (&handle.vm, handle.call(Worker::status)?);
        let ruleset = Ruleset::current(vm, Arc::new(vm.policy()), status.kernel.is_none());
        let policy = &ruleset.policy;
        let question = question(request, policy.unknown_senders == UnknownSenders::Deny)?;
        let (given, mut notes) = (Supposition::new(request), Vec::new());
        let is_unknown = request.unknown_sender.unwrap_or(false);
        if is_unknown && !given.is_empty() {
            bail!(Refusal::Invalid("an unknown sender has no pid, uid, comm or cgroup".into()))
        }
        let (sender, lacking) = if status.is_unreadable() {
            notes.push("the guest cannot be read now, so every sender is unknown".into());
            if policy.on_failure == OnFailure::Closed {
                notes.push(
                    "until a new agent has reached the guest, on-failure drops what needs a sender"
                        .into(),
                );
            }
            (Sender::Unknown, BTreeSet::new())
        } else if is_unknown {
            (Sender::Unknown, BTreeSet::new())
        } else {
            let readable = (status.kernel.is_some() && policy.reads_memory()).then_some(name);
            self.suppose(readable, &given, (&ruleset, &question), &mut notes)?
        };

        let rules = || ruleset.rules();
        let verdict = decide(rules(), &question, &sender);
        let id = match verdict {
            _ if !lacking.is_empty() => None,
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
                _ if !lacking.is_empty() => "depends",
                Verdict::Deny(_) if duty == Duty::Observe || is_unfiltered => "would-drop",
                Verdict::Deny(_) => "drop",
                _ => "pass",
            }
            .into(),
            reason: match Vec::from_iter(lacking).join(" and ") {
                none if none.is_empty() => {
                    reason(rules().find(|(its, _)| Some(*its) == id), &sender)
                }
                fields => format!(
                    "the sender's {fields} would decide; give --pid of a running process, or those fields"
                ),
            },
            rule: id.and_then(show),
            observed: id.and_then(table_of).is_some_and(|(table, _)| table == RuleTable::Observed),
            also_denied_by: list(|alone| matches!(alone, Verdict::Deny(_))),
            for_other_senders: list(|alone| alone == Verdict::Pass),
            notes,
        })
    }

    /// The sender to judge, and its fields that are not known and could change the verdict.
    /// `readable` is the VM's name, if its processes can be looked at.
    fn suppose(
        &self,
        readable: Option<&str>,
        given: &Supposition,
        (ruleset, question): (&Ruleset, &Question),
        notes: &mut Vec<String>,
    ) -> Result<(Sender, BTreeSet<&'static str>)> {
        let verdict_of = |sender: &Sender| decide(ruleset.rules(), question, sender);
        let verdict = verdict_of(&given.sender());
        let could_overturn = |rule: &Rule| match verdict {
            Verdict::Pass => rule.action == Action::Deny,
            Verdict::Deny(_) => rule.action == Action::Allow,
            Verdict::Allow(_) => false,
        };
        let open = ruleset.rules().filter(|(_, it)| could_overturn(it) && question.concerns(it));
        let lacking: BTreeSet<_> = open.flat_map(|(_, rule)| given.lacks_for(rule)).collect();
        let Some(name) = readable.filter(|_| !given.is_empty()) else {
            return Ok((given.sender(), lacking));
        };
        if let Some(pid) = given.pid {
            if let Some(process) = self.read_guest(name, |guest| senders::process(guest, pid))? {
                return Ok((given.over(process), BTreeSet::new()));
            }
            notes.push(format!("the guest has no process {pid}, so only what you gave is known"));
        } else if !lacking.is_empty() {
            let fitting = self.read_guest(name, |guest| fitting_processes(guest, given))?;
            let is_dropped = |it: &&Sender| matches!(verdict_of(it), Verdict::Deny(_));
            let (all, dropped) = (fitting.len(), fitting.iter().filter(is_dropped).count());
            let kinds: HashSet<_> =
                fitting.iter().map(|it| discriminant(&verdict_of(it))).collect();
            if all > 0 {
                notes.push(format!(
                    "processes that fit at present: {all}, of which {dropped} are denied"
                ));
            }
            if let Some(typical) = fitting.into_iter().next().filter(|_| kinds.len() == 1) {
                return Ok((typical, BTreeSet::new()));
            }
        }
        Ok((given.sender(), lacking))
    }
}

/// None if there are too many to look at.
fn fitting_processes(
    guest: &mut Guest,
    given: &Supposition,
) -> Result<Vec<Sender>, xfilter_inspector::Error> {
    let mut tasks = guest.processes()?;
    tasks.retain(|Task { uid, comm, .. }| {
        given.uid.is_none_or(|it| it == *uid) && given.comm.as_ref().is_none_or(|it| it == comm)
    });
    let mut fitting = Vec::new();
    for task in tasks.iter().filter(|_| tasks.len() <= MAX_PROCESSES) {
        let found = senders::process(guest, task.pid)?;
        let found = found.filter(|it| given.cgroup.is_none() || it.cgroup == given.cgroup);
        fitting.extend(found.map(Sender::Process));
    }
    Ok(fitting)
}

fn question(request: &Explain, distrusts_unknown: bool) -> Result<Question, Refusal> {
    let proto = request.proto.as_deref().map_or(Ok(Proto::TCP), proto).map_err(Refusal::Invalid)?;
    if proto.has_ports() != request.port.is_some()
        && (proto.is_tcp_or_udp() || request.port.is_some())
    {
        return Err(Refusal::Invalid(
            "give a port for tcp and udp, and none for a protocol that has no ports".into(),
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
        return "unknown".into();
    };
    let parts = [
        (!comm.is_empty()).then(|| format!("\"{comm}\"")),
        request.pid.map(|pid| format!("pid {pid}")),
        (*uid != u32::MAX).then(|| format!("uid {uid}")),
        cgroup.as_ref().map(|cgroup| format!("cgroup \"{cgroup}\"")),
    ];
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    if parts.is_empty() { "any".into() } else { parts.join(", ") }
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
