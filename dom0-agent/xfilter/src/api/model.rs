//! The JSON that the API and `--json` speak. Fields may be added, and never removed or changed.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use xfilter_guest::{Source, libvirt};
use xfilter_inspector::{self as inspector, SocketKind, Task};
use xfilter_rules::{Entry, RuleId};

use crate::config::Mode;

#[derive(Debug, Serialize, Deserialize)]
pub struct Problem {
    pub error: String,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Protect {
    pub name: String,
    /// Both of these, or neither for a libvirt domain.
    pub qmp: Option<PathBuf>,
    pub tap: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<Mode>,
}

/// The defaults are for reading an older agent that is still running.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Vm {
    pub name: String,
    pub uuid: Option<Uuid>,
    /// Empty for a libvirt domain.
    pub qmp: PathBuf,
    /// The first of `ports`, or empty.
    pub tap: String,
    /// `detection`, `inspection`, `stopped` while it has no port, or `unfiltered` if all are refused.
    pub phase: String,
    pub mode: Mode,
    pub paused_until: Option<Timestamp>,
    /// The configuration chose it, and no command.
    pub by_pattern: bool,
    pub domain: Option<Domain>,
    pub openstack: Option<OpenStack>,
    pub ports: Vec<VmPort>,
    /// The settings in force, under the names that the file uses.
    pub policy: serde_json::Value,
    pub kernel: Option<String>,
    /// Why there is no kernel.
    pub reason: Option<String>,
    /// `guest RAM`, or a stored profile's name.
    pub profile: Option<String>,
    /// `mapped` or `process`.
    pub memory: Option<String>,
    /// `tcx` or `clsact`.
    pub hook: String,
    pub counters: Counters,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Domain {
    pub name: String,
    pub number: Option<u32>,
    /// `stopped`, `starting`, `running`, `paused`, or `unknown` until libvirt has been heard.
    pub state: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenStack {
    pub instance: Option<String>,
    pub project: Option<String>,
    pub project_id: Option<String>,
}

impl From<libvirt::OpenStack> for OpenStack {
    fn from(libvirt::OpenStack { instance, project, project_id }: libvirt::OpenStack) -> Self {
        Self { instance, project, project_id }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct VmPort {
    pub name: String,
    /// `tcx`, `clsact` or `ingress`, if it is filtered.
    pub hook: Option<String>,
    pub problem: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Host {
    pub version: String,
    pub config: PathBuf,
    pub paused_until: Option<Timestamp>,
    pub braked_until: Option<Timestamp>,
    /// `None` while nothing calls for libvirt.
    pub libvirt: Option<Libvirt>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Libvirt {
    pub uri: String,
    pub problem: Option<String>,
}

/// Without a VM, these are for the whole host.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pause {
    pub vm: Option<String>,
    pub for_secs: u64,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Resume {
    pub vm: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Paused {
    pub vm: Option<String>,
    /// `None` if it is not paused.
    pub until: Option<Timestamp>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    pub packets: u64,
    pub dropped: u64,
    pub held: u64,
    pub released: u64,
    pub overflowed: u64,
    pub cache_hits: u64,
    pub lookups: u64,
    pub unknown_senders: u64,
    pub malformed: u64,
    pub lost_observations: u64,
    pub unattended: u64,
    pub shed: u64,
    pub would_drop: u64,
    pub copied: u64,
}

pub fn profile_name(source: &Source) -> String {
    match source {
        Source::GuestRam => "guest RAM".into(),
        Source::Stored(name) => name.clone(),
    }
}

/// How a profile fares against a running guest.
#[derive(Debug, Serialize, Deserialize)]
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
            profile: profile_name(&source),
            stored: source != Source::GuestRam,
            fits: outcome.is_ok() && differences.as_ref().is_none_or(Vec::is_empty),
            problem: outcome.err().map(|error| error.to_string()),
            differences,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub uid: u32,
    pub comm: String,
}

impl From<Task> for Process {
    fn from(Task { pid, uid, comm, .. }: Task) -> Self {
        Self { pid, uid, comm }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Socket {
    pub proto: String,
    pub state: Option<String>,
    pub local_ip: Option<IpAddr>,
    /// A raw socket's protocol, and a packet socket's ethertype.
    pub local_port: u16,
    pub remote_ip: Option<IpAddr>,
    pub remote_port: Option<u16>,
    pub inode: u64,
    #[serde(flatten)]
    pub holder: Process,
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
            holder: socket.holder.into(),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AddRule {
    pub rule: String,
    pub ttl_secs: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Added {
    pub rules: Vec<Rule>,
    /// Generated rules that a new `allow` covers, and has removed.
    #[serde(default)]
    pub lifted: Vec<Rule>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Port {
    One(u16),
    Range(String),
}

/// `None` is a wildcard.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rule {
    pub id: RuleId,
    pub action: String,
    pub vm: Option<String>,
    pub ip: Option<String>,
    pub port: Option<Port>,
    pub proto: Option<String>,
    pub pid: Option<u32>,
    pub uid: Option<u32>,
    pub cgroup: Option<String>,
    pub ancestor: Option<u32>,
    pub comm: Option<String>,
    pub initiated: bool,
    pub origin: String,
    pub unattributed: bool,
    pub hits: u64,
    pub created: Timestamp,
    pub last_hit: Option<Timestamp>,
    /// When it goes unless it is hit again.
    pub expires: Option<Timestamp>,
    pub text: String,
}

impl From<Entry> for Rule {
    fn from(entry: Entry) -> Self {
        fn text(value: Option<impl fmt::Display>) -> Option<String> {
            value.map(|value| value.to_string())
        }
        let (expires, rule) = (entry.deadline(), entry.rule);
        Self {
            id: entry.id,
            action: rule.action.to_string(),
            vm: text(rule.vm.as_ref()),
            ip: rule.target.ip_text(),
            port: rule.target.port.map(|ports| {
                if ports.first == ports.last {
                    Port::One(ports.first)
                } else {
                    Port::Range(ports.to_string())
                }
            }),
            proto: text(rule.target.proto),
            initiated: rule.initiated,
            origin: if rule.generated.is_some() { "auto" } else { "manual" }.into(),
            unattributed: rule.generated.as_ref().is_some_and(|generated| generated.unattributed),
            hits: entry.hits,
            created: entry.created,
            last_hit: entry.last_hit,
            expires,
            text: rule.to_string(),
            pid: rule.sender.pid,
            uid: rule.sender.uid,
            ancestor: rule.sender.ancestor,
            cgroup: rule.sender.cgroup,
            comm: rule.sender.comm,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    /// Counts from 1 each time the agent starts.
    pub seq: u64,
    pub time: Timestamp,
    pub kind: String,
    pub vm: Option<String>,
    /// An operator should hear of it.
    #[serde(default)]
    pub alert: bool,
    pub message: String,
    #[serde(flatten)]
    pub details: serde_json::Map<String, serde_json::Value>,
}
