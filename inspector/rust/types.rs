//! The inspector's inputs and results, as Rust values. Texts have been through `printable`.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::sys::{self, *};
use crate::text::{from_c, printable};

/// What a packet itself tells about the socket that made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    Any,
    NotRaw,
    /// Probably raw, though an oddly tuned TCP socket could have made it.
    Crafted,
    OnlyRaw,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Query {
    /// 1 stands for ICMPv6 too.
    pub proto: u8,
    pub src: SocketAddr,
    pub dst: SocketAddr,
    /// The sequence number, if the packet is a SYN.
    pub syn: Option<u32>,
    pub origin: Origin,
}

impl From<&Query> for xf_flow {
    fn from(query: &Query) -> Self {
        let address = |socket: SocketAddr| {
            let v6 = match socket.ip() {
                IpAddr::V4(v4) => v4.to_ipv6_mapped(),
                IpAddr::V6(v6) => v6,
            };
            let octets = v6.octets();
            xf_address {
                word: std::array::from_fn(|i| u32::from_ne_bytes(octets.as_chunks().0[i])),
            }
        };
        let flags = query.syn.map_or(0, |_| XF_FLOW_SYN)
            | match query.origin {
                Origin::Any => 0,
                Origin::NotRaw => XF_FLOW_NOT_RAW,
                Origin::Crafted => XF_FLOW_CRAFTED,
                Origin::OnlyRaw => XF_FLOW_ONLY_RAW | XF_FLOW_CRAFTED,
            };
        let (src_port, dst_port) = (query.src.port(), query.dst.port());
        Self {
            tuple: xf_tuple {
                src: address(query.src),
                dst: address(query.dst),
                src_port,
                dst_port,
            },
            seq: query.syn.unwrap_or(0),
            proto: query.proto,
            flags: flags.to_le_bytes()[0],
        }
    }
}

/// A process passes if its pid or its uid is listed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Filter {
    pub pids: Vec<u32>,
    pub uids: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    pub pid: u32,
    pub uid: u32,
    pub comm: String,
    pub start_ns: u64,
}

impl From<&xf_task> for Task {
    fn from(task: &xf_task) -> Self {
        Self { pid: task.pid, uid: task.uid, comm: from_c(&task.comm), start_ns: task.start_ns }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Doubt {
    NoSocket,
    Abandoned,
    Ambiguous,
    Torn,
    TooManySteps,
}

impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoSocket => "no socket fits",
            Self::Abandoned => "its socket was closed before any answer",
            Self::Ambiguous => "no single process fits",
            Self::Torn => "guest memory is inconsistent",
            Self::TooManySteps => "the step limit was reached",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Who {
    Process {
        task: Task,
        parents: Vec<Task>,
        cgroup: Option<String>,
        executable: Option<String>,
        /// See `xf_image`.
        image: u32,
        raw: bool,
    },
    User {
        uid: u32,
        cgroup: Option<String>,
    },
    Kernel,
    /// None of the filter's processes.
    Other,
    Unknown(Doubt),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Found {
    pub who: Who,
    pub accepted: bool,
    pub transient: bool,
    /// It is a SYN whose socket was closed before any answer.
    pub abandoned: bool,
    /// The inode of a UDP socket whose port may have changed hands since the packet was sent.
    pub rebindable: Option<u64>,
    pub candidates: Vec<Task>,
    /// Where no one process is named: all who could have sent it, or none if they cannot be listed.
    /// Pid 0 stands for the user of a socket that no process holds.
    pub suspects: Vec<Task>,
}

impl Found {
    pub fn unknown(doubt: Doubt) -> Self {
        let (who, candidates, suspects) = (Who::Unknown(doubt), Vec::new(), Vec::new());
        Self {
            who,
            accepted: false,
            transient: false,
            abandoned: doubt == Doubt::Abandoned,
            rebindable: None,
            candidates,
            suspects,
        }
    }

    /// For one that comes from another process.
    #[must_use]
    pub fn made_printable(mut self) -> Self {
        let (task, parents, paths) = match &mut self.who {
            Who::Process { task, parents, cgroup, executable, .. } => {
                (Some(task), &mut parents[..], [cgroup.as_mut(), executable.as_mut()])
            }
            Who::User { cgroup, .. } => (None, &mut [][..], [cgroup.as_mut(), None]),
            _ => (None, &mut [][..], [None, None]),
        };
        let others = self.candidates.iter_mut().chain(&mut self.suspects);
        let names = task.into_iter().chain(parents).chain(others).map(|task| &mut task.comm);
        for text in names.chain(paths.into_iter().flatten()) {
            // Escaping makes a byte into four at most.
            *text = printable(&text.as_bytes()[..text.len().min(4 * XF_PATH_BYTES as usize)]);
        }
        self
    }
}

impl From<&xf_lookup> for Found {
    fn from(lookup: &xf_lookup) -> Self {
        let tasks = |tasks: &[xf_task], count: u32| {
            tasks.iter().take(count as usize).map(Task::from).collect()
        };
        let path = |text: &[_]| Some(from_c(text)).filter(|path| !path.is_empty());
        let cgroup = path(&lookup.cgroup);
        let who = match (lookup.kind, lookup.doubt) {
            (XF_SENDER_PROCESS | XF_SENDER_RAW, _) => Who::Process {
                task: (&lookup.task).into(),
                parents: tasks(&lookup.parents, lookup.parent_count),
                cgroup,
                executable: path(&lookup.executable),
                image: lookup.image,
                raw: lookup.kind == XF_SENDER_RAW,
            },
            (XF_SENDER_USER, _) => Who::User { uid: lookup.task.uid, cgroup },
            (XF_SENDER_KERNEL, _) => Who::Kernel,
            (XF_SENDER_OTHER, _) => Who::Other,
            (_, XF_DOUBT_NO_SOCKET) => Who::Unknown(Doubt::NoSocket),
            (_, XF_DOUBT_ABANDONED) => Who::Unknown(Doubt::Abandoned),
            (_, XF_DOUBT_AMBIGUOUS) => Who::Unknown(Doubt::Ambiguous),
            (_, XF_DOUBT_TOO_MANY_STEPS) => Who::Unknown(Doubt::TooManySteps),
            _ => Who::Unknown(Doubt::Torn),
        };
        let candidates = tasks(&lookup.candidates, lookup.candidate_count);
        Self {
            who,
            accepted: lookup.accepted,
            transient: lookup.transient,
            abandoned: lookup.doubt == XF_DOUBT_ABANDONED
                && matches!(lookup.kind, XF_SENDER_USER | XF_SENDER_UNKNOWN),
            rebindable: (lookup.rebindable != 0).then_some(lookup.rebindable),
            candidates,
            suspects: tasks(&lookup.suspects, lookup.suspect_count),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketKind {
    Tcp,
    Udp,
    Ping,
    Raw,
    Packet,
}

#[derive(Clone, Debug)]
pub struct Socket {
    pub inode: u64,
    pub kind: SocketKind,
    /// The kernel's `TCP_*` number.
    pub state: u8,
    /// A raw socket has its protocol as the port, and a packet socket its ethertype.
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub holder: Task,
}

impl From<&sys::xf_socket> for Socket {
    fn from(socket: &sys::xf_socket) -> Self {
        let address = |address: xf_address, port| {
            let words = address.word.map(u32::to_ne_bytes);
            let octets: [u8; 16] = std::array::from_fn(|i| words.as_flattened()[i]);
            SocketAddr::new(Ipv6Addr::from(octets).to_canonical(), port)
        };
        Self {
            inode: socket.inode,
            kind: match socket.kind {
                XF_SOCKET_TCP => SocketKind::Tcp,
                XF_SOCKET_UDP => SocketKind::Udp,
                XF_SOCKET_PING => SocketKind::Ping,
                XF_SOCKET_RAW => SocketKind::Raw,
                _ => SocketKind::Packet,
            },
            state: socket.state,
            local: address(socket.tuple.src, socket.tuple.src_port),
            remote: address(socket.tuple.dst, socket.tuple.dst_port),
            holder: (&socket.holder).into(),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Details {
    /// When the guest's youngest process started.
    pub youngest_start_ns: u64,
    /// Absent once the process has gone.
    pub command_line: Option<Vec<String>>,
}
