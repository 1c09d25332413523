//! Turns what the detector finds into events and rules.

use jiff::Timestamp;
use serde_json::{Value, json};
use xfilter_datapath::Datapath;
use xfilter_detectors::{Aim, Finding, Outcome, Symptom};
use xfilter_inspector::{Details, Task};
use xfilter_rules::Culprit;

use super::ruleset::Duty;
use super::sight::Sight;
use crate::agent::{Vm, shown};
use crate::api::model;
use crate::config::{Policy, Preset};

pub struct Reporter<'a> {
    pub vm: &'a Vm,
    pub policy: &'a Policy,
    pub datapath: &'a Datapath,
    /// They hold raw sockets that could have sent the latest packets.
    pub candidates: &'a [Task],
}

impl Reporter<'_> {
    pub fn act_on(&self, Finding { symptom, outcome }: &Finding, sight: &mut Sight) {
        let vm = self.vm;
        let (ip, port) = match symptom.aim {
            Aim::Host(ip) => (Some(ip), None),
            Aim::Port(port) => (None, Some(port)),
            Aim::Anywhere => (None, None),
        };
        let mut details = json!({"detector": "portscan", "proto": symptom.proto.to_string(), "ip": ip, "port": port});
        if let Some(openstack) = vm.record().openstack {
            details["openstack"] = json!(openstack);
        }
        self.tell_brake(outcome);
        match outcome {
            Outcome::Suspected { silent } => {
                sight.expect_lookups();
                details["count"] = json!(silent);
                vm.emit(
                    "attack-suspected",
                    format!("{symptom}: {silent} refused or unanswered; inspecting senders"),
                    details,
                );
            }
            Outcome::Cleared => {
                vm.emit("attack-cleared", format!("{symptom}: they answered after all"), details)
            }
            Outcome::Unconfirmed => vm.emit(
                "attack-unconfirmed",
                format!("{symptom}: no one sender went on, or the network is down; no rule"),
                details,
            ),
            Outcome::Confirmed { .. } if !self.datapath.is_intact(&vm.pins) => vm.emit(
                "attack-unconfirmed",
                format!(
                    "{symptom}: a filter was removed, so answers may have gone unseen; no rule"
                ),
                details,
            ),
            Outcome::Confirmed { culprit, failed } => {
                let more = match culprit {
                    Culprit::Process(process) => sight.current().and_then(|guest| {
                        guest
                            .details(
                                process.pid,
                                process.start_ns,
                                vm.shared.settings.command_lines,
                            )
                            .ok()
                    }),
                    _ => None,
                };
                let (who, sender) = describe(culprit, more.as_ref());
                details["count"] = json!(failed);
                details["sender"] = sender;
                details["candidates"] = json!(
                    self.candidates.iter().cloned().map(model::Process::from).collect::<Vec<_>>()
                );
                vm.emit(
                    "attack-confirmed",
                    format!("{symptom}: {failed} more failed, sent by {who}"),
                    details,
                );
                // If the guest cannot say, no child is covered: better that than an older, innocent one.
                self.make_rule(
                    symptom,
                    culprit,
                    more.map_or(u64::MAX, |more| more.youngest_start_ns),
                );
            }
        }
    }

    fn tell_brake(&self, outcome: &Outcome) {
        // A router trips all the time, which says nothing about the network.
        if self.policy.preset == Preset::Router {
            return;
        }
        let (shared, name, now) = (&self.vm.shared, &self.vm.id.name, Timestamp::now());
        let owner = self
            .vm
            .record()
            .openstack
            .and_then(|openstack| openstack.project_id)
            .unwrap_or_else(|| name.clone());
        match outcome {
            Outcome::Suspected { .. } => shared.brakes.suspect(name, &owner, now),
            Outcome::Cleared => shared.brakes.clear(name),
            Outcome::Confirmed { .. } | Outcome::Unconfirmed => {
                if let Some(vms) = shared.brakes.trip(name, &owner, &shared.config().brake, now) {
                    let message = format!(
                        "{} VMs tripped at once, as in an outage; no new rules for now, or until xfilter resume",
                        vms.len()
                    );
                    let details = json!({"vms": vms, "until": shared.brakes.braked_until()});
                    shared.events.emit("brake-engaged", None, message, details);
                }
            }
        }
    }

    fn make_rule(&self, symptom: &Symptom, culprit: &Culprit, youngest_ns: u64) {
        let (Vm { id, shared, .. }, target) = (self.vm, symptom.target());
        let (rules, kind, caveat) = match Duty::of(self.vm, self.policy) {
            (Duty::Enforce, _) => (&shared.rules, "rule-generated", String::new()),
            (_, why) => {
                (&shared.observed, "rule-observed", format!(" would have been made, but for {why}"))
            }
        };
        let made =
            shared.rules.read(|book| book.check_not_allowed(id, culprit, &target)).and_then(|()| {
                rules.impose(|book| {
                    book.generate(
                        id,
                        (culprit, youngest_ns),
                        target,
                        &self.policy.generation,
                        Timestamp::now(),
                    )
                })
            });
        let change = match made {
            Ok(change) => change,
            Err(reason) => {
                return self.vm.emit("rule-withheld", format!("{symptom}: {reason}"), Value::Null);
            }
        };
        let merged: Vec<_> = change.removed.iter().map(|entry| entry.id).collect();
        let merging =
            if merged.is_empty() { String::new() } else { format!(", in place of {merged:?}") };
        for rule in change.added.into_iter().map(|entry| shown(entry, std::slice::from_ref(id))) {
            let message = format!("rule {}: {}{caveat}{merging}", rule.id, rule.text);
            self.vm.emit(kind, message, json!({"rule": rule, "merged": merged}));
        }
    }
}

fn describe(culprit: &Culprit, more: Option<&Details>) -> (String, Value) {
    match culprit {
        Culprit::Process(process) => {
            let parents: Vec<_> = process
                .parents
                .iter()
                .map(|parent| json!({"pid": parent.pid, "comm": parent.comm}))
                .collect();
            let sender = json!({
                "pid": process.pid,
                "uid": process.uid,
                "comm": process.comm,
                "cgroup": process.cgroup,
                "parents": parents,
                "executable": more.and_then(|more| more.executable.as_ref()),
                "command_line": more.and_then(|more| more.command_line.as_ref()),
            });
            (format!("\"{}\" (pid {}, uid {})", process.comm, process.pid, process.uid), sender)
        }
        Culprit::User { uid, cgroup } => {
            let within =
                cgroup.as_ref().map(|cgroup| format!(" in \"{cgroup}\"")).unwrap_or_default();
            (
                format!("processes of uid {uid}{within}"),
                json!({"pid": null, "uid": uid, "cgroup": cgroup}),
            )
        }
        Culprit::Unattributed => ("no sender that can be named".into(), Value::Null),
    }
}
