//! Turns what the detector finds into rules, incidents and events.

use std::net::IpAddr;

use jiff::Timestamp;
use serde_json::{Value, json};
use xfilter_datapath::Datapath;
use xfilter_detectors::{Aim, Finding, Outcome, PortScan, Symptom};
use xfilter_inspector::{Details, Task};
use xfilter_rules::{Change, Culprit, GenerateError, Process};

use super::evidence::{Dossier, Evidence, wall_time};
use super::ruleset::{Duty, in_datapath};
use super::sight::Sight;
use crate::agent::{RuleTable, Vm, shown};
use crate::api::model::{self, Count, Incident};
use crate::config::{Policy, Preset};
use crate::history::{self, Note};

const DETECTOR: &str = "portscan";

pub struct Reporter<'a> {
    pub vm: &'a Vm,
    pub policy: &'a Policy,
    pub datapath: &'a Datapath,
    pub detector: &'a PortScan,
    pub evidence: &'a mut Evidence,
    /// They hold raw sockets that could have sent the latest packets.
    pub candidates: &'a [Task],
}

impl Reporter<'_> {
    pub fn act_on(&mut self, Finding { symptom, outcome }: &Finding, sight: &mut Sight) {
        self.tell_brake(outcome);
        match outcome {
            Outcome::Suspected { silent, needed } => {
                sight.expect_lookups();
                let earlier = self.detector.silent_attempts(symptom).map(wall_time).collect();
                let suspicion = Count { count: Some(*silent), threshold: *needed };
                self.evidence.dossiers.insert(*symptom, Dossier::new(suspicion, earlier));
                let message = format!("{silent} refused or unanswered; inspecting senders");
                self.emit("attack-suspected", symptom, &message, json!({"count": silent}));
            }
            Outcome::Cleared => {
                self.evidence.dossiers.remove(symptom);
                self.emit("attack-cleared", symptom, "they answered after all", json!({}));
            }
            Outcome::Unconfirmed => {
                self.acquit(symptom, "no one sender went on, or the network is down")
            }
            Outcome::Confirmed { .. } if !self.datapath.is_intact(&self.vm.pins) => {
                self.acquit(symptom, "a filter was removed, so answers may have gone unseen");
            }
            Outcome::Confirmed { culprit, failed, needed } => {
                let count = Count { count: Some(*failed), threshold: *needed };
                self.convict(symptom, culprit, count, sight);
            }
        }
    }

    fn emit(&self, kind: &str, symptom: &Symptom, message: &str, mut details: Value) {
        let (ip, port) = aim(symptom);
        details["detector"] = json!(DETECTOR);
        details["proto"] = json!(symptom.proto.to_string());
        (details["ip"], details["port"]) = (json!(ip), json!(port));
        if let Some(openstack) = self.vm.record().openstack {
            details["openstack"] = json!(openstack);
        }
        self.vm.emit(kind, format!("{symptom}: {message}"), details);
    }

    /// As it stands if nothing is confirmed.
    fn open_incident(
        &mut self,
        symptom: &Symptom,
        culprit: Option<&Culprit>,
    ) -> (Incident, Vec<history::Packet>) {
        let (threshold, time) = (self.policy.thresholds.of(symptom), Timestamp::now());
        let unseen =
            || Dossier::new(Count { count: None, threshold: threshold.suspect }, Vec::new());
        let dossier = self.evidence.dossiers.remove(symptom).unwrap_or_else(unseen);
        let ((times, packets), (ip, port)) = (dossier.against(culprit), aim(symptom));
        let incident = Incident {
            id: self.vm.shared.history.next_id(),
            time,
            vm: self.vm.id.name.clone(),
            uuid: self.vm.id.uuid,
            openstack: self.vm.record().openstack,
            detector: DETECTOR.into(),
            symptom: symptom.to_string(),
            proto: symptom.proto.to_string(),
            ip,
            port,
            started: times.iter().copied().fold(dossier.suspected, Timestamp::min),
            suspected: dossier.suspected,
            suspicion: dossier.suspicion,
            confirmation: Count { count: None, threshold: threshold.confirm },
            pid: None,
            uid: None,
            comm: None,
            sender: None,
            candidates: Vec::new(),
            outcome: model::Outcome::Unconfirmed,
            reason: None,
            rule: None,
            hits: 0,
            last_hit: None,
            rule_ended: None,
            packets: packets.len(),
            timeline: Some(history::attempts(times)),
        };
        (incident, packets)
    }

    /// Before its event, so that whoever hears of it can ask for it.
    fn file(&self, incident: &Incident, packets: Vec<history::Packet>) {
        self.vm.metrics.count_incidents(DETECTOR, incident.outcome, 1);
        self.vm.shared.history.note(Note::Incident(Box::new(incident.clone()), packets));
    }

    fn acquit(&mut self, symptom: &Symptom, reason: &str) {
        let (mut incident, packets) = self.open_incident(symptom, None);
        incident.reason = Some(reason.into());
        self.file(&incident, packets);
        let details = json!({"incident": incident.id});
        self.emit("attack-unconfirmed", symptom, &format!("{reason}; no rule"), details);
    }

    fn convict(&mut self, symptom: &Symptom, culprit: &Culprit, count: Count, sight: &mut Sight) {
        let Vm { id, shared, .. } = self.vm;
        let more = match culprit {
            Culprit::Process(process) => sight.current().and_then(|guest| {
                guest.details(process.pid, process.start_ns, shared.settings.command_lines).ok()
            }),
            _ => None,
        };
        let (duty, why) = Duty::of(self.vm, self.policy);
        let table = if duty == Duty::Enforce { RuleTable::InForce } else { RuleTable::Observed };
        // If the guest cannot say, no child is covered: better that than an older, innocent one.
        let youngest_ns = more.as_ref().map_or(u64::MAX, |more| more.youngest_start_ns);
        let made = self.make_rule(table, symptom, (culprit, youngest_ns));

        let (mut incident, packets) = self.open_incident(symptom, Some(culprit));
        let sender = describe(culprit, more.unwrap_or_default());
        incident.confirmation = count;
        incident.pid = sender.as_ref().and_then(|sender| sender.pid);
        incident.uid = sender.as_ref().map(|sender| sender.uid);
        incident.comm = sender.as_ref().and_then(|sender| sender.comm.clone());
        incident.sender = sender;
        incident.candidates = self.candidates.iter().cloned().map(Into::into).collect();
        let entry = made.as_ref().ok().and_then(|change| change.added.first());
        incident.rule = entry.map(|entry| shown(entry.clone(), std::slice::from_ref(id)));
        (incident.outcome, incident.reason) = match (&made, table) {
            (Err(reason), _) => (model::Outcome::Withheld, Some(reason.to_string())),
            (_, RuleTable::Observed) => (model::Outcome::WouldBlock, Some(why.into())),
            (_, RuleTable::InForce) => (model::Outcome::Blocked, None),
        };
        self.file(&incident, packets);

        let Incident { sender, candidates, outcome, rule, reason, .. } = &incident;
        let who = sender.as_ref().map_or("no sender that can be named".into(), ToString::to_string);
        let message = format!("{} more failed, sent by {who}", count.count.unwrap_or(0));
        let details = json!({
            "incident": incident.id, "outcome": outcome, "count": count.count,
            "sender": sender, "candidates": candidates, "rule": rule,
        });
        self.emit("attack-confirmed", symptom, &message, details);
        let (Some(rule), Ok(Change { removed, .. })) = (rule, made) else {
            let message = format!("{symptom}: {}", reason.as_deref().unwrap_or_default());
            return self.vm.emit("rule-withheld", message, Value::Null);
        };
        self.evidence.follow(in_datapath(table, rule.id), incident.id);
        let merged: Vec<_> = removed.iter().map(|entry| entry.id).collect();
        for entry in removed {
            let how = format!("merged into that of incident {}", incident.id);
            shared.history.note(Note::RuleEnded(table, Box::new(entry), how));
        }
        let (kind, caveat) = match table {
            RuleTable::InForce => ("rule-generated", String::new()),
            RuleTable::Observed => {
                ("rule-observed", format!(" would have been made, but for {why}"))
            }
        };
        let merging =
            if merged.is_empty() { String::new() } else { format!(", in place of {merged:?}") };
        let message = format!("rule {}: {}{caveat}{merging}", rule.id, rule.text);
        self.vm.emit(kind, message, json!({"rule": rule, "merged": merged}));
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

    fn make_rule(
        &self,
        table: RuleTable,
        symptom: &Symptom,
        culprit: (&Culprit, u64),
    ) -> Result<Change, GenerateError> {
        let (Vm { id, shared, .. }, target) = (self.vm, symptom.target());
        shared.rules.read(|book| book.check_not_allowed(id, culprit.0, &target))?;
        let (settings, now) = (&self.policy.generation, Timestamp::now());
        shared.table(table).impose(|book| book.generate(id, culprit, target, settings, now))
    }
}

fn aim(symptom: &Symptom) -> (Option<IpAddr>, Option<u16>) {
    match symptom.aim {
        Aim::Host(ip) => (Some(ip), None),
        Aim::Port(port) => (None, Some(port)),
        Aim::Anywhere => (None, None),
    }
}

fn describe(culprit: &Culprit, more: Details) -> Option<model::Sender> {
    match culprit.clone() {
        Culprit::Process(Process { pid, uid, comm, cgroup, parents, .. }) => Some(model::Sender {
            pid: Some(pid),
            uid,
            comm: Some(comm),
            cgroup,
            parents: parents
                .into_iter()
                .map(|up| model::Parent { pid: up.pid, comm: up.comm })
                .collect(),
            executable: more.executable,
            command_line: more.command_line,
        }),
        Culprit::User { uid, cgroup } => Some(model::Sender { uid, cgroup, ..Default::default() }),
        Culprit::Unattributed => None,
    }
}
