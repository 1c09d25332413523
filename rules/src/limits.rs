//! How many rules a host or a file may hold.

use crate::{Action, Rule};

pub const MAX_RULES: usize = 100_000;
/// A host that is full must still take the `allow` that lifts a wrong rule.
pub(crate) const SPARE_ALLOWS: usize = 1000;

/// Generated rules are counted apart, so that a tenant's attacks take no room from the operator.
#[derive(Clone, Copy, Default)]
pub(crate) struct RuleCount {
    manual: usize,
    manual_denies: usize,
    generated: usize,
}

impl RuleCount {
    /// Counts one more, and returns whether there was room for it.
    pub fn admit(&mut self, rule: &Rule) -> bool {
        if rule.generated.is_some() {
            self.generated += 1;
            return self.generated <= MAX_RULES;
        }
        let is_deny = rule.action == Action::Deny;
        self.manual += 1;
        self.manual_denies += usize::from(is_deny);
        self.manual <= MAX_RULES + SPARE_ALLOWS && (!is_deny || self.manual_denies <= MAX_RULES)
    }
}
