//! Turns what the detectors find into rules, incidents and events.

use std::slice;

use jiff::Timestamp;
use xfilter_detectors::{Finding, Outcome as Found, Suspicion, Symptom};
use xfilter_inspector::Details;
use xfilter_model::detection::Action;
use xfilter_model::{
    Attack, Attacker, CapturedPacket, Count, Enforcement, Event, Incident, OpenStack, Outcome,
    Parent, Preset, Timeline, with_vm_name,
};
use xfilter_rules::{Change, Culprit, GenerateError, Process, Target};

use crate::ruleset::id_in_verdicts;
use crate::{Engine, Now, Output, Surroundings};

impl Engine {
    pub(crate) fn conclude_inquiries(
        &mut self,
        now: Now,
        around: &mut impl Surroundings,
    ) -> Vec<Finding> {
        let found = self.detectors.advance(self.advanced_to);
        found.iter().for_each(|finding| self.act_on(finding, now, around));
        if found.iter().any(Finding::is_confirmed) {
            self.candidates.clear();
        }
        found
    }

    fn act_on(&mut self, finding: &Finding, now: Now, around: &mut impl Surroundings) {
        let Finding { suspicion, outcome } = finding;
        let attack = attack(suspicion, suspicion.symptom, around.openstack());
        match *outcome {
            Found::Suspected { count, needed, confirm, ref earlier } => {
                let inquiry = self.evidence.of(suspicion, now);
                inquiry.suspicion = Count { count: Some(count), threshold: needed };
                inquiry.confirm = confirm;
                inquiry.earlier = earlier.iter().map(|time| now.wall_time_of(*time)).collect();
                let counted = suspicion.detector.wording.suspicion;
                return self.emit(Event::AttackSuspected { attack, count, counted });
            }
            Found::Cleared(reason) => self.emit(Event::AttackCleared { attack, reason }),
            Found::Unconfirmed(reason) => self.acquit((suspicion, attack), reason, now, around),
            Found::Outage(reason) => {
                self.acquit((suspicion, attack), reason, now, around);
                // A router sees that all the time, which says nothing about the network.
                if self.ruleset.policy.preset != Preset::Router {
                    self.outputs.push(Output::Outage);
                }
            }
            Found::Confirmed { .. } if !around.has_filters() => {
                let reason = "a filter was removed, so answers may have gone unseen";
                self.acquit((suspicion, attack), reason, now, around);
            }
            Found::Confirmed { ref culprit, target, count, needed } => {
                let count = Count { count: Some(count), threshold: needed };
                self.convict(suspicion, (culprit, target, count), now, around);
            }
        }
        self.evidence.close(suspicion);
    }

    pub(crate) fn emit(&mut self, event: Event) {
        self.outputs.push(Output::Event(Box::new(event)));
    }

    /// As it stands if nothing is confirmed.
    fn open_incident(
        &mut self,
        (suspicion, attack): (&Suspicion, Attack),
        culprit: Option<&Culprit>,
        id: u64,
        now: Now,
    ) -> (Incident, Vec<CapturedPacket>) {
        let inquiry = self.evidence.of(suspicion, now);
        let (times, packets) = inquiry.against(culprit);
        let Attack { detector, symptom, field, proto, ip, port, openstack } = attack;
        let incident = Incident {
            id,
            time: now.wall,
            vm: self.vm.name.clone(),
            uuid: self.vm.uuid,
            openstack,
            detector: detector.into(),
            symptom,
            field: field.map(|field| field.to_string()),
            proto,
            ip,
            port,
            started: times.iter().copied().fold(inquiry.suspected, Timestamp::min),
            suspected: inquiry.suspected,
            suspicion: inquiry.suspicion,
            confirmation: Count { count: None, threshold: inquiry.confirm },
            sender: None,
            candidates: Vec::new(),
            outcome: Outcome::Unconfirmed,
            reason: None,
            rule: None,
            hits: 0,
            last_hit: None,
            rule_ended: None,
            packets: packets.len(),
            host: None,
            timeline: Some(Timeline::of_attempts(times)),
        };
        (incident, packets)
    }

    fn acquit(
        &mut self,
        (suspicion, attack): (&Suspicion, Attack),
        reason: &'static str,
        now: Now,
        around: &mut impl Surroundings,
    ) {
        let id = around.next_incident_id();
        let (incident, packets) = self.open_incident((suspicion, attack.clone()), None, id, now);
        let incident = Incident { reason: Some(reason.into()), ..incident };
        self.outputs.push(Output::Incident(Box::new(incident), packets));
        self.emit(Event::AttackUnconfirmed { attack, reason, incident: id });
    }

    fn convict(
        &mut self,
        suspicion: &Suspicion,
        (culprit, target, count): (&Culprit, Target, Count),
        now: Now,
        around: &mut impl Surroundings,
    ) {
        let details = match culprit {
            Culprit::Process(process) => around.details(process),
            _ => None,
        };
        let enforcement =
            around.enforcement(&self.ruleset.policy).unwrap_or(self.ruleset.enforcement);
        // If the guest cannot say, no child is covered: better that than an older, innocent one.
        let youngest_ns = details.as_ref().map_or(u64::MAX, |it| it.youngest_start_ns);
        let detector = suspicion.detector;
        let made = match detector.action_in(&self.ruleset.policy.detection) {
            Action::Block => self
                .make_rule(enforcement, (culprit, youngest_ns, target), now, around)
                .map_err(|error| error.to_string()),
            _ => Err(format!("{}.action is not block", detector.name)),
        };

        let attack = attack(suspicion, target.into(), around.openstack());
        let id = around.next_incident_id();
        let (mut incident, packets) =
            self.open_incident((suspicion, attack.clone()), Some(culprit), id, now);
        incident.confirmation = count;
        incident.sender = describe(culprit, details.unwrap_or_default());
        incident.candidates = self.candidates.iter().cloned().map(Into::into).collect();
        let entry = made.as_ref().ok().and_then(|change| change.added.first().cloned());
        let rule = entry.map(|entry| with_vm_name(entry, slice::from_ref(&self.vm)));
        incident.rule.clone_from(&rule);
        (incident.outcome, incident.reason) = match (&made, enforcement.restraint()) {
            (Err(reason), _) => (Outcome::Withheld, Some(reason.clone())),
            (_, Some(restraint)) => (Outcome::WouldBlock, Some(restraint.to_string())),
            (_, None) => (Outcome::Blocked, None),
        };
        let (incident, symptom) = (Box::new(incident), attack.symptom.clone());
        self.outputs.push(Output::Incident(incident.clone(), packets));
        let counted = detector.wording.confirmation;
        self.emit(Event::AttackConfirmed { attack, counted, incident });

        let (Some(rule), Ok(Change { removed, .. })) = (rule, &made) else {
            let reason = made.err().unwrap_or_default();
            return self.emit(Event::RuleWithheld { symptom, reason });
        };
        let table = enforcement.table();
        self.evidence.follow(id_in_verdicts(table, rule.id), id);
        let merged = removed.iter().map(|entry| entry.id).collect();
        let ended = removed.iter().cloned().map(Box::new);
        self.outputs.extend(ended.map(|earlier| Output::Merged { incident: id, table, earlier }));
        self.emit(match enforcement.restraint() {
            None => Event::RuleGenerated { rule, merged },
            Some(restraint) => Event::RuleObserved { rule, merged, restraint },
        });
    }

    fn make_rule(
        &mut self,
        enforcement: Enforcement,
        (culprit, youngest_ns, target): (&Culprit, u64, Target),
        now: Now,
        around: &mut impl Surroundings,
    ) -> Result<Change, GenerateError> {
        let (vm, settings, table) =
            (&self.vm, &self.ruleset.policy.generation, enforcement.table());
        // An `allow` in force keeps a rule out of the observed ones too.
        around.read_rules(|book| book.check_not_allowed(vm, culprit, &target))?;
        let change = around.change_rules(table, |book| {
            book.generate(vm, (culprit, youngest_ns), target, settings, now.steady)
        })?;
        // A rule that is only observed must never decide where packets are dropped.
        let current = self.ruleset.enforcement;
        let applies = match enforcement {
            Enforcement::Full => current == Enforcement::Full,
            Enforcement::NoNewRules(_) => false,
            Enforcement::None(_) => !current.drops(),
        };
        let fresh = change.added.iter().filter(|_| applies);
        self.ruleset.fresh.extend(fresh.map(|it| (id_in_verdicts(table, it.id), it.rule.clone())));
        Ok(change)
    }
}

/// `aim` is the suspicion's symptom, or what a rule must match to stop it.
fn attack(suspicion: &Suspicion, aim: Symptom, openstack: Option<OpenStack>) -> Attack {
    Attack {
        detector: suspicion.detector.name,
        symptom: suspicion.to_string(),
        field: suspicion.symptom.field,
        proto: aim.proto_name(),
        ip: aim.ip(),
        port: aim.port(),
        openstack,
    }
}

fn describe(culprit: &Culprit, details: Details) -> Option<Attacker> {
    match culprit.clone() {
        Culprit::Process(Process { pid, uid, comm, cgroup, parents, .. }) => Some(Attacker {
            pid: Some(pid),
            uid,
            comm: Some(comm),
            cgroup,
            parents: parents.into_iter().map(|up| Parent { pid: up.pid, comm: up.comm }).collect(),
            executable: details.executable,
            command_line: details.command_line,
        }),
        Culprit::User { uid, cgroup } => Some(Attacker { uid, cgroup, ..Attacker::default() }),
        Culprit::Unattributed => None,
    }
}
