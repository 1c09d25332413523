//! `xfilter vm forget`

use anyhow::{Context, Result, bail};
use xfilter_model::Refusal;
use xfilter_records::baselines;
use xfilter_rules::{Entry, VmId, VmRef};
use xfilter_rulestore::LocalVms;

use crate::Agent;
use crate::worker::Worker;

pub struct Forgotten {
    pub vm: String,
    pub incidents: usize,
    /// Observed ones, and those in force unless it is still protected.
    pub rules: usize,
    pub still_protected: bool,
}

impl Agent {
    /// A VM that is protected stays so, and keeps its rules in force: an attacker must not go free.
    pub fn forget(&self, name: &str) -> Result<Forgotten> {
        let (recorder, in_force) = (&self.recorder, &self.stores.in_force);
        recorder.collect_flows();
        recorder.read_history(|_| Ok(()))?;
        let (aliases, still_protected) = self.on_record(name)?;
        let is_its = |entry: &Entry| {
            entry.rule.vm.as_ref().is_some_and(|named| aliases.iter().any(|vm| vm.is(named)))
        };
        // The history goes last, because it is how a second try would find the VM.
        let erase = || {
            let mut rules = in_force.erase_observed(&is_its)?;
            if !still_protected {
                rules += self.stores.current().erase(aliases[0].uuid, &is_its)?;
                in_force.pauses.erase(&aliases)?;
            }
            self.vms.sync_all()?;
            in_force.rules.in_force.save().and(in_force.rules.observed.save())?;
            self.db.db.erase_traces()?;
            let mut incidents = 0;
            for vm in &aliases {
                recorder.events.forget(vm)?;
                if let Some(handle) =
                    self.vms.handle_where(|it| it.id.reference() == vm.reference())
                {
                    handle.call(Worker::forget_baselines)?;
                }
                baselines::forget(vm)?;
                recorder.journal.with_files(|files| files.forget(vm))?;
            }
            for vm in &aliases {
                incidents += recorder.history.delete(|db| db.forget(vm))?;
            }
            self.stores.fleet.erase_records()?;
            anyhow::Ok((incidents, rules))
        };
        let vm = aliases[0].name.clone();
        let (incidents, rules) =
            erase().with_context(|| format!("{vm} is not forgotten yet; try again"))?;
        Ok(Forgotten { vm, incidents, rules, still_protected })
    }

    /// The one VM that `name` stands for, under each name that it had, and whether it is protected.
    fn on_record(&self, name: &str) -> Result<(Vec<VmId>, bool)> {
        let unknown = || Refusal::NotFound(format!("nothing is on record about {name:?}"));
        let wanted = VmRef::parse(name).filter(|vm| !matches!(vm, VmRef::Number(_)));
        let wanted = wanted.ok_or_else(unknown)?;
        let protected = self.vms.named(&wanted).map(|handle| handle.vm.id.clone());
        let mut known = self.recorder.history.with_db(|db| db.vms())?;
        known.extend(self.recorder.journal.with_files(|files| Ok(files.vms()))?);
        let in_force = &self.stores.in_force;
        let has_rules = in_force.rules.any_names(&wanted);
        let has_keys = |vm: &VmId| {
            protected.is_none() && vm.uuid.is_some_and(|uuid| in_force.replica.knows(uuid))
        };
        known.extend(self.stores.current().directory()?.require(name).ok().filter(has_keys));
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
            self.vms.ids().into_iter().filter(|vm| Some(vm) != protected.as_ref()).collect();
        known.retain(|vm| others.iter().all(|other| other.name != vm.name));
        let is_protected = protected.is_some()
            || uuid.is_some_and(|uuid| self.stores.fleet.is_elsewhere(uuid))
            || others.iter().any(|vm| uuid.is_some() && vm.uuid == uuid);
        known.insert(0, VmId { name, uuid });
        Ok((known, is_protected))
    }
}
