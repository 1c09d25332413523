//! The protected VMs of this host.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use parking_lot::{Mutex, MutexGuard};
use serde_json::Value;
use uuid::Uuid;
use xfilter_datapath::GuestPins;
use xfilter_guest::Guest;
use xfilter_rules::{VmId, VmRef};

use super::libvirt::News;
use super::{Record, Report, Shared, StoredVm, Vm};
use crate::api::model;
use crate::paths;
use crate::worker::{Handle, INTROSPECTION_OFF, Worker};

const REVIEW_PATIENCE: Duration = Duration::from_secs(15);
const LISTING_PATIENCE: Duration = Duration::from_secs(20);

/// A request that cannot be met as it stands.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    Unavailable(String),
}

pub struct Host {
    pub shared: Arc<Shared>,
    vms: Mutex<BTreeMap<String, Arc<Handle>>>,
    roster: Mutex<Roster>,
    /// Held while a VM's row is written or deleted, so that none outlasts its VM.
    storing: Mutex<()>,
}

/// Whoever holds this may change which VMs are protected. They must not call libvirt meanwhile: it
/// may be waiting for its hook, which waits for this. For the same reason, programs are loaded and
/// VMs are stored only afterwards.
pub(super) struct Roster {
    /// Domains that were unprotected by hand, and that no pattern chooses again.
    pub excluded: HashSet<Uuid>,
}

impl Host {
    /// Takes up the VMs in the store, and clears away the pins of any others.
    pub fn restore(shared: Arc<Shared>) -> Result<Self> {
        let new = |stored| Arc::new(Vm::new(stored, None, Arc::clone(&shared)));
        let vms: Vec<_> = shared.store.vms()?.into_iter().map(new).collect();

        let names: Vec<_> = vms.iter().map(|vm| vm.id.name.clone()).collect();
        // Filters that seem to be nobody's may be those of a VM whose row cannot be read.
        if !shared.store.has_damaged_vms() {
            shared.pins.guests_but(&names).iter().try_for_each(GuestPins::remove)?;
        }
        let start = |vm: Arc<Vm>| Ok((vm.id.name.clone(), Arc::new(Handle::spawn(vm)?)));
        let vms = vms.into_iter().map(start).collect::<Result<_>>()?;
        let roster = Roster { excluded: shared.store.excluded()? };
        Ok(Self {
            shared,
            vms: Mutex::new(vms),
            roster: Mutex::new(roster),
            storing: Mutex::default(),
        })
    }

    /// The programs stay on their ports, and go on enforcing what they can decide alone.
    pub fn shut_down(&self) {
        // Nothing may be protected from here until the process ends.
        std::mem::forget(self.roster());
        self.exchange_with_ledger();
        self.shared.fleet.freeze();
        self.collect_flows();
        self.shared.journal.close();
        for handle in std::mem::take(&mut *self.vms.lock()).into_values() {
            let _ = handle.stop(Worker::hand_in);
            self.shared.events.failed(None, handle.vm.store_baselines());
        }
        for rules in [&self.shared.rules, &self.shared.observed] {
            self.shared.events.failed(None, rules.save());
        }
        self.shared.events.failed(None, self.shared.jails.bans.save(&self.shared));
        self.settle_history(true);
        self.checkpoint();
        let _ = self.shared.clock.save();
        self.shared.pins.unmount_if_empty();
    }

    pub(super) fn roster(&self) -> MutexGuard<'_, Roster> {
        self.roster.lock()
    }

    pub fn handles(&self) -> Vec<Arc<Handle>> {
        self.vms.lock().values().cloned().collect()
    }

    pub fn handle_where(&self, fits: impl Fn(&Vm) -> bool) -> Option<Arc<Handle>> {
        self.vms.lock().values().find(|handle| fits(&handle.vm)).cloned()
    }

    pub fn ids(&self) -> Vec<VmId> {
        self.vms.lock().values().map(|handle| handle.vm.id.clone()).collect()
    }

    pub fn named(&self, wanted: &VmRef) -> Option<Arc<Handle>> {
        self.handle_where(|vm| match wanted {
            VmRef::Number(number) => {
                vm.report().is_some_and(|report| report.number == Some(*number))
            }
            _ => vm.id.is(wanted),
        })
    }

    pub fn find(&self, name: &str) -> Result<Arc<Handle>> {
        let handle = VmRef::parse(name).and_then(|wanted| self.named(&wanted));
        Ok(handle.ok_or_else(|| {
            Refusal::NotFound(format!("no protected VM is called {name:?}; see xfilter vm list"))
        })?)
    }

    /// Starts a VM's thread. The caller gives it its fleet's rules, syncs it and stores it.
    pub(super) fn enlist(
        &self,
        _: &Roster,
        stored: StoredVm,
        report: Option<Report>,
    ) -> Result<Arc<Handle>> {
        let handle =
            Arc::new(Handle::spawn(Arc::new(Vm::new(stored, report, Arc::clone(&self.shared))))?);
        self.vms.lock().insert(handle.vm.id.name.clone(), Arc::clone(&handle));
        Ok(handle)
    }

    /// Stores it as `change` leaves its record, and only then changes that. A VM that has been
    /// unprotected meanwhile is not stored.
    pub fn store_vm(&self, vm: &Vm, change: impl Fn(&mut Record)) -> Result<()> {
        let _storing = self.storing.lock();
        let mut stored = vm.stored();
        change(&mut stored.record);
        if self.handle_where(|listed| std::ptr::eq(listed, vm)).is_some() {
            self.shared.store.put_vm(&stored)?;
        }
        vm.change_record(change);
        Ok(())
    }

    /// For a VM that has been dismissed, unless another has its name by now.
    pub(super) fn unstore_vm(&self, name: &str) -> Result<()> {
        let _storing = self.storing.lock();
        match self.handle_where(|listed| listed.id.name == name) {
            Some(_) => Ok(()),
            None => self.shared.store.remove_vm(name, None),
        }
    }

    /// For one that is about to be dismissed. Nothing changes if the store fails.
    pub(super) fn strike_vm(&self, _: &Roster, name: &str, exclude: Option<Uuid>) -> Result<()> {
        let _storing = self.storing.lock();
        self.shared.store.remove_vm(name, exclude).map(|()| drop(self.vms.lock().remove(name)))
    }

    /// Takes the filters off a VM and ends its thread.
    pub(super) fn dismiss(&self, _: &Roster, handle: &Handle) -> Result<()> {
        self.vms.lock().remove(&handle.vm.id.name);
        let detached = handle.stop(Worker::detach);
        self.shared.journal.retire(&handle.vm);
        self.shared.events.failed(None, handle.vm.store_baselines());
        self.shared.events.failed(None, self.shared.fleet.release_claim(&handle.vm));
        self.exchange_with_ledger();
        detached
    }

    pub fn vms(&self) -> Vec<model::Vm> {
        let failed = |vm: &Vm, error: anyhow::Error| model::Vm {
            name: vm.id.name.clone(),
            uuid: vm.id.uuid,
            phase: "failed".into(),
            mode: vm.policy().mode,
            policy: vm.policy().describe(),
            reason: Some(format!("{error:#}")),
            ..model::Vm::default()
        };
        let outcomes = self.ask_all(|handle| handle.ask(Worker::status), LISTING_PATIENCE).0;
        outcomes.into_iter().map(|(vm, it)| it.unwrap_or_else(|error| failed(&vm, error))).collect()
    }

    pub fn vm(&self, name: &str) -> Result<model::Vm> {
        self.find(name)?.call(Worker::status)
    }

    pub fn histogram(&self, name: &str, field: &str) -> Result<model::Histogram> {
        let invalid = |cause| Refusal::Invalid(format!("{field:?} is no field: {cause}"));
        let field = field.parse().map_err(invalid)?;
        self.find(name)?.call(move |worker| worker.histogram(field))
    }

    pub fn processes(&self, name: &str) -> Result<Vec<model::Process>> {
        let mut processes = self.read_guest(name, Guest::processes)?;
        processes.sort_by_key(|process| process.pid);
        Ok(processes.into_iter().map(Into::into).collect())
    }

    pub fn sockets(&self, name: &str) -> Result<Vec<model::Socket>> {
        Ok(self.read_guest(name, Guest::sockets)?.into_iter().map(Into::into).collect())
    }

    pub fn verify_profiles(&self, name: &str) -> Result<Vec<model::Trial>> {
        let vm = &self.readable(name)?.vm;
        let trials = vm.hardware().and_then(|mut machine| {
            xfilter_guest::verify(&mut *machine, vm.policy().backend.reader(), &paths::profiles())
        });
        Ok(trials.with_context(|| vm.id.name.clone())?.into_iter().map(Into::into).collect())
    }

    fn readable(&self, name: &str) -> Result<Arc<Handle>> {
        let handle = self.find(name)?;
        if !handle.vm.policy().reads_memory() {
            bail!(Refusal::Conflict(format!("{}: {INTROSPECTION_OFF}", handle.vm.id.name)));
        }
        Ok(handle)
    }

    /// A listing runs on the caller's thread, so that it delays no verdict.
    pub fn read_guest<T>(
        &self,
        name: &str,
        read: impl FnOnce(&mut Guest) -> Result<T, xfilter_inspector::Error>,
    ) -> Result<T> {
        let handle = self.readable(name)?;
        let list = || {
            let mut guest = handle.call(|worker| Ok(worker.view()))?()?;
            anyhow::Ok(read(&mut guest)?)
        };
        list().with_context(|| handle.vm.id.name.clone())
    }

    /// Reads the configuration again. If it is bad, the running one stays.
    pub fn reload(&self) -> Result<model::Host> {
        if let Err(error) = self.shared.reload() {
            let message = format!("{error:#}; the running configuration stays");
            self.shared.events.emit("config-refused", None, message.clone(), Value::Null);
            bail!(Refusal::Invalid(message));
        }
        let joined = self.follow_fleet_settings();
        let synced = self.sync_all();
        joined
            .and(synced)
            .and(self.follow_jails())
            .context("the configuration is loaded, but not yet in force")?;
        self.collect_flows();
        self.prune();
        self.shared.events.emit(
            "config-reloaded",
            None,
            format!("{:?}", self.shared.settings.config_path()),
            Value::Null,
        );
        if self.needs_xen() {
            self.shared.xen.note(self.review_xen());
        }
        if self.needs_libvirt() {
            // If libvirt is away or slow, the patterns take effect when it is back.
            let (done, reviewed) = channel();
            self.shared.libvirt.tell(News::All(Some(done)));
            let _ = reviewed.recv_timeout(REVIEW_PATIENCE);
        }
        Ok(model::Host { warnings: self.overridden_settings(), ..self.status() })
    }

    pub fn status(&self) -> model::Host {
        let shared = &self.shared;
        let libvirt = self.needs_libvirt().then(|| model::Libvirt {
            uri: shared.config().libvirt.uri.clone(),
            problem: shared
                .libvirt
                .connection(&shared.config().libvirt.uri)
                .err()
                .map(|error| error.to_string()),
        });
        model::Host {
            version: env!("CARGO_PKG_VERSION").into(),
            config: shared.settings.config_path().into(),
            paused_until: shared.brakes.paused_until(None),
            braked_until: shared.brakes.braked_until(),
            libvirt,
            fleet: shared.fleet.host(),
            xen: self.needs_xen().then(|| model::Xen { problem: shared.xen.problem() }),
            problems: shared.outputs().filter_map(|(_, health)| health.problem()).collect(),
            damage: shared.damage().or_else(|| shared.history.damage()),
            warnings: Vec::new(),
        }
    }
}
