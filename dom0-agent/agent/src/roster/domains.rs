//! Keeps the protected VMs in step with the toolstacks' domains.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;
use uuid::Uuid;
use xfilter_model::{Domain, DomainReport, Event, Machine, ProtectedVm, Protection, State};
use xfilter_records::journal::Loss;
use xfilter_rules::{VmId, VmRef};
use xfilter_toolstack::{Protected, report};

use super::{Roster, Turn, announce};
use crate::Vm;
use crate::worker::{Handle, Worker};

struct Placed {
    handle: Option<Arc<Handle>>,
    is_new: bool,
    /// The VM that protected the domain or its namesake until now.
    dismissed: Option<Arc<Handle>>,
}

impl Protected for Roster {
    /// None of this depends on the disk.
    fn follow(
        &self,
        machine: &Machine,
        uuid: Uuid,
        domain: Option<&Domain>,
        asked: Instant,
    ) -> Result<bool> {
        let Placed { handle, is_new, dismissed } =
            self.place(&self.turn(), machine, uuid, domain, asked)?;
        if is_new {
            self.stores.fleet.exchange();
        }
        let mut synced = Ok(());
        if let Some(handle) = &handle {
            if is_new {
                announce(&handle.vm);
            }
            // Whether or not it is news, as another caller may still be about to attach.
            synced = handle.sync();
            self.remember(&handle.vm);
        }
        // Last, so that no kill leaves the store with neither.
        if let Some(old) = dismissed {
            self.hand_over(&old.vm, handle.as_ref().map(|new| &*new.vm));
        }
        synced.map(|()| handle.is_some())
    }

    fn domains(&self, machine: &Machine) -> Vec<(Uuid, String)> {
        let handles = self.vms.handles();
        let own = handles.iter().map(|handle| &handle.vm).filter(|vm| vm.machine == *machine);
        own.filter_map(|vm| vm.id.uuid.zip(vm.protection().domain)).collect()
    }

    fn has_domains(&self, machine: &Machine) -> bool {
        self.vms.handle_where(|vm| vm.machine == *machine).is_some()
    }

    fn report_of(&self, uuid: Uuid) -> Option<DomainReport> {
        self.vms.with_uuid(uuid)?.vm.report()
    }

    fn has_filters(&self, uuid: Uuid) -> bool {
        self.vms.with_uuid(uuid).is_some_and(|handle| !handle.vm.pins.ports().is_empty())
    }

    fn may_arrive(&self) -> bool {
        self.stores.current().has_other_hosts()
    }

    fn announce(&self, uuid: Uuid, number: u32) {
        self.vms.with_uuid(uuid).inspect(|handle| handle.vm.announced.store(number, Relaxed));
    }

    fn expect_announced(&self, uuid: Uuid, number: u32, otherwise: Event) {
        if let Some(handle) = self.vms.with_uuid(uuid)
            && handle.vm.announced.load(Relaxed) != number
        {
            handle.vm.flows.lose(Loss::Unfiltered);
            handle.vm.emit(otherwise);
        }
    }
}

impl Roster {
    /// A name that rules cannot hold, or that is taken, gives way to the UUID.
    pub(super) fn stored_domain(
        &self,
        machine: &Machine,
        domain: &Domain,
        protection: Protection,
    ) -> ProtectedVm {
        let usable = VmRef::parse(&domain.name)
            .filter(|name| matches!(name, VmRef::Name(_)) && self.vms.named(name).is_none());
        let name = usable.map_or_else(|| domain.uuid.to_string(), |name| name.to_string());
        ProtectedVm {
            id: VmId { name, uuid: Some(domain.uuid) },
            machine: machine.clone(),
            protection: protection.of(domain),
        }
    }

    /// Decides which VM protects a domain.
    fn place(
        &self,
        turn: &Turn<'_>,
        machine: &Machine,
        uuid: Uuid,
        domain: Option<&Domain>,
        asked: Instant,
    ) -> Result<Placed> {
        let kept = |handle| Ok(Placed { handle, is_new: false, dismissed: None });
        let toolstack = self.toolstacks.of(machine);
        let is_chosen = domain
            .is_some_and(|domain| toolstack.chooses(&self.config.get(), &domain.name, uuid))
            && !turn.contains(&uuid);
        let has_its_name = |vm: &Vm| {
            domain.is_some_and(|domain| vm.protection().domain.as_ref() == Some(&domain.name))
        };
        // This one's domain has been defined anew. What was said of its name or number holds.
        let is_predecessor = |vm: &Vm| {
            vm.machine == *machine
                && match toolstack.lasting_number(uuid) {
                    Some(number) => {
                        domain.is_some()
                            && vm.id.uuid.and_then(|it| toolstack.lasting_number(it))
                                == Some(number)
                    }
                    None => has_its_name(vm),
                }
        };
        let known = self.vms.with_uuid(uuid).or_else(|| self.vms.handle_where(is_predecessor));
        // A domain that was protected by command stays so when it migrates here.
        let is_commanded = domain.is_some_and(|domain| domain.state != State::Stopped)
            && !turn.contains(&uuid)
            && self.stores.fleet.is_protected_by_command(uuid);
        let mut protection = Protection { by_pattern: !is_commanded, ..Protection::default() };
        // A renamed domain's filters stay on its ports, as they do when the agent restarts.
        let mut inherited = None;
        if let Some(handle) = &known {
            let vm = &handle.vm;
            if vm.machine != *machine || vm.report().is_some_and(|newer| newer.asked > asked) {
                return kept(known.filter(|handle| handle.vm.id.uuid == Some(uuid)));
            }
            if is_commanded && vm.change_protection(|protection| protection.by_pattern = false) {
                vm.is_unsaved.store(true, Relaxed);
            }
            protection = vm.protection();
            let is_wanted = is_chosen || !protection.by_pattern;
            let has_left = domain.is_none() && self.stores.fleet.is_elsewhere(uuid);
            let is_same = vm.id.uuid == Some(uuid) && (domain.is_none() || has_its_name(vm));
            let is_awaited = domain.is_none() && self.keeps_rules_for_its_return(vm);
            if is_same && !has_left && (is_wanted || is_awaited) {
                vm.set_report(Some(report(domain, asked)));
                if domain
                    .is_some_and(|domain| vm.change_protection(|it| *it = it.clone().of(domain)))
                {
                    vm.is_unsaved.store(true, Relaxed);
                }
                return kept(known);
            }
            let has_successor = domain.is_some() && is_wanted;
            if has_successor && toolstack.knows_only_running_domains() {
                self.move_rules(&vm.id, uuid);
            }
            if has_successor && vm.id.uuid == Some(uuid) {
                self.events.report(Some(&vm.id), self.dismiss(turn, handle, Worker::step_aside));
                inherited = Some(vm.pins.clone());
            } else {
                self.dismiss(turn, handle, Worker::detach)?;
                vm.emit(Event::VmUnprotected { by_command: false });
            }
        }
        let domain = domain.filter(|_| is_chosen || !protection.by_pattern);
        let enlist = |domain| {
            let stored = self.stored_domain(machine, domain, protection);
            if let Some(pins) = inherited {
                let moved =
                    pins.move_to(&self.pins.guest(&stored.id.name)).or_else(|_| pins.remove());
                self.events.report(Some(&stored.id), moved.map_err(anyhow::Error::from));
            }
            self.enlist(turn, stored, Some(report(Some(domain), asked)), Duration::ZERO)
        };
        let handle = domain.map(enlist).transpose()?;
        handle.iter().for_each(|handle| handle.vm.is_unsaved.store(true, Relaxed));
        Ok(Placed { is_new: handle.is_some(), handle, dismissed: known })
    }

    /// Where a domain that stops is forgotten, only its VM remembers which name its rules go with.
    fn keeps_rules_for_its_return(&self, vm: &Vm) -> bool {
        let (name, uuid) =
            (vm.protection().domain.unwrap_or_default(), vm.id.uuid.unwrap_or_default());
        vm.toolstack.knows_only_running_domains()
            && vm.toolstack.chooses(&self.config.get(), &name, uuid)
            && self.stores.in_force.rules.any_names(&VmRef::Uuid(uuid))
    }

    /// For a domain that has been created anew under its name.
    fn move_rules(&self, old: &VmId, new: Uuid) {
        // The namesake of a domain that has migrated away is another VM.
        if old.uuid.is_some_and(|uuid| self.stores.fleet.is_elsewhere(uuid)) {
            return;
        }
        let moved = self.stores.in_force.rules.reassign(&old.reference(), &VmRef::Uuid(new));
        self.events.report(Some(old), moved);
    }

    fn hand_over(&self, old: &Vm, new: Option<&Vm>) {
        self.events.report(Some(&old.id), self.vms.unstore(&old.id.name));
        // Under libvirt the name may be another tenant's now, so nothing is moved unasked.
        let Some(new) = new.filter(|new| new.id.uuid != old.id.uuid) else { return };
        let stranded: Vec<_> = self.stores.in_force.rules.in_force.read(|book| {
            let manual = book.entries_for(&old.id).filter(|entry| entry.rule.generated.is_none());
            manual.filter(|entry| !entry.rule.applies_to(&new.id)).map(|entry| entry.id).collect()
        });
        if !stranded.is_empty() {
            new.emit(Event::VmReplaced { rules: stranded });
        }
    }

    /// A failure is reported once, and made up for at a later review.
    fn remember(&self, vm: &Vm) {
        if !vm.is_unsaved.swap(false, Relaxed) {
            return;
        }
        let stored = self.vms.store(vm);
        vm.is_unsaved.fetch_or(stored.is_err(), Relaxed);
        if !vm.is_reported_unsaved.swap(stored.is_err(), Relaxed) {
            self.events.report(Some(&vm.id), stored);
        }
    }
}
