//! Pauses of the whole fleet, and pauses that follow a VM from host to host.

use std::collections::BTreeSet;

use anyhow::Result;
use jiff::Timestamp;
use xfilter_model::Scope;
use xfilter_rules::VmId;
use xfilter_state::clock;

use super::Fleet;
use crate::keys::{Folder, PAUSE, Pause, encode};
use crate::{Edit, Paused, RuleStore};

const ALL_PAUSED: &str = "the whole fleet is paused; see xfilter resume --fleet";

impl Fleet {
    /// Pauses every host, or with no end, ends that.
    pub fn pause_all(&self, until: Option<Timestamp>, by: &str) -> Result<Paused> {
        let warnings = self.share_pauses(vec![Scope::Fleet], until, by)?.into_iter().collect();
        Ok(Paused { vm: None, until: self.shared_pause(&Scope::Fleet)?, warnings })
    }

    /// If etcd refuses, a VM that is here is paused all the same.
    pub(super) fn pause_vm(&self, vm: Option<VmId>, until: Timestamp, by: &str) -> Result<Paused> {
        let Some((id, uuid)) = vm.as_ref().and_then(|vm| Some((vm, vm.uuid?))) else {
            return self.here.pause(vm, until);
        };
        match self.share_pauses(vec![Scope::Vm(uuid)], Some(until), by) {
            Err(error) if self.here.vms.ids().contains(id) => {
                let mut paused = self.here.pause(vm, until)?;
                paused.warnings.insert(0, format!("this holds on this host alone: {error:#}"));
                Ok(paused)
            }
            warning => self.paused(vm, warning?.into_iter().collect()),
        }
    }

    pub(super) fn resume_vm(&self, vm: Option<VmId>, by: &str) -> Result<Paused> {
        let is_paused = |scope: &Scope| self.shared_pause(scope).is_ok_and(|until| until.is_some());
        let vms = vm.clone().map_or_else(|| self.here.vms.ids(), |vm| vec![vm]);
        let shared: Vec<_> =
            vms.iter().filter_map(|vm| vm.uuid).map(Scope::Vm).filter(is_paused).collect();
        let mut warnings = self.here.resume(vm.clone())?.warnings;
        if !shared.is_empty() {
            warnings.extend(self.share_pauses(shared, None, by)?);
        }
        warnings.extend(is_paused(&Scope::Fleet).then(|| ALL_PAUSED.into()));
        self.paused(vm, warnings)
    }

    fn paused(&self, vm: Option<VmId>, warnings: Vec<String>) -> Result<Paused> {
        let elsewhere = vm.as_ref().filter(|vm| !self.here.vms.ids().contains(vm));
        let until = match elsewhere.and_then(|vm| vm.uuid) {
            Some(uuid) => {
                self.shared_pause(&Scope::Vm(uuid))?.max(self.shared_pause(&Scope::Fleet)?)
            }
            None => self.here.pauses.until(vm.as_ref()),
        };
        Ok(Paused { vm: vm.map(|vm| vm.name), until, warnings })
    }

    /// Begins the pauses, or with no end, ends them. Returns a warning.
    fn share_pauses(
        &self,
        scopes: Vec<Scope>,
        until: Option<Timestamp>,
        by: &str,
    ) -> Result<Option<String>> {
        self.require_host()?;
        let edit = |scope: &Scope| match until {
            Some(until) => Edit::put(scope.key(PAUSE), encode(&Pause { until, by: self.sign(by) })),
            None => Edit::delete(scope.key(PAUSE)),
        };
        let edits: Vec<_> = scopes.iter().map(edit).collect();
        self.check_allowed(scopes)?;
        self.edit(&edits)?;
        self.catch_up()?;
        self.await_sent(&edits)
    }

    pub(super) fn shared_pause(&self, scope: &Scope) -> Result<Option<Timestamp>> {
        let pause: Option<Pause> = self.here.replica.decoded(&scope.key(PAUSE))?;
        Ok(pause.map(|pause| pause.until).filter(|until| *until > clock::now()))
    }

    pub(super) fn adopt_pauses(&self, scopes: &BTreeSet<Scope>) -> Result<()> {
        let mut wanted = Vec::new();
        for scope in scopes {
            let vm = match scope {
                Scope::Vm(uuid) => Some(*uuid),
                Scope::Fleet => None,
                Scope::Host(_) => continue,
            };
            wanted.extend(self.shared_pause(scope)?.map(|until| (vm, until)));
        }
        self.here.adopt_pauses(wanted);
        Ok(())
    }
}
