//! `xfilter vm`, `ps` and `sockets`

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Subcommand;
use xfilter_rules::VmRef;

use super::client;
use super::output::{Output, or_dash, table, titled};
use crate::api::model::{Process, Protect, Socket, Vm};

#[derive(Subcommand)]
pub enum Command {
    /// Start filtering a running QEMU
    Protect {
        /// What rules and events call the VM
        name: String,
        /// QEMU's monitor socket
        #[arg(long, value_name = "PATH")]
        qmp: PathBuf,
        /// The guest's tap device
        #[arg(long, value_name = "IF")]
        tap: String,
    },
    /// Stop filtering a VM; its rules are kept
    Unprotect { name: String },
    /// List the protected VMs
    List,
    /// Show a VM's kernel and counters
    Show { name: String },
}

impl Command {
    pub fn run(self, output: Output) -> Result<()> {
        match self {
            Self::Protect { name, qmp, tap } => {
                let vm = client::post(
                    "/v1/vms",
                    &Protect { name, qmp: std::path::absolute(qmp)?, tap },
                )?;
                output.show(&vm, |vm: &Vm| match &vm.kernel {
                    Some(kernel) => format!("{} is protected; it runs Linux {kernel}", vm.name),
                    None => format!(
                        "{} is protected, by header rules only for now: {}",
                        vm.name,
                        or_dash(vm.reason.as_ref())
                    ),
                })
            }
            Self::Unprotect { name } => output.show(&client::delete(&route(&name)?)?, |vm: &Vm| {
                format!("{} is no longer protected", vm.name)
            }),
            Self::List => output.show(&client::get("/v1/vms")?, |vms: &Vec<Vm>| {
                let row = |vm: &Vm| {
                    [
                        vm.name.clone(),
                        vm.phase.clone(),
                        or_dash(vm.kernel.as_ref()),
                        vm.tap.clone(),
                        vm.counters.dropped.to_string(),
                    ]
                };
                titled(["NAME", "PHASE", "KERNEL", "TAP", "DROPPED"], vms.iter().map(row))
            }),
            Self::Show { name } => output.show(&client::get(&route(&name)?)?, describe),
        }
    }
}

pub fn route(name: &str) -> Result<String> {
    let vm = VmRef::parse(name)
        .with_context(|| format!("{name:?} is not a VM's name; see xfilter vm list"))?;
    Ok(format!("/v1/vms/{vm}"))
}

fn describe(vm: &Vm) -> String {
    let kernel = vm
        .kernel
        .clone()
        .unwrap_or_else(|| format!("not recognised: {}", or_dash(vm.reason.as_ref())));
    let facts = [
        ("name", vm.name.clone()),
        ("uuid", or_dash(vm.uuid)),
        ("phase", vm.phase.clone()),
        ("kernel", kernel),
        ("profile", or_dash(vm.profile.as_ref())),
        ("memory", or_dash(vm.memory.as_ref())),
        ("monitor", vm.qmp.to_string_lossy().escape_debug().to_string()),
        ("tap", format!("{} ({})", vm.tap, vm.hook)),
    ];
    let counters = serde_json::to_value(vm.counters).unwrap_or_default();
    let counters = counters
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, count)| [name.replace('_', " "), count.to_string()]);
    table(facts.into_iter().map(|(name, value)| [name.into(), value]).chain(counters))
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
            socket.holder.pid.to_string(),
            socket.holder.uid.to_string(),
            socket.holder.comm.clone(),
        ]
    };
    output.show(&client::get(&(route(name)? + "/sockets"))?, |sockets: &Vec<Socket>| {
        titled(["PROTO", "STATE", "LOCAL", "REMOTE", "PID", "UID", "COMM"], sockets.iter().map(row))
    })
}
