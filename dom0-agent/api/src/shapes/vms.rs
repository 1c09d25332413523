//! VMs, and what is read from their guests.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

use clap::ValueEnum;
use jiff::Timestamp;
use o2o::o2o;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;
use xfilter_agent::Status;
use xfilter_config::describe;
use xfilter_datapath::{Hook, Placement};
use xfilter_guest::Source;
use xfilter_inspector::{self as inspector, SocketKind, printable};
use xfilter_model::{self as model, Machine};

use super::all;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema, ValueEnum, o2o,
)]
#[map_owned(model::Mode)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// Drop and hold nothing, and record the rules that would be made
    Observe,
    /// Carry out the rules, and make new ones
    #[default]
    Enforce,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Protect {
    pub name: String,
    /// Both of these, or neither for a toolstack's domain.
    #[schema(value_type = Option<String>)]
    pub qmp: Option<PathBuf>,
    pub tap: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<Mode>,
}

/// The defaults are for reading an older agent that is still running.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Vm {
    pub name: String,
    pub uuid: Option<Uuid>,
    /// Empty for a toolstack's domain.
    #[schema(value_type = String)]
    pub qmp: PathBuf,
    /// The first of `ports`, or empty.
    pub tap: String,
    /// `detection`, `inspection`, `stopped` while it has no port, `unfiltered` if all are refused,
    /// or in a list `failed`, with a `reason`.
    pub phase: String,
    pub mode: Mode,
    pub paused_until: Option<Timestamp>,
    /// The configuration chose it, and no command.
    pub by_pattern: bool,
    /// `libvirt`, `xen`, `proxmox`, `incus`, or `qemu` for a bare one.
    pub toolstack: String,
    pub domain: Option<Domain>,
    pub openstack: Option<OpenStack>,
    pub ports: Vec<VmPort>,
    /// The settings in force, under the names that the file uses.
    pub policy: serde_json::Value,
    /// Those of them that were given to this VM by command.
    pub settings: BTreeMap<String, String>,
    pub kernel: Option<String>,
    /// Why there is no kernel.
    pub reason: Option<String>,
    /// `guest RAM`, a stored profile's name, or a BTF file's path.
    pub profile: Option<String>,
    /// `mapped`, `process`, `foreign` or `libvmi`.
    pub memory: Option<String>,
    /// Where senders are found: `agent`, `hypervisor` or `helper`.
    pub inspector: Option<String>,
    /// Why not in Xen, or what is wrong with the helper.
    pub inspector_note: Option<String>,
    /// How senders are found: by the `probe` in the host's kernel, or from `held` packets alone.
    pub sender_path: Option<String>,
    /// Why not by the probe.
    pub sender_path_note: Option<String>,
    /// Which rules cannot apply in its guest, and why. It is there only if this one VM was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unfit_rules: Option<Vec<String>>,
    /// `tcx` or `clsact`.
    pub hook: String,
    pub counters: Counters,
}

impl From<Status> for Vm {
    fn from(status: Status) -> Self {
        let Status { vm, phase, policy, paused_until, run, ports, kernel, hook, counters } = status;
        let (qmp, tap) = match vm.machine.clone() {
            Machine::Qemu { qmp, tap } => (qmp, tap),
            _ => (PathBuf::new(), ports.first().map(|it| it.name.clone()).unwrap_or_default()),
        };
        let (protection, reason, kernel) =
            (vm.protection(), kernel.as_ref().err().cloned(), kernel.as_ref().ok());
        Self {
            name: vm.id.name.clone(),
            uuid: vm.id.uuid,
            qmp,
            tap,
            phase: phase.to_string(),
            mode: policy.mode.into(),
            paused_until,
            by_pattern: protection.by_pattern,
            toolstack: vm.machine.as_ref().into(),
            domain: protection
                .domain
                .map(|name| Domain { number: vm.number(), ..Domain::new(&name, run) }),
            openstack: protection.openstack.map(Into::into),
            ports: all(ports),
            policy: describe(&policy),
            settings: vm.settings().as_ref().clone(),
            kernel: kernel.map(|it| it.release.clone()),
            profile: kernel.map(|it| it.profile.to_string()),
            reason,
            memory: kernel.map(|it| it.memory.into()),
            inspector: kernel.map(|it| it.inspector.to_string()),
            inspector_note: kernel.and_then(|it| it.inspector_note.clone()),
            sender_path: kernel
                .map(|it| if it.why_no_probe.is_none() { "probe" } else { "held" }.into()),
            sender_path_note: kernel.and_then(|it| it.why_no_probe.clone()),
            hook: if hook == Hook::Tcx { "tcx" } else { "clsact" }.into(),
            counters: counters.into(),
            unfit_rules: None,
        }
    }
}

fn hook_name(placement: Placement) -> String {
    match placement {
        Placement::Tcx => "tcx",
        Placement::Clsact => "clsact",
        Placement::Ingress | Placement::BehindLimit => "ingress",
    }
    .into()
}

impl Vm {
    /// One whose thread does not answer.
    pub(crate) fn failed(vm: &xfilter_agent::Vm, error: &anyhow::Error) -> Self {
        let policy = vm.policy();
        Self {
            name: vm.id.name.clone(),
            uuid: vm.id.uuid,
            phase: "failed".into(),
            mode: policy.mode.into(),
            policy: describe(&policy),
            reason: Some(format!("{error:#}")),
            ..Self::default()
        }
    }

    pub fn is_probed(&self) -> bool {
        self.sender_path.as_deref() == Some("probe")
    }

    /// How its senders are found, in words.
    pub fn describe_senders(&self) -> Option<String> {
        let Counters { probe_verdicts, lookups, probed_lookups, .. } = self.counters;
        let missed = lookups.saturating_sub(probed_lookups);
        match &self.sender_path_note {
            Some(why) => Some(format!("from held packets ({why})")),
            None if probe_verdicts + lookups == 0 => {
                self.is_probed().then(|| "by the probe, which has not been needed yet".into())
            }
            None => self.is_probed().then(|| {
                format!("by the probe: {probe_verdicts} decided, {probed_lookups} left to the agent, {missed} missed")
            }),
        }
    }

    pub fn runs(&self) -> bool {
        self.domain.as_ref().map_or(self.phase != "stopped", |d| d.state == "running")
    }

    /// It runs, and its senders should be found and cannot be.
    pub fn is_unreadable(&self) -> bool {
        self.runs() && self.kernel.is_none() && self.policy["introspection"] == "on"
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ChangeSettings {
    /// Values as the configuration would have them, by name. Null removes one.
    pub settings: BTreeMap<String, Option<String>>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct VmSettings {
    pub vm: String,
    pub settings: BTreeMap<String, String>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Domain {
    pub name: String,
    pub number: Option<u32>,
    /// `stopped`, `starting`, `running`, `paused`, or `unknown` until libvirt or Xen has been heard.
    pub state: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, o2o)]
#[from_owned(model::OpenStack)]
pub struct OpenStack {
    pub instance: Option<String>,
    pub project: Option<String>,
    pub project_id: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema, o2o)]
#[from_owned(xfilter_agent::PortStatus)]
pub struct VmPort {
    pub name: String,
    /// `tcx`, `clsact` or `ingress`, if it is filtered.
    #[from(@.placement.map(hook_name))]
    pub hook: Option<String>,
    pub problem: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema, o2o)]
#[from_owned(xfilter_agent::Counters)]
#[serde(default)]
pub struct Counters {
    pub packets: u64,
    pub dropped: u64,
    /// Those that were over a limit. They count as dropped too, or where nothing is enforced in `would_drop`.
    #[serde(default)]
    pub limited: u64,
    pub held: u64,
    pub released: u64,
    pub overflowed: u64,
    pub cache_hits: u64,
    /// Packets that the probe has decided by their sender, with no lookup.
    pub probe_verdicts: u64,
    pub lookups: u64,
    /// Those of the lookups that started from the socket that the probe found.
    pub probed_lookups: u64,
    /// Those of the lookups that ran in Xen, and in a helper.
    pub hypervisor_lookups: u64,
    pub helper_lookups: u64,
    pub unknown_senders: u64,
    pub malformed: u64,
    pub lost_observations: u64,
    pub unattended: u64,
    pub shed: u64,
    pub would_drop: u64,
    pub copied: u64,
    pub passed: u64,
    pub lost_flows: u64,
}

/// How a profile fares against a running guest.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Trial {
    pub profile: String,
    pub stored: bool,
    pub fits: bool,
    pub problem: Option<String>,
    /// The entries in which it disagrees with the guest's own tables, if the guest has any.
    pub differences: Option<Vec<String>>,
}

impl From<xfilter_guest::Trial> for Trial {
    fn from(xfilter_guest::Trial { source, outcome, differences }: xfilter_guest::Trial) -> Self {
        Self {
            profile: source.to_string(),
            stored: matches!(source, Source::Stored(_)),
            fits: outcome.is_ok() && differences.as_ref().is_none_or(Vec::is_empty),
            problem: outcome.err(),
            differences,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema, o2o)]
#[from_owned(model::Process)]
pub struct Process {
    pub pid: u32,
    pub uid: u32,
    pub comm: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Socket {
    pub proto: String,
    pub state: Option<String>,
    #[schema(value_type = Option<String>)]
    pub local_ip: Option<IpAddr>,
    /// A raw socket's protocol, and a packet socket's ethertype.
    pub local_port: u16,
    #[schema(value_type = Option<String>)]
    pub remote_ip: Option<IpAddr>,
    pub remote_port: Option<u16>,
    pub inode: u64,
    pub pid: u32,
    pub uid: u32,
    pub comm: String,
}

impl From<inspector::Socket> for Socket {
    fn from(socket: inspector::Socket) -> Self {
        #[rustfmt::skip]
        const TCP_STATES: [&str; 12] = [
            "", "established", "syn-sent", "syn-recv", "fin-wait-1", "fin-wait-2", "time-wait",
            "close", "close-wait", "last-ack", "listen", "closing",
        ];
        let proto = match socket.kind {
            SocketKind::Tcp => "tcp",
            SocketKind::Udp => "udp",
            SocketKind::Ping => "icmp",
            SocketKind::Raw => "raw",
            SocketKind::Packet => "packet",
        };
        let state =
            TCP_STATES.get(usize::from(socket.state)).filter(|_| socket.kind == SocketKind::Tcp);
        let remote = Some(socket.remote).filter(|remote| !remote.ip().is_unspecified());
        Self {
            proto: proto.into(),
            state: state.map(ToString::to_string),
            local_ip: (socket.kind != SocketKind::Packet).then(|| socket.local.ip()),
            local_port: socket.local.port(),
            remote_ip: remote.map(|remote| remote.ip()),
            remote_port: remote.map(|remote| remote.port()),
            inode: socket.inode,
            pid: socket.holder.pid,
            uid: socket.holder.uid,
            comm: socket.holder.comm,
        }
    }
}

impl Domain {
    pub fn new(name: &str, run: Option<(model::State, Option<u32>)>) -> Self {
        Self {
            name: printable(name.as_bytes()),
            number: run.and_then(|(_, number)| number),
            state: run.map_or("unknown".into(), |(state, _)| state.to_string()),
        }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct HostDomain {
    pub uuid: Uuid,
    /// `libvirt`, `xen`, `proxmox` or `incus`.
    pub toolstack: String,
    pub domain: Domain,
    /// The configuration lists it under `except`.
    pub excepted: bool,
}
