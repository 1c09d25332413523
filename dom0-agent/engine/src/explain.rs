//! A verdict on a flow that nobody has sent, by the code that decides real ones.

use std::collections::{BTreeSet, HashSet};
use std::mem::discriminant;

use xfilter_model::{Enforcement, RuleTable, UnknownSenders};
use xfilter_rules::{
    Action, Flow, Process, Question, Rule, RuleId, Sender, Situation, Verdict, decide,
};

use crate::{PartialSender, Ruleset, table_of};

/// The processes that a guest has now.
pub trait Processes {
    type Error;

    fn with_pid(&mut self, pid: u32) -> Result<Option<Process>, Self::Error>;

    /// None if there are too many to look at.
    fn fitting(&mut self, given: &PartialSender) -> Result<Vec<Process>, Self::Error>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Fate {
    Pass,
    Drop,
    WouldDrop,
    /// It passes as far as its limits have room.
    Limit,
    WouldLimit,
    /// On fields of the sender that are not known.
    Depends,
}

/// Its rules have the ids that verdicts have.
#[derive(Debug)]
pub struct Explanation {
    pub sender: Sender,
    pub fate: Fate,
    pub reason: String,
    pub rule: Option<RuleId>,
    pub also_denied_by: Vec<RuleId>,
    /// They would match another sender.
    pub for_other_senders: Vec<RuleId>,
    pub notes: Vec<String>,
}

/// `given` is `None` for a sender that cannot be found, and `guest` if its processes cannot be looked at.
pub fn explain<P: Processes>(
    ruleset: &Ruleset,
    (flow, situation): (Flow, Situation),
    given: Option<&PartialSender>,
    guest: Option<&mut P>,
) -> Result<Explanation, P::Error> {
    let question = Question {
        flow,
        situation,
        opens: situation != Situation::Accepted,
        distrusts_unknown: ruleset.policy.unknown_senders == UnknownSenders::Deny,
        is_unheld: false,
    };
    let mut notes = Vec::new();
    let (sender, lacking) = match given {
        Some(given) => complete(given, guest, (ruleset, &question), &mut notes)?,
        None => (Sender::Unknown, BTreeSet::new()),
    };
    let verdict = decide(ruleset.rules(), &question, &sender);
    let id = verdict.rule().filter(|_| lacking.is_empty());
    let others = |fits: fn(Verdict) -> bool| {
        let others = ruleset.rules().filter(|(its, it)| Some(*its) != id && question.concerns(it));
        others.filter(|it| fits(decide([*it], &question, &sender))).map(|(id, _)| id).collect()
    };
    notes.extend(match ruleset.enforcement {
        Enforcement::Full => None,
        Enforcement::NoNewRules(why) => Some(format!("no new rule is made, because of {why}")),
        Enforcement::None(why) => Some(format!("nothing is dropped, because of {why}")),
    });
    if !ruleset.policy.reads_memory() {
        notes.push("introspection is off, so rules that name a sender do not apply".into());
    }
    if verdict == Verdict::Pass && ruleset.ignores(&flow) {
        notes.push("detectors ignore this destination".into());
    }
    let further = verdict.limits().rules().skip(1).filter(|_| lacking.is_empty());
    notes.extend(further.map(|id| reason(ruleset.rule(id).map(|rule| (id, rule)), &sender)));
    let sparing = ruleset.generated().filter(|(_, rule)| {
        rule.target.matches(&flow)
            && !rule.matches_destination(&flow)
            && rule.matches_sender(&sender)
    });
    notes.extend(
        sparing.filter_map(|(id, _)| {
            Some(format!("{} spares it, as a usual destination", name_of(id)?))
        }),
    );
    let opened = Question { situation: Situation::Initiated, ..question };
    if verdict == Verdict::Pass && decide(ruleset.rules(), &opened, &sender).drops() {
        notes.push("a rule would deny any other flow that the guest opened to there".into());
    }
    Ok(Explanation {
        fate: match (verdict, ruleset.enforcement.drops()) {
            _ if !lacking.is_empty() => Fate::Depends,
            (Verdict::Deny(_), true) => Fate::Drop,
            (Verdict::Deny(_), false) => Fate::WouldDrop,
            (Verdict::Limit(_), true) => Fate::Limit,
            (Verdict::Limit(_), false) => Fate::WouldLimit,
            (Verdict::Pass | Verdict::Allow(_), _) => Fate::Pass,
        },
        reason: match lacking.is_empty() {
            true => reason(id.and_then(|id| Some((id, ruleset.rule(id)?))), &sender),
            false => format!(
                "the sender's {} would decide; give --pid of a running process, or those fields",
                Vec::from_iter(lacking).join(" and ")
            ),
        },
        rule: id,
        also_denied_by: others(Verdict::drops),
        for_other_senders: others(|alone| alone == Verdict::Pass),
        notes,
        sender,
    })
}

/// The sender to decide for, and its fields that are not known and could change the verdict.
fn complete<P: Processes>(
    given: &PartialSender,
    guest: Option<&mut P>,
    (ruleset, question): (&Ruleset, &Question),
    notes: &mut Vec<String>,
) -> Result<(Sender, BTreeSet<&'static str>), P::Error> {
    let verdict_of = |sender: &Sender| decide(ruleset.rules(), question, sender);
    let verdict = verdict_of(&given.sender());
    let could_overturn = |rule: &Rule| match verdict {
        Verdict::Pass => rule.action != Action::Allow,
        Verdict::Limit(_) => true,
        Verdict::Deny(_) => rule.action == Action::Allow,
        Verdict::Allow(_) => false,
    };
    let open = ruleset.rules().filter(|(_, it)| could_overturn(it) && question.concerns(it));
    let lacking: BTreeSet<_> = open.flat_map(|(_, rule)| given.lacks_for(rule)).collect();
    let Some(guest) = guest.filter(|_| !given.is_empty()) else {
        return Ok((given.sender(), lacking));
    };
    if let Some(pid) = given.pid {
        if let Some(process) = guest.with_pid(pid)? {
            return Ok((given.over(process), BTreeSet::new()));
        }
        notes.push(format!("the guest has no process {pid}, so only what you gave is known"));
    } else if !lacking.is_empty() {
        let fitting: Vec<_> = guest.fitting(given)?.into_iter().map(Sender::Process).collect();
        let (all, denied) = (fitting.len(), fitting.iter().filter(|it| verdict_of(it).drops()));
        if all > 0 {
            let denied = denied.count();
            notes.push(format!(
                "processes that fit at present: {all}, of which {denied} are denied"
            ));
        }
        let kinds: HashSet<_> =
            fitting.iter().map(verdict_of).map(|it| (discriminant(&it), it.limits())).collect();
        if let Some(typical) = fitting.into_iter().next().filter(|_| kinds.len() == 1) {
            return Ok((typical, BTreeSet::new()));
        }
    }
    Ok((given.sender(), lacking))
}

/// `None` for one of the policy's.
fn name_of(id: RuleId) -> Option<String> {
    Some(match table_of(id)? {
        (RuleTable::InForce, id) => format!("rule {id}"),
        (RuleTable::Observed, _) => "an observed rule".into(),
    })
}

fn reason(rule: Option<(RuleId, &Rule)>, sender: &Sender) -> String {
    let Some((id, rule)) = rule else {
        return "no rule matches".into();
    };
    let Some(name) = name_of(id) else {
        return format!("the policy never blocks {}", rule.target);
    };
    match rule.action {
        Action::Allow => format!("{name} allows it"),
        Action::Limit(rate) => format!("{name} limits it to {rate}"),
        Action::Deny if rule.matches_sender(sender) => format!("{name} denies it"),
        Action::Deny => {
            format!("{name} denies it, as the unknown sender could be the one that it names")
        }
    }
}
