//! Keeps the protected VMs in step with libvirt's domains.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::Value;
use uuid::Uuid;
use xfilter_guest::Error;
use xfilter_guest::libvirt::{Domain, State};
use xfilter_rules::{VmId, VmRef};

use super::host::Roster;
use super::libvirt::News;
use super::protection::announce;
use super::{Host, Machine, Record, Refusal, Report, StoredVm, Vm};
use crate::worker::{Handle, Worker};

const RECONNECT_EVERY: Duration = Duration::from_secs(1);
/// Events say what has changed; this makes up for any that is missed.
const REVIEW_EVERY: Duration = Duration::from_secs(60);

impl Record {
    pub(super) fn of(self, domain: &Domain) -> Self {
        Self {
            domain: Some(domain.name.clone()),
            openstack: domain.openstack.clone().map(Into::into),
            ..self
        }
    }
}

impl Host {
    pub(super) fn needs_libvirt(&self) -> bool {
        self.shared.config().libvirt.has_patterns()
            || self.handle_where(|vm| vm.machine == Machine::Libvirt).is_some()
    }

    pub(super) fn follow_libvirt(&self, inbox: &Receiver<News>) -> ! {
        let (mut news, mut reviewed, mut is_lost) = (None, None::<Instant>, false);
        loop {
            if self.needs_libvirt() {
                let connected = self.shared.libvirt.connect(&self.shared.config().libvirt.uri);
                match (&connected, std::mem::replace(&mut is_lost, connected.is_err())) {
                    (Err(error), false) => self.shared.events.emit(
                        "libvirt-lost",
                        None,
                        error.to_string(),
                        Value::Null,
                    ),
                    (Ok(_), true) => self.shared.events.emit(
                        "libvirt-back",
                        None,
                        "connected".into(),
                        Value::Null,
                    ),
                    _ => {}
                }
                let is_done = match news {
                    _ if is_lost => false,
                    Some(News::Changed(uuid)) => self.review_domain(uuid).is_ok(),
                    None if reviewed.is_some_and(|at| at.elapsed() < REVIEW_EVERY) => true,
                    _ => {
                        reviewed = Some(Instant::now());
                        self.review_domains().is_ok()
                    }
                };
                reviewed = reviewed.filter(|_| is_done);
            }
            news = inbox.recv_timeout(RECONNECT_EVERY).ok();
        }
    }

    pub(super) fn review_domains(&self) -> Result<(), Error> {
        let listed = self.shared.libvirt.connect(&self.shared.config().libvirt.uri)?.uuids()?;
        // Known ones first, so that a name which one of them has given up is free.
        let domains =
            self.handles().into_iter().filter(|handle| handle.vm.machine == Machine::Libvirt);
        let known: Vec<_> = domains.filter_map(|handle| handle.vm.id.uuid).collect();
        let others = listed.iter().filter(|uuid| !known.contains(uuid));
        // One domain's failure does not hold up the rest.
        let results: Vec<_> =
            known.iter().chain(others).map(|uuid| self.review_domain(*uuid)).collect();
        results.into_iter().collect()
    }

    /// Fails only if libvirt is worth asking again.
    fn review_domain(&self, uuid: Uuid) -> Result<(), Error> {
        let asked = Instant::now();
        let domain = match self.shared.libvirt.connection()?.domain(uuid) {
            Err(Error::Xml(cause)) => {
                self.shared
                    .events
                    .error(None, &anyhow::anyhow!("domain {uuid} is left out: {cause}"));
                return Ok(());
            }
            other => other?,
        };
        self.shared
            .events
            .failed(None, self.follow(&self.roster(), uuid, domain.as_ref(), asked).map(drop));
        Ok(())
    }

    /// For libvirt's hook: the domain's taps exist, and its QEMU does not yet. Returns whether it is protected.
    pub fn domain_starts(&self, xml: &str) -> Result<bool> {
        let asked = Instant::now();
        let domain = Domain::parse(xml, State::Starting)
            .map_err(|error| Refusal::Invalid(error.to_string()))?;
        Ok(self.follow(&self.roster(), domain.uuid, Some(&domain), asked)?.is_some())
    }

    /// A name that rules cannot hold, or that is taken, gives way to the UUID.
    pub(super) fn stored_domain(&self, domain: &Domain, record: Record) -> StoredVm {
        let usable = VmRef::parse(&domain.name)
            .filter(|name| matches!(name, VmRef::Name(_)) && self.named(name).is_none());
        let name = usable.map_or_else(|| domain.uuid.to_string(), |name| name.to_string());
        StoredVm {
            id: VmId { name, uuid: Some(domain.uuid) },
            machine: Machine::Libvirt,
            record: record.of(domain),
        }
    }

    /// Acts on what libvirt said about a domain, and returns the VM that protects it, if one does.
    /// None of this depends on the disk.
    pub(super) fn follow(
        &self,
        roster: &Roster,
        uuid: Uuid,
        domain: Option<&Domain>,
        asked: Instant,
    ) -> Result<Option<Arc<Handle>>> {
        let is_chosen = domain
            .is_some_and(|domain| self.shared.config().libvirt.chooses(&domain.name, uuid))
            && !roster.excluded.contains(&uuid);
        // Names are unique, so this one's domain has been defined anew. What was said of the name holds.
        let is_namesake = |vm: &Vm| {
            domain.is_some_and(|domain| vm.record().domain.as_ref() == Some(&domain.name))
        };
        let known = self
            .handle_where(|vm| vm.id.uuid == Some(uuid))
            .or_else(|| self.handle_where(is_namesake));
        let mut record = Record { by_pattern: true, ..Record::default() };
        if let Some(handle) = known {
            let vm = &handle.vm;
            if vm.machine != Machine::Libvirt
                || vm.report().is_some_and(|newer| newer.asked > asked)
            {
                return Ok(Some(handle).filter(|handle| handle.vm.id.uuid == Some(uuid)));
            }
            record = vm.record();
            let is_same = vm.id.uuid == Some(uuid) && (domain.is_none() || is_namesake(vm));
            if is_same && (is_chosen || !record.by_pattern) {
                self.update(&handle, domain, asked)?;
                return Ok(Some(handle));
            }
            self.dismiss(roster, &handle)?;
            self.shared
                .events
                .failed(Some(&vm.id.name), self.shared.store.remove_vm(&vm.id.name, None));
            vm.emit(
                "vm-unprotected",
                "its domain has gone or changed, or is no longer chosen".into(),
                Value::Null,
            );
        }
        let Some(domain) = domain.filter(|_| is_chosen || !record.by_pattern) else {
            return Ok(None);
        };
        let handle = self.enlist(
            roster,
            self.stored_domain(domain, record),
            Some(Report::new(Some(domain), asked)),
        )?;
        announce(&handle.vm);
        let synced = handle.call(Worker::sync);
        self.remember(&handle.vm);
        synced.map(|()| Some(handle))
    }

    fn update(&self, handle: &Handle, domain: Option<&Domain>, asked: Instant) -> Result<()> {
        let (vm, report) = (&handle.vm, Report::new(domain, asked));
        let is_news = vm.report().is_none_or(|old| Report { asked, ..old } != report);
        vm.set_report(report);
        let synced = if is_news { handle.call(Worker::sync) } else { Ok(()) };
        if let Some(record) =
            domain.map(|domain| vm.record().of(domain)).filter(|new| *new != vm.record())
        {
            vm.set_record(record);
            self.remember(vm);
        }
        synced
    }

    fn remember(&self, vm: &Vm) {
        self.shared.events.failed(Some(&vm.id.name), self.shared.store.put_vm(&vm.stored()));
    }
}
