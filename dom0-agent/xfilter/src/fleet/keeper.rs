//! Puts into force what the ledger says about this host and its VMs, and hands it the host's own news.

use std::collections::{BTreeSet, HashMap};
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::MutexGuard;
use serde_json::Value;
use xfilter_rules::{Change, Entry};

use super::keys::{PAUSE, ROLL_CALL, RULES, SETTINGS, STATE, Scope, SharedRule};
use super::ledger::Edit;
use super::records::Sharing;
use crate::agent::Host;
use crate::clock;

const REVIEW_EVERY: Duration = Duration::from_secs(1);
/// More changes than this make one event.
const MAX_ANNOUNCED: usize = 20;

impl SharedRule {
    pub(super) fn put(&self) -> Edit {
        Edit::put(self.key(), self.value())
    }
}

impl Host {
    /// Those whose keys apply here. Should ids clash, the later scope's rule holds.
    pub(super) fn scopes(&self) -> BTreeSet<Scope> {
        let vms = self.ids().into_iter().filter_map(|vm| vm.uuid).map(Scope::Vm);
        vms.chain(self.shared.fleet.host().map(Scope::Host)).chain([Scope::Fleet]).collect()
    }

    pub fn keep_fleet(&self, rings: &Receiver<()>) {
        let (fleet, mut sharing) = (&self.shared.fleet, Sharing::default());
        let mut next_review = Instant::now();
        loop {
            let is_rung = match fleet.host() {
                Some(_) => rings.recv_timeout(REVIEW_EVERY).is_ok(),
                None => rings.recv().is_ok(),
            };
            let is_due = Instant::now() >= next_review;
            let kept =
                if is_rung || fleet.keeping.problem().is_some() { self.catch_up() } else { Ok(()) };
            if is_due {
                next_review = Instant::now() + REVIEW_EVERY / 2;
            }
            let mut review = || {
                self.review_claims().and(self.share_hits()).and(self.share_records(&mut sharing))
            };
            fleet.keeping.note(kept.and(if is_due { review() } else { Ok(()) }));
        }
    }

    /// For the link, once the ledger has etcd's changes up to `revision`.
    pub(super) fn hear(&self, changed: Vec<String>, revision: i64) {
        let (fleet, own) = (&self.shared.fleet, self.scopes());
        let (mut is_ours, mut is_called) = (false, false);
        for (scope, leaf) in changed.iter().filter_map(|key| Scope::of(STATE, key)) {
            is_called |= leaf == ROLL_CALL;
            is_ours |= own.contains(&scope)
                && [RULES, SETTINGS, PAUSE].iter().any(|it| leaf.starts_with(it));
        }
        drop(changed);
        if is_ours && let Err(error) = self.catch_up() {
            fleet.keeping.note(Err(error));
        }
        fleet.applied.send_replace(revision);
        if is_called {
            fleet.called.notify_one();
        }
    }

    /// Brings the VMs into line with the ledger, and tells of other hosts' changes.
    pub fn catch_up(&self) -> Result<()> {
        let (change, stored) = self.adopt(&self.shared.fleet.turn())?;
        self.sync_all().context("the fleet's changes are not yet in force")?;
        let (vms, now) = (self.ids(), clock::now());
        let is_here = |entry: &Entry| vms.iter().any(|vm| entry.rule.applies_to(vm));
        let (expired, deleted): (Vec<_>, Vec<_>) =
            change.removed.into_iter().filter(is_here).partition(|entry| entry.has_expired(now));
        self.note_ended(&expired, "expired");
        self.note_ended(&deleted, "deleted");
        let kinds =
            [("rule-added", change.added), ("rule-deleted", deleted), ("rule-expired", expired)];
        for (kind, entries) in kinds {
            if entries.len() > MAX_ANNOUNCED {
                let message = format!("{} of the fleet's rules: {kind}", entries.len());
                self.shared.events.emit("rules-changed", None, message, Value::Null);
                continue;
            }
            for entry in entries {
                self.announce(kind, &crate::agent::shown(entry, &vms));
            }
        }
        stored
    }

    /// Without a word or a wait: for a VM that has just been taken up, and for an agent that ends.
    pub fn exchange_with_ledger(&self) {
        let fleet = &self.shared.fleet;
        if fleet.host().is_some() {
            fleet.keeping.note(self.adopt(&fleet.turn()).and_then(|(_, stored)| stored));
        }
    }

    /// Returns how the rules changed, and whether the agent's own changes could be stored. Taking the
    /// others' does not depend on that.
    pub(super) fn adopt(&self, turn: &MutexGuard<'_, ()>) -> Result<(Change, Result<()>)> {
        let (fleet, rules, scopes) = (&self.shared.fleet, &self.shared.rules, self.scopes());
        for handle in self.handles() {
            handle.vm.set_settings(fleet.settings_of(&handle.vm.id)?);
        }
        self.adopt_pauses(&scopes)?;
        if fleet.host().is_none() {
            return Ok((Change::default(), Ok(())));
        }
        let stored = self.hand_in_rules(turn);
        let (mut wanted, mut damage) = (HashMap::new(), Ok(()));
        for scope in &scopes {
            for (key, value) in fleet.ledger.find(&scope.key(&format!("{RULES}*")))? {
                match SharedRule::read(&key, &value) {
                    Ok(SharedRule { entry, .. }) => drop(wanted.insert(entry.id, entry)),
                    Err(cause) => {
                        let what = format!("the fleet's key {key} is skipped: {cause}");
                        damage = Err(anyhow::anyhow!(crate::agent::plain(&what)));
                    }
                }
            }
        }
        fleet.damage.note(damage);
        Ok((rules.adopt(wanted, clock::now()), stored))
    }

    pub(super) fn hand_in_rules(&self, _: &MutexGuard<'_, ()>) -> Result<()> {
        let fleet = &self.shared.fleet;
        let Some(host) = fleet.host() else { return Ok(()) };
        self.shared.rules.hand_in(|own| fleet.edit(&edits(own, &host)))
    }

    /// Only this host sees a rule's hits. The others learn of them before the rule would look idle.
    fn share_hits(&self) -> Result<()> {
        let (fleet, now) = (&self.shared.fleet, clock::now());
        let Some(host) = fleet.host() else { return Ok(()) };
        let idle_secs =
            |entry: &Entry| entry.last_hit.and(entry.rule.generated.as_ref()?.idle_secs);
        let hit: Vec<_> = self.shared.rules.read(|book| {
            book.entries().filter_map(|entry| Some((idle_secs(entry)?, entry.clone()))).collect()
        });
        let (_turn, mut edits) = (fleet.turn(), Vec::new());
        for (idle_secs, entry) in hit {
            let key = Scope::of_rule(&entry.rule, &host, false).rule_key(entry.id);
            let known =
                fleet.ledger.get(&key)?.and_then(|value| SharedRule::read(&key, &value).ok());
            let is_stale = |SharedRule { entry: known, .. }: &SharedRule| {
                let age = now.duration_since(known.last_hit.unwrap_or(known.created));
                known.last_hit < entry.last_hit && age.as_secs() >= i64::from(idle_secs / 4)
            };
            if let Some(known) = known.filter(is_stale)
                && !fleet.ledger.is_unsent(&key)?
            {
                edits.push(Edit { is_update: true, ..SharedRule { entry, ..known }.put() });
            }
        }
        fleet.edit(&edits)
    }
}

/// A merged rule is put before those that it replaces are deleted.
fn edits(own: &[Change], host: &str) -> Vec<Edit> {
    let shared = |entry: &Entry| SharedRule {
        scope: Scope::of_rule(&entry.rule, host, false),
        entry: entry.clone(),
        by: format!("the agent on {host}"),
    };
    let of = |Change { added, removed }: &Change| {
        let deletes = removed.iter().map(|entry| Edit::delete(shared(entry).key()));
        added.iter().map(|entry| shared(entry).put()).chain(deletes).collect::<Vec<_>>()
    };
    own.iter().flat_map(of).collect()
}
