//! Joining a fleet, and leaving it.

use std::collections::HashMap;

use anyhow::{Result, bail};
use xfilter_rules::Entry;

use super::keys::{SETTINGS, Scope, SharedRule, TOKENS, is_host_name};
use super::ledger::Edit;
use super::{Fleet, random_hex, random_rule_id};
use crate::agent::{Host, Refusal};
use crate::api::model;
use crate::{config, paths};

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

impl Host {
    /// Joins, if the configuration names an etcd. That takes no answer from it.
    pub fn follow_fleet_settings(&self) -> Result<()> {
        let (fleet, rules, config) = (&self.shared.fleet, &self.shared.rules, self.shared.config());
        let (turn, mut new_ids) = (fleet.turn(), HashMap::new());
        if fleet.host().is_none() && !config.fleet.etcd.0.is_empty() {
            let secret = random_hex::<16>();
            let given = config.fleet.host_name.clone();
            let host = given.map_or_else(|| default_name(&secret), |name| name.0);
            // Every host has had a rule 1.
            let put = |(entry, id): (Entry, _)| {
                new_ids.insert(entry.id, id);
                let scope = Scope::of_rule(&entry.rule, &host, false);
                SharedRule {
                    scope,
                    entry: Entry { id, ..entry },
                    by: format!("{host}, on joining"),
                }
                .put()
            };
            let entries = rules.share(random_rule_id(), fleet.bell.clone());
            let edits: Vec<_> = entries.into_iter().zip(random_rule_id()..).map(put).collect();
            fleet.ledger.join(&host, &secret, &edits).inspect_err(|_| rules.stop_sharing())?;
            *fleet.host.lock() = Some(host);
        } else if fleet.host().is_some() && !rules.is_shared() {
            rules.share(random_rule_id(), fleet.bell.clone());
        }
        let (_, stored) = self.shared.history.renumber_rules(&new_ids, || self.adopt(&turn))?;
        drop(turn);
        fleet.reconfigured.notify_one();
        let _ = fleet.bell.try_send(());
        let shared = self.handles().iter().try_for_each(|it| self.share_mode(&it.vm, "the agent"));
        fleet.keeping.note(stored.and(shared));
        Ok(())
    }

    /// The rules in force stay, as this host's own, and so do its VMs' settings and tokens.
    pub fn leave_fleet(&self) -> Result<model::Left> {
        let (fleet, turn) = (&self.shared.fleet, self.shared.fleet.turn());
        let host = fleet.require_host()?;
        if !self.shared.config().fleet.etcd.0.is_empty() {
            let refusal = "the agent would join again; first run it without --etcd and fleet.etcd";
            bail!(Refusal::Conflict(refusal.into()));
        }
        self.shared.rules.save()?;
        let mut kept = Vec::new();
        for (scope, leaf) in self.scopes().iter().flat_map(|it| [(it, SETTINGS), (it, TOKENS)]) {
            let found = fleet.ledger.find(&scope.key(&format!("{leaf}*")))?;
            kept.extend(found.into_iter().map(|(key, value)| Edit::put(key, value)));
        }
        let unsent = fleet.unsent()?;
        fleet.ledger.leave(&kept)?;
        *fleet.host.lock() = None;
        self.shared.rules.stop_sharing();
        for health in [&fleet.damage, &fleet.refusals] {
            health.note(Ok(()));
        }
        drop(turn);
        fleet.reconfigured.notify_one();
        self.catch_up().and(fleet.ledger.0.scrub())?;
        Ok(model::Left { host, unsent })
    }
}
