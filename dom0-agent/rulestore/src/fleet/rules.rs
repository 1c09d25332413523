//! Listing and changing the rules of the whole fleet.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;
use uuid::Uuid;
use xfilter_model::{ListedRule, Placement, RuleEnd, Scope};
use xfilter_rules::{Action, BookError, Change, Entry, Rule, RuleId, Rulebook, VmId, VmRef};
use xfilter_state::clock;

use super::{Fleet, random_rule_id};
use crate::keys::{Folder, RULES, STATE, SharedRule, scope_of};
use crate::replica::Edit;
use crate::{Added, Adding, Directory, Reach, RuleStore};

const REPEATED: &str = "this host is cut off, and has left alone what it had already; if another has deleted that, it goes";

fn show(
    directory: &Directory,
    SharedRule { scope, mut entry, by }: SharedRule,
    unsent: bool,
) -> ListedRule {
    let host = match &scope {
        Scope::Fleet => None,
        Scope::Host(name) => Some(name.clone()),
        Scope::Vm(uuid) => {
            entry.rule.vm = directory.names.get(uuid).cloned().map(VmRef::Name).or(entry.rule.vm);
            directory.hosts.get(uuid).cloned()
        }
    };
    ListedRule { entry, fleet: Some(Placement { scope, host, by, unsent }) }
}

impl Fleet {
    /// Those in force, oldest first, with the hits that this host has seen. `id` may be `*`.
    pub(super) fn shared_rules(&self, scope: Option<&Scope>, id: &str) -> Result<Vec<SharedRule>> {
        let leaf = format!("{RULES}{id}");
        let pattern = scope.map_or_else(|| format!("{STATE}*/{leaf}"), |scope| scope.key(&leaf));
        let found = self.here.replica.find(&pattern)?.into_iter();
        let mut all: Vec<_> =
            found.filter_map(|(key, it)| SharedRule::read(&key, &it).ok()).collect();
        let now = clock::now();
        // One that is in force here stays until it is taken out, as a last hit may save it.
        self.here.rules.in_force.read(|book| {
            all.retain_mut(|SharedRule { entry, .. }| {
                book.get(entry.id).inspect(|own| entry.take_hits_of(own)).is_some()
                    || !entry.has_expired(now)
            })
        });
        all.sort_by_key(|rule| (rule.entry.created, rule.entry.id));
        Ok(all)
    }

    /// With the rules that have just been generated.
    fn take_turn(&self) -> parking_lot::MutexGuard<'_, ()> {
        let turn = self.turn();
        self.keeping.note(self.hand_in_rules(&turn));
        turn
    }

    /// Those of the scopes, or all.
    pub(super) fn entries_of(&self, scopes: Option<&[Scope]>) -> Result<Vec<SharedRule>> {
        drop(self.take_turn());
        let Some(scopes) = scopes else { return self.shared_rules(None, "*") };
        let each = scopes.iter().map(|scope| self.shared_rules(Some(scope), "*"));
        let mut all = each.collect::<Result<Vec<_>>>()?.concat();
        all.sort_by_key(|rule| (rule.entry.created, rule.entry.id));
        Ok(all)
    }

    /// All of them, those in force on this host, or those that apply to a VM.
    pub(super) fn list(&self, vm: Option<&VmId>, here: bool) -> Result<Vec<ListedRule>> {
        let directory = self.directory()?;
        let scopes: Option<Vec<_>> = match vm {
            Some(vm) => {
                let host = vm.uuid.and_then(|uuid| directory.hosts.get(&uuid).cloned());
                let host = host.filter(|_| !here).or(self.host()).map(Scope::Host);
                Some(vm.uuid.map(Scope::Vm).into_iter().chain(host).chain([Scope::Fleet]).collect())
            }
            None => here.then(|| self.scopes().into_iter().collect()),
        };
        let mut all = self.entries_of(scopes.as_deref())?;
        all.retain(|rule| vm.is_none_or(|vm| rule.entry.rule.applies_to(vm)));
        self.show_all(&directory, all)
    }

    fn show_all(&self, directory: &Directory, all: Vec<SharedRule>) -> Result<Vec<ListedRule>> {
        let unsent = self.here.replica.unsent()?;
        let show = |rule: SharedRule| {
            let is_unsent = !unsent.is_empty() && unsent.contains(&rule.key());
            show(directory, rule, is_unsent)
        };
        Ok(all.into_iter().map(show).collect())
    }

    pub(super) fn add(
        &self,
        rules: Vec<Rule>,
        how: Adding,
        by: &str,
        directory: &Directory,
    ) -> Result<Added> {
        let host = self.require_host()?;
        let mut by_scope = BTreeMap::<_, Vec<_>>::new();
        for rule in rules {
            by_scope.entry(scope_of(&rule, &host, how.fleet)).or_default().push(rule);
        }
        let is_in_touch = self.check_allowed(by_scope.keys().cloned())?;
        let (turn, mut plan) = (self.take_turn(), Plan::new(self.sign(by)));
        for (scope, rules) in by_scope {
            let mut present = self.shared_rules(Some(&scope), "*")?;
            if !matches!(scope, Scope::Vm(_))
                && rules.iter().any(|rule| rule.action == Action::Allow)
            {
                let own = self.scopes();
                let may_lift = |it: &SharedRule| {
                    it.entry.rule.generated.is_some()
                        && it.scope != scope
                        && (scope == Scope::Fleet || own.contains(&it.scope))
                };
                present.extend(self.shared_rules(None, "*")?.into_iter().filter(may_lift));
            }
            plan.add(&scope, present, rules)?;
        }
        let reach = reach(&plan.rules, directory);
        let mut warnings = Vec::new();
        if !how.dry_run {
            self.edit(&plan.edits)?;
            let (change, _) = self.adopt(&turn)?;
            drop(turn);
            self.here.enforce(&change.removed, RuleEnd::Lifted)?;
            warnings.extend(self.await_sent(&plan.edits)?);
            if plan.has_repeats && !is_in_touch {
                warnings.push(REPEATED.into());
            }
        }
        let (rules, lifted) =
            (self.show_all(directory, plan.rules)?, self.show_all(directory, plan.lifted)?);
        Ok(Added { rules, lifted, warnings, reach })
    }

    /// As if there were no such rule, unless it is in `scope` and `may` says so.
    pub(super) fn delete(
        &self,
        (id, scope): (RuleId, Option<Scope>),
        may: impl Fn(&Entry) -> bool,
        end: RuleEnd,
    ) -> Result<ListedRule> {
        drop(self.take_turn());
        let mut found = self.shared_rules(scope.as_ref(), &id.to_string())?;
        found.retain(|rule| may(&rule.entry));
        let edits: Vec<_> = found.iter().map(|rule| Edit::delete(rule.key())).collect();
        self.check_allowed(found.iter().map(|rule| rule.scope.clone()))?;
        let rule = found.pop().ok_or(BookError::NoSuchRule(id))?;
        let turn = self.turn();
        self.edit(&edits)?;
        let (change, _) = self.adopt(&turn)?;
        drop(turn);
        self.here.enforce(&change.removed, end)?;
        let is_unsent = self.await_sent(&edits)?.is_some();
        Ok(show(&self.directory()?, rule, is_unsent))
    }

    /// Erases a VM's rules, settings and tokens. Returns how many rules it had.
    pub(super) fn erase_keys(&self, uuid: Uuid) -> Result<usize> {
        let scope = Scope::Vm(uuid);
        let keys = self.here.replica.find(&scope.key("*"))?.into_iter().map(|(key, _)| key);
        let edits: Vec<_> = keys.map(Edit::delete).collect();
        let rules = self.shared_rules(Some(&scope), "*")?.len();
        self.check_allowed(edits.first().map(|_| scope))?;
        self.edit(&edits)?;
        self.await_sent(&edits).map(|_| rules)
    }

    /// Those for the whole fleet, which go into no other export: a file does not tell them apart.
    pub fn fleet_wide_rules(&self) -> Result<Vec<Entry>> {
        self.require_host()?;
        Ok(self.entries_of(Some(&[Scope::Fleet]))?.into_iter().map(|rule| rule.entry).collect())
    }
}

/// A rule's text and expiry never change under its id, so hosts have no versions of it to merge. One
/// that is to last longer is a new rule.
struct Plan {
    by: String,
    next_id: RuleId,
    edits: Vec<Edit>,
    rules: Vec<SharedRule>,
    lifted: Vec<SharedRule>,
    has_repeats: bool,
}

impl Plan {
    fn new(by: String) -> Self {
        Self {
            by,
            next_id: random_rule_id(),
            edits: Vec::new(),
            rules: Vec::new(),
            lifted: Vec::new(),
            has_repeats: false,
        }
    }

    fn add(&mut self, scope: &Scope, present: Vec<SharedRule>, rules: Vec<Rule>) -> Result<()> {
        let book = Rulebook::restore(present.iter().map(|it| it.entry.clone()).collect(), 0);
        let mut present: HashMap<_, _> = present.into_iter().map(|it| (it.entry.id, it)).collect();
        let Change { added, removed } = book.add(rules, clock::now())?;
        for entry in added {
            let old = present.remove(&entry.id);
            if let Some(same) = old.as_ref().filter(|old| old.entry.rule == entry.rule) {
                self.rules.push(same.clone());
                self.has_repeats = true;
                continue;
            }
            let entry = Entry { id: self.next_id, ..entry };
            let new = SharedRule { scope: scope.clone(), entry, by: self.by.clone() };
            self.next_id += 1;
            self.edits.push(new.put());
            self.edits.extend(old.map(|old| Edit::delete(old.key())));
            self.rules.push(new);
        }
        for lifted in removed.iter().filter_map(|entry| present.remove(&entry.id)) {
            self.edits.push(Edit::delete(lifted.key()));
            self.lifted.push(lifted);
        }
        Ok(())
    }
}

/// Of the VMs that have a UUID.
fn reach(rules: &[SharedRule], directory: &Directory) -> Reach {
    let aims: std::collections::HashSet<_> =
        rules.iter().map(|it| (&it.scope, &it.entry.rule.vm)).collect();
    let is_reached = |(uuid, host): &(&Uuid, &String)| {
        let named = [None, Some(VmRef::Uuid(**uuid)), Some(VmRef::Name(directory.name_of(**uuid)))];
        let scopes = [Scope::Fleet, Scope::Host((*host).clone()), Scope::Vm(**uuid)];
        scopes.iter().any(|scope| named.iter().any(|vm| aims.contains(&(scope, vm))))
    };
    let reached: Vec<_> = directory.hosts.iter().filter(is_reached).map(|(_, host)| host).collect();
    Reach { vms: reached.len(), hosts: BTreeSet::from_iter(reached).len() }
}
