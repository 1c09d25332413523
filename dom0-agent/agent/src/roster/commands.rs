//! `vm protect` and `vm unprotect`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use xfilter_model::{DomainReport, Event, Mode, ProtectedVm, Protection, Refusal};
use xfilter_rules::{VmId, VmRef};
use xfilter_toolstack::{BareQemu, Protected, Toolstack, report};

use super::{Roster, Turn, announce};
use crate::worker::{Handle, Worker};
use crate::{Status, Vm};

const RECOGNITION_PATIENCE: Duration = Duration::from_secs(45);

impl Roster {
    /// Without `qemu`, the name is that of a domain, or of a VM that is protected already.
    pub fn protect(
        &self,
        name: &str,
        qemu: Option<BareQemu>,
        mode: Option<Mode>,
        by: &str,
    ) -> Result<Status> {
        let protection = Protection { mode, ..Protection::default() };
        let handle = match (qemu, self.vms.find(name).ok().filter(|it| !it.vm.is_domain())) {
            (Some(qemu), _) => self.protect_qemu(name, &qemu, protection)?,
            (None, Some(known)) => self.amend(&known, protection).map(|()| known)?,
            (None, None) => self.protect_domain(name, protection)?,
        };
        self.stores.fleet.note_protected(&handle.vm.id, by);
        handle.sync()?;
        handle.call(|worker| Ok(worker.look_for_kernel()))?.recv_timeout(RECOGNITION_PATIENCE).ok();
        handle.call(Worker::status)
    }

    fn protect_qemu(
        &self,
        name: &str,
        qemu: &BareQemu,
        protection: Protection,
    ) -> Result<Arc<Handle>> {
        if !matches!(VmRef::parse(name), Some(VmRef::Name(_))) {
            bail!(Refusal::Invalid(format!(
                "{name:?} cannot name a VM: use {}, but not a number or a UUID",
                VmRef::NAME_SYNTAX
            )));
        }
        let (uuid, ifindex) = qemu.identify(name)?;
        let id = VmId { name: name.into(), uuid };
        let stored = ProtectedVm { id, machine: qemu.machine(), protection };
        let turn = self.turn();
        let clashes = |other: &Vm| {
            other.id.name == stored.id.name
                || other.toolstack.fixed_tap() == Some(&qemu.tap)
                || other.pins.ports().contains(&ifindex)
                || (uuid.is_some() && other.id.uuid == uuid)
        };
        match self.vms.handle_where(clashes) {
            Some(same) if same.vm.id == stored.id && same.vm.machine == stored.machine => {
                drop(turn);
                self.amend(&same, stored.protection).map(|()| same)
            }
            Some(other) => bail!(already_protected(&other.vm)),
            None => self.start(turn, stored, None, Some(ifindex)),
        }
    }

    fn protect_domain(&self, name: &str, protection: Protection) -> Result<Arc<Handle>> {
        let asked = Instant::now();
        let Some((toolstack, domain)) = self.toolstacks.find(name)? else {
            let is_stopped = |it: &Arc<Handle>| it.vm.toolstack.knows_only_running_domains();
            let Some(stopped) = self.vms.find(name).ok().filter(is_stopped) else {
                let local: Vec<_> = self.toolstacks.local().iter().map(|it| it.name()).collect();
                bail!(Refusal::NotFound(format!(
                    "{} has no domain {name:?}; for a bare QEMU, give --qmp and --tap",
                    local.join(" or ")
                )));
            };
            let protection = Protection { domain: stopped.vm.protection().domain, ..protection };
            return self.amend(&stopped, protection).map(|()| stopped);
        };
        let machine = toolstack.machine();
        self.follow(&machine, domain.uuid, Some(&domain), asked)?;
        let turn = self.turn();
        let handle = match self.vms.with_uuid(domain.uuid) {
            Some(other) if other.vm.machine != machine => {
                bail!(already_protected(&other.vm))
            }
            Some(same) => {
                drop(turn);
                self.amend(&same, protection.of(&domain))?;
                same
            }
            None => {
                let report = report(Some(&domain), asked);
                self.start(
                    turn,
                    self.stored_domain(&machine, &domain, protection),
                    Some(report),
                    None,
                )?
            }
        };
        self.turn().remove(&domain.uuid);
        Ok(handle)
    }

    /// If no port can be filtered, or the VM cannot be stored, nothing changes.
    fn start(
        &self,
        turn: Turn<'_>,
        stored: ProtectedVm,
        report: Option<DomainReport>,
        tap: Option<u32>,
    ) -> Result<Arc<Handle>> {
        let handle = self.enlist(&turn, stored.clone(), report, Duration::ZERO)?;
        drop(turn);
        self.stores.fleet.exchange();
        let attached = handle.call(move |worker| worker.attach(tap));
        if let Err(error) = attached.and_then(|()| self.vms.store(&handle.vm)) {
            let turn = self.turn();
            let listed = self.vms.handle_where(|vm| std::ptr::eq(vm, &*handle.vm));
            let dismissed = listed.map_or(Ok(()), |it| self.dismiss(&turn, &it, Worker::detach));
            return dismissed.and(Err(error)).context(stored.id.name);
        }
        announce(&handle.vm);
        Ok(handle)
    }

    fn amend(&self, handle: &Handle, protection: Protection) -> Result<()> {
        let is_news = protection != handle.vm.protection();
        self.vms.store_as(&handle.vm, Some(protection))?;
        if is_news {
            announce(&handle.vm);
        }
        handle.sync()
    }

    pub fn unprotect(&self, name: &str) -> Result<Status> {
        let mut turn = self.turn();
        let handle = self.vms.find(name)?;
        let last = handle.call(Worker::status)?;
        let Vm { id, toolstack, .. } = &*handle.vm;
        let domain = handle.vm.protection().domain.unwrap_or_default();
        let excluded = id.uuid.filter(|uuid| toolstack.chooses(&self.config.get(), &domain, *uuid));
        self.vms.unstore_and_remove(&id.name, excluded)?;
        turn.extend(excluded);
        self.dismiss(&turn, &handle, Worker::detach)?;
        handle.vm.emit(Event::VmUnprotected { by_command: true });
        Ok(last)
    }
}

fn already_protected(other: &Vm) -> Refusal {
    Refusal::Conflict(format!(
        "{} is already protected, with the same name, tap or UUID; unprotect it first",
        other.id.name
    ))
}
