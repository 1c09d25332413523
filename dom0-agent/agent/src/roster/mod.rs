//! Decides which VMs are protected, and starts and ends their threads.

mod commands;
mod domains;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::{Mutex, MutexGuard};
use uuid::Uuid;
use xfilter_config::Current;
use xfilter_datapath::{GuestPins, Pins, now};
use xfilter_model::{DomainReport, Event, Events, ProtectedVm, Protection};
use xfilter_records::journal::Journal;
use xfilter_rulestore::{HostDb, Stores};
use xfilter_toolstack::Toolstacks;

use crate::worker::{Handle, Services, Worker};
use crate::{Vm, Vms, last_profiles};

/// For each VM of an agent that starts.
const ATTACHING_TAKES: Duration = Duration::from_millis(4);
const SEARCHES_APART: Duration = Duration::from_millis(30);

/// Whoever holds this may change which VMs are protected. They must not call libvirt meanwhile: it
/// may be waiting for its hook, which waits for this. For the same reason, programs are loaded and
/// VMs are stored only afterwards.
type Turn<'a> = MutexGuard<'a, HashSet<Uuid>>;

pub struct Roster {
    /// Domains that were unprotected by hand, and that no pattern chooses again.
    pub(crate) excluded: Mutex<HashSet<Uuid>>,
    pub(crate) vms: Arc<Vms>,
    pub(crate) toolstacks: Arc<Toolstacks>,
    pub(crate) stores: Arc<Stores>,
    pub(crate) journal: Arc<Journal>,
    /// A new VM gets these.
    pub(crate) pins: Arc<Pins>,
    pub(crate) config: Current,
    pub(crate) events: Events,
    pub(crate) services: Services,
}

impl Roster {
    /// Takes up the VMs that are stored, and clears away the pins of any others.
    pub(crate) fn restore(&self, db: &HostDb) -> Result<()> {
        let (turn, stored) = (self.turn(), db.vms()?);
        let names: Vec<_> = stored.iter().map(|vm| vm.id.name.clone()).collect();
        // Filters that seem to be nobody's may be those of a VM whose row cannot be read.
        if !db.has_damaged_vms() {
            self.pins.guests_but(&names).iter().try_for_each(GuestPins::remove)?;
        }
        // Every VM gets its thread before any guest is looked at, and then the guests take turns.
        let mut first_search = now() + ATTACHING_TAKES * u32::try_from(stored.len())?;
        for vm in stored {
            self.enlist(&turn, vm, None, first_search)?;
            first_search += SEARCHES_APART;
        }
        Ok(())
    }

    /// Nothing is protected or unprotected from here until the process ends.
    pub(crate) fn freeze(&self) {
        std::mem::forget(self.turn());
    }

    fn turn(&self) -> Turn<'_> {
        self.excluded.lock()
    }

    /// Starts a VM's thread. The caller gives it its fleet's rules, syncs it and stores it.
    fn enlist(
        &self,
        _: &Turn<'_>,
        stored: ProtectedVm,
        report: Option<DomainReport>,
        first_search: Duration,
    ) -> Result<Arc<Handle>> {
        let (toolstack, pins) =
            (self.toolstacks.of(&stored.machine), self.pins.guest(&stored.id.name));
        let vm = Vm::new(
            stored,
            toolstack,
            pins,
            self.config.clone(),
            self.events.clone(),
            first_search,
        );
        let settings = self.stores.in_force.settings_of(&vm.id);
        vm.set_settings(self.events.report(Some(&vm.id), settings).unwrap_or_default());
        vm.set_report(report);
        let handle = Arc::new(Handle::spawn(Arc::new(vm), self.services.clone())?);
        self.vms.insert(Arc::clone(&handle));
        Ok(handle)
    }

    /// Ends a VM's thread, which sees to its filters in its `last` task.
    fn dismiss(
        &self,
        _: &Turn<'_>,
        handle: &Handle,
        last: fn(&mut Worker) -> Result<()>,
    ) -> Result<()> {
        let (vm, fleet) = (&handle.vm, &self.stores.fleet);
        self.vms.remove(&vm.id.name);
        let detached = handle.stop(last);
        last_profiles::forget(&vm.id);
        self.journal.retire(&vm.id, &vm.flows);
        self.events.report(None, vm.baselines.save(&vm.id));
        self.events.report(None, fleet.release_claim(&vm.id));
        fleet.exchange();
        detached
    }
}

fn announce(vm: &Vm) {
    let Protection { by_pattern, openstack, .. } = vm.protection();
    vm.emit(Event::VmProtected { by_pattern, mode: vm.policy().mode, openstack });
}
