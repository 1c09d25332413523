//! `xfilter vm`, `ps` and `sockets`

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Subcommand;
use serde_json::Value;
use xfilter_api::shapes::{
    ChangeSettings, Domain, Forgotten, Mode, Process, Protect, Socket, Vm, VmSettings,
};
use xfilter_rules::VmRef;

use crate::chosen::Chosen;
use crate::client;
use crate::output::{Output, or_dash, table, titled, warn};

#[derive(Subcommand)]
pub enum Command {
    /// Start filtering a libvirt, Xen, Proxmox or Incus domain or a bare QEMU, or change a VM's mode
    Protect {
        /// The domain's name, UUID or number, or a pattern with * or ?; for a bare QEMU, what rules and events call it
        name: String,
        /// [default: what the configuration says, or else enforce]
        #[arg(long, value_enum, ignore_case = true)]
        mode: Option<Mode>,
        /// A bare QEMU's monitor socket
        #[arg(long, value_name = "PATH", requires = "tap")]
        qmp: Option<PathBuf>,
        /// A bare QEMU's tap device
        #[arg(long, value_name = "IF", requires = "qmp")]
        tap: Option<String>,
    },
    /// Stop filtering a VM; its rules are kept
    Unprotect {
        /// Or a pattern with * or ?
        name: String,
    },
    /// Erase a VM's incidents, flows and alerts, and its rules unless it is still protected
    Forget {
        /// Its name or UUID
        name: String,
    },
    /// Give a VM settings of its own, which beat the configuration; or show those that it has
    Set {
        /// Or a pattern with * or ?
        name: String,
        /// As under [policy] in the configuration, such as mode=observe
        #[arg(value_name = "KEY=VALUE", value_parser = assignment)]
        settings: Vec<(String, String)>,
    },
    /// Take settings of its own from a VM
    Unset {
        /// Or a pattern with * or ?
        name: String,
        #[arg(value_name = "KEY", required = true)]
        settings: Vec<String>,
    },
    /// List the protected VMs, and say why any guest is not read
    List,
    /// Show a VM's kernel, ports, policy and counters
    Show { name: String },
}

impl Command {
    pub fn run(self, output: Output) -> Result<()> {
        match self {
            Self::Protect { name, mode, qmp, tap } => {
                let qmp = qmp.map(std::path::absolute).transpose()?;
                let chosen =
                    if qmp.is_some() { Chosen::One(name) } else { Chosen::among_domains(name)? };
                let request = |name: &str| Protect {
                    name: name.into(),
                    qmp: qmp.clone(),
                    tap: tap.clone(),
                    mode,
                };
                chosen.each(output, |name| protect(&request(name)), announce)
            }
            Self::Unprotect { name } => Chosen::among_protected(name)?.each(
                output,
                |name| client::delete(&route(name)?),
                |vm: &Vm| format!("{} is no longer protected", vm.name),
            ),
            Self::Forget { name } => output.show(
                &client::post(&(route(&name)? + "/forget"), &())?,
                |done: &Forgotten| {
                    let Forgotten { vm, incidents, rules, .. } = done;
                    let rest = if done.still_protected {
                        "; it is still protected, and its rules in force stay"
                    } else {
                        ""
                    };
                    format!("{vm} is forgotten (incidents: {incidents}, rules: {rules}){rest}")
                },
            ),
            Self::Set { name, settings } => {
                change(name, settings.into_iter().map(|(key, value)| (key, Some(value))), output)
            }
            Self::Unset { name, settings } => {
                change(name, settings.into_iter().map(|key| (key, None)), output)
            }
            Self::List => output.show(&client::get("/v1/vms")?, |vms: &Vec<Vm>| {
                let row = |vm: &Vm| {
                    [
                        vm.name.clone(),
                        vm.phase.clone(),
                        or_dash(vm.kernel.as_ref()),
                        or_dash(Some(&vm.tap).filter(|tap| !tap.is_empty())),
                        vm.counters.dropped.to_string(),
                        if vm.paused_until.is_some() {
                            "paused".into()
                        } else {
                            vm.mode.to_string()
                        },
                    ]
                };
                let head = ["NAME", "PHASE", "KERNEL", "TAP", "DROPPED", "MODE"];
                titled(head, vms.iter().map(row)) + &coverage(vms)
            }),
            Self::Show { name } => output.show(&client::get(&route(&name)?)?, describe),
        }
    }
}

/// How many of the running guests are read, and what would help with each other one.
fn coverage(vms: &[Vm]) -> String {
    let running: Vec<_> = vms.iter().filter(|vm| vm.runs() || vm.kernel.is_some()).collect();
    let mut unread = BTreeMap::<_, Vec<_>>::new();
    for vm in running.iter().filter(|vm| vm.kernel.is_none()) {
        let step = match (vm.policy["preset"] == "router", vm.policy["introspection"] == "off") {
            (true, _) => ", as a router's has; to read it, set preset=none",
            (_, true) => "; to read it, set introspection=on",
            _ => "",
        };
        let reason = or_dash(vm.reason.as_ref()) + step;
        unread.entry(reason).or_default().push(vm.name.as_str());
    }
    let read = running.iter().filter(|vm| vm.kernel.is_some()).count();
    let causes = unread.iter().map(|(reason, names)| format!("\n  {}: {reason}", names.join(", ")));
    match running.len() {
        0 => String::new(),
        all => format!(
            "\n\nRunning guests that are read: {read} of {all}{}",
            causes.collect::<String>()
        ),
    }
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("expected KEY=VALUE")
}

fn protect(request: &Protect) -> Result<Vm> {
    let vm: Vm = client::post("/v1/vms", request)?;
    for port in &vm.ports {
        port.problem.iter().for_each(|problem| eprintln!("xfilter: {}: {problem}", port.name));
    }
    Ok(vm)
}

fn change(
    name: String,
    settings: impl Iterator<Item = (String, Option<String>)>,
    output: Output,
) -> Result<()> {
    let (request, chosen) =
        (ChangeSettings { settings: settings.collect() }, Chosen::among_protected(name)?);
    let is_one = matches!(chosen, Chosen::One(_));
    let act = |name: &str| {
        let own: VmSettings = client::post(&(route(name)? + "/settings"), &request)?;
        warn(&own.warnings);
        Ok(own)
    };
    chosen.each(output, act, |VmSettings { vm, settings, .. }| match settings.iter() {
        _ if settings.is_empty() => format!("{vm} has no settings of its own"),
        all if is_one => table(all.map(|(key, value)| [key.clone(), value.clone()])),
        all => table(all.map(|(key, value)| [vm.clone(), key.clone(), value.clone()])),
    })
}

pub fn route(name: &str) -> Result<String> {
    let vm = VmRef::parse(name)
        .with_context(|| format!("{name:?} is not a VM's name; see xfilter vm list"))?;
    Ok(format!("/v1/vms/{vm}"))
}

fn announce(vm: &Vm) -> String {
    let protected = match (vm.mode, vm.paused_until) {
        (Mode::Observe, _) => format!("{} is observed, and nothing is blocked", vm.name),
        (_, Some(until)) => format!("{} is protected, but paused until {until:.0}", vm.name),
        _ => format!("{} is protected", vm.name),
    };
    match &vm.kernel {
        Some(kernel) => format!("{protected}; it runs Linux {kernel}"),
        None if vm.domain.as_ref().is_some_and(|domain| domain.state == "stopped") => {
            format!("{protected}, from when it starts")
        }
        None => {
            format!("{protected}, by header rules only for now: {}", or_dash(vm.reason.as_ref()))
        }
    }
}

fn describe(vm: &Vm) -> String {
    let kernel = vm
        .kernel
        .clone()
        .unwrap_or_else(|| format!("not recognised: {}", or_dash(vm.reason.as_ref())));
    let note = vm.inspector_note.as_ref().map(|note| format!(" ({note})"));
    let mut facts = vec![
        ("name", vm.name.clone()),
        ("uuid", or_dash(vm.uuid)),
        ("phase", vm.phase.clone()),
        ("chosen by", if vm.by_pattern { "the configuration" } else { "command" }.into()),
        ("kernel", kernel),
        ("profile", or_dash(vm.profile.as_ref())),
        ("memory", or_dash(vm.memory.as_ref())),
        ("senders", or_dash(vm.describe_senders())),
        ("inspector", or_dash(vm.inspector.as_ref()) + &note.unwrap_or_default()),
        match &vm.domain {
            Some(Domain { name, number, state }) => {
                let number = number.map(|number| format!(", number {number}")).unwrap_or_default();
                ("domain", format!("{name} ({state}) in {}{number}", vm.toolstack))
            }
            None => ("monitor", vm.qmp.to_string_lossy().escape_debug().to_string()),
        },
    ];
    facts
        .extend(vm.settings.iter().map(|(key, value)| ("own setting", format!("{key} = {value}"))));
    facts.extend(vm.unfit_rules.iter().flatten().map(|note| ("warning", note.clone())));
    facts.extend(vm.paused_until.map(|until| ("paused until", format!("{until:.0}"))));
    if let Some(openstack) = &vm.openstack {
        facts.push(("instance", or_dash(openstack.instance.as_ref())));
        facts.push((
            "project",
            format!(
                "{} ({})",
                or_dash(openstack.project.as_ref()),
                or_dash(openstack.project_id.as_ref())
            ),
        ));
    }
    facts.extend(vm.ports.iter().map(|port| {
        let state: Vec<_> =
            [port.hook.as_deref().or(Some("not filtered")), port.problem.as_deref()]
                .into_iter()
                .flatten()
                .collect();
        ("tap", format!("{} ({})", port.name, state.join(": ")))
    }));
    let counters = serde_json::to_value(vm.counters).unwrap_or_default();
    let members = [&vm.policy, &counters].into_iter().filter_map(Value::as_object).flatten();
    let members = members.map(|(name, value)| [name.replace('_', " "), plain(value)]);
    table(facts.into_iter().map(|(name, value)| [name.into(), value]).chain(members))
}

fn plain(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) if items.is_empty() => "-".into(),
        Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join("\n"),
        Value::Object(members) => {
            let lines: Vec<_> = members
                .iter()
                .map(|(name, value)| format!("{name} {}", plain(value).replace('\n', ", ")))
                .collect();
            lines.join(if members.values().any(Value::is_object) { "\n" } else { ", " })
        }
        other => other.to_string(),
    }
}

pub fn processes(name: &str, output: Output) -> Result<()> {
    output.show(&client::get(&(route(name)? + "/processes"))?, |processes: &Vec<Process>| {
        titled(
            ["PID", "UID", "COMM"],
            processes.iter().map(|p| [p.pid.to_string(), p.uid.to_string(), p.comm.clone()]),
        )
    })
}

pub fn sockets(name: &str, output: Output) -> Result<()> {
    let address =
        |ip: Option<IpAddr>, port: Option<u16>| or_dash(ip.zip(port).map(SocketAddr::from));
    let row = |socket: &Socket| {
        [
            socket.proto.clone(),
            or_dash(socket.state.as_ref()),
            address(socket.local_ip, Some(socket.local_port)),
            address(socket.remote_ip, socket.remote_port),
            socket.pid.to_string(),
            socket.uid.to_string(),
            socket.comm.clone(),
        ]
    };
    output.show(&client::get(&(route(name)? + "/sockets"))?, |sockets: &Vec<Socket>| {
        titled(["PROTO", "STATE", "LOCAL", "REMOTE", "PID", "UID", "COMM"], sockets.iter().map(row))
    })
}
