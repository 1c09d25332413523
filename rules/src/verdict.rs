//! Deciding one flow. Rules have no order: `allow` beats `deny`, and that beats `limit`.

use std::mem::discriminant;

use crate::{Action, Flow, Rule, RuleId, Sender, Situation, Unit};

/// A packet, as far as its headers and the datapath know it.
#[derive(Clone, Copy, Debug)]
pub struct Question {
    pub flow: Flow,
    pub situation: Situation,
    /// The packet is the first of a flow that the guest opens.
    pub opens: bool,
    /// An unknown sender counts as any that a deny rule names: by the VM's policy, or because the
    /// packet is of no use to an honest one.
    pub distrusts_unknown: bool,
    /// The sender is the user of a socket that no process holds, so its process is unknown.
    pub is_unheld: bool,
}

impl Question {
    /// Whether `rule` would match if the sender were the one it names.
    pub fn concerns(&self, rule: &Rule) -> bool {
        rule.applies_in(self.situation) && rule.matches_destination(&self.flow)
    }

    /// Whether `rule` stops this packet even though its sender is unknown.
    pub fn suspects_unknown(&self, rule: &Rule) -> bool {
        self.opens
            && rule.action != Action::Allow
            && (self.distrusts_unknown || rule.stops_unknown_senders())
    }

    fn suspects(&self, rule: &Rule, sender: &Sender) -> bool {
        let could_be_its = || !rule.is_unattributed() && rule.sender.fits_user(sender);
        self.suspects_unknown(rule)
            && (*sender == Sender::Unknown || (self.is_unheld && could_be_its()))
    }
}

/// In each unit, the tightest limit that matches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Limits([Option<RuleId>; 3]);

impl Limits {
    pub fn on(self, unit: Unit) -> Option<RuleId> {
        self.0[unit as usize]
    }

    pub fn rules(self) -> impl Iterator<Item = RuleId> {
        self.0.into_iter().flatten()
    }
}

/// An action, and the rule behind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// No rule matches.
    Pass,
    Allow(RuleId),
    Deny(RuleId),
    /// It passes as far as these have room.
    Limit(Limits),
}

impl Verdict {
    pub fn rule(self) -> Option<RuleId> {
        match self {
            Self::Pass => None,
            Self::Allow(id) | Self::Deny(id) => Some(id),
            Self::Limit(limits) => limits.rules().next(),
        }
    }

    pub fn drops(self) -> bool {
        matches!(self, Self::Deny(_))
    }

    pub fn limits(self) -> Limits {
        match self {
            Self::Limit(limits) => limits,
            _ => Limits::default(),
        }
    }

    pub fn denied_by(self) -> Option<RuleId> {
        self.rule().filter(|_| self.drops())
    }
}

/// Decides a flow under the rules of its VM. Of several matching rules the first gets the credit.
pub fn decide<'a>(
    rules: impl IntoIterator<Item = (RuleId, &'a Rule)>,
    question: &Question,
    sender: &Sender,
) -> Verdict {
    let (mut denied_by, mut tightest) = (None, [None; 3]);
    for (id, rule) in rules.into_iter().filter(|(_, rule)| question.concerns(rule)) {
        if !question.suspects(rule, sender) && !rule.matches_sender(sender) {
            continue;
        }
        match rule.action {
            Action::Allow => return Verdict::Allow(id),
            Action::Deny => denied_by = denied_by.or(Some(id)),
            Action::Limit(rate) => {
                let so_far = &mut tightest[rate.unit as usize];
                *so_far = so_far.iter().copied().chain([(rate.rank(), id)]).min();
            }
        }
    }
    match denied_by {
        Some(id) => Verdict::Deny(id),
        None if tightest == [None; 3] => Verdict::Pass,
        None => Verdict::Limit(Limits(tightest.map(|limit| limit.map(|(_, id)| id)))),
    }
}

/// Decides a flow that any of `suspects` may have sent, if the rules treat them all alike. Otherwise
/// it is decided for `sender`, which is what they have in common.
pub fn decide_among<'a>(
    rules: impl IntoIterator<Item = (RuleId, &'a Rule)> + Clone,
    question: &Question,
    sender: &Sender,
    suspects: &[Sender],
) -> Verdict {
    let mut verdicts = suspects.iter().map(|suspect| decide(rules.clone(), question, suspect));
    let first = verdicts.next().filter(|first| *first != Verdict::Pass);
    let unanimous =
        first.filter(|first| verdicts.all(|it| discriminant(&it) == discriminant(first)));
    unanimous.unwrap_or_else(|| decide(rules, question, sender))
}
