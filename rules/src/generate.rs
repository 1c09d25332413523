//! Turns a confirmed attack into a rule, and merges generated rules by sender.

use std::collections::HashSet;
use std::time::Duration;

use jiff::Timestamp;

use crate::sender::service_of;
use crate::{
    Action, Change, Entry, Full, Generated, Identity, Process, Proto, Rule, RuleId, Rulebook,
    Selector, Sender, Target, VmId, parse_rule,
};

/// This many rules, processes or users merge into one rule.
const MERGE_AT: usize = 5;
/// Merging bounds the rest; this bounds unattributed rules, and rules under a cap on the width.
const MAX_GENERATED_PER_VM: usize = 1000;

/// How many senders a generated rule may stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Width {
    Process,
    User,
    Vm,
}

/// Whom an attack was traced to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Culprit {
    Process(Process),
    /// Several processes of one user, all within `cgroup` if there is one.
    User {
        uid: u32,
        cgroup: Option<String>,
    },
    Unattributed,
}

impl Culprit {
    pub fn includes(&self, sender: &Sender) -> bool {
        match self {
            Self::Process(Process { pid, start_ns, .. }) => {
                sender.process().is_some_and(|own| (own.pid, own.start_ns) == (*pid, *start_ns))
            }
            Self::User { uid, cgroup } => {
                sender.uid() == Some(*uid)
                    && (cgroup.is_none() || sender.cgroup() == cgroup.as_deref())
            }
            Self::Unattributed => *sender == Sender::Unknown,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation {
    pub widest: Width,
    pub idle_secs: u32,
    pub lifetime: Duration,
}

impl Default for Generation {
    fn default() -> Self {
        Self { widest: Width::Vm, idle_secs: 30 * 60, lifetime: Duration::from_secs(24 * 3600) }
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum GenerateError {
    #[error("rule {0} allows it")]
    Allowed(RuleId),
    #[error("stopping it takes a wider rule than the widest allowed")]
    TooWide,
    #[error("the VM already has {MAX_GENERATED_PER_VM} generated rules")]
    TooMany,
    #[error("the guest describes its sender in a way that no rule can express")]
    Inexpressible,
}

impl Rulebook {
    pub fn check_not_allowed(
        &self,
        vm: &VmId,
        culprit: &Culprit,
        target: &Target,
    ) -> Result<(), GenerateError> {
        let sender = match culprit.clone() {
            Culprit::Process(process) => Sender::Process(process),
            Culprit::User { uid, cgroup } => Sender::User { uid, cgroup },
            Culprit::Unattributed => Sender::Unknown,
        };
        let allow = self.entries_for(vm).find(|Entry { rule, .. }| {
            rule.action == Action::Allow
                && rule.target.covers(target)
                && rule.matches_sender(&sender)
        });
        allow.map_or(Ok(()), |allow| Err(GenerateError::Allowed(allow.id)))
    }

    /// Plans the rule that stops `culprit` from reaching `target`, merged with earlier ones.
    ///
    /// `youngest_ns` is the start time of the guest's youngest process: children that start later
    /// are covered with their parent.
    pub fn generate(
        &self,
        vm: &VmId,
        (culprit, youngest_ns): (&Culprit, u64),
        target: Target,
        settings: &Generation,
        now: Timestamp,
    ) -> Result<Change, GenerateError> {
        let blank = Rule {
            vm: Some(vm.reference()),
            expires: now.checked_add(settings.lifetime).ok(),
            generated: Some(Generated {
                idle_secs: Some(settings.idle_secs),
                ..Generated::default()
            }),
            ..Rule::new(Action::Deny)
        };
        let mut rule = against(culprit, youngest_ns, Rule { target, ..blank.clone() });
        if width(&rule) > settings.widest {
            return Err(GenerateError::TooWide);
        }
        self.check_not_allowed(vm, culprit, &target)?;

        let is_live = |e: &&Entry| e.rule.generated.is_some() && !e.has_expired(now);
        let mut kept: Vec<&Entry> = self.entries_for(vm).filter(is_live).collect();
        kept.sort_by_key(|entry| entry.created);
        let mut removed = Vec::new();
        for step in [Width::Process, Width::User, Width::Vm] {
            if step > settings.widest || rule.is_unattributed() {
                break;
            }
            let (group, others): (Vec<&Entry>, _) =
                kept.iter().partition(|e| joins(step, &rule, &e.rule));
            let members: Vec<&Rule> =
                group.iter().map(|entry| &entry.rule).chain([&rule]).collect();
            if is_due(step, &members) {
                rule = merge(step, &members, &blank);
                removed.extend(group.into_iter().cloned());
                kept = others;
            }
        }
        if kept.len() >= MAX_GENERATED_PER_VM {
            return Err(GenerateError::TooMany);
        }
        // The sender's fields are the guest's word, and the store must be able to read them back.
        if parse_rule(&Full(&rule).to_string()).as_ref() != Ok(&rule) {
            return Err(GenerateError::Inexpressible);
        }
        let hits = removed.iter().fold(0, |hits: u64, entry| hits.saturating_add(entry.hits));
        let entry = Entry { id: self.next_id(), rule, created: now, hits, last_hit: None };
        Ok(Change { added: vec![entry], removed })
    }
}

fn against(culprit: &Culprit, youngest_ns: u64, mut rule: Rule) -> Rule {
    let generated = rule.generated.get_or_insert_default();
    match culprit {
        Culprit::Process(process) => {
            rule.sender =
                Selector { pid: Some(process.pid), uid: Some(process.uid), ..rule.sender };
            generated.service = process.cgroup.as_deref().and_then(service_of).map(str::to_owned);
            generated.identity = Some(Identity {
                boot: process.boot,
                start_ns: process.start_ns,
                children_after_ns: youngest_ns,
            });
        }
        Culprit::User { uid, cgroup } => {
            rule.sender = Selector { uid: Some(*uid), cgroup: cgroup.clone(), ..rule.sender };
        }
        Culprit::Unattributed => generated.unattributed = true,
    }
    // A named sender is kept from the target altogether. Others' nameless packets meet an
    // unattributed rule too, so it stays with the attack's protocol. So does one against pings, which
    // have no port to narrow it, and against the protocols that a bare port does not mean.
    if *culprit != Culprit::Unattributed && rule.target.proto.is_some_and(Proto::is_tcp_or_udp) {
        rule.target.proto = None;
    }
    rule.initiated = rule.sender.pid.is_none();
    rule
}

fn width(rule: &Rule) -> Width {
    match rule.sender {
        Selector { pid: Some(_), .. } => Width::Process,
        Selector { uid: Some(_), .. } => Width::User,
        _ => Width::Vm,
    }
}

fn process_of(rule: &Rule) -> Option<(u32, Option<(u64, u64)>)> {
    rule.sender.pid.map(|pid| (pid, rule.identity().map(|id| (id.boot, id.start_ns))))
}

/// Whether `old` would be absorbed if `new` were merged at this width.
fn joins(step: Width, new: &Rule, old: &Rule) -> bool {
    let same_user = new.sender.uid.is_some() && old.sender.uid == new.sender.uid;
    match step {
        Width::Process => {
            same_user && new.sender.pid.is_some() && process_of(old) == process_of(new)
        }
        Width::User => same_user,
        Width::Vm => !old.is_unattributed(),
    }
}

fn is_due(step: Width, members: &[&Rule]) -> bool {
    let as_wide = members.iter().filter(|rule| width(rule) == step).count();
    let narrower = match step {
        Width::Process => 0,
        Width::User => {
            members.iter().filter_map(|rule| process_of(rule)).collect::<HashSet<_>>().len()
        }
        Width::Vm => {
            members.iter().filter_map(|rule| rule.sender.uid).collect::<HashSet<_>>().len()
        }
    };
    as_wide >= MERGE_AT || narrower >= MERGE_AT
}

/// `members` is oldest first, and not empty.
fn merge(step: Width, members: &[&Rule], blank: &Rule) -> Rule {
    fn shared<'a, T: PartialEq>(
        rules: &[&'a Rule],
        field: impl Fn(&'a Rule) -> Option<T>,
    ) -> Option<T> {
        let first = field(rules[0]);
        rules.iter().all(|rule| field(rule) == first).then_some(first).flatten()
    }
    let mut rule = Rule { initiated: true, ..blank.clone() };
    match step {
        Width::Process => rule = Rule { expires: blank.expires, ..members[0].clone() },
        Width::User => {
            rule.sender.uid = members[0].sender.uid;
            rule.sender.cgroup = shared(members, Rule::service).cloned();
        }
        Width::Vm => {}
    }
    rule.target = Target {
        ip: shared(members, |rule| rule.target.ip),
        port: shared(members, |rule| rule.target.port),
        proto: shared(members, |rule| rule.target.proto),
    };
    // Without a protocol, a port would leave out the members that are neither TCP's nor UDP's.
    if !members.iter().all(|member| rule.target.covers(&member.target)) {
        rule.target.port = None;
    }
    rule
}
