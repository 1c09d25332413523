//! Deciding one flow. Rules have no order: `allow` beats `deny`.

use std::mem::discriminant;

use crate::{Action, Flow, Rule, RuleId, Sender, Situation};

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
        rule.applies_in(self.situation) && rule.target.matches(&self.flow)
    }

    /// Whether `rule` stops this packet even though its sender is unknown.
    pub fn suspects_unknown(&self, rule: &Rule) -> bool {
        self.opens
            && rule.action == Action::Deny
            && (self.distrusts_unknown || rule.stops_unknown_senders())
    }

    fn suspects(&self, rule: &Rule, sender: &Sender) -> bool {
        let could_be_its = || !rule.is_unattributed() && rule.sender.fits_user(sender);
        self.suspects_unknown(rule)
            && (*sender == Sender::Unknown || (self.is_unheld && could_be_its()))
    }
}

/// An action, and the rule behind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// No rule matches.
    Pass,
    Allow(RuleId),
    Deny(RuleId),
}

impl Verdict {
    pub fn rule(self) -> Option<RuleId> {
        match self {
            Self::Pass => None,
            Self::Allow(id) | Self::Deny(id) => Some(id),
        }
    }

    pub fn drops(self) -> bool {
        matches!(self, Self::Deny(_))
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
    let mut verdict = Verdict::Pass;
    for (id, rule) in rules.into_iter().filter(|(_, rule)| question.concerns(rule)) {
        if !question.suspects(rule, sender) && !rule.matches_sender(sender) {
            continue;
        }
        match rule.action {
            Action::Allow => return Verdict::Allow(id),
            Action::Deny if verdict == Verdict::Pass => verdict = Verdict::Deny(id),
            Action::Deny => {}
        }
    }
    verdict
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
