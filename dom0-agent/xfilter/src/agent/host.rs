//! The protected VMs of this host.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};
use serde_json::Value;
use xfilter_guest::{Guest, Qemu};
use xfilter_rules::{VmId, VmRef};

use super::{Shared, StoredVm, lock};
use crate::api::model;
use crate::paths;
use crate::worker::{Handle, Worker, ifindex_of};

/// A request that cannot be met as it stands.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
}

pub struct Host {
    pub shared: Arc<Shared>,
    vms: Mutex<BTreeMap<String, Arc<Handle>>>,
    /// Held while a VM is protected or unprotected.
    changing: Mutex<()>,
}

impl Host {
    /// Takes up the VMs in the store, and clears away the pins of any others.
    pub fn restore(shared: Arc<Shared>) -> Result<Self> {
        let stored = shared.store.vms()?;
        let in_use: Vec<_> = stored
            .iter()
            .filter_map(|vm| ifindex_of(&vm.tap))
            .map(|ifindex| shared.pins.port(ifindex))
            .collect();
        for port in shared.pins.ports().iter().filter(|port| !in_use.contains(port)) {
            port.remove()?;
        }
        let start = |vm: StoredVm| {
            Ok((vm.id.name.clone(), Arc::new(Handle::spawn(vm, Arc::clone(&shared))?)))
        };
        let vms = stored.into_iter().map(start).collect::<Result<_>>()?;
        Ok(Self { shared, vms: Mutex::new(vms), changing: Mutex::new(()) })
    }

    /// The programs stay on their ports, and go on enforcing what they can decide alone.
    pub fn shut_down(&self) {
        for handle in std::mem::take(&mut *lock(&self.vms)).into_values() {
            let _ = handle.stop(Worker::report_hits);
        }
        let results =
            [self.shared.rules.save(), self.shared.pins.unmount_if_empty().map_err(Into::into)];
        for error in results.into_iter().filter_map(Result::err) {
            self.shared.events.error(None, &error);
        }
    }

    pub(super) fn ids(&self) -> Vec<VmId> {
        lock(&self.vms).values().map(|handle| handle.vm.id.clone()).collect()
    }

    /// Runs `task` on every VM's thread, all at once.
    pub(super) fn on_all<T: Send + 'static>(
        &self,
        task: fn(&mut Worker) -> Result<T>,
    ) -> Result<Vec<T>> {
        let replies: Vec<_> = lock(&self.vms)
            .values()
            .map(|handle| (handle.vm.id.name.clone(), handle.ask(task)))
            .collect();
        // A VM that is unprotected meanwhile does not reply.
        replies
            .into_iter()
            .filter_map(|(name, reply)| Some(reply.recv().ok()?.context(name)))
            .collect()
    }

    fn find(&self, name: &str) -> Result<Arc<Handle>> {
        let vms = lock(&self.vms);
        let handle = VmRef::parse(name)
            .and_then(|wanted| vms.values().find(|handle| handle.vm.id.is(&wanted)));
        Ok(handle.cloned().ok_or_else(|| {
            Refusal::NotFound(format!("no protected VM is called {name:?}; see xfilter vm list"))
        })?)
    }

    pub fn vms(&self) -> Result<Vec<model::Vm>> {
        self.on_all(Worker::status)
    }

    pub fn vm(&self, name: &str) -> Result<model::Vm> {
        self.find(name)?.call(Worker::status)
    }

    pub fn processes(&self, name: &str) -> Result<Vec<model::Process>> {
        let mut processes = self.read_guest(name, Guest::processes)?;
        processes.sort_by_key(|process: &model::Process| process.pid);
        Ok(processes)
    }

    pub fn sockets(&self, name: &str) -> Result<Vec<model::Socket>> {
        self.read_guest(name, Guest::sockets)
    }

    pub fn verify_profiles(&self, name: &str) -> Result<Vec<model::Trial>> {
        let vm = &self.find(name)?.vm;
        let trials = Qemu::connect(&vm.qmp)
            .and_then(|mut qemu| xfilter_guest::verify(&mut qemu, &paths::profiles()));
        Ok(trials.with_context(|| vm.id.name.clone())?.into_iter().map(Into::into).collect())
    }

    /// A listing runs on the caller's thread, so that it delays no verdict.
    fn read_guest<T, U: From<T>>(
        &self,
        name: &str,
        read: fn(&mut Guest) -> Result<Vec<T>, xfilter_inspector::Error>,
    ) -> Result<Vec<U>> {
        let handle = self.find(name)?;
        let list = || {
            let mut guest = handle.call(|worker| Ok(worker.view()))?()?;
            anyhow::Ok(read(&mut guest)?.into_iter().map(U::from).collect())
        };
        list().with_context(|| handle.vm.id.name.clone())
    }

    pub fn protect(&self, model::Protect { name, qmp, tap }: model::Protect) -> Result<model::Vm> {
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
        let changing = lock(&self.changing);
        let (uuid, taps) = Qemu::connect(&qmp)
            .and_then(|mut qemu| Ok((qemu.uuid()?, qemu.taps()?)))
            .with_context(|| name.clone())?;
        // Filtering any other interface would blame this guest for its traffic, or cut the host off.
        if !taps.contains(&tap) {
            bail!(Refusal::Invalid(format!(
                "{name}: {tap:?} is not a tap of that QEMU, which has {taps:?}"
            )));
        }
        let vm = StoredVm { id: VmId { name: name.clone(), uuid }, qmp, tap };
        let clashes = |other: &&StoredVm| {
            other.id.name == name
                || other.tap == vm.tap
                || (uuid.is_some() && other.id.uuid == uuid)
        };
        let clash = lock(&self.vms).values().map(|handle| &handle.vm).find(clashes).cloned();
        match clash {
            Some(other) if other == vm => {}
            Some(StoredVm { id, tap, .. }) => bail!(Refusal::Conflict(format!(
                "{} is already protected, on {tap}, with the same name, tap or UUID; unprotect it first",
                id.name
            ))),
            None => self.start(vm).with_context(|| name.clone())?,
        }
        drop(changing);
        let handle = self.find(&name)?;
        handle.call(|worker| Ok(worker.look_for_kernel()))?.recv().ok();
        handle.call(Worker::status)
    }

    fn start(&self, vm: StoredVm) -> Result<()> {
        let handle = Arc::new(Handle::spawn(vm.clone(), Arc::clone(&self.shared))?);
        // Listed first, so that it misses no change of the rules.
        lock(&self.vms).insert(vm.id.name.clone(), Arc::clone(&handle));
        if let Err(error) = handle.call(Worker::attach).and_then(|()| self.shared.store.add_vm(&vm))
        {
            lock(&self.vms).remove(&vm.id.name);
            return handle.stop(Worker::detach).and(Err(error));
        }
        self.shared.events.emit(
            "vm-protected",
            Some(&vm.id.name),
            format!("filtering {}", vm.tap),
            Value::Null,
        );
        Ok(())
    }

    pub fn unprotect(&self, name: &str) -> Result<model::Vm> {
        let _changing = lock(&self.changing);
        let handle = self.find(name)?;
        let last = handle.call(Worker::status)?;
        self.shared.store.remove_vm(&last.name)?;
        lock(&self.vms).remove(&last.name);
        handle.stop(Worker::detach)?;
        self.shared.events.emit(
            "vm-unprotected",
            Some(&last.name),
            format!("no longer filtering {}", last.tap),
            Value::Null,
        );
        Ok(last)
    }
}
