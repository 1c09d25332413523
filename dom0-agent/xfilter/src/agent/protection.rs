//! `vm protect` and `vm unprotect`.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use parking_lot::MutexGuard;
use serde_json::{Value, json};
use xfilter_guest::Qemu;
use xfilter_guest::xen::Xen;
use xfilter_rules::{VmId, VmRef};

use super::host::Roster;
use super::{Host, Machine, Record, Refusal, Report, StoredVm, Vm, ifindex_of, no_such_tap};
use crate::api::model;
use crate::worker::{Handle, Worker};

const RECOGNITION_PATIENCE: Duration = Duration::from_secs(45);

impl Host {
    pub fn protect(
        &self,
        model::Protect { name, qmp, tap, mode }: model::Protect,
        by: &str,
    ) -> Result<model::Vm> {
        let record = Record { mode, ..Record::default() };
        let handle = match (qmp, tap) {
            (Some(qmp), Some(tap)) => self.protect_qemu(name, qmp, tap, record)?,
            (None, None) => match self.find(&name).ok().filter(|it| !it.vm.machine.is_domain()) {
                Some(qemu) => self.amend(&qemu, record).map(|()| qemu)?,
                None => self.protect_domain(&name, record)?,
            },
            _ => bail!(Refusal::Invalid(
                "give both qmp and tap, or neither for a libvirt or Xen domain".into()
            )),
        };
        let fleet = &self.shared.fleet;
        let shared = match mode {
            Some(_) => self.share_mode(&handle.vm, by),
            None => self.forget_mode(&handle.vm),
        };
        fleet.keeping.note(shared.and(fleet.stake_claim(&handle.vm, true)));
        handle.sync()?;
        handle.call(|worker| Ok(worker.look_for_kernel()))?.recv_timeout(RECOGNITION_PATIENCE).ok();
        handle.call(Worker::status)
    }

    fn protect_qemu(
        &self,
        name: String,
        qmp: PathBuf,
        tap: String,
        record: Record,
    ) -> Result<Arc<Handle>> {
        if !matches!(VmRef::parse(&name), Some(VmRef::Name(_))) {
            bail!(Refusal::Invalid(format!(
                "{name:?} cannot name a VM: use {}, but not a number or a UUID",
                VmRef::NAME_SYNTAX
            )));
        }
        if !qmp.is_absolute() {
            bail!(Refusal::Invalid(format!(
                "{name}: give the monitor's socket as an absolute path, not {qmp:?}"
            )));
        }
        let (uuid, taps) = Qemu::connect(&qmp)
            .and_then(|mut qemu| Ok((qemu.uuid()?, qemu.taps()?)))
            .with_context(|| name.clone())?;
        // Filtering any other interface would blame this guest for its traffic, or cut the host off.
        if !taps.contains(&tap) {
            bail!(Refusal::Invalid(format!(
                "{name}: {tap:?} is not a tap of that QEMU, which has {taps:?}"
            )));
        }
        let ifindex = ifindex_of(&tap).with_context(|| format!("{name}: {}", no_such_tap(&tap)))?;
        let stored = StoredVm {
            id: VmId { name, uuid },
            machine: Machine::Qemu { qmp, tap: tap.clone() },
            record,
        };
        let roster = self.roster();
        let clashes = |other: &Vm| {
            other.id.name == stored.id.name
                || matches!(&other.machine, Machine::Qemu { tap: its, .. } if *its == tap)
                || other.pins.ports().contains(&ifindex)
                || (uuid.is_some() && other.id.uuid == uuid)
        };
        match self.handle_where(clashes) {
            Some(same) if same.vm.id == stored.id && same.vm.machine == stored.machine => {
                drop(roster);
                self.amend(&same, stored.record).map(|()| same)
            }
            Some(other) => bail!(already_protected(&other.vm)),
            None => self.start(roster, stored, None, Some(ifindex)),
        }
    }

    fn protect_domain(&self, name: &str, record: Record) -> Result<Arc<Handle>> {
        let (uri, asked) = (&self.shared.config().libvirt.uri, Instant::now());
        let (machine, domain, toolstack) = if Xen::is_here() {
            let xen = Xen::connect()?;
            (Machine::Xen, xen.find(name, &xen.summaries()?)?, "Xen".into())
        } else {
            (
                Machine::Libvirt,
                self.shared.libvirt.connect(uri)?.find(name)?,
                format!("libvirt at {uri:?}"),
            )
        };
        let Some(domain) = domain else {
            // Xen knows no stopped domains.
            let Some(stopped) = self.find(name).ok().filter(|it| it.vm.machine == Machine::Xen)
            else {
                bail!(Refusal::NotFound(format!(
                    "{toolstack} has no domain {name:?}; for a bare QEMU, give --qmp and --tap"
                )));
            };
            let record = Record { domain: stopped.vm.record().domain, ..record };
            return self.amend(&stopped, record).map(|()| stopped);
        };
        self.follow(&machine, domain.uuid, Some(&domain), asked)?;
        let roster = self.roster();
        let handle = match self.handle_where(|vm| vm.id.uuid == Some(domain.uuid)) {
            Some(other) if other.vm.machine != machine => {
                bail!(already_protected(&other.vm))
            }
            Some(same) => {
                drop(roster);
                self.amend(&same, record.of(&domain))?;
                same
            }
            None => {
                let report = Report::new(Some(&domain), asked);
                self.start(
                    roster,
                    self.stored_domain(&machine, &domain, record),
                    Some(report),
                    None,
                )?
            }
        };
        self.roster().excluded.remove(&domain.uuid);
        Ok(handle)
    }

    /// If no port can be filtered, or the VM cannot be stored, nothing changes.
    fn start(
        &self,
        roster: MutexGuard<'_, Roster>,
        stored: StoredVm,
        report: Option<Report>,
        tap: Option<u32>,
    ) -> Result<Arc<Handle>> {
        let handle = self.enlist(&roster, stored.clone(), report)?;
        drop(roster);
        self.exchange_with_ledger();
        let attached = handle.call(move |worker| worker.attach(tap));
        if let Err(error) = attached.and_then(|()| self.store_vm(&handle.vm, |_| {})) {
            let roster = self.roster();
            let listed = self.handle_where(|vm| std::ptr::eq(vm, &*handle.vm));
            let dismissed = listed.map_or(Ok(()), |it| self.dismiss(&roster, &it));
            return dismissed.and(Err(error)).context(stored.id.name);
        }
        announce(&handle.vm);
        Ok(handle)
    }

    fn amend(&self, handle: &Handle, record: Record) -> Result<()> {
        let is_news = record != handle.vm.record();
        self.store_vm(&handle.vm, |own| own.clone_from(&record))?;
        if is_news {
            announce(&handle.vm);
        }
        handle.sync()
    }

    pub fn unprotect(&self, name: &str) -> Result<model::Vm> {
        let mut roster = self.roster();
        let handle = self.find(name)?;
        let last = handle.call(Worker::status)?;
        let Vm { id, machine, .. } = &*handle.vm;
        let domain = handle.vm.record().domain.unwrap_or_default();
        let excluded = id.uuid.filter(|uuid| self.chooses(machine, &domain, *uuid));
        self.strike_vm(&roster, &id.name, excluded)?;
        roster.excluded.extend(excluded);
        self.dismiss(&roster, &handle)?;
        handle.vm.emit("vm-unprotected", "no longer filtered".into(), Value::Null);
        Ok(last)
    }
}

fn already_protected(other: &Vm) -> Refusal {
    Refusal::Conflict(format!(
        "{} is already protected, with the same name, tap or UUID; unprotect it first",
        other.id.name
    ))
}

pub(super) fn announce(vm: &Vm) {
    let (mode, record) = (vm.policy().mode, vm.record());
    let how = if record.by_pattern { "by the configuration" } else { "by command" };
    vm.emit(
        "vm-protected",
        format!("{how}, in {mode} mode"),
        json!({"mode": mode, "openstack": record.openstack}),
    );
}
