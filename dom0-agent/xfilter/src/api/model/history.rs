//! Incidents, and who asked for what. These are stored as they stand, so a new field needs a default.

use std::fmt;
use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use uuid::Uuid;
use xfilter_detectors::{Registration, Wording};

use super::{OpenStack, Owner, Process, Rule};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Blocked,
    /// The rule was only recorded.
    WouldBlock,
    /// The attack was confirmed, but no rule could be made, or the detector only alerts.
    Withheld,
    Unconfirmed,
}

impl Outcome {
    pub const ALL: [Self; 4] = [Self::Blocked, Self::WouldBlock, Self::Withheld, Self::Unconfirmed];
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Incident {
    pub id: u64,
    /// When it was decided.
    pub time: Timestamp,
    pub vm: String,
    pub uuid: Option<Uuid>,
    pub openstack: Option<OpenStack>,
    pub detector: String,
    /// In words. `proto`, `ip` and `port` are what all the attempts had in common.
    pub symptom: String,
    /// The header field of a covert channel.
    #[serde(default)]
    pub field: Option<String>,
    pub proto: String,
    #[schema(value_type = Option<String>)]
    pub ip: Option<IpAddr>,
    pub port: Option<u16>,
    /// The first attempt that counted.
    pub started: Timestamp,
    pub suspected: Timestamp,
    /// What the whole VM did, in the detector's unit, such as destinations that failed.
    pub suspicion: Count,
    /// What the sender did after that.
    pub confirmation: Count,
    /// These three repeat the sender's.
    pub pid: Option<u32>,
    pub uid: Option<u32>,
    pub comm: Option<String>,
    pub sender: Option<Sender>,
    /// Holders of raw sockets that could have sent it.
    pub candidates: Vec<Process>,
    pub outcome: Outcome,
    /// Why nothing was blocked.
    pub reason: Option<String>,
    /// As it was made. For `would-block` its id is among those of the observed rules.
    pub rule: Option<Rule>,
    /// Packets that the rule has stopped, or would have.
    pub hits: u64,
    pub last_hit: Option<Timestamp>,
    pub rule_ended: Option<Ending>,
    /// How many packets its capture holds.
    pub packets: usize,
    /// Only in what is listed for the whole fleet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// Null in lists.
    pub timeline: Option<Timeline>,
}

impl Incident {
    /// A newer agent may have a detector that this program does not know.
    pub fn wording(&self) -> &'static Wording {
        const PLAIN: Wording = Wording {
            attack: "An attack",
            deed: "showed",
            symptom: |_| String::new(),
            suspicion: "counted",
            confirmation: "more counted",
        };
        Registration::named(&self.detector).map_or(&PLAIN, |detector| &detector.wording)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Count {
    /// Null if no sender reached the threshold.
    pub count: Option<usize>,
    pub threshold: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Sender {
    /// Null if it was several processes of one user.
    pub pid: Option<u32>,
    pub uid: u32,
    pub comm: Option<String>,
    pub cgroup: Option<String>,
    /// Nearest first.
    pub parents: Vec<Parent>,
    pub executable: Option<String>,
    pub command_line: Option<Vec<String>>,
}

pub fn process_name(comm: &str, pid: u32, uid: u32) -> String {
    format!("\"{comm}\" (pid {pid}, uid {uid})")
}

impl fmt::Display for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.pid, &self.comm, &self.cgroup, self.uid) {
            (Some(pid), Some(comm), _, uid) => f.write_str(&process_name(comm, pid, uid)),
            (.., Some(cgroup), uid) => write!(f, "processes of uid {uid} in \"{cgroup}\""),
            (.., uid) => write!(f, "processes of uid {uid}"),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Parent {
    pub pid: u32,
    pub comm: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Ending {
    pub time: Timestamp,
    /// Such as `expired`, `deleted`, `lifted` or `merged into that of incident 7`.
    pub how: String,
}

/// Running totals.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Timeline {
    /// Attempts that left the VM until it was decided, as far as they were kept.
    pub attempts: Vec<Point>,
    pub hits: Vec<Point>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Point {
    pub time: Timestamp,
    pub total: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    /// A name or a UUID.
    pub vm: Option<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// The latest this many, up to 10,000; by default 100. A summary counts all.
    pub limit: Option<usize>,
    /// The latest that every host has put into etcd, in place of this host's own.
    #[serde(default, skip_serializing_if = "super::is_off")]
    pub fleet: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SummaryRow {
    pub vm: String,
    pub uuid: Option<Uuid>,
    pub detector: String,
    /// Incidents, by outcome.
    pub blocked: u64,
    pub would_block: u64,
    pub withheld: u64,
    pub unconfirmed: u64,
    /// Packets that their rules have stopped, and would have.
    pub dropped: u64,
    pub would_drop: u64,
    pub last: Timestamp,
}

/// A change, or a read of a guest's memory.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Act {
    pub time: Timestamp,
    /// The command, such as `ps` or `rule add`.
    pub action: String,
    pub vm: Option<String>,
    pub uuid: Option<Uuid>,
    pub detail: Option<String>,
    /// Null for a signal or an owner.
    pub by: Option<Caller>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<Owner>,
    /// Only in what is listed for the whole fleet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// Why it failed.
    pub error: Option<String>,
}

impl Act {
    pub fn who(&self) -> String {
        let who =
            self.by.as_ref().map(Caller::to_string).or(self.owner.as_ref().map(Owner::to_string));
        let place = self.host.iter().map(|host| format!(" on {host}"));
        place.fold(who.unwrap_or("a signal".into()), |who, place| who + &place)
    }

    pub fn what(&self) -> String {
        let detail = self.detail.iter().map(|detail| format!(": {detail}"));
        let error = self.error.iter().map(|error| format!(" (failed: {error})"));
        detail.chain(error).fold(self.action.clone(), |text, more| text + &more)
    }
}

/// As the kernel tells it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Caller {
    pub uid: u32,
    pub user: Option<String>,
    /// Who logged in, which `sudo` and `su` do not change.
    pub login_uid: Option<u32>,
    pub login_user: Option<String>,
    pub pid: Option<u32>,
    pub program: Option<String>,
}

impl Caller {
    pub fn person(&self) -> String {
        let name =
            |user: &Option<String>, uid| user.clone().unwrap_or_else(|| format!("uid {uid}"));
        let login = self.login_uid.filter(|login| *login != self.uid);
        let login = login.map(|login| format!("{} as ", name(&self.login_user, login)));
        login.unwrap_or_default() + &name(&self.user, self.uid)
    }
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.person())?;
        match (&self.program, self.pid) {
            (Some(program), Some(pid)) => write!(f, " ({program}, pid {pid})"),
            _ => Ok(()),
        }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Forgotten {
    pub vm: String,
    pub incidents: usize,
    /// Observed ones, and those in force unless it is still protected.
    pub rules: usize,
    pub still_protected: bool,
}
