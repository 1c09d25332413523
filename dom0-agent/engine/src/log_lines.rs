//! Takes a jail's lines to the detectors, and answers what they ask about the guest.

use std::time::Duration;

use xfilter_detectors::{GuestView, LogLine};
use xfilter_model::Event;
use xfilter_rules::{Flow, Question, Sender, Situation, Target, Verdict, decide_among};

use crate::{Attribution, Blindness, Engine, Now, Ruleset};

/// A line is written after its packets have left, so these are looked for afterwards.
pub trait PastFlows {
    /// Those that the guest has opened, as far as the datapath remembers.
    fn flows(&mut self) -> Vec<Flow>;

    /// Who has held the flow's socket for at least `held_for`. `None` if it has none.
    fn holder(&mut self, flow: &Flow, held_for: Duration) -> Option<Attribution>;
}

impl Engine {
    /// Returns whether [`Self::advance`] has something to act on.
    pub fn take_log_line(&mut self, line: &LogLine, now: Now, past: &mut impl PastFlows) -> bool {
        if self.ruleset.exempts_all_of(&line.target) {
            return false;
        }
        let before = self.detectors.suspicions().count();
        let mut guest = UnderRules { ruleset: &self.ruleset, past, found: Vec::new() };
        self.detectors.take_log_line(line, now.monotonic, &mut guest);
        guest.found.into_iter().for_each(|found| self.note_candidates(&found));
        let has_findings = self.detectors.has_findings();
        if has_findings && self.detectors.suspicions().count() > before {
            self.emit(Event::JailInspects { jail: line.jail.clone() });
        }
        has_findings
    }
}

/// The guest, but for what the rules have dealt with.
struct UnderRules<'a, P> {
    ruleset: &'a Ruleset,
    past: &'a mut P,
    found: Vec<Attribution>,
}

impl<P: PastFlows> GuestView for UnderRules<'_, P> {
    fn flows(&mut self, target: &Target) -> Vec<Flow> {
        let mut flows = self.past.flows();
        flows.retain(|flow| target.matches(flow) && !self.ruleset.exempts(flow));
        flows
    }

    fn sender(&mut self, flow: &Flow, held_for: Duration) -> Option<Sender> {
        let found = self.past.holder(flow, held_for)?;
        // Nobody has looked, so no rule can be said to cover it.
        if found.blindness() == Some(Blindness::Awaited) {
            return Some(Sender::Unknown);
        }
        let question = Question {
            flow: *flow,
            situation: Situation::Initiated,
            opens: false,
            distrusts_unknown: false,
            is_unheld: false,
        };
        let verdict = decide_among(self.ruleset.rules(), &question, &found.sender, &found.suspects);
        let is_covered = found.accepted || matches!(verdict, Verdict::Allow(_) | Verdict::Deny(_));
        let sender = if is_covered { Sender::Kernel } else { found.sender.clone() };
        self.found.push(found);
        Some(sender)
    }

    fn is_partly_exempt(&self, target: &Target) -> bool {
        self.ruleset.exempts_some_of(target)
    }
}
