//! The verdict on one held packet, given what is known of its flow and its sender.

use xfilter_model::{FAILED_CLOSED, Known, OnFailure, UnknownSenders};
use xfilter_packets::{Kind, Packet};
use xfilter_rules::{Action, Question, Rule, Sender, Situation, Verdict, decide_among};

use crate::{Attribution, Blindness, Ruleset};

impl Ruleset {
    /// `presumed` stands in where the datapath does not know who opened the flow.
    pub(crate) fn question(&self, packet: &Packet, known: &Known, presumed: Situation) -> Question {
        let opens = match packet.kind {
            Kind::Datagram => known.opens || known.unanswered,
            Kind::Reset => !known.seen,
            _ => known.opens,
        };
        Question {
            flow: packet.flow,
            situation: known.situation.unwrap_or(presumed),
            opens,
            distrusts_unknown: self.policy.unknown_senders == UnknownSenders::Deny,
            is_unheld: false,
        }
    }

    /// Without an attribution, no rule that names a sender concerns the packet, or the kernel made it.
    pub(crate) fn verdict(
        &self,
        packet: &Packet,
        known: &Known,
        attribution: Option<&Attribution>,
    ) -> Verdict {
        let sender = attribution.and_then(Attribution::looked_up).unwrap_or(&Sender::Kernel);
        let accepted = attribution.is_some_and(|attribution| attribution.accepted);
        // A flow whose opening nobody saw, and whose socket says nothing, gets the benefit of the doubt.
        let presumed = if accepted || sender.uid().is_none() {
            Situation::Accepted
        } else {
            Situation::Initiated
        };
        let rules = || self.rules();
        let mut question = self.question(packet, known, presumed);
        question.distrusts_unknown |= attribution.is_some_and(|it| it.is_abandoned);
        question.is_unheld = attribution.is_some_and(|it| it.is_unheld);
        let suspects = attribution.map_or(&[][..], |attribution| &attribution.suspects);
        let verdict = decide_among(rules(), &question, sender, suspects);
        let Some(blindness) = attribution.and_then(Attribution::blindness) else {
            return verdict;
        };
        // An agent that cannot see the guest yet, or has lost its helper, does as the datapath does
        // without it. Nor does losing sight of the guest free a flow that was denied.
        let by_sender = |allows: bool| {
            rules().any(|(_, rule)| {
                (rule.action == Action::Allow) == allows
                    && rule.names_sender()
                    && question.concerns(rule)
            })
        };
        // What was blocked on the last host must not get out here. A new flow is tried again, whereas
        // one that is under way may be an owner's session.
        let fails_closed = (self.policy.on_failure == OnFailure::Closed
            || (blindness == Blindness::Arriving && question.opens))
            && question.situation != Situation::Essential;
        let may_be_readable = blindness != Blindness::Unreadable;
        let is_unattributed = |id| self.rule(id).is_some_and(Rule::is_unattributed);
        match (verdict, known.last_verdict) {
            (Verdict::Pass | Verdict::Limit(_), Some(Verdict::Deny(id)))
                if self.rule(id).is_some_and(|rule| rule.action == Action::Deny) =>
            {
                Verdict::Deny(id)
            }
            (Verdict::Deny(id), Some(Verdict::Pass))
                if may_be_readable && (by_sender(true) || is_unattributed(id)) =>
            {
                Verdict::Pass
            }
            (Verdict::Pass | Verdict::Limit(_), None | Some(Verdict::Deny(FAILED_CLOSED)))
                if may_be_readable && fails_closed && by_sender(false) =>
            {
                Verdict::Deny(FAILED_CLOSED)
            }
            _ => verdict,
        }
    }
}
