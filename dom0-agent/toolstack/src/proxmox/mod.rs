//! Proxmox VE, which is followed by its files and its taps alone. Nothing is asked of its daemons.

mod conf;

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use uuid::Uuid;
use xfilter_datapath::{Hook, Interfaces};
use xfilter_guest::{Error, Qemu};
use xfilter_model::{Domain, Event, Interface, Machine, Refusal, State};

use self::conf::{Conf, number_in};
use crate::Process;
use crate::polled::Inventory;

/// This node's VMs, in the cluster's file system. It is missing while that is down.
const CONFS: &str = "/etc/pve/qemu-server";
const NODES: &str = "/etc/pve/nodes";
const CONTAINERS: &str = "/etc/pve/lxc";
const RUNNING: &str = "/var/run/qemu-server";
const MAX_NICS: u32 = 32;
/// Proxmox adds an ingress qdisc of its own, and fails the VM's start if there is a clsact one.
const NEEDS_TCX: &str = "Proxmox could not set a rate limit beside a clsact qdisc; use Linux 6.6 or later, as Proxmox VE has from 8.2";

pub(crate) struct Proxmox {
    hook: Hook,
}

fn numbers(folder: &str, extension: &str) -> io::Result<Vec<u32>> {
    let number =
        |entry: fs::DirEntry| entry.file_name().to_str()?.strip_suffix(extension)?.parse().ok();
    let entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    Ok(entries.into_iter().filter_map(number).collect())
}

fn read_conf(folder: &Path, number: u32) -> Result<Option<Conf>> {
    let path = folder.join(format!("{number}.conf"));
    match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound && folder.exists() => Ok(None),
        read => {
            let bytes =
                read.with_context(|| format!("cannot read {path:?}; is pve-cluster running?"))?;
            Ok(Some(Conf::parse(number, &String::from_utf8_lossy(&bytes))))
        }
    }
}

/// Until a migration ends the file is the source's, and after it the target's.
fn conf_on_any_node(number: u32) -> Result<Conf> {
    let nodes = fs::read_dir(NODES).into_iter().flatten().flatten();
    let folders = nodes.map(|node| node.path().join("qemu-server")).chain([CONFS.into()]);
    let mut confs = folders.filter_map(|folder| read_conf(&folder, number).ok()?);
    confs
        .next()
        .with_context(|| format!("VM {number} runs, but has no file in {NODES}; its filters stay"))
}

fn running(number: u32, extension: &str) -> PathBuf {
    Path::new(RUNNING).join(format!("{number}.{extension}"))
}

impl Proxmox {
    pub fn new(hook: Hook) -> Self {
        Self { hook }
    }

    /// Its taps are there before the file tells of them, and after.
    fn interfaces(&self, number: u32, conf: &Conf) -> io::Result<Vec<Interface>> {
        let host = Interfaces::open()?;
        let taps = (0..MAX_NICS)
            .map(|nic| format!("tap{number}i{nic}"))
            .filter(|it| host.index_of(it).is_some());
        let bridged = taps.map(|name| match self.hook {
            Hook::Tcx => Interface::on_tap(&name),
            Hook::Clsact => Interface { name, tap: Err(NEEDS_TCX.into()) },
        });
        let unbridged = conf.unbridged.iter().map(|name| Interface {
            name: name.clone(),
            tap: Err("it is on no bridge, so it has no tap on the host".into()),
        });
        Ok(bridged.chain(unbridged).collect())
    }
}

impl Inventory for Proxmox {
    type Key = u32;

    const MACHINE: Machine = Machine::Proxmox;
    const NAME: &str = "Proxmox";
    const FAILED: fn(String) -> Event = Event::ProxmoxFailed;
    const HANDS_TAPS_OVER: bool = false;

    fn is_installed() -> bool {
        Path::new(CONFS).exists() || Path::new("/usr/sbin/qm").exists()
    }

    fn all(&self) -> Result<Vec<(u32, Domain)>> {
        let own = numbers(CONFS, ".conf")
            .with_context(|| format!("cannot list {CONFS}; is pve-cluster running?"))?;
        let all: BTreeSet<_> =
            own.into_iter().chain(numbers(RUNNING, ".pid").unwrap_or_default()).collect();
        all.into_iter()
            .filter_map(|it| Some(self.one(&it).transpose()?.map(|domain| (it, domain))))
            .collect()
    }

    fn one(&self, &number: &u32) -> Result<Option<Domain>> {
        let qemu = Process::of_pid_file(&running(number, "pid"));
        // Whether it is paused only its monitor could tell, which is Proxmox's to use.
        let (conf, state) = match (read_conf(Path::new(CONFS), number)?, qemu) {
            (None, None) => return Ok(None),
            (Some(conf), None) => (conf, State::Stopped),
            (Some(conf), Some(_)) => (conf, State::Running),
            (None, Some(_)) => (conf_on_any_node(number)?, State::Migrating),
        };
        Ok(Some(Domain {
            interfaces: if qemu.is_some() { self.interfaces(number, &conf)? } else { Vec::new() },
            name: conf.name,
            uuid: conf.uuid,
            number: Some(number),
            pid: qemu.map(|it| it.0),
            state,
            openstack: None,
        }))
    }

    fn find(&self, name: &str) -> Result<Option<Domain>> {
        if let Ok(number) = name.parse::<u32>() {
            if Path::new(CONTAINERS).join(format!("{number}.conf")).exists() {
                bail!(Refusal::container(name));
            }
            return self.one(&number);
        }
        let mut found = self.all()?;
        found.retain(|(_, it)| it.name == name || name.parse() == Ok(it.uuid));
        if let [(first, _), (second, _), ..] = found[..] {
            bail!(Refusal::Conflict(format!(
                "VMs {first} and {second} are both called {name:?}; give the number"
            )));
        }
        Ok(found.pop().map(|(_, domain)| domain))
    }

    fn lasting_number(&self, uuid: Uuid) -> Option<u32> {
        number_in(uuid)
    }

    fn owner(&self, tap: &str, _: Option<Process>) -> Option<u32> {
        tap.strip_prefix("tap")?.split_once('i')?.0.parse().ok()
    }

    fn monitor(&self, uuid: Uuid, _: Process) -> Result<Qemu, Error> {
        Qemu::connect(&running(number_in(uuid).ok_or(Error::NotRunning)?, "qmp"))
    }
}
