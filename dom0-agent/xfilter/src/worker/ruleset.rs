//! What one VM's packets are decided by: its rules, its policy, and pauses.

use std::sync::Arc;

use anyhow::{Context, Result};
use jiff::Timestamp;
use xfilter_datapath::{Datapath, Flags, Table, TableSlot};
use xfilter_detectors::Needs;
use xfilter_rules::{Action, Entry, Flow, Rule, RuleId, Target};

use super::tables::Lists;
use crate::agent::{RuleTable, Shared, Vm};
use crate::clock;
use crate::config::{Mode, OnFailure, Policy, Preset};

/// In the datapath, ids with these bits are not those of rules in force.
const OBSERVED: RuleId = 1 << 48;
const NEVER_BLOCK: RuleId = 1 << 49;

/// `None` for what the policy decides.
pub fn table_of(id: RuleId) -> Option<(RuleTable, RuleId)> {
    let table = if id & OBSERVED == 0 { RuleTable::InForce } else { RuleTable::Observed };
    (id < NEVER_BLOCK).then_some((table, id & !OBSERVED))
}

pub fn in_datapath(table: RuleTable, id: RuleId) -> RuleId {
    if table == RuleTable::Observed { id | OBSERVED } else { id }
}

pub fn in_force(id: RuleId) -> Option<RuleId> {
    (id < OBSERVED).then_some(id)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    Enforce,
    /// The rules in force hold, and no new one is made.
    Alert,
    Observe,
}

impl Duty {
    /// With the reason for anything less than enforcing.
    pub fn of(vm: &Vm, policy: &Policy) -> (Self, &'static str) {
        let brakes = &vm.shared.brakes;
        match policy {
            Policy { mode: Mode::Observe, .. } => (Self::Observe, "observe mode"),
            _ if brakes.paused_until(Some(&vm.id)).is_some() => (Self::Observe, "a pause"),
            Policy { preset: Preset::Router, .. } => (Self::Alert, "the router preset"),
            _ => (Self::Enforce, ""),
        }
    }
}

#[derive(Clone)]
pub struct Ruleset {
    pub policy: Arc<Policy>,
    pub duty: Duty,
    pub needs: Needs,
    lists: Arc<Lists>,
    /// `None` until the lists are compiled.
    table: Option<Arc<Table>>,
    is_in_slot: bool,
    /// Rules that the VM's thread has just made. They decide held packets before any table has them.
    pub fresh: Vec<(RuleId, Rule)>,
    is_unreadable: bool,
    /// Of the rules in force, and the observed ones.
    versions: (u64, u64),
    /// When an observed rule may have expired. Those stay on record, so no version tells.
    stale_at: Timestamp,
}

impl Ruleset {
    pub fn rules(&self) -> impl Iterator<Item = (RuleId, &Rule)> + Clone {
        self.lists.rules.iter().chain(&self.fresh).map(|(id, rule)| (*id, rule))
    }

    pub fn ignores(&self, flow: &Flow) -> bool {
        self.lists.ignored.iter().any(|target| target.matches(flow))
    }

    /// What is no evidence: whoever sends it, or if `for_some`, at least when some do.
    fn exemptions(&self, for_some: bool) -> impl Iterator<Item = &Target> {
        let rules = self.rules().map(|(_, rule)| rule);
        let allowed =
            rules.filter(move |it| it.action == Action::Allow && (for_some || !it.names_sender()));
        self.lists.ignored.iter().chain(allowed.map(|rule| &rule.target))
    }

    /// Whether headers alone show that the flow is no evidence.
    pub fn exempts(&self, flow: &Flow) -> bool {
        self.exemptions(false).any(|exempt| exempt.matches(flow))
    }

    pub fn exempts_all_of(&self, target: &Target) -> bool {
        self.exemptions(false).any(|exempt| exempt.covers(target))
    }

    pub fn exempts_some_of(&self, target: &Target) -> bool {
        self.exemptions(true).any(|exempt| exempt.overlaps(target))
    }

    pub fn names_senders(&self) -> bool {
        self.rules().any(|(_, rule)| rule.names_sender())
    }

    fn versions(vm: &Vm, duty: Duty) -> (u64, u64) {
        let Shared { rules, observed, .. } = &*vm.shared;
        (rules.version(), if duty == Duty::Enforce { 0 } else { observed.version() })
    }

    /// `is_unreadable`: no sender can be named in the guest.
    pub fn current(vm: &Vm, policy: Arc<Policy>, is_unreadable: bool) -> Self {
        let Shared { rules: in_force, observed, .. } = &*vm.shared;
        let (duty, now) = (Duty::of(vm, &policy).0, clock::now());
        let versions = Self::versions(vm, duty);
        let allow = |target: &Target| Rule { target: *target, ..Rule::new(Action::Allow) };
        let mut rules: Vec<_> = (NEVER_BLOCK..).zip(policy.never_block.iter().map(allow)).collect();
        in_force.read(|book| {
            rules.extend(book.entries_for(&vm.id).map(|entry| (entry.id, entry.rule.clone())))
        });
        let mut ignored = policy.ignore.clone();
        let mut would_be: Vec<Entry> = Vec::new();
        if duty != Duty::Enforce {
            observed.read(|book| {
                would_be.extend(
                    book.entries_for(&vm.id).filter(|entry| !entry.has_expired(now)).cloned(),
                )
            });
        }
        let stale_at = would_be.iter().filter_map(Entry::deadline).min().unwrap_or(Timestamp::MAX);
        // Either way, an attack that has been reported is not found over and over.
        for Entry { id, rule, .. } in would_be {
            if duty == Duty::Observe {
                rules.push((id | OBSERVED, rule))
            } else {
                ignored.push(rule.target)
            }
        }
        if is_unreadable {
            rules = rules.into_iter().map(|(id, rule)| (id, rule.for_unreadable_guest())).collect();
        }
        rules.retain(|(_, rule)| policy.reads_memory() || !rule.names_sender());
        let needs = policy.detection.needs();
        let lists = Arc::new(Lists { rules, ignored, listed: needs.listed.clone() });
        let (table, is_in_slot, fresh) = (None, false, Vec::new());
        Self {
            policy,
            duty,
            needs,
            lists,
            table,
            is_in_slot,
            fresh,
            is_unreadable,
            versions,
            stale_at,
        }
    }

    /// With many rules this takes seconds.
    pub fn compiled(vm: &Vm, policy: Arc<Policy>, is_unreadable: bool) -> Result<Self> {
        let current = Self::current(vm, policy, is_unreadable);
        let (lists, table) = vm.shared.tables.compile(Arc::clone(&current.lists))?;
        Ok(Self { lists, table: Some(table), ..current })
    }

    pub fn is_current(&self, vm: &Vm, policy: &Arc<Policy>, is_unreadable: bool) -> bool {
        let duty = Duty::of(vm, policy).0;
        (Self::versions(vm, duty), duty, is_unreadable)
            == (self.versions, self.duty, self.is_unreadable)
            && Arc::ptr_eq(policy, &self.policy)
            && clock::now() < self.stale_at
    }

    fn table(&self) -> Result<&Table> {
        self.table.as_deref().context("the rules are not compiled")
    }

    /// Whether [`Self::install`] would keep held packets waiting. None is held while observing.
    pub fn is_slow_to_replace(&self, old: &Self) -> bool {
        !self.is_in_slot
            && !Arc::ptr_eq(&old.lists, &self.lists)
            && ![old.duty, self.duty].contains(&Duty::Observe)
    }

    /// The slow half of [`Self::install`], for another thread.
    pub fn put_in(self, slot: &TableSlot) -> Result<Self> {
        slot.install(self.table()?)?;
        Ok(Self { is_in_slot: true, ..self })
    }

    /// Gives the datapath a compiled set, in place of `old`.
    pub fn install(&self, datapath: &Datapath, old: Option<&Self>) -> Result<()> {
        let Self { policy, duty, needs, .. } = self;
        let table = self.table()?;
        let flags = Flags {
            journal: policy.journal,
            observe: *duty == Duty::Observe,
            fail_closed: policy.on_failure == OnFailure::Closed,
            unbraked: policy.preset == Preset::Router,
            scrub: if *duty == Duty::Observe { &[] } else { &policy.scrub },
        };
        // A rule that is only observed must never be in a datapath that drops.
        if flags.observe {
            datapath.control.set_flags(flags);
        }
        let alike = old.filter(|old| Arc::ptr_eq(&old.lists, &self.lists));
        if alike.is_none() && !self.is_in_slot {
            datapath.table_slot.install(table)?;
        }
        // A new policy may change verdicts that are cached, so it counts as new rules.
        if alike
            .is_none_or(|old| (old.duty, &old.policy) != (*duty, policy) || !old.fresh.is_empty())
        {
            datapath.renew(table, needs);
        }
        datapath.control.set_flags(flags);
        Ok(())
    }
}

pub fn record_hits(shared: &Shared, hits: impl Iterator<Item = (RuleId, u64)>) {
    let (observed, in_force): (Vec<_>, _) =
        hits.filter(|(id, _)| *id < NEVER_BLOCK).partition(|(id, _)| id & OBSERVED != 0);
    shared.rules.record_hits(in_force);
    shared.observed.record_hits(observed.into_iter().map(|(id, count)| (id & !OBSERVED, count)));
}
