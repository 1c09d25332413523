//! Deciding one flow. Rules have no order: `allow` beats `deny`.

use crate::{Action, Flow, Rule, RuleId, Sender, Situation};

/// A packet, as far as its headers and the datapath know it.
#[derive(Clone, Copy, Debug)]
pub struct Question {
    pub flow: Flow,
    pub situation: Situation,
    /// The packet is the first of a flow that the guest opens.
    pub opens: bool,
    /// The VM's policy counts an unknown sender as any that a deny rule names.
    pub distrusts_unknown: bool,
}

impl Question {
    /// Whether `rule` would match if the sender were the one it names.
    pub fn concerns(&self, rule: &Rule) -> bool {
        rule.applies_in(self.situation) && rule.target.matches(&self.flow)
    }

    /// Whether `rule` stops this packet even though its sender is unknown: an attacker must not
    /// get past its rule by closing each socket before it can be looked up.
    pub fn suspects_unknown(&self, rule: &Rule) -> bool {
        let names_destination = rule.target.ip.is_some() || rule.target.port.is_some();
        self.opens
            && rule.action == Action::Deny
            && (self.distrusts_unknown || (rule.generated.is_some() && names_destination))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// No rule matches.
    Pass,
    Allow(RuleId),
    Deny(RuleId),
}

/// Decides a flow under the rules of its VM. Of several matching rules the first gets the credit.
pub fn decide<'a>(
    rules: impl IntoIterator<Item = (RuleId, &'a Rule)>,
    question: &Question,
    sender: &Sender,
) -> Verdict {
    let mut verdict = Verdict::Pass;
    for (id, rule) in rules.into_iter().filter(|(_, rule)| question.concerns(rule)) {
        let suspected = *sender == Sender::Unknown && question.suspects_unknown(rule);
        if !suspected && !rule.matches_sender(sender) {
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
