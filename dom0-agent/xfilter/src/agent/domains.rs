//! Keeps the protected VMs in step with libvirt's and Xen's domains.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::Result;
use serde_json::{Value, json};
use uuid::Uuid;
use xfilter_guest::{Domain, State};
use xfilter_rules::{Change, Entry, Rule, VmId, VmRef};

use super::host::Roster;
use super::libvirt::News;
use super::protection::announce;
use super::{Host, Machine, Record, Refusal, Report, StoredVm, Vm};
use crate::worker::Handle;

impl Record {
    pub(super) fn of(self, domain: &Domain) -> Self {
        Self {
            domain: Some(domain.name.clone()),
            openstack: domain.openstack.clone().map(Into::into),
            ..self
        }
    }
}

impl Vm {
    fn update(&self, domain: Option<&Domain>, asked: Instant) {
        self.set_report(Report::new(domain, asked));
        if domain.is_some_and(|domain| self.change_record(|it| *it = it.clone().of(domain))) {
            self.is_unsaved.store(true, Relaxed);
        }
    }
}

struct Placed {
    handle: Option<Arc<Handle>>,
    is_new: bool,
    /// The VM that protected the domain or its namesake until now.
    dismissed: Option<Arc<Handle>>,
}

impl Host {
    pub(super) fn needs_libvirt(&self) -> bool {
        self.shared.config().libvirt.has_patterns()
            || self.handle_where(|vm| vm.machine == Machine::Libvirt).is_some()
    }

    /// For libvirt's hook: the domain's taps exist, and its QEMU does not yet. Returns whether it is protected.
    pub fn domain_starts(&self, xml: &str) -> Result<bool> {
        let asked = Instant::now();
        let domain = Domain::parse(xml, State::Starting)
            .map_err(|error| Refusal::Invalid(error.to_string()))?;
        let followed = self.follow(&Machine::Libvirt, domain.uuid, Some(&domain), asked);
        if let (Some(handle), Some(number)) = (self.named(&VmRef::Uuid(domain.uuid)), domain.number)
        {
            handle.vm.announced.store(number, Relaxed);
        }
        // This request may have waited for a hung agent, and be out of date.
        self.shared.libvirt.tell(News::Changed(domain.uuid));
        Ok(followed?.is_some())
    }

    /// A name that rules cannot hold, or that is taken, gives way to the UUID.
    pub(super) fn stored_domain(
        &self,
        machine: &Machine,
        domain: &Domain,
        record: Record,
    ) -> StoredVm {
        let usable = VmRef::parse(&domain.name)
            .filter(|name| matches!(name, VmRef::Name(_)) && self.named(name).is_none());
        let name = usable.map_or_else(|| domain.uuid.to_string(), |name| name.to_string());
        StoredVm {
            id: VmId { name, uuid: Some(domain.uuid) },
            machine: machine.clone(),
            record: record.of(domain),
        }
    }

    /// Acts on what libvirt or Xen said about a domain, and returns the VM that protects it, if one does.
    /// None of this depends on the disk.
    pub(super) fn follow(
        &self,
        machine: &Machine,
        uuid: Uuid,
        domain: Option<&Domain>,
        asked: Instant,
    ) -> Result<Option<Arc<Handle>>> {
        let Placed { handle, is_new, dismissed } =
            self.place(&self.roster(), machine, uuid, domain, asked)?;
        if is_new {
            self.exchange_with_ledger();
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
        synced.map(|()| handle)
    }

    /// Decides which VM protects a domain.
    fn place(
        &self,
        roster: &Roster,
        machine: &Machine,
        uuid: Uuid,
        domain: Option<&Domain>,
        asked: Instant,
    ) -> Result<Placed> {
        let kept = |handle| Ok(Placed { handle, is_new: false, dismissed: None });
        let is_chosen = domain.is_some_and(|domain| self.chooses(machine, &domain.name, uuid))
            && !roster.excluded.contains(&uuid);
        // Names are unique, so this one's domain has been defined anew. What was said of the name holds.
        let is_namesake = |vm: &Vm| {
            domain.is_some_and(|domain| vm.record().domain.as_ref() == Some(&domain.name))
        };
        let known = self
            .handle_where(|vm| vm.id.uuid == Some(uuid))
            .or_else(|| self.handle_where(is_namesake));
        // A domain that was protected by command stays so when it migrates here.
        let is_commanded = domain.is_some_and(|domain| domain.state != State::Stopped)
            && !roster.excluded.contains(&uuid)
            && self.shared.fleet.is_protected_by_command(uuid);
        let mut record = Record { by_pattern: !is_commanded, ..Record::default() };
        if let Some(handle) = &known {
            let vm = &handle.vm;
            if vm.machine != *machine || vm.report().is_some_and(|newer| newer.asked > asked) {
                return kept(known.filter(|handle| handle.vm.id.uuid == Some(uuid)));
            }
            if is_commanded && vm.change_record(|record| record.by_pattern = false) {
                vm.is_unsaved.store(true, Relaxed);
            }
            record = vm.record();
            let has_left = domain.is_none() && self.shared.fleet.is_elsewhere(uuid);
            let is_same = vm.id.uuid == Some(uuid) && (domain.is_none() || is_namesake(vm));
            let is_awaited = domain.is_none() && self.keeps_rules_for_its_return(vm);
            if is_same && !has_left && (is_chosen || is_awaited || !record.by_pattern) {
                vm.update(domain, asked);
                return kept(known);
            }
            if *machine == Machine::Xen && domain.is_some() && (is_chosen || !record.by_pattern) {
                self.move_rules(&vm.id, uuid);
            }
            self.dismiss(roster, handle)?;
            let message = "its domain has gone or changed, or is no longer chosen";
            vm.emit("vm-unprotected", message.into(), Value::Null);
        }
        let domain = domain.filter(|_| is_chosen || !record.by_pattern);
        let enlist = |domain| {
            self.enlist(
                roster,
                self.stored_domain(machine, domain, record),
                Some(Report::new(Some(domain), asked)),
            )
        };
        let handle = domain.map(enlist).transpose()?;
        handle.iter().for_each(|handle| handle.vm.is_unsaved.store(true, Relaxed));
        Ok(Placed { is_new: handle.is_some(), handle, dismissed: known })
    }

    /// Whether the configuration protects such a domain.
    pub(super) fn chooses(&self, machine: &Machine, name: &str, uuid: Uuid) -> bool {
        let config = self.shared.config();
        match machine {
            Machine::Qemu { .. } => false,
            Machine::Libvirt => config.libvirt.chooses(name, uuid),
            Machine::Xen => config.xen.chooses(name, uuid),
        }
    }

    /// Xen forgets a domain that stops, and only its VM remembers which name its rules go with.
    fn keeps_rules_for_its_return(&self, vm: &Vm) -> bool {
        let (name, uuid) = (vm.record().domain.unwrap_or_default(), vm.id.uuid.unwrap_or_default());
        let is_its = |entry: &Entry| entry.rule.vm == Some(VmRef::Uuid(uuid));
        vm.machine == Machine::Xen
            && self.chooses(&vm.machine, &name, uuid)
            && [&self.shared.rules, &self.shared.observed]
                .iter()
                .any(|rules| rules.read(|book| book.entries().any(is_its)))
    }

    /// Unless its configuration has a UUID, xl draws one each time that it creates a domain. So
    /// under Xen it is the name that lasts.
    fn move_rules(&self, old: &VmId, new: Uuid) {
        // The namesake of a domain that has migrated away is another VM.
        if old.uuid.is_some_and(|uuid| self.shared.fleet.is_elsewhere(uuid)) {
            return;
        }
        let moved = |entry: &Entry| Entry {
            rule: Rule { vm: Some(VmRef::Uuid(new)), ..entry.rule.clone() },
            ..entry.clone()
        };
        let is_its =
            |entry: &&Entry| old.uuid != Some(new) && entry.rule.vm == Some(old.reference());
        for rules in [&self.shared.rules, &self.shared.observed] {
            let Ok(_) = rules.impose::<Infallible>(|book| {
                let removed: Vec<_> = book.entries().filter(is_its).cloned().collect();
                Ok(Change { added: removed.iter().map(moved).collect(), removed })
            });
            self.shared.events.failed(Some(&old.name), rules.save());
        }
    }

    fn hand_over(&self, old: &Vm, new: Option<&Vm>) {
        self.shared.events.failed(Some(&old.id.name), self.unstore_vm(&old.id.name));
        // Under libvirt the name may be another tenant's now, so nothing is moved unasked.
        let Some(new) = new.filter(|new| new.id.uuid != old.id.uuid) else { return };
        let stranded: Vec<_> = self.shared.rules.read(|book| {
            let manual = book.entries_for(&old.id).filter(|entry| entry.rule.generated.is_none());
            manual.filter(|entry| !entry.rule.applies_to(&new.id)).map(|entry| entry.id).collect()
        });
        if !stranded.is_empty() {
            let message = format!(
                "its domain has a new UUID, so rules {stranded:?} no longer apply; add them again"
            );
            new.emit("vm-replaced", message, json!({"rules": stranded}));
        }
    }

    /// A failure is reported once, and made up for at a later review.
    fn remember(&self, vm: &Vm) {
        if !vm.is_unsaved.swap(false, Relaxed) {
            return;
        }
        let stored = self.store_vm(vm, |_| {});
        vm.is_unsaved.fetch_or(stored.is_err(), Relaxed);
        if !vm.is_reported_unsaved.swap(stored.is_err(), Relaxed) {
            self.shared.events.failed(Some(&vm.id.name), stored);
        }
    }
}
