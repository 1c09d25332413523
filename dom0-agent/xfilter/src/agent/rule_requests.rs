//! Changes to the rules that come from the operator or from the clock. Each is in force on every
//! port before it returns.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::fmt::Write;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use xfilter_rules::{
    BookError, Change, EXPORT_HEADER, Entry, Full, Rule, RuleId, Rulebook, VmId, VmRef, is_export,
    parse_file, parse_rule,
};

use super::{Host, Refusal, RuleTable, Rules};
use crate::api::model;
use crate::clock;
use crate::fleet::keys::Scope;
use crate::history::Note;

/// How many rules that would have been made are kept once they have expired, and for how long.
const MAX_OBSERVED_PER_VM: usize = 200;
const MAX_OBSERVED: usize = 20_000;
const OBSERVED_FOR: Duration = Duration::from_secs(30 * 86_400);

/// Rules are stored by UUID, and shown by name.
pub fn shown(mut entry: Entry, vms: &[VmId]) -> model::Rule {
    if let Some(vm) = entry.rule.vm.as_ref().and_then(|named| vms.iter().find(|vm| vm.is(named))) {
        entry.rule.vm = Some(VmRef::Name(vm.name.clone()));
    }
    entry.into()
}

impl Host {
    pub fn rules(&self, choice: &model::RuleChoice) -> Result<Vec<model::Rule>> {
        let vm = self.chosen(choice.vm.as_deref())?;
        if !self.shared.rules.is_shared() {
            return self.list(&self.shared.rules, vm.as_ref());
        }
        self.collect_hits();
        self.fleet_rules(choice.here, vm.as_ref())
    }

    pub fn observed_rules(&self, choice: &model::RuleChoice) -> Result<Vec<model::Rule>> {
        self.list(&self.shared.observed, self.chosen(choice.vm.as_deref())?.as_ref())
    }

    fn chosen(&self, vm: Option<&str>) -> Result<Option<VmId>> {
        vm.map(|name| self.directory()?.require(self, name)).transpose()
    }

    fn list(&self, rules: &Rules, vm: Option<&VmId>) -> Result<Vec<model::Rule>> {
        self.collect_hits();
        let vms = self.ids();
        let applies = |entry: &&Entry| vm.is_none_or(|vm| entry.rule.applies_to(vm));
        let entries: Vec<Entry> =
            rules.read(|book| book.entries().filter(applies).cloned().collect());
        // A generated rule that has been shown is on disk too.
        self.save_rules();
        Ok(entries.into_iter().map(|entry| shown(entry, &vms)).collect())
    }

    /// Rules for the whole fleet go apart from the others, because the file does not tell them apart.
    pub fn export_rules(&self, choice: &model::Export) -> Result<String> {
        let vm = self.chosen(choice.vm.as_deref())?;
        let mut entries: Vec<Entry> = if self.shared.rules.is_shared() || choice.fleet {
            let host = Scope::Host(self.shared.fleet.require_host()?);
            let vms = vm.clone().map_or_else(|| self.ids(), |vm| vec![vm]);
            let own = vms.iter().filter_map(|vm| vm.uuid).map(Scope::Vm).chain([host]);
            let scopes = if choice.fleet { vec![Scope::Fleet] } else { own.collect() };
            self.fleet_entries(Some(&scopes))?.into_iter().map(|rule| rule.entry).collect()
        } else {
            self.shared.rules.read(|book| book.entries().cloned().collect())
        };
        entries.retain(|it| {
            vm.as_ref().is_none_or(|vm| it.rule.vm.is_some() && it.rule.applies_to(vm))
        });
        Ok(entries.iter().fold(format!("{EXPORT_HEADER}\n"), |mut text, entry| {
            writeln!(text, "{}", Full(&entry.rule)).expect("writing to a string cannot fail");
            text
        }))
    }

    pub fn add_rule(&self, request: &model::AddRule, by: &str) -> Result<model::Added> {
        let mut rule = parse_rule(&request.rule)?;
        if let Some(secs) = request.ttl_secs {
            let expires = clock::now().checked_add(Duration::from_secs(secs));
            rule.expires =
                Some(expires.map_err(|_| Refusal::Invalid("the ttl is too long".into()))?);
        }
        let how =
            model::Adding { fleet: request.fleet, dry_run: request.dry_run, force: request.force };
        let added = self.add(vec![(1, rule)], how, by)?;
        added
            .rules
            .iter()
            .filter(|_| !how.dry_run)
            .for_each(|rule| self.announce("rule-added", rule));
        Ok(added)
    }

    pub fn import_rules(&self, text: &str, how: model::Adding, by: &str) -> Result<model::Added> {
        // What an export holds has been accepted once.
        let force = how.force || is_export(text);
        let added = self.add(parse_file(text)?, model::Adding { force, ..how }, by)?;
        if !how.dry_run {
            let message = format!("{} rules", added.rules.len());
            self.shared.events.emit("rules-imported", None, message, Value::Null);
        }
        Ok(added)
    }

    fn add(&self, lines: Vec<(usize, Rule)>, how: model::Adding, by: &str) -> Result<model::Added> {
        let (directory, now) = (self.directory()?, clock::now());
        let is_for_fleet = how.fleet || self.shared.rules.is_shared();
        let mut warnings = BTreeSet::new();
        let mut rules = Vec::new();
        for (line, mut rule) in lines {
            if rule.denies_everything() && !how.force {
                let refusal = format!(
                    "line {line}: this would take every VM off the network; name a VM, a destination or a sender, or give --force (in the API, force)"
                );
                if !how.dry_run {
                    bail!(Refusal::Invalid(refusal));
                }
                warnings.insert(refusal);
            }
            if let Some(named) = &rule.vm {
                match (directory.find(self, named)?, named) {
                    (Some(vm), _) => rule.vm = Some(vm.reference()),
                    (None, VmRef::Number(number)) => {
                        bail!(Refusal::Invalid(format!(
                            "line {line}: no running domain has the number {number}, of those that are protected; use the VM's name"
                        )))
                    }
                    (None, _) => {
                        let is_bound =
                            is_for_fleet && !how.fleet && matches!(named, VmRef::Name(_));
                        let place = if is_bound { ", on this host alone" } else { "" };
                        warnings.insert(format!(
                            "{named} is not protected; its rules apply once it is{place}"
                        ));
                    }
                }
            }
            if rule.expires.is_some_and(|expires| expires <= now) {
                warnings.insert("rules that have already expired were left out".into());
            } else {
                rules.push(rule);
            }
        }
        let mut added = match is_for_fleet {
            true => self.add_to_fleet(rules, how, by, &directory)?,
            false => self.add_here(rules, how.dry_run)?,
        };
        added
            .lifted
            .iter()
            .filter(|_| !how.dry_run)
            .for_each(|rule| self.announce("rule-lifted", rule));
        added.warnings.extend(warnings);
        Ok(added)
    }

    fn add_here(&self, rules: Vec<Rule>, dry_run: bool) -> Result<model::Added> {
        let plan = |book: &Rulebook| book.add(rules, clock::now());
        let change =
            if dry_run { self.shared.rules.read(plan)? } else { self.shared.rules.commit(plan)? };
        if !dry_run {
            self.enforce(&change.removed, "lifted")?;
        }
        let vms = self.ids();
        let reached =
            vms.iter().filter(|vm| change.added.iter().any(|it| it.rule.applies_to(vm))).count();
        let [rules, lifted] = [change.added, change.removed]
            .map(|entries| entries.into_iter().map(|entry| shown(entry, &vms)).collect());
        let reach = Some(model::Reach { vms: reached, hosts: reached.min(1) });
        Ok(model::Added { rules, lifted, warnings: Vec::new(), reach })
    }

    pub fn delete_rule(&self, id: RuleId) -> Result<model::Rule> {
        let rule = self.remove_rule((id, None), |_| true, "deleted")?;
        self.announce("rule-deleted", &rule);
        Ok(rule)
    }

    /// A rule that `may` does not pick is as good as absent. `scope` only saves searching.
    pub fn remove_rule(
        &self,
        (id, scope): (RuleId, Option<Scope>),
        may: impl Fn(&Entry) -> bool,
        how: &str,
    ) -> Result<model::Rule> {
        if self.shared.rules.is_shared() {
            return self.delete_from_fleet((id, scope), may, how);
        }
        let mut change = self.shared.rules.commit(|book| {
            book.get(id)
                .filter(|entry| may(entry))
                .ok_or(BookError::NoSuchRule(id))
                .and(book.remove(id))
        })?;
        self.enforce(&change.removed, how)?;
        Ok(shown(change.removed.remove(0), &self.ids()))
    }

    /// `how` is what became of the rules that were removed.
    pub fn enforce(&self, removed: &[Entry], how: &str) -> Result<()> {
        self.note_ended(removed, how);
        self.sync_all().context("the change is stored, but not yet in force")
    }

    pub fn note_ended(&self, removed: &[Entry], how: &str) {
        for entry in removed.iter().filter(|entry| entry.rule.generated.is_some()) {
            self.shared.history.note(Note::RuleEnded(
                RuleTable::InForce,
                Box::new(entry.clone()),
                how.into(),
            ));
        }
    }

    pub fn announce(&self, kind: &str, rule: &model::Rule) {
        self.shared.events.emit(
            kind,
            rule.vm.as_deref(),
            format!("rule {}: {}", rule.id, rule.text),
            json!({"rule": rule}),
        );
    }

    pub(super) fn save_rules(&self) {
        for rules in [&self.shared.rules, &self.shared.observed] {
            self.shared.events.failed(None, rules.save_if_due());
        }
    }

    pub(super) fn forget_observed(&self) {
        let (now, aged) = (clock::now(), self.shared.clock.ageing_time());
        let kept_for = OBSERVED_FOR.min(self.shared.config().history.max_age.0);
        let Ok(_) = self.shared.observed.impose(|book| {
            let (mut by_vm, mut kept) = (HashMap::<_, usize>::new(), 0);
            let mut removed = book.expire(now).removed;
            removed.reverse();
            removed.retain(|entry| {
                let own = by_vm.entry(entry.rule.vm.clone()).or_default();
                let stays = *own < MAX_OBSERVED_PER_VM
                    && kept < MAX_OBSERVED
                    && !entry.has_expired(aged - kept_for);
                *own += usize::from(stays);
                kept += usize::from(stays);
                !stays
            });
            Ok::<_, Infallible>(Change { added: Vec::new(), removed })
        });
    }

    pub(super) fn expire_rules(&self) {
        let now = clock::now();
        if self.shared.rules.read(|book| book.expire(now).removed.is_empty()) {
            return;
        }
        // A rule that looks idle may have hits that are still in the kernel.
        let silent = self.collect_hits();
        let is_over = |entry: &Entry| {
            entry.rule.expires.is_some_and(|expires| expires <= now)
                || !silent.iter().any(|vm| entry.rule.applies_to(&vm.id))
        };
        let Ok(change) = self.shared.rules.impose(|book| {
            let mut change = book.expire(now);
            change.removed.retain(is_over);
            Ok::<_, Infallible>(change)
        });
        self.note_ended(&change.removed, "expired");
        self.sync_all_briefly();
        let vms = self.ids();
        change
            .removed
            .into_iter()
            .for_each(|entry| self.announce("rule-expired", &shown(entry, &vms)));
    }
}
