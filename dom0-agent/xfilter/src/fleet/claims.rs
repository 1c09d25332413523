//! Which host runs each VM. That gives names to other hosts' VMs, and lets protection follow a domain.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use uuid::Uuid;

use super::Fleet;
use super::keys::{CLAIM, Claim, Scope, encode};
use super::ledger::Edit;
use crate::agent::{Host, Vm};

impl Fleet {
    fn claim(&self, uuid: Uuid) -> Option<Claim> {
        self.host().and_then(|_| self.get(&Scope::Vm(uuid).key(CLAIM)).ok()?)
    }

    pub fn is_protected_by_command(&self, uuid: Uuid) -> bool {
        self.claim(uuid).is_some_and(|claim| claim.by_command)
    }

    pub fn is_elsewhere(&self, uuid: Uuid) -> bool {
        self.claim(uuid).is_some_and(|claim| Some(claim.host) != self.host())
    }

    /// A VM is claimed when it starts to run here, and not for as long as it does: two hosts that
    /// both seem to run it would take turns for ever.
    pub fn stake_claim(&self, vm: &Vm, is_commanded: bool) -> Result<()> {
        let Some((host, uuid)) = self.host().zip(vm.id.uuid) else { return Ok(()) };
        let own = Claim { name: vm.id.name.clone(), host, by_command: !vm.record().by_pattern };
        let runs = vm.runs_here.load(Relaxed);
        let is_due = match self.claim(uuid) {
            None => runs || is_commanded,
            Some(claim) if claim.host == own.host => claim != own,
            Some(_) => runs && !vm.is_claimed.load(Relaxed),
        };
        if is_due {
            self.edit(&[Edit::put(Scope::Vm(uuid).key(CLAIM), encode(&own))])?;
        }
        vm.is_claimed.store(runs, Relaxed);
        Ok(())
    }

    /// For a VM that is no longer protected here. If another host has it by now, that claims it again.
    pub fn release_claim(&self, vm: &Vm) -> Result<()> {
        let _turn = self.turn();
        let is_own = |uuid: &Uuid| self.claim(*uuid).is_some() && !self.is_elsewhere(*uuid);
        let key = vm.id.uuid.filter(is_own).map(|uuid| Scope::Vm(uuid).key(CLAIM));
        self.edit(key.map(Edit::delete).as_slice())
    }
}

impl Host {
    pub(super) fn review_claims(&self) -> Result<()> {
        let (fleet, _turn) = (&self.shared.fleet, self.shared.fleet.turn());
        self.handles().iter().try_for_each(|handle| fleet.stake_claim(&handle.vm, false))
    }
}
