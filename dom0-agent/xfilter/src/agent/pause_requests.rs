//! Pausing and resuming, by the operator or by the clock. Both work on a full disk too.

use std::time::Duration;

use anyhow::{Result, bail};
use jiff::Timestamp;
use serde_json::{Value, json};
use xfilter_rules::VmId;

use super::brakes::{Pauses, SHARED_PAUSE, pause_key, shared_pause_key};
use super::{Host, Refusal};
use crate::api::model;
use crate::clock;
use crate::fleet::keys::Scope;

impl Host {
    /// The VM, if one is named, and where the fleet keeps such a pause, if it does.
    fn paused_scope(
        &self,
        vm: Option<String>,
        fleet: bool,
    ) -> Result<(Option<VmId>, Option<Scope>)> {
        let Some(name) = vm else { return Ok((None, fleet.then_some(Scope::Fleet))) };
        if fleet {
            bail!(Refusal::Invalid("give a VM or the fleet, and not both".into()));
        }
        let is_member = self.shared.fleet.host().is_some();
        let vm = match self.find(&name) {
            Err(_) if is_member => self.directory()?.require(self, &name)?,
            handle => handle?.vm.id.clone(),
        };
        let scope = vm.uuid.filter(|_| is_member).map(Scope::Vm);
        Ok((Some(vm), scope))
    }

    pub fn pause(&self, request: model::Pause, by: &str) -> Result<model::Paused> {
        let (vm, scope) = self.paused_scope(request.vm, request.fleet)?;
        let until = clock::now().checked_add(Duration::from_secs(request.for_secs));
        let until = until.map_err(|_| Refusal::Invalid("the pause is too long".into()))?;
        let mut warnings = Vec::new();
        if let Some(scope) = scope {
            let is_here = vm.as_ref().is_some_and(|vm| self.ids().contains(vm));
            match self.share_pauses(vec![scope.clone()], Some(until), by) {
                Err(error) if is_here => {
                    warnings.push(format!("this holds on this host alone: {error:#}"))
                }
                warning => return self.paused(vm, Some(scope), warning?.into_iter().collect()),
            }
        }
        self.shared.brakes.change_pauses(|pauses| pauses.insert(pause_key(vm.as_ref()), until));
        self.announce_pause(&pause_key(vm.as_ref()), until);
        warnings.extend(self.apply_pauses()?);
        self.paused(vm, None, warnings)
    }

    /// Without a VM, this ends the pauses of the host and of its VMs, and releases the brake.
    pub fn resume(&self, request: model::Resume, by: &str) -> Result<model::Paused> {
        let (vm, scope) = self.paused_scope(request.vm, request.fleet)?;
        let is_for_host = vm.is_none() && !request.fleet;
        let own =
            self.ids().into_iter().filter(|_| is_for_host).filter_map(|vm| vm.uuid).map(Scope::Vm);
        let is_paused = |scope: &Scope| self.shared_pause(scope).is_ok_and(|until| until.is_some());
        let shared: Vec<_> = own.filter(is_paused).chain(scope.clone()).collect();
        let mut warnings = Vec::new();
        if !request.fleet {
            self.end_pauses(|key, _| {
                !key.starts_with(SHARED_PAUSE) && (is_for_host || key == pause_key(vm.as_ref()))
            });
            if is_for_host {
                self.announce_release(
                    self.shared.brakes.dismiss(&self.shared.config().brake, clock::now()),
                );
            }
            warnings.extend(self.apply_pauses()?);
        }
        if request.fleet || shared.iter().any(is_paused) {
            warnings.extend(self.share_pauses(shared, None, by)?);
        }
        if is_paused(&Scope::Fleet) {
            warnings.push("the whole fleet is paused; see xfilter resume --fleet".into());
        }
        self.paused(vm, scope, warnings)
    }

    pub fn announce_pause(&self, key: &str, until: Timestamp) {
        let message = format!("nothing is blocked until {until:.0}");
        self.shared.events.emit(
            "paused",
            self.paused_vm(key).as_deref(),
            message,
            json!({"until": until}),
        );
    }

    fn paused_vm(&self, key: &str) -> Option<String> {
        let keys = |vm: Option<&VmId>| [pause_key(vm), shared_pause_key(vm.and_then(|vm| vm.uuid))];
        if keys(None).iter().any(|its| its == key) {
            return None;
        }
        let vm = self.ids().into_iter().find(|vm| keys(Some(vm)).iter().any(|its| its == key));
        Some(vm.map_or_else(|| key.trim_start_matches(SHARED_PAUSE).into(), |vm| vm.name))
    }

    pub(super) fn expire_pauses(&self) {
        let now = clock::now();
        // The store is left alone: a pause that is over does no harm there.
        if self.end_pauses(|_, until| until <= now) {
            self.sync_all_briefly();
        }
        self.announce_release(self.shared.brakes.release(now));
    }

    pub fn end_pauses(&self, ends: impl Fn(&str, Timestamp) -> bool) -> bool {
        let ended: Vec<_> = self.shared.brakes.change_pauses(|pauses| {
            let ended: Pauses;
            (ended, *pauses) =
                std::mem::take(pauses).into_iter().partition(|(key, until)| ends(key, *until));
            ended.into_keys().collect()
        });
        for key in &ended {
            let vm = self.paused_vm(key);
            self.shared.events.emit(
                "resumed",
                vm.as_deref(),
                "the pause is over".into(),
                Value::Null,
            );
        }
        !ended.is_empty()
    }

    fn announce_release(&self, is_released: bool) {
        if is_released {
            let message = "no outage is suspected any more";
            self.shared.events.emit("brake-released", None, message.into(), Value::Null);
        }
    }

    pub(super) fn store_pauses(&self) -> Result<()> {
        self.shared.store.set_pauses(|| self.shared.brakes.change_pauses(|pauses| pauses.clone()))
    }

    /// Returns a warning.
    fn apply_pauses(&self) -> Result<Option<String>> {
        let synced = self.sync_all().and(self.shared.jails.bans.follow_pause(&self.shared));
        let stored = self.store_pauses();
        synced?;
        Ok(stored
            .err()
            .map(|error| format!("this is in force, but a restart would undo it: {error:#}")))
    }

    fn paused(
        &self,
        vm: Option<VmId>,
        scope: Option<Scope>,
        warnings: Vec<String>,
    ) -> Result<model::Paused> {
        let shared = scope.as_ref().map(|scope| self.shared_pause(scope)).transpose()?.flatten();
        let is_here = vm.as_ref().map_or(scope.is_none(), |vm| self.ids().contains(vm));
        let until = match is_here {
            true => self.shared.brakes.paused_until(vm.as_ref()),
            false => shared.max(self.shared_pause(&Scope::Fleet)?),
        };
        Ok(model::Paused { vm: vm.map(|vm| vm.name), until, warnings })
    }
}
