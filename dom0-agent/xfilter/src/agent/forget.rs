//! `xfilter vm forget`

use std::convert::Infallible;

use anyhow::{Context, Result, bail};
use xfilter_rules::{Change, Entry, Rulebook, VmId, VmRef};

use super::brakes::pause_key;
use super::{Host, Refusal};
use crate::api::model;

impl Host {
    /// A VM that is protected stays so, and keeps its rules in force: an attacker must not go free.
    pub fn forget(&self, name: &str) -> Result<model::Forgotten> {
        let shared = &self.shared;
        self.collect_flows();
        self.read_history(|_| Ok(()))?;
        let (aliases, still_protected) = self.on_record(name)?;
        let its_rules = |book: &Rulebook| {
            let is_its = |entry: &&Entry| {
                entry.rule.vm.as_ref().is_some_and(|named| aliases.iter().any(|vm| vm.is(named)))
            };
            let removed = book.entries().filter(is_its).cloned().collect();
            Ok::<_, Infallible>(Change { added: Vec::new(), removed })
        };
        // The history goes last, because it is how a second try would find the VM.
        let erase = || {
            let mut rules = shared.observed.commit(its_rules)?.removed.len();
            if !still_protected {
                rules += aliases[0].uuid.map_or(Ok(0), |uuid| self.erase_from_fleet(uuid))?;
                let erased = match shared.rules.is_shared() {
                    true => shared.rules.impose(its_rules)?,
                    false => shared.rules.commit(its_rules)?,
                };
                rules += erased.removed.len();
                self.exchange_with_ledger();
                let keys: Vec<_> = aliases.iter().map(|vm| pause_key(Some(vm))).collect();
                shared.brakes.change_pauses(|pauses| pauses.retain(|key, _| !keys.contains(key)));
                self.store_pauses()?;
            }
            self.sync_all()?;
            shared.rules.save().and(shared.observed.save())?;
            shared.store.db.scrub()?;
            let mut incidents = 0;
            for vm in &aliases {
                shared.events.retain(|event| !event.is_of(vm));
                shared.events.alerts.forget(vm)?;
                self.forget_baselines(vm)?;
                shared.journal.with_files(|files| files.forget(vm))?;
            }
            for vm in &aliases {
                incidents += shared.history.delete(|store| store.forget(vm))?;
            }
            self.erase_records()?;
            anyhow::Ok((incidents, rules))
        };
        let vm = aliases[0].name.clone();
        let (incidents, rules) =
            erase().with_context(|| format!("{vm} is not forgotten yet; try again"))?;
        Ok(model::Forgotten { vm, incidents, rules, still_protected })
    }

    /// The one VM that `name` stands for, under each name that it had, and whether it is protected.
    fn on_record(&self, name: &str) -> Result<(Vec<VmId>, bool)> {
        let unknown = || Refusal::NotFound(format!("nothing is on record about {name:?}"));
        let wanted = VmRef::parse(name).filter(|vm| !matches!(vm, VmRef::Number(_)));
        let wanted = wanted.ok_or_else(unknown)?;
        let protected = self.named(&wanted).map(|handle| handle.vm.id.clone());
        let mut known = self.shared.history.with_store(|store| store.vms())?;
        known.extend(self.shared.journal.with_files(|files| Ok(files.vms()))?);
        let has_rules = [&self.shared.rules, &self.shared.observed].iter().any(|rules| {
            rules.read(|book| book.entries().any(|entry| entry.rule.vm.as_ref() == Some(&wanted)))
        });
        let in_ledger = self.directory()?.require(self, name).ok().filter(|vm| {
            protected.is_none()
                && vm.uuid.is_some_and(|uuid| self.is_in_ledger(uuid).unwrap_or(false))
        });
        known.extend(in_ledger);
        let mut uuids: Vec<_> =
            known.iter().filter(|vm| vm.is(&wanted)).filter_map(|vm| vm.uuid).collect();
        uuids.extend(protected.as_ref().and_then(|vm| vm.uuid));
        uuids.sort();
        uuids.dedup();
        let uuid = match (&protected, &wanted, &uuids[..]) {
            (Some(vm), _, all) if all == vm.uuid.as_slice() => vm.uuid,
            (_, VmRef::Uuid(uuid), _) => Some(*uuid),
            (None, _, [] | [_]) => uuids.first().copied(),
            _ => bail!(Refusal::Conflict(format!(
                "several VMs have been called {name}; give one of their UUIDs: {uuids:?}"
            ))),
        };
        let name = protected.as_ref().map_or_else(|| wanted.to_string(), |vm| vm.name.clone());
        known.retain(|vm| vm.uuid.map_or(vm.name == name, |its| Some(its) == uuid));
        if protected.is_none() && known.is_empty() && !has_rules {
            bail!(unknown());
        }
        // A name that another protected VM bears now is that one's, in rules and events.
        let others: Vec<_> =
            self.ids().into_iter().filter(|vm| Some(vm) != protected.as_ref()).collect();
        known.retain(|vm| others.iter().all(|other| other.name != vm.name));
        let is_protected = protected.is_some()
            || uuid.is_some_and(|uuid| self.shared.fleet.is_elsewhere(uuid))
            || others.iter().any(|vm| uuid.is_some() && vm.uuid == uuid);
        known.insert(0, VmId { name, uuid });
        Ok((known, is_protected))
    }
}
