//! The fleet as the store that commands work on.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use uuid::Uuid;
use xfilter_model::{ListedRule, RuleEnd, Scope};
use xfilter_rules::{Change, Entry, Rule, RuleId, VmId};

use super::Fleet;
use crate::{Added, Adding, Directory, Edit, InForce, Paused, RuleStore};

impl RuleStore for Fleet {
    fn in_force(&self) -> &InForce {
        &self.here
    }

    fn directory(&self) -> Result<Directory> {
        Ok(Directory::new(&self.here.vms, self.claims()?))
    }

    fn rules(&self, vm: Option<&VmId>, here: bool) -> Result<Vec<ListedRule>> {
        self.here.vms.collect_hits();
        self.list(vm, here)
    }

    fn own_rules(&self, vm: Option<&VmId>) -> Result<Vec<Entry>> {
        let vms = vm.map_or_else(|| self.here.vms.ids(), |vm| vec![vm.clone()]);
        let scopes = vms.iter().filter_map(|vm| vm.uuid).map(Scope::Vm);
        let scopes: Vec<_> = scopes.chain([Scope::Host(self.require_host()?)]).collect();
        Ok(self.entries_of(Some(&scopes))?.into_iter().map(|rule| rule.entry).collect())
    }

    fn put_rules(
        &self,
        rules: Vec<Rule>,
        how: Adding,
        by: &str,
        directory: &Directory,
    ) -> Result<Added> {
        self.add(rules, how, by, directory)
    }

    fn remove_rule(
        &self,
        (id, vm): (RuleId, Option<Uuid>),
        may: &dyn Fn(&Entry) -> bool,
        end: RuleEnd,
    ) -> Result<ListedRule> {
        self.delete((id, vm.map(Scope::Vm)), may, end)
    }

    fn erase(&self, vm: Option<Uuid>, is_its: &dyn Fn(&Entry) -> bool) -> Result<usize> {
        let by_uuid = vm.map_or(Ok(0), |uuid| self.erase_keys(uuid))?;
        let by_name = self.here.rules.in_force.revise(|book| Change::removing(book, is_its));
        self.exchange();
        Ok(by_uuid + by_name.removed.len())
    }

    fn pause(&self, vm: Option<&str>, until: Timestamp, by: &str) -> Result<Paused> {
        self.pause_vm((self as &dyn RuleStore).find(vm)?, until, by)
    }

    fn resume(&self, vm: Option<&str>, by: &str) -> Result<Paused> {
        self.resume_vm((self as &dyn RuleStore).find(vm)?, by)
    }

    fn write(
        &self,
        vm: Uuid,
        edits: &[Edit],
        apply: &dyn Fn() -> Result<()>,
    ) -> Result<Option<String>> {
        self.check_allowed(edits.first().map(|_| Scope::Vm(vm)))?;
        self.edit(edits)?;
        apply()?;
        self.await_sent(edits)
    }

    fn sign(&self, by: &str) -> String {
        self.host().map_or_else(|| by.into(), |host| format!("{by} on {host}"))
    }

    fn has_other_hosts(&self) -> bool {
        true
    }

    /// They go by the other hosts' clocks, and stay.
    fn shift_rules(&self, _: SignedDuration) -> Result<()> {
        Ok(())
    }
}
