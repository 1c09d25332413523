//! How many rules a host or a file may hold.

use std::collections::HashMap;

use crate::{Action, Rule, VmRef};

pub const MAX_RULES: usize = 100_000;
/// A host that is full must still take the `allow` that lifts a wrong rule.
pub(crate) const SPARE_ALLOWS: usize = 1000;
/// Manual ones that name one VM, and those that name none. Each takes a bucket in the kernel.
pub const MAX_LIMITS: usize = 256;

/// Generated rules are counted apart, so that a tenant's attacks take no room from the operator.
/// A manual rule with lists counts once for each pair of an address and a port.
#[derive(Default)]
pub(crate) struct RuleCount {
    manual: usize,
    manual_restraints: usize,
    limits: HashMap<Option<VmRef>, usize>,
    generated: usize,
}

impl RuleCount {
    /// Counts one more, and returns whether there was room for it.
    pub fn admit(&mut self, rule: &Rule) -> bool {
        if rule.generated.is_some() {
            self.generated += 1;
            return self.generated <= MAX_RULES;
        }
        let (pairs, restrains) = (rule.target.pairs(), rule.action != Action::Allow);
        let limits = rule.action.rate().map_or(0, |_| {
            *self.limits.entry(rule.vm.clone()).and_modify(|count| *count += 1).or_insert(1)
        });
        self.manual += pairs;
        self.manual_restraints += if restrains { pairs } else { 0 };
        self.manual <= MAX_RULES + SPARE_ALLOWS
            && (!restrains || self.manual_restraints <= MAX_RULES)
            && limits <= MAX_LIMITS
    }
}
