//! Who, inside a guest, sent a packet.

use std::num::NonZeroU32;

/// A guest process. Its texts are already escaped for display.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Process {
    pub pid: u32,
    pub uid: u32,
    pub comm: String,
    /// Tells one boot of the guest from another.
    pub boot: u64,
    /// On the guest's monotonic clock.
    pub start_ns: u64,
    pub cgroup: Option<String>,
    /// The path of its program.
    pub exe: Option<String>,
    /// Tells one start of a program from another. A fork has its parent's, until it starts a program.
    pub image: Option<NonZeroU32>,
    /// Nearest first.
    pub parents: Vec<Parent>,
}

impl Process {
    /// The cgroup of the service or container that it belongs to.
    pub fn service(&self) -> Option<&str> {
        self.cgroup.as_deref().and_then(service_of)
    }

    /// Its service, if that would replace it with another like it: it is the main process, or one of
    /// a pool. A program that a worker has started is no worker.
    pub fn service_as_worker(&self) -> Option<&str> {
        let is_worker = self.parents.first().is_some_and(|up| up.pid == 1 || up.comm == self.comm);
        self.service().filter(|_| is_worker)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parent {
    pub pid: u32,
    pub comm: String,
    pub start_ns: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Sender {
    Process(Process),
    /// The socket exists but no process holds it.
    User {
        uid: u32,
        cgroup: Option<String>,
    },
    Kernel,
    Unknown,
}

impl Sender {
    pub fn uid(&self) -> Option<u32> {
        match self {
            Self::Process(Process { uid, .. }) | Self::User { uid, .. } => Some(*uid),
            Self::Kernel | Self::Unknown => None,
        }
    }

    pub fn cgroup(&self) -> Option<&str> {
        match self {
            Self::Process(Process { cgroup, .. }) | Self::User { cgroup, .. } => cgroup.as_deref(),
            Self::Kernel | Self::Unknown => None,
        }
    }

    pub fn process(&self) -> Option<&Process> {
        match self {
            Self::Process(process) => Some(process),
            _ => None,
        }
    }

    /// The cgroup of the service or container that the sender belongs to.
    pub fn service(&self) -> Option<&str> {
        self.cgroup().and_then(service_of)
    }
}

/// Login sessions are left out: their user gets a new one with every login, so a rule narrowed to
/// one would stop nothing.
fn service_of(cgroup: &str) -> Option<&str> {
    let is_login = cgroup.split('/').nth(1) == Some("user.slice");
    (cgroup != "/" && cgroup != "/init.scope" && !is_login).then_some(cgroup)
}
