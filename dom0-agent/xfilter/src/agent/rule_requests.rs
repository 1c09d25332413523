//! Changes to the rules that come from the operator or from the clock. Each is in force on every
//! port before it returns.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::fmt::Write;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use serde_json::{Value, json};
use xfilter_rules::{
    Change, EXPORT_HEADER, Entry, Full, Rule, RuleId, VmId, VmRef, parse_file, parse_rule,
};

use super::{Host, Refusal, RuleTable, Rules};
use crate::api::model;
use crate::history::Note;
use crate::worker::Worker;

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
    pub fn rules(&self) -> Result<Vec<model::Rule>> {
        self.list(&self.shared.rules)
    }

    pub fn observed_rules(&self) -> Result<Vec<model::Rule>> {
        self.list(&self.shared.observed)
    }

    fn list(&self, rules: &Rules) -> Result<Vec<model::Rule>> {
        self.on_all(Worker::report_hits)?;
        let vms = self.ids();
        let entries: Vec<Entry> = rules.read(|book| book.entries().cloned().collect());
        // A generated rule that has been shown is on disk too.
        self.save();
        Ok(entries.into_iter().map(|entry| shown(entry, &vms)).collect())
    }

    pub fn export_rules(&self) -> String {
        self.shared.rules.read(|book| {
            book.entries().fold(format!("{EXPORT_HEADER}\n"), |mut text, entry| {
                writeln!(text, "{}", Full(&entry.rule)).expect("writing to a string cannot fail");
                text
            })
        })
    }

    pub fn add_rule(&self, request: &model::AddRule) -> Result<model::Added> {
        let mut rule = parse_rule(&request.rule)?;
        if let Some(secs) = request.ttl_secs {
            let expires = Timestamp::now().checked_add(Duration::from_secs(secs));
            rule.expires =
                Some(expires.map_err(|_| Refusal::Invalid("the ttl is too long".into()))?);
        }
        let added = self.add(vec![(1, rule)])?;
        added.rules.iter().for_each(|rule| self.announce("rule-added", rule));
        Ok(added)
    }

    pub fn import_rules(&self, text: &str) -> Result<model::Added> {
        let added = self.add(parse_file(text)?)?;
        self.shared.events.emit(
            "rules-imported",
            None,
            format!("{} rules", added.rules.len()),
            Value::Null,
        );
        Ok(added)
    }

    fn add(&self, lines: Vec<(usize, Rule)>) -> Result<model::Added> {
        let (vms, now) = (self.ids(), Timestamp::now());
        let mut warnings = BTreeSet::new();
        let mut rules = Vec::new();
        for (line, mut rule) in lines {
            if let Some(named) = &rule.vm {
                match (self.named(named), named) {
                    (Some(handle), _) => rule.vm = Some(handle.vm.id.reference()),
                    (None, VmRef::Number(number)) => {
                        bail!(Refusal::Invalid(format!(
                            "line {line}: no running domain has the number {number}, of those that are protected; use the VM's name"
                        )))
                    }
                    (None, _) => {
                        warnings.insert(format!(
                            "{named} is not protected; its rules apply once it is"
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
        let change = self.shared.rules.commit(|book| book.add(rules, now))?;
        self.enforce()?;
        let rules = change.added.into_iter().map(|entry| shown(entry, &vms)).collect();
        self.note_ended(&change.removed, "lifted");
        let lifted: Vec<_> = change.removed.into_iter().map(|entry| shown(entry, &vms)).collect();
        lifted.iter().for_each(|rule| self.announce("rule-lifted", rule));
        Ok(model::Added { rules, lifted, warnings: warnings.into_iter().collect() })
    }

    pub fn delete_rule(&self, id: RuleId) -> Result<model::Rule> {
        let mut change = self.shared.rules.commit(|book| book.remove(id))?;
        self.enforce()?;
        self.note_ended(&change.removed, "deleted");
        let rule = shown(change.removed.remove(0), &self.ids());
        self.announce("rule-deleted", &rule);
        Ok(rule)
    }

    fn enforce(&self) -> Result<()> {
        self.on_all(Worker::sync_rules)
            .map(drop)
            .context("the change is stored, but not yet in force")
    }

    fn note_ended(&self, removed: &[Entry], how: &str) {
        for entry in removed.iter().filter(|entry| entry.rule.generated.is_some()) {
            self.shared.history.note(Note::RuleEnded(
                RuleTable::InForce,
                Box::new(entry.clone()),
                how.into(),
            ));
        }
    }

    fn announce(&self, kind: &str, rule: &model::Rule) {
        self.shared.events.emit(
            kind,
            rule.vm.as_deref(),
            format!("rule {}: {}", rule.id, rule.text),
            json!({"rule": rule}),
        );
    }

    /// Ends what is due and stores the agent's own changes. Call it about once a second.
    pub fn keep_house(&self, second: u64) {
        self.shared.events.failed(None, self.expire());
        self.shared.events.failed(None, self.expire_pauses());
        if second.is_multiple_of(60) {
            self.forget_observed();
        }
        self.save();
    }

    fn save(&self) {
        for rules in [&self.shared.rules, &self.shared.observed] {
            self.shared.events.failed(None, rules.save_if_due());
        }
    }

    fn forget_observed(&self) {
        let now = Timestamp::now();
        let kept_for = OBSERVED_FOR.min(self.shared.config().history.max_age.0);
        let Ok(_) = self.shared.observed.impose(|book| {
            let (mut by_vm, mut kept) = (HashMap::<_, usize>::new(), 0);
            let mut removed = book.expire(now).removed;
            removed.reverse();
            removed.retain(|entry| {
                let own = by_vm.entry(entry.rule.vm.clone()).or_default();
                let stays = *own < MAX_OBSERVED_PER_VM
                    && kept < MAX_OBSERVED
                    && !entry.has_expired(now - kept_for);
                *own += usize::from(stays);
                kept += usize::from(stays);
                !stays
            });
            Ok::<_, Infallible>(Change { added: Vec::new(), removed })
        });
    }

    fn expire(&self) -> Result<()> {
        let now = Timestamp::now();
        if self.shared.rules.read(|book| book.expire(now).removed.is_empty()) {
            return Ok(());
        }
        // A rule that looks idle may have hits that are still in the kernel.
        self.on_all(Worker::report_hits)?;
        let Ok(change) = self.shared.rules.impose(|book| Ok::<_, Infallible>(book.expire(now)));
        self.enforce()?;
        self.note_ended(&change.removed, "expired");
        let vms = self.ids();
        change
            .removed
            .into_iter()
            .for_each(|entry| self.announce("rule-expired", &shown(entry, &vms)));
        Ok(())
    }
}
