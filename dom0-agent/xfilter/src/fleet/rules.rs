//! Listing and changing the rules of the whole fleet.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Result, bail};
use uuid::Uuid;
use xfilter_rules::{Action, BookError, Change, Entry, Rule, RuleId, Rulebook, VmId, VmRef};

use super::keys::{CLAIM, Claim, RULES, STATE, Scope, SharedRule};
use super::ledger::Edit;
use super::random_rule_id;
use crate::agent::{Host, Refusal};
use crate::api::model;
use crate::clock;

const REPEATED: &str = "this host is cut off, and has left alone what it had already; if another has deleted that, it goes";

/// The VMs of this host and of the fleet.
#[derive(Default)]
pub struct Directory {
    names: HashMap<Uuid, String>,
    uuids: HashMap<String, Vec<Uuid>>,
    hosts: HashMap<Uuid, String>,
}

impl Directory {
    pub fn name_of(&self, uuid: Uuid) -> String {
        self.names.get(&uuid).cloned().unwrap_or_else(|| uuid.to_string())
    }

    /// One of this host's comes before any other.
    pub fn find(&self, host: &Host, wanted: &VmRef) -> Result<Option<VmId>> {
        if let Some(handle) = host.named(wanted) {
            return Ok(Some(handle.vm.id.clone()));
        }
        let uuid = match wanted {
            VmRef::Uuid(uuid) => self.names.contains_key(uuid).then_some(*uuid),
            VmRef::Name(name) => match self.uuids.get(name).map_or(&[][..], Vec::as_slice) {
                all @ ([] | [_]) => all.first().copied(),
                all => bail!(Refusal::Conflict(format!(
                    "several of the fleet's VMs are called {name}; give one of their UUIDs: {all:?}"
                ))),
            },
            VmRef::Number(_) => None,
        };
        Ok(uuid.map(|uuid| VmId { name: self.name_of(uuid), uuid: Some(uuid) }))
    }

    /// Any UUID will do, as its VM may be yet to come.
    pub fn require(&self, host: &Host, name: &str) -> Result<VmId> {
        let wanted = VmRef::parse(name);
        match (wanted.as_ref().map(|it| self.find(host, it)).transpose()?.flatten(), wanted) {
            (Some(vm), _) => Ok(vm),
            (None, Some(VmRef::Uuid(uuid))) => {
                Ok(VmId { name: uuid.to_string(), uuid: Some(uuid) })
            }
            _ => bail!(Refusal::NotFound(format!(
                "no protected VM is called {name:?}; see xfilter vm list"
            ))),
        }
    }

    /// A name can pass to another tenant's VM.
    pub(super) fn find_with_uuid(&self, host: &Host, name: &str) -> Result<(VmId, Uuid)> {
        let vm = self.require(host, name)?;
        let refusal =
            || Refusal::Conflict(format!("{name} has no UUID; start its QEMU with -uuid"));
        Ok((vm.clone(), vm.uuid.ok_or_else(refusal)?))
    }

    fn show(&self, SharedRule { scope, mut entry, by }: SharedRule, unsent: bool) -> model::Rule {
        let (scope, host) = match scope {
            Scope::Fleet => ("fleet", None),
            Scope::Host(name) => ("host", Some(name)),
            Scope::Vm(uuid) => {
                entry.rule.vm = self.names.get(&uuid).cloned().map(VmRef::Name).or(entry.rule.vm);
                ("vm", self.hosts.get(&uuid).cloned())
            }
        };
        let fleet = Some(model::Placement { scope: scope.into(), host, by, unsent });
        model::Rule { fleet, ..entry.into() }
    }
}

impl Host {
    pub fn directory(&self) -> Result<Directory> {
        let mut directory = Directory::default();
        for (scope, _, Claim { name, host, .. }) in
            self.shared.fleet.find(&format!("{STATE}vms/*/{CLAIM}"))?
        {
            if let (Scope::Vm(uuid), Some(VmRef::Name(name))) = (&scope, VmRef::parse(&name)) {
                directory.uuids.entry(name.clone()).or_default().push(*uuid);
                directory.names.insert(*uuid, name);
            }
            if let Scope::Vm(uuid) = scope {
                directory.names.entry(uuid).or_insert_with(|| uuid.to_string());
                directory.hosts.insert(uuid, host);
            }
        }
        directory.names.extend(self.ids().into_iter().filter_map(|vm| Some((vm.uuid?, vm.name))));
        Ok(directory)
    }

    /// Those in force, oldest first, with the hits that this host has seen. `id` may be `*`.
    pub(super) fn shared_rules(&self, scope: Option<&Scope>, id: &str) -> Result<Vec<SharedRule>> {
        let leaf = format!("{RULES}{id}");
        let pattern = scope.map_or_else(|| format!("{STATE}*/{leaf}"), |scope| scope.key(&leaf));
        let found = self.shared.fleet.ledger.find(&pattern)?.into_iter();
        let mut all: Vec<_> =
            found.filter_map(|(key, it)| SharedRule::read(&key, &it).ok()).collect();
        let now = clock::now();
        // One that is in force here stays until it is taken out, as a last hit may save it.
        self.shared.rules.read(|book| {
            all.retain_mut(|SharedRule { entry, .. }| {
                book.get(entry.id).inspect(|own| entry.take_hits_of(own)).is_some()
                    || !entry.has_expired(now)
            })
        });
        all.sort_by_key(|rule| (rule.entry.created, rule.entry.id));
        Ok(all)
    }

    /// With the rules that have just been generated.
    fn take_turn(&self) -> Result<parking_lot::MutexGuard<'_, ()>> {
        let fleet = &self.shared.fleet;
        let turn = fleet.turn();
        fleet.keeping.note(self.hand_in_rules(&turn));
        Ok(turn)
    }

    /// Those of the scopes, or all.
    pub fn fleet_entries(&self, scopes: Option<&[Scope]>) -> Result<Vec<SharedRule>> {
        drop(self.take_turn()?);
        let Some(scopes) = scopes else { return self.shared_rules(None, "*") };
        let each = scopes.iter().map(|scope| self.shared_rules(Some(scope), "*"));
        let mut all = each.collect::<Result<Vec<_>>>()?.concat();
        all.sort_by_key(|rule| (rule.entry.created, rule.entry.id));
        Ok(all)
    }

    /// All of them, those in force on this host, or those that apply to a VM.
    pub fn fleet_rules(&self, here: bool, vm: Option<&VmId>) -> Result<Vec<model::Rule>> {
        let directory = self.directory()?;
        let scopes: Option<Vec<_>> = match vm {
            Some(vm) => {
                let host = vm.uuid.and_then(|uuid| directory.hosts.get(&uuid).cloned());
                let host = host.filter(|_| !here).or(self.shared.fleet.host()).map(Scope::Host);
                Some(vm.uuid.map(Scope::Vm).into_iter().chain(host).chain([Scope::Fleet]).collect())
            }
            None => here.then(|| self.scopes().into_iter().collect()),
        };
        let mut all = self.fleet_entries(scopes.as_deref())?;
        all.retain(|rule| vm.is_none_or(|vm| rule.entry.rule.applies_to(vm)));
        self.show_all(&directory, all)
    }

    fn show_all(&self, directory: &Directory, all: Vec<SharedRule>) -> Result<Vec<model::Rule>> {
        let unsent = self.shared.fleet.ledger.unsent()?;
        let show = |rule: SharedRule| {
            let is_unsent = !unsent.is_empty() && unsent.contains(&rule.key());
            directory.show(rule, is_unsent)
        };
        Ok(all.into_iter().map(show).collect())
    }

    pub fn add_to_fleet(
        &self,
        rules: Vec<Rule>,
        how: model::Adding,
        by: &str,
        directory: &Directory,
    ) -> Result<model::Added> {
        let (fleet, host) = (&self.shared.fleet, self.shared.fleet.require_host()?);
        let mut by_scope = BTreeMap::<_, Vec<_>>::new();
        for rule in rules {
            by_scope.entry(Scope::of_rule(&rule, &host, how.fleet)).or_default().push(rule);
        }
        let is_in_touch = fleet.check_allowed(by_scope.keys().cloned())?;
        let (turn, mut plan) = (self.take_turn()?, Plan::new(fleet.sign(by)));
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
        let reach = Some(reach(&plan.rules, directory));
        let mut warnings = Vec::new();
        if !how.dry_run {
            fleet.edit(&plan.edits)?;
            let (change, _) = self.adopt(&turn)?;
            drop(turn);
            self.enforce(&change.removed, "lifted")?;
            warnings.extend(fleet.await_sent(&plan.edits)?);
            if plan.has_repeats && !is_in_touch {
                warnings.push(REPEATED.into());
            }
        }
        let (rules, lifted) =
            (self.show_all(directory, plan.rules)?, self.show_all(directory, plan.lifted)?);
        Ok(model::Added { rules, lifted, warnings, reach })
    }

    /// As if there were no such rule, unless it is in `scope` and `may` says so.
    pub fn delete_from_fleet(
        &self,
        (id, scope): (RuleId, Option<Scope>),
        may: impl Fn(&Entry) -> bool,
        how: &str,
    ) -> Result<model::Rule> {
        let fleet = &self.shared.fleet;
        drop(self.take_turn()?);
        let mut found = self.shared_rules(scope.as_ref(), &id.to_string())?;
        found.retain(|rule| may(&rule.entry));
        let edits: Vec<_> = found.iter().map(|rule| Edit::delete(rule.key())).collect();
        fleet.check_allowed(found.iter().map(|rule| rule.scope.clone()))?;
        let rule = found.pop().ok_or(BookError::NoSuchRule(id))?;
        let turn = fleet.turn();
        fleet.edit(&edits)?;
        let (change, _) = self.adopt(&turn)?;
        drop(turn);
        self.enforce(&change.removed, how)?;
        let is_unsent = fleet.await_sent(&edits)?.is_some();
        Ok(self.directory()?.show(rule, is_unsent))
    }

    /// Erases a VM's rules, settings and tokens. Returns how many rules it had.
    pub fn erase_from_fleet(&self, uuid: Uuid) -> Result<usize> {
        let (fleet, scope) = (&self.shared.fleet, Scope::Vm(uuid));
        let keys = fleet.ledger.find(&scope.key("*"))?.into_iter().map(|(key, _)| key);
        let edits: Vec<_> = keys.map(Edit::delete).collect();
        let rules = self.shared_rules(Some(&scope), "*")?.len();
        fleet.check_allowed(edits.first().map(|_| scope))?;
        fleet.edit(&edits)?;
        fleet.await_sent(&edits).map(|_| rules)
    }

    pub fn is_in_ledger(&self, uuid: Uuid) -> Result<bool> {
        Ok(!self.shared.fleet.ledger.find(&Scope::Vm(uuid).key("*"))?.is_empty())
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
fn reach(rules: &[SharedRule], directory: &Directory) -> model::Reach {
    let aims: std::collections::HashSet<_> =
        rules.iter().map(|it| (&it.scope, &it.entry.rule.vm)).collect();
    let is_reached = |(uuid, host): &(&Uuid, &String)| {
        let named = [None, Some(VmRef::Uuid(**uuid)), Some(VmRef::Name(directory.name_of(**uuid)))];
        let scopes = [Scope::Fleet, Scope::Host((*host).clone()), Scope::Vm(**uuid)];
        scopes.iter().any(|scope| named.iter().any(|vm| aims.contains(&(scope, vm))))
    };
    let reached: Vec<_> = directory.hosts.iter().filter(is_reached).map(|(_, host)| host).collect();
    model::Reach { vms: reached.len(), hosts: BTreeSet::from_iter(reached).len() }
}
