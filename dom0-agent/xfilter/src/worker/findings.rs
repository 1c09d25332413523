//! Turns what the detectors find into rules, incidents and events.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use xfilter_datapath::{Datapath, PortCheck};
use xfilter_detectors::{Action, Finding, Outcome, Suspicion, Symptom};
use xfilter_inspector::{Details, Task};
use xfilter_rules::{Change, Culprit, GenerateError, Process, Rule, RuleId, Target};

use super::evidence::{Evidence, wall_time};
use super::ruleset::{Duty, in_datapath};
use super::sight::Sight;
use crate::agent::{RuleTable, Vm, shown};
use crate::api::model::{self, Count, Incident};
use crate::clock;
use crate::config::{Policy, Preset};
use crate::history::{self, Note};

/// Held packets wait meanwhile, and the host's network may be locked for seconds.
const PORT_CHECK_PATIENCE: Duration = Duration::from_millis(50);

pub struct Reporter<'a> {
    pub vm: &'a Vm,
    pub policy: &'a Policy,
    pub datapath: &'a Datapath,
    pub evidence: &'a mut Evidence,
    /// They hold raw sockets that could have sent the latest packets.
    pub candidates: &'a [Task],
    /// Where new rules go that apply under `duty`, which is what the datapath does at present.
    pub fresh: &'a mut Vec<(RuleId, Rule)>,
    pub duty: Duty,
}

impl Reporter<'_> {
    pub fn act_on(&mut self, Finding { suspicion, outcome }: &Finding, sight: &mut Sight) {
        match *outcome {
            Outcome::Suspected { count, needed, confirm, ref earlier } => {
                sight.expect_lookups();
                let dossier = self.evidence.dossier(suspicion);
                dossier.suspicion = Count { count: Some(count), threshold: needed };
                dossier.confirm = confirm;
                dossier.earlier = earlier.iter().copied().map(wall_time).collect();
                let message =
                    format!("{count} {}; inspecting senders", suspicion.detector.wording.suspicion);
                return self.emit("attack-suspected", suspicion, &message, json!({"count": count}));
            }
            Outcome::Cleared(reason) => self.emit("attack-cleared", suspicion, reason, json!({})),
            Outcome::Unconfirmed(reason) => self.acquit(suspicion, reason),
            Outcome::Outage(reason) => {
                self.acquit(suspicion, reason);
                self.tell_brake();
            }
            Outcome::Confirmed { .. } if !self.has_its_filters() => {
                self.acquit(suspicion, "a filter was removed, so answers may have gone unseen");
            }
            Outcome::Confirmed { ref culprit, target, count, needed } => {
                let count = Count { count: Some(count), threshold: needed };
                self.convict(suspicion, (culprit, target), count, sight);
            }
        }
        self.evidence.close(suspicion);
    }

    /// If the kernel is slow to say, the last tick's check stands.
    fn has_its_filters(&self) -> bool {
        self.datapath.checks(&self.vm.pins).is_some_and(|checks| {
            let check = move || checks.iter().all(PortCheck::is_attached);
            self.vm.shared.port_checker.run(check, drop).recv_timeout(PORT_CHECK_PATIENCE)
                != Ok(false)
        })
    }

    /// `details` may narrow the symptom's protocol, address and port.
    fn emit(&self, kind: &str, suspicion: &Suspicion, message: &str, details: Value) {
        let symptom = &suspicion.symptom;
        let mut all = json!({
            "detector": suspicion.detector.name, "field": symptom.field,
            "proto": symptom.proto_name(), "ip": symptom.ip(), "port": symptom.port(),
        });
        details.as_object().into_iter().flatten().for_each(|(key, value)| all[key] = value.clone());
        if let Some(openstack) = self.vm.record().openstack {
            all["openstack"] = json!(openstack);
        }
        self.vm.emit(kind, format!("{suspicion}: {message}"), all);
    }

    /// As it stands if nothing is confirmed.
    fn open_incident(
        &mut self,
        suspicion: &Suspicion,
        culprit: Option<&Culprit>,
        target: Target,
    ) -> (Incident, Vec<history::Packet>) {
        let (dossier, aim) = (&*self.evidence.dossier(suspicion), Symptom::from(target));
        let ((times, packets), time) = (dossier.against(culprit), Timestamp::now());
        let incident = Incident {
            id: self.vm.shared.history.next_id(),
            time,
            vm: self.vm.id.name.clone(),
            uuid: self.vm.id.uuid,
            openstack: self.vm.record().openstack,
            detector: suspicion.detector.name.into(),
            symptom: suspicion.to_string(),
            field: suspicion.symptom.field.map(|field| field.to_string()),
            proto: aim.proto_name(),
            ip: aim.ip(),
            port: aim.port(),
            started: times.iter().copied().fold(dossier.suspected, Timestamp::min),
            suspected: dossier.suspected,
            suspicion: dossier.suspicion,
            confirmation: Count { count: None, threshold: dossier.confirm },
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
            host: None,
            timeline: Some(history::attempts(times)),
        };
        (incident, packets)
    }

    /// Before its event, so that whoever hears of it can ask for it.
    fn file(&self, incident: &Incident, packets: Vec<history::Packet>) {
        self.vm.metrics.count_incidents(&incident.detector, incident.outcome, 1);
        self.vm.shared.history.note(Note::Incident(Box::new(incident.clone()), packets));
    }

    fn acquit(&mut self, suspicion: &Suspicion, reason: &str) {
        let (mut incident, packets) = self.open_incident(suspicion, None, suspicion.symptom.target);
        incident.reason = Some(reason.into());
        self.file(&incident, packets);
        let details = json!({"incident": incident.id});
        self.emit("attack-unconfirmed", suspicion, &format!("{reason}; no rule"), details);
    }

    fn convict(
        &mut self,
        suspicion: &Suspicion,
        (culprit, target): (&Culprit, Target),
        count: Count,
        sight: &mut Sight,
    ) {
        let Vm { id, shared, .. } = self.vm;
        let more = match culprit {
            Culprit::Process(process) => sight.current().ok().and_then(|guest| {
                guest.details(process.pid, process.start_ns, shared.settings.command_lines).ok()
            }),
            _ => None,
        };
        let (duty, why) = Duty::of(self.vm, self.policy);
        let table = if duty == Duty::Enforce { RuleTable::InForce } else { RuleTable::Observed };
        // If the guest cannot say, no child is covered: better that than an older, innocent one.
        let youngest_ns = more.as_ref().map_or(u64::MAX, |more| more.youngest_start_ns);
        let made = match self.policy.detection.action(suspicion.detector) {
            Action::Block => {
                self.make_rule(table, target, (culprit, youngest_ns)).map_err(|e| e.to_string())
            }
            _ => Err(format!("{}.action is not block", suspicion.detector.name)),
        };

        let (mut incident, packets) = self.open_incident(suspicion, Some(culprit), target);
        let sender = describe(culprit, more.unwrap_or_default());
        incident.confirmation = count;
        incident.pid = sender.as_ref().and_then(|sender| sender.pid);
        incident.uid = sender.as_ref().map(|sender| sender.uid);
        incident.comm = sender.as_ref().and_then(|sender| sender.comm.clone());
        incident.sender = sender;
        incident.candidates = self.candidates.iter().cloned().map(Into::into).collect();
        let entry = made.as_ref().ok().and_then(|change| change.added.first());
        if let Some(entry) = entry.filter(|_| duty == self.duty && duty != Duty::Alert) {
            self.fresh.push((in_datapath(table, entry.id), entry.rule.clone()));
        }
        incident.rule = entry.map(|entry| shown(entry.clone(), std::slice::from_ref(id)));
        (incident.outcome, incident.reason) = match (&made, table) {
            (Err(reason), _) => (model::Outcome::Withheld, Some(reason.clone())),
            (_, RuleTable::Observed) => (model::Outcome::WouldBlock, Some(why.into())),
            (_, RuleTable::InForce) => (model::Outcome::Blocked, None),
        };
        self.file(&incident, packets);

        let Incident { sender, candidates, outcome, rule, reason, .. } = &incident;
        let who = sender.as_ref().map_or("no sender that can be named".into(), ToString::to_string);
        let message = format!(
            "{} {}, sent by {who}",
            count.count.unwrap_or(0),
            suspicion.detector.wording.confirmation
        );
        let details = json!({
            "incident": incident.id, "outcome": outcome, "count": count.count,
            "sender": sender, "candidates": candidates, "rule": rule,
            "proto": incident.proto, "ip": incident.ip, "port": incident.port,
        });
        self.emit("attack-confirmed", suspicion, &message, details);
        let (Some(rule), Ok(Change { removed, .. })) = (rule, made) else {
            let message = format!("{suspicion}: {}", reason.as_deref().unwrap_or_default());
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

    fn tell_brake(&self) {
        // A router trips all the time, which says nothing about the network.
        if self.policy.preset == Preset::Router {
            return;
        }
        let (shared, name, now) = (&self.vm.shared, &self.vm.id.name, clock::now());
        let owner = self
            .vm
            .record()
            .openstack
            .and_then(|openstack| openstack.project_id)
            .unwrap_or_else(|| name.clone());
        if let Some(vms) = shared.brakes.trip(name, &owner, &shared.config().brake, now) {
            let message = format!(
                "{} VMs have lost what used to answer them, as in an outage; that makes no rule",
                vms.len()
            );
            let details = json!({"vms": vms, "until": shared.brakes.braked_until()});
            shared.events.emit("brake-engaged", None, message, details);
        }
    }

    fn make_rule(
        &self,
        table: RuleTable,
        target: Target,
        culprit: (&Culprit, u64),
    ) -> Result<Change, GenerateError> {
        let Vm { id, shared, .. } = self.vm;
        shared.rules.read(|book| book.check_not_allowed(id, culprit.0, &target))?;
        let (settings, now) = (&self.policy.generation, clock::now());
        shared.table(table).impose(|book| book.generate(id, culprit, target, settings, now))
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
