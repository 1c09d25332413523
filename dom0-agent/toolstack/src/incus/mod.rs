//! Incus's virtual machines. Its API tells which there are, and their QEMUs tell the rest.

mod api;

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, bail};
use parking_lot::Mutex;
use uuid::Uuid;
use xfilter_guest::{Error, Qemu};
use xfilter_inspector::printable;
use xfilter_model::{Domain, Event, Interface, Machine, Refusal, State};

use self::api::Instance;
use crate::Process;
use crate::polled::Inventory;

/// It has a folder for each instance, which is named as the domain is here.
const RUNNING: &str = "/run/incus";
const DEFAULT_PROJECT: &str = "default";
const NOT_CLUSTERED: &str = "none";
/// These go past the host's network stack.
const NICS_WITHOUT_TAP: [&str; 2] = ["physical", "sriov"];

#[derive(Default)]
pub(crate) struct Incus {
    /// By UUID, the domain that had it first. An imported copy may keep its original's.
    originals: Mutex<HashMap<Uuid, String>>,
}

impl Instance {
    /// Neither part can hold an underscore.
    fn full_name(&self) -> String {
        let Self { project, name, .. } = self;
        if project == DEFAULT_PROJECT { name.clone() } else { format!("{project}_{name}") }
    }

    fn uuid(&self) -> Option<Uuid> {
        self.config.as_ref()?.get("volatile.uuid")?.parse().ok()
    }

    fn is_vm(&self) -> bool {
        self.kind == "virtual-machine"
    }

    fn qemu(&self) -> Option<Process> {
        Process::of_pid_file(&Path::new(RUNNING).join(self.full_name()).join("qemu.pid"))
    }

    fn describe(&self, uuid: Uuid, is_own: bool) -> Domain {
        let qemu = self.qemu();
        let taps = qemu.and_then(|qemu| qemu.taps().ok()).unwrap_or_default();
        let devices = self.expanded_devices.iter().flatten().filter(|_| qemu.is_some());
        let bypassing = devices.filter_map(|(name, device)| {
            let kind =
                device.get("nictype").filter(|it| NICS_WITHOUT_TAP.contains(&it.as_str()))?;
            let tap = Err(format!("a NIC of type {kind} has no tap on the host"));
            Some(Interface { name: printable(name.as_bytes()), tap })
        });
        Domain {
            name: self.full_name(),
            uuid,
            number: None,
            pid: qemu.map(|it| it.0),
            state: match qemu {
                None => State::Stopped,
                Some(_) if is_own => State::Running,
                Some(_) => State::Migrating,
            },
            interfaces: taps.iter().map(|it| Interface::on_tap(it)).chain(bypassing).collect(),
            openstack: None,
        }
    }
}

fn project_and_name(full_name: &str) -> (&str, &str) {
    full_name.split_once('_').unwrap_or((DEFAULT_PROJECT, full_name))
}

fn full_name_of(qemu: Process) -> Option<String> {
    let command_line = qemu.command_line();
    let folder = Path::new(command_line.values("-pidfile").next()?).parent()?;
    Some(folder.strip_prefix(RUNNING).ok()?.to_str()?.into())
}

impl Incus {
    fn domains(&self, mut all: Vec<Instance>) -> Result<Vec<(String, Domain)>> {
        all.retain(Instance::is_vm);
        all.sort_by_key(|it| (it.created_at.clone(), it.full_name()));
        let is_clustered = all.iter().any(|it| it.location != NOT_CLUSTERED);
        let here = if is_clustered { api::own_location()? } else { NOT_CLUSTERED.into() };
        let listed: HashMap<_, _> = all.iter().map(|it| (it.full_name(), it.uuid())).collect();
        let mut originals = self.originals.lock();
        originals.retain(|uuid, name| {
            listed.get(name).is_some_and(|its| its.is_none_or(|it| it == *uuid))
        });
        let domains = all.iter().filter_map(|it| {
            let (name, is_own) = (it.full_name(), it.location == here);
            let as_before =
                || originals.iter().find(|(_, its)| **its == name).map(|(uuid, _)| *uuid);
            let uuid = it.uuid().or_else(as_before)?;
            let is_copy = *originals.entry(uuid).or_insert(name.clone()) != name;
            let uuid = if is_copy { Uuid::new_v5(&uuid, name.as_bytes()) } else { uuid };
            (is_own || it.qemu().is_some()).then(|| (name, it.describe(uuid, is_own)))
        });
        Ok(domains.collect())
    }
}

impl Inventory for Incus {
    type Key = String;

    const MACHINE: Machine = Machine::Incus;
    const NAME: &str = "Incus";
    const FAILED: fn(String) -> Event = Event::IncusFailed;
    const HANDS_TAPS_OVER: bool = true;

    fn is_installed() -> bool {
        Path::new(api::SOCKET).exists()
    }

    fn recall(&self, protected: &[(Uuid, String)]) {
        self.originals.lock().extend(protected.iter().cloned());
    }

    fn all(&self) -> Result<Vec<(String, Domain)>> {
        self.domains(api::instances()?)
    }

    /// Listing all has Incus ask each one's QEMU, so that is left for new ones and for clusters.
    fn one(&self, full_name: &String) -> Result<Option<Domain>> {
        let (project, name) = project_and_name(full_name);
        let it = api::instance(project, name)?;
        if let Some(uuid) = it.uuid().filter(|_| it.location == NOT_CLUSTERED)
            && self.originals.lock().get(&uuid) == Some(full_name)
        {
            return Ok(Some(it.describe(uuid, true)));
        }
        Ok(self.all()?.into_iter().find(|(its, _)| its == full_name).map(|(_, domain)| domain))
    }

    fn find(&self, name: &str) -> Result<Option<Domain>> {
        let all = api::instances()?;
        if all.iter().any(|it| it.full_name() == name && !it.is_vm()) {
            bail!(Refusal::container(name));
        }
        let mut domains = self.domains(all)?.into_iter().map(|(_, domain)| domain);
        Ok(domains.find(|it| it.name == name || name.parse() == Ok(it.uuid)))
    }

    fn owner(&self, _: &str, holder: Option<Process>) -> Option<String> {
        full_name_of(holder?)
    }

    /// Incus stays connected to its own.
    fn monitor(&self, _: Uuid, qemu: Process) -> Result<Qemu, Error> {
        let full_name = full_name_of(qemu).ok_or(Error::NotRunning)?;
        let Some(socket) = qemu.command_line().first_part("-qmp", "unix:") else {
            let (project, name) = project_and_name(&full_name);
            let option = format!("-qmp unix:{RUNNING}/{full_name}/xfilter.qmp,server=on,wait=off");
            return Err(Error::NoMonitor(format!(
                "incus config set {name} --project {project} raw.qemu='{option}'"
            )));
        };
        Qemu::connect(Path::new(&socket))
    }
}

#[test]
fn copies_and_instances_that_are_barely_described_take_no_others_place() {
    let uuid = Uuid::from_u128(7);
    let instance = |name: &str, is_described: bool| {
        let config = is_described.then(|| serde_json::json!({"volatile.uuid": uuid}));
        serde_json::from_value(serde_json::json!({
            "name": name, "project": "default", "type": "virtual-machine", "location": "none",
            "created_at": "2026-01-01T00:00:00Z", "config": config,
        }))
        .unwrap()
    };
    let incus = Incus::default();
    incus.recall(&[(uuid, "web".into())]);
    for is_described in [true, false] {
        let all =
            vec![instance("copy", true), instance("lost", false), instance("web", is_described)];
        let domains = incus.domains(all).unwrap();
        let has_it: Vec<_> = domains.iter().map(|(name, it)| (&**name, it.uuid == uuid)).collect();
        assert_eq!(has_it, [("copy", false), ("web", true)]);
    }
}
