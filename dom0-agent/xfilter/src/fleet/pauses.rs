//! Pauses of the whole fleet, and pauses that follow a VM from host to host.

use std::collections::BTreeSet;

use anyhow::Result;
use jiff::Timestamp;

use super::keys::{PAUSE, Pause, Scope, encode};
use super::ledger::Edit;
use crate::agent::{Host, Pauses, SHARED_PAUSE, shared_pause_key};
use crate::clock;

impl Host {
    /// Begins the pauses, or with no end, ends them. Returns a warning.
    pub fn share_pauses(
        &self,
        scopes: Vec<Scope>,
        until: Option<Timestamp>,
        by: &str,
    ) -> Result<Option<String>> {
        let fleet = &self.shared.fleet;
        fleet.require_host()?;
        let mut edits = Vec::new();
        for key in scopes.iter().map(|scope| scope.key(PAUSE)) {
            edits.push(match until {
                Some(end) => Edit::put(key, encode(&Pause { until: end, by: fleet.sign(by) })),
                None => Edit::delete(key),
            });
        }
        fleet.check_allowed(scopes)?;
        fleet.edit(&edits)?;
        self.catch_up()?;
        fleet.await_sent(&edits)
    }

    pub fn shared_pause(&self, scope: &Scope) -> Result<Option<Timestamp>> {
        let pause: Option<Pause> = self.shared.fleet.get(&scope.key(PAUSE))?;
        Ok(pause.map(|pause| pause.until).filter(|until| *until > clock::now()))
    }

    pub(super) fn adopt_pauses(&self, scopes: &BTreeSet<Scope>) -> Result<()> {
        let mut wanted = Pauses::new();
        for scope in scopes {
            let key = match scope {
                Scope::Vm(uuid) => shared_pause_key(Some(*uuid)),
                Scope::Fleet => shared_pause_key(None),
                Scope::Host(_) => continue,
            };
            wanted.extend(self.shared_pause(scope)?.map(|until| (key, until)));
        }
        self.end_pauses(|key, _| key.starts_with(SHARED_PAUSE) && !wanted.contains_key(key));
        for (key, until) in wanted {
            if self.shared.brakes.change_pauses(|all| all.insert(key.clone(), until)) != Some(until)
            {
                self.announce_pause(&key, until);
            }
        }
        Ok(())
    }
}
