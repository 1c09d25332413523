//! What to ask the inspector about a held packet, and what its answer means.

use std::fmt;
use std::net::SocketAddr;
use std::num::NonZeroU32;

use xfilter_inspector::{self as inspector, Filter, Found, Origin, Query, Task, Who};
use xfilter_model::{DATAGRAM_EPOCHS, Known, Lifetime};
use xfilter_packets::{Kind, Packet};
use xfilter_rules::{Parent, Process, Proto, Question, Rule, Sender};

const L2TP: Proto = Proto::new(115);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blindness {
    /// No search has got through to the guest yet.
    Awaited,
    /// It has migrated here, and its memory is yet to be complete or recognised.
    Arriving,
    Unreadable,
    /// The helper has crashed or hangs, which counts as the agent being away.
    Helperless,
}

/// Why no sender is named.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doubt {
    Inspector(inspector::Doubt),
    /// A traversal has left out the processes that no rule could match.
    Skipped,
    PortReused,
    /// The guest could not be read at all.
    Blind(Blindness),
}

impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Inspector(doubt) => return doubt.fmt(f),
            Self::Skipped => "no rule could match it",
            Self::PortReused => "its port may have changed hands",
            Self::Blind(Blindness::Helperless) => "the helper does not answer",
            Self::Blind(Blindness::Arriving) => "the guest is still migrating",
            Self::Blind(_) => "the kernel is not recognised",
        })
    }
}

/// What a lookup told about a packet.
#[derive(Clone, Debug)]
pub struct Attribution {
    pub sender: Sender,
    pub accepted: bool,
    /// How long the flow can be taken to have this sender.
    pub lifetime: Lifetime,
    pub doubt: Option<Doubt>,
    pub candidates: Vec<Task>,
    /// Where no one process is named: all who could have sent it, or none if they cannot be listed.
    pub suspects: Vec<Sender>,
    /// It is a SYN whose socket was closed before any answer.
    pub is_abandoned: bool,
    /// The sender is the user of a socket that no process holds.
    pub is_unheld: bool,
}

impl Attribution {
    pub fn unknown(doubt: Doubt, lifetime: Lifetime) -> Self {
        Self {
            sender: Sender::Unknown,
            accepted: false,
            lifetime,
            doubt: Some(doubt),
            candidates: Vec::new(),
            suspects: Vec::new(),
            is_abandoned: false,
            is_unheld: false,
        }
    }

    pub fn blind(blindness: Blindness) -> Self {
        Self::unknown(Doubt::Blind(blindness), Lifetime::Epochs(0))
    }

    pub fn blindness(&self) -> Option<Blindness> {
        match self.doubt {
            Some(Doubt::Blind(blindness)) => Some(blindness),
            _ => None,
        }
    }

    /// The sender as rules and detectors take it. With no helper nobody has looked, so not even
    /// "unknown" may be held against the packet.
    pub fn looked_up(&self) -> Option<&Sender> {
        (self.blindness() != Some(Blindness::Helperless)).then_some(&self.sender)
    }

    pub fn new(found: Found, proto: Proto, boot: u64) -> Self {
        let lifetime = match found.who {
            // Without ports, all its senders share one flow.
            Who::Process { .. } | Who::User { .. } | Who::Other if proto == L2TP => {
                Lifetime::Packet
            }
            Who::Unknown(_) => Lifetime::Epochs(0),
            _ if proto != Proto::TCP => Lifetime::Epochs(DATAGRAM_EPOCHS),
            Who::Process { raw: false, .. } | Who::Other if !found.transient => Lifetime::Flow,
            _ => Lifetime::Epochs(0),
        };
        let (mut doubt, is_unheld) =
            (None, found.transient && matches!(found.who, Who::User { .. }));
        let sender = match found.who {
            Who::Process {
                task: Task { pid, uid, comm, start_ns },
                parents,
                cgroup,
                executable,
                image,
                ..
            } => {
                let parent = |Task { pid, comm, start_ns, .. }| Parent { pid, comm, start_ns };
                Sender::Process(Process {
                    pid,
                    uid,
                    comm,
                    boot,
                    start_ns,
                    cgroup,
                    exe: executable,
                    image: NonZeroU32::new(image),
                    parents: parents.into_iter().map(parent).collect(),
                })
            }
            Who::User { uid, cgroup } => Sender::User { uid, cgroup },
            Who::Kernel => Sender::Kernel,
            // Like the kernel, it matches no rule that names a sender, and is not suspect.
            Who::Other => {
                doubt = Some(Doubt::Skipped);
                Sender::Kernel
            }
            Who::Unknown(reason) => {
                doubt = Some(Doubt::Inspector(reason));
                Sender::Unknown
            }
        };
        Self {
            sender,
            accepted: found.accepted,
            lifetime,
            doubt,
            candidates: found.candidates,
            suspects: Vec::new(),
            is_abandoned: found.abandoned,
            is_unheld,
        }
    }

    /// For the record, where a sender that a filtered traversal skipped must not pass for the kernel.
    pub fn named(&self) -> &Sender {
        if self.doubt.is_some() { &Sender::Unknown } else { &self.sender }
    }

    pub fn describe(&self) -> String {
        let sender = match &self.sender {
            Sender::Process(Process { pid, uid, comm, .. }) => {
                format!("process pid={pid} uid={uid} comm=\"{comm}\"")
            }
            Sender::User { uid, .. } => format!("user uid={uid}"),
            Sender::Kernel => if self.doubt.is_some() { "other" } else { "kernel" }.into(),
            Sender::Unknown => {
                format!(
                    "unknown reason=\"{}\"",
                    self.doubt.map(|it| it.to_string()).unwrap_or_default()
                )
            }
        };
        let cgroup =
            self.sender.cgroup().map(|cgroup| format!(" cgroup=\"{cgroup}\"")).unwrap_or_default();
        let pids: Vec<String> = self.candidates.iter().map(|task| task.pid.to_string()).collect();
        if pids.is_empty() {
            sender + &cgroup
        } else {
            format!("{sender}{cgroup} candidates={}", pids.join(","))
        }
    }
}

pub fn query(packet: &Packet, known: &Known, is_offloaded: bool) -> Query {
    let flow = &packet.flow;
    // A socket may be gone by now, and its last packets must not fall to whoever holds a raw one.
    let ends_a_flow = packet.kind == Kind::Reset
        || (flow.proto == Proto::TCP && known.seen && known.situation.is_some());
    let origin = if packet.kind == Kind::Opening && packet.syn.is_none() {
        Origin::OnlyRaw
    } else if ends_a_flow || is_offloaded {
        Origin::NotRaw
    } else if packet.is_bare_syn {
        Origin::Crafted
    } else {
        Origin::Any
    };
    let (src, dst) =
        (SocketAddr::new(flow.src, flow.src_port), SocketAddr::new(flow.dst, flow.dst_port));
    Query { proto: flow.proto.number(), src, dst, syn: packet.syn, origin }
}

/// The only processes whose sockets can change the verdicts, if the rules allow saying so.
pub fn filter<'a>(questions: &[Question], rules: impl Iterator<Item = &'a Rule>) -> Option<Filter> {
    let mut filter = Filter::default();
    for rule in rules.filter(|rule| {
        rule.names_sender() && questions.iter().any(|question| question.concerns(rule))
    }) {
        // A filter cannot tell an unknown sender from a bystander.
        if questions.iter().any(|question| question.suspects_unknown(rule)) {
            return None;
        }
        // A generated rule covers children too, whatever their pids.
        match rule.sender.pid.filter(|_| rule.identity().is_none()) {
            Some(pid) => filter.pids.push(pid),
            None => filter.uids.push(rule.sender.uid?),
        }
    }
    Some(filter)
}
