//! The protected VMs of this host, and asking their threads. One that fails or hangs holds up no other.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use uuid::Uuid;
use xfilter_datapath::now;
use xfilter_detectors::LogLine;
use xfilter_jail::{Addresses, LoggedVms};
use xfilter_model::{Event, Lapse, Mode, ProtectedVm, Protection, Refusal, VmSettings};
use xfilter_records::journal::{FlowLog, FlowSources};
use xfilter_rules::{VmId, VmRef};
use xfilter_rulestore::{HostDb, LocalVm, LocalVms};

use crate::worker::{Handle, LONGEST_WAIT, Reply, Worker};
use crate::{Status, Vm};

/// For the agent's own rounds, and for answers that can do without one VM.
pub const BRIEFLY: Duration = Duration::from_secs(5);
/// A VM's thread that has not come round for this long is stuck.
const STUCK_AFTER: Duration = Duration::from_secs(30);

/// Only the roster adds and removes them.
pub struct Vms {
    handles: Mutex<BTreeMap<String, Arc<Handle>>>,
    /// Locked while a VM's row is written or deleted, so that none outlasts its VM.
    db: Mutex<Arc<HostDb>>,
}

fn is_stuck(vm: &Vm) -> bool {
    now() > vm.last_turn() + STUCK_AFTER
}

impl Vms {
    pub(crate) fn new(db: Arc<HostDb>) -> Self {
        Self { handles: Mutex::default(), db: Mutex::new(db) }
    }

    pub(crate) fn handles(&self) -> Vec<Arc<Handle>> {
        self.handles.lock().values().cloned().collect()
    }

    pub(crate) fn handle_where(&self, fits: impl Fn(&Vm) -> bool) -> Option<Arc<Handle>> {
        self.handles.lock().values().find(|handle| fits(&handle.vm)).cloned()
    }

    pub(crate) fn with_uuid(&self, uuid: Uuid) -> Option<Arc<Handle>> {
        self.handle_where(|vm| vm.id.uuid == Some(uuid))
    }

    fn with_id(&self, id: &VmId) -> Option<Arc<Handle>> {
        self.handles.lock().get(&id.name).filter(|handle| handle.vm.id == *id).cloned()
    }

    pub(crate) fn named(&self, wanted: &VmRef) -> Option<Arc<Handle>> {
        self.handle_where(|vm| match wanted {
            VmRef::Number(number) => vm.number() == Some(*number),
            _ => vm.id.is(wanted),
        })
    }

    pub(crate) fn find(&self, name: &str) -> Result<Arc<Handle>> {
        let handle = VmRef::parse(name).and_then(|wanted| self.named(&wanted));
        Ok(handle.ok_or_else(|| Refusal::no_such_vm(name))?)
    }

    pub(crate) fn insert(&self, handle: Arc<Handle>) {
        self.handles.lock().insert(handle.vm.id.name.clone(), handle);
    }

    pub(crate) fn remove(&self, name: &str) {
        self.handles.lock().remove(name);
    }

    /// Stores the VM as it is.
    pub(crate) fn store(&self, vm: &Vm) -> Result<()> {
        self.store_as(vm, None)
    }

    /// The VM gets `new` only once that is stored. One that has been unprotected meanwhile is not stored.
    pub(crate) fn store_as(&self, vm: &Vm, new: Option<Protection>) -> Result<()> {
        let db = self.db.lock();
        if self.handle_where(|listed| std::ptr::eq(listed, vm)).is_some() {
            let protection = new.clone().unwrap_or_else(|| vm.protection());
            db.put_vm(&ProtectedVm { id: vm.id.clone(), machine: vm.machine.clone(), protection })?;
        }
        if let Some(new) = new {
            vm.change_protection(|own| *own = new);
        }
        Ok(())
    }

    /// For a VM that has been removed, unless another has its name by now.
    pub(crate) fn unstore(&self, name: &str) -> Result<()> {
        let db = self.db.lock();
        let is_taken = self.handles.lock().contains_key(name);
        if is_taken { Ok(()) } else { db.remove_vm(name, None) }
    }

    /// Nothing changes if the disk fails.
    pub(crate) fn unstore_and_remove(&self, name: &str, exclude: Option<Uuid>) -> Result<()> {
        let db = self.db.lock();
        db.remove_vm(name, exclude).map(|()| self.remove(name))
    }

    /// For an agent that ends. What takes the disk is done while the VMs still get their verdicts.
    pub(crate) fn stop_all(&self) {
        for (vm, _) in self.ask_all(|handle| handle.ask(Worker::hand_in), BRIEFLY) {
            vm.events.report(None, vm.baselines.save(&vm.id));
        }
        self.ask_all(|handle| handle.ask_to_stop(Worker::step_aside), LONGEST_WAIT);
        self.handles.lock().clear();
    }

    /// Each VM's outcome, but for those that were unprotected meanwhile.
    fn ask_all<T>(
        &self,
        ask: impl Fn(&Handle) -> Reply<T>,
        patience: Duration,
    ) -> Vec<(Arc<Vm>, Result<T>)> {
        let replies: Vec<_> =
            self.handles().iter().map(|it| (Arc::clone(&it.vm), ask(it))).collect();
        replies.into_iter().filter_map(|(vm, reply)| Some((vm, reply.wait(patience)?))).collect()
    }

    /// Returns when every change so far is in force on every port.
    pub(crate) fn sync_all(&self) -> Result<()> {
        let mut outcomes = self.ask_all(Handle::ask_sync, LONGEST_WAIT).into_iter();
        outcomes.try_for_each(|(vm, done)| done.with_context(|| vm.id.name.clone()))
    }

    /// What the records call a VM. They have no numbers, which go from one VM to another.
    pub fn on_record(&self, name: &str) -> Result<String> {
        match VmRef::parse(name) {
            Some(VmRef::Number(_)) => Ok(self.find(name)?.vm.id.reference().to_string()),
            _ => Ok(name.into()),
        }
    }

    /// By name.
    pub fn statuses(&self, patience: Duration) -> Vec<(Arc<Vm>, Result<Status>)> {
        self.ask_all(|handle| handle.ask(Worker::status), patience)
    }

    pub fn status(&self, name: &str) -> Result<Status> {
        self.find(name)?.call(Worker::status)
    }

    /// Whether every VM gets its verdicts. If not, only a restart can help.
    pub(crate) fn are_at_work(&self) -> bool {
        self.handle_where(is_stuck).is_none()
    }

    pub(crate) fn report_stuck_threads(&self) {
        for vm in self.handles().iter().map(|handle| &handle.vm) {
            let is_stuck = is_stuck(vm);
            if !vm.is_reported_stuck.swap(is_stuck, Relaxed) && is_stuck {
                vm.emit(Event::Unattended(Lapse::StuckThread));
            }
        }
    }
}

impl LocalVms for Vms {
    fn ids(&self) -> Vec<VmId> {
        self.handles.lock().values().map(|handle| handle.vm.id.clone()).collect()
    }

    fn id_of(&self, named: &VmRef) -> Option<VmId> {
        self.named(named).map(|handle| handle.vm.id.clone())
    }

    fn describe(&self) -> Vec<LocalVm> {
        let describe = |vm: &Vm| {
            let Protection { by_pattern, mode: own_mode, .. } = vm.protection();
            LocalVm { id: vm.id.clone(), own_mode, by_pattern, runs: vm.runs_here.load(Relaxed) }
        };
        self.handles().iter().map(|handle| describe(&handle.vm)).collect()
    }

    fn mode_of(&self, vm: &VmId) -> Option<Mode> {
        self.with_id(vm).map(|handle| handle.vm.policy().mode)
    }

    fn enforce(&self) -> Result<()> {
        self.sync_all()
    }

    fn enforce_soon(&self) {
        self.ask_all(Handle::ask_sync, BRIEFLY);
    }

    fn collect_hits(&self) -> Vec<VmId> {
        let outcomes = self.ask_all(|handle| handle.ask(Worker::report_hits), BRIEFLY);
        outcomes.into_iter().filter_map(|(vm, done)| done.err().map(|_| vm.id.clone())).collect()
    }

    fn give_settings(&self, vm: &VmId, settings: VmSettings) {
        if let Some(handle) = self.with_id(vm) {
            handle.vm.set_settings(settings);
        }
    }

    fn drop_own_mode(&self, vm: &VmId) -> Result<()> {
        let Some(handle) = self.with_id(vm) else { return Ok(()) };
        handle.vm.change_protection(|protection| protection.mode = None);
        self.store(&handle.vm)
    }
}

impl FlowSources for Vms {
    /// A VM's own thread reports a failure.
    fn begin(&self) {
        let _ = self.sync_all();
    }

    fn flush(&self) -> bool {
        self.ask_all(|it| it.ask(Worker::report_flows), BRIEFLY).iter().all(|(_, it)| it.is_ok())
    }

    fn logs(&self) -> Vec<(VmId, Arc<FlowLog>)> {
        self.handles().iter().map(|it| (it.vm.id.clone(), Arc::clone(&it.vm.flows))).collect()
    }
}

impl LoggedVms for Vms {
    fn addresses(&self) -> Vec<(String, Arc<Addresses>)> {
        let of = |vm: &Vm| (vm.id.name.clone(), Arc::clone(&vm.addresses));
        self.handles().iter().map(|handle| of(&handle.vm)).collect()
    }

    fn name_of(&self, named: &VmRef) -> Option<String> {
        self.id_of(named).map(|vm| vm.name)
    }

    fn deliver(&self, vm: &str, lines: Vec<LogLine>, receipt: Arc<()>) {
        let Some(handle) = self.handles.lock().get(vm).cloned() else { return };
        handle.ask(move |worker| {
            worker.take_log_lines(&lines);
            Ok(receipt)
        });
    }
}
