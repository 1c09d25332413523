//! Joining a fleet, and leaving it.

use std::collections::HashMap;

use anyhow::{Result, bail};
use xfilter_config::{self as config, is_host_name, paths};
use xfilter_model::Refusal;
use xfilter_rules::{Entry, VmId};

use super::{Fleet, random_rule_id};
use crate::keys::{Folder, SETTINGS, Setting, SharedRule, TOKENS, encode, scope_of};
use crate::replica::Edit;
use crate::{LocalVm, RuleStore, random_hex, settings};

impl Fleet {
    /// The name is in the keys of the host's rules.
    pub fn check_name(&self, settings: &config::Fleet) -> Result<()> {
        match (self.host(), &settings.host_name) {
            (Some(own), Some(wanted)) if own != wanted.0 => bail!(
                "this host is {own} in its fleet; to rename it, run xfilter fleet leave, and join again"
            ),
            _ => Ok(()),
        }
    }
}

/// Agents that share a machine have folders of their own, and need names of their own.
fn default_name(secret: &str) -> String {
    let name = nix::unistd::gethostname().ok().and_then(|name| name.into_string().ok());
    match name.filter(|name| is_host_name(name)) {
        Some(name) if paths::state_dir().as_os_str() == paths::DEFAULT_STATE_DIR => name,
        name => format!("{}-{}", name.as_deref().unwrap_or("host"), &secret[..6]),
    }
}

impl Fleet {
    /// Joins, if the configuration names an etcd. That takes no answer from it.
    pub fn follow_configuration(&self) -> Result<()> {
        let (rules, config) = (&self.here.rules.in_force, self.config.get());
        let (turn, mut new_ids) = (self.turn(), HashMap::new());
        if self.host().is_none() && !config.fleet.etcd.0.is_empty() {
            let secret = random_hex::<16>();
            let given = config.fleet.host_name.clone();
            let host = given.map_or_else(|| default_name(&secret), |name| name.0);
            // Every host has had a rule 1.
            let put = |(entry, id): (Entry, _)| {
                new_ids.insert(entry.id, id);
                let scope = scope_of(&entry.rule, &host, false);
                SharedRule {
                    scope,
                    entry: Entry { id, ..entry },
                    by: format!("{host}, on joining"),
                }
                .put()
            };
            let entries = rules.share(random_rule_id(), self.wake.clone());
            let edits: Vec<_> = entries.into_iter().zip(random_rule_id()..).map(put).collect();
            self.here.replica.join(&host, &secret, &edits).inspect_err(|_| rules.stop_sharing())?;
            *self.host.lock() = Some(host);
        } else if self.host().is_some() && !rules.is_shared() {
            rules.share(random_rule_id(), self.wake.clone());
        }
        let mut adopted = Ok(Ok(()));
        self.here.history.renumber_rules(&new_ids, &mut || {
            adopted = self.adopt(&turn).map(|(_, stored)| stored)
        });
        let stored = adopted?;
        drop(turn);
        self.reconfigured.notify_one();
        let _ = self.wake.try_send(());
        let shared =
            self.here.vms.describe().iter().try_for_each(|vm| self.share_mode(vm, "the agent"));
        self.keeping.note(stored.and(shared));
        Ok(())
    }

    /// The rules in force stay, as this host's own, and so do its VMs' settings and tokens.
    /// Returns what it was called, and how many changes the fleet will now never get.
    pub fn leave(&self) -> Result<(String, u64)> {
        let turn = self.turn();
        let host = self.require_host()?;
        if !self.config.get().fleet.etcd.0.is_empty() {
            let refusal = "the agent would join again; first run it without --etcd and fleet.etcd";
            bail!(Refusal::Conflict(refusal.into()));
        }
        self.here.rules.in_force.save()?;
        let mut kept = Vec::new();
        for (scope, leaf) in self.scopes().iter().flat_map(|it| [(it, SETTINGS), (it, TOKENS)]) {
            let found = self.here.replica.find(&scope.key(&format!("{leaf}*")))?;
            kept.extend(found.into_iter().map(|(key, value)| Edit::put(key, value)));
        }
        let unsent = self.unsent()?;
        self.here.replica.leave(&kept)?;
        *self.host.lock() = None;
        self.here.rules.in_force.stop_sharing();
        for health in [&self.damage, &self.refusals] {
            health.note(Ok(()));
        }
        drop(turn);
        self.reconfigured.notify_one();
        self.catch_up().and(self.here.replica.0.erase_traces())?;
        Ok((host, unsent))
    }

    /// For `vm protect`, whose `--mode` becomes one of the VM's settings, so that it follows the VM.
    pub fn note_protected(&self, vm: &VmId, by: &str) {
        let Some(vm) = self.here.vms.describe().into_iter().find(|it| it.id == *vm) else { return };
        let shared =
            if vm.own_mode.is_some() { self.share_mode(&vm, by) } else { self.forget_mode(&vm.id) };
        self.keeping.note(shared.and(self.stake_claim(&vm, true)));
    }

    fn share_mode(&self, vm: &LocalVm, by: &str) -> Result<()> {
        let (Some(_), Some(uuid), Some(mode)) = (self.host(), vm.id.uuid, vm.own_mode) else {
            return Ok(());
        };
        let setting = Setting { value: mode.to_string(), by_protect: true, by: self.sign(by) };
        let _turn = self.turn();
        self.edit(&[Edit::put(settings::key(uuid, "mode"), encode(&setting))])?;
        self.here.give_settings()?;
        self.here.vms.drop_own_mode(&vm.id)
    }

    /// A VM that is on its way from another host keeps its mode.
    fn forget_mode(&self, vm: &VmId) -> Result<()> {
        let _turn = self.turn();
        let Some(uuid) = vm.uuid.filter(|uuid| !self.is_elsewhere(*uuid)) else { return Ok(()) };
        let key = settings::key(uuid, "mode");
        if self.here.replica.decoded(&key)?.is_some_and(|setting: Setting| setting.by_protect) {
            self.edit(&[Edit::delete(key)])?;
            self.here.give_settings()?;
        }
        Ok(())
    }
}
