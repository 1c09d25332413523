//! A host on its own. Its disk has the last word.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use uuid::Uuid;
use xfilter_model::{ListedRule, Refusal, RuleEnd, RuleTable, Scope};
use xfilter_rules::{BookError, Change, Entry, Rule, RuleId, Rulebook, VmId, VmRef};
use xfilter_state::clock;

use crate::fleet::no_fleet;
use crate::keys::Folder;
use crate::{Added, Adding, Directory, Edit, InForce, Paused, Reach, RuleStore};

pub struct Lone(pub Arc<InForce>);

impl Lone {
    fn find(&self, name: Option<&str>) -> Result<Option<VmId>, Refusal> {
        let find = |name| {
            let vm = VmRef::parse(name).and_then(|named| self.0.vms.id_of(&named));
            vm.ok_or_else(|| Refusal::no_such_vm(name))
        };
        name.map(find).transpose()
    }
}

impl RuleStore for Lone {
    fn in_force(&self) -> &InForce {
        &self.0
    }

    fn directory(&self) -> Result<Directory> {
        Ok(Directory::new(&self.0.vms, []))
    }

    fn rules(&self, vm: Option<&VmId>, _: bool) -> Result<Vec<ListedRule>> {
        Ok(self.0.list(RuleTable::InForce, vm))
    }

    fn own_rules(&self, _: Option<&VmId>) -> Result<Vec<Entry>> {
        Ok(self.0.rules.in_force.read(|book| book.entries().cloned().collect()))
    }

    fn put_rules(&self, rules: Vec<Rule>, how: Adding, _: &str, _: &Directory) -> Result<Added> {
        if how.fleet {
            return Err(no_fleet().into());
        }
        let (stored, plan) =
            (&self.0.rules.in_force, |book: &Rulebook| book.add(rules, clock::now()));
        let change = if how.dry_run { stored.read(plan)? } else { stored.commit(plan)? };
        if !how.dry_run {
            self.0.enforce(&change.removed, RuleEnd::Lifted)?;
        }
        let vms = self.0.vms.ids();
        let reached =
            vms.iter().filter(|vm| change.added.iter().any(|it| it.rule.applies_to(vm))).count();
        let [rules, lifted] = [change.added, change.removed]
            .map(|entries| entries.into_iter().map(|it| ListedRule::new(it, &vms)).collect());
        let reach = Reach { vms: reached, hosts: reached.min(1) };
        Ok(Added { rules, lifted, warnings: Vec::new(), reach })
    }

    fn remove_rule(
        &self,
        (id, _): (RuleId, Option<Uuid>),
        may: &dyn Fn(&Entry) -> bool,
        end: RuleEnd,
    ) -> Result<ListedRule> {
        let mut change = self.0.rules.in_force.commit(|book| {
            let found = book.get(id).filter(|entry| may(entry));
            found.ok_or(BookError::NoSuchRule(id)).and(book.remove(id))
        })?;
        self.0.enforce(&change.removed, end)?;
        Ok(ListedRule::new(change.removed.remove(0), &self.0.vms.ids()))
    }

    fn erase(&self, vm: Option<Uuid>, is_its: &dyn Fn(&Entry) -> bool) -> Result<usize> {
        if let Some(uuid) = vm {
            let keys = self.0.replica.find(&Scope::Vm(uuid).key("*"))?.into_iter();
            self.write(uuid, &keys.map(|(key, _)| Edit::delete(key)).collect::<Vec<_>>(), &|| {
                Ok(())
            })?;
        }
        let erase = |book: &Rulebook| Ok::<_, Infallible>(Change::removing(book, is_its));
        Ok(self.0.rules.in_force.commit(erase)?.removed.len())
    }

    fn pause(&self, vm: Option<&str>, until: Timestamp, _: &str) -> Result<Paused> {
        self.0.pause(self.find(vm)?, until)
    }

    fn resume(&self, vm: Option<&str>, _: &str) -> Result<Paused> {
        self.0.resume(self.find(vm)?)
    }

    fn write(
        &self,
        _: Uuid,
        edits: &[Edit],
        apply: &dyn Fn() -> Result<()>,
    ) -> Result<Option<String>> {
        if !edits.is_empty() {
            self.0.replica.edit(edits)?;
        }
        apply().map(|()| None)
    }

    fn sign(&self, by: &str) -> String {
        by.into()
    }

    fn has_other_hosts(&self) -> bool {
        false
    }

    fn shift_rules(&self, by: SignedDuration) -> Result<()> {
        self.0.rules.in_force.revise(|book| book.shift(by));
        self.0.rules.in_force.save()
    }
}
