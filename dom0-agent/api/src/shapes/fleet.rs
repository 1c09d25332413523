//! The hosts of a fleet.

use jiff::Timestamp;
use o2o::o2o;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;
use xfilter_rulestore::fleet;

use super::{Mode, all};

#[derive(Debug, Serialize, Deserialize, ToSchema, o2o)]
#[from_owned(fleet::Status)]
pub struct Fleet {
    /// The one that answers.
    pub host: String,
    /// What is wrong between it and etcd.
    pub problem: Option<String>,
    pub paused_until: Option<Timestamp>,
    #[from(all(~))]
    pub hosts: Vec<FleetHost>,
}

/// As of its last report.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema, o2o)]
#[from_owned(fleet::HostStatus)]
pub struct FleetHost {
    pub name: String,
    /// `up` if it has just reported, `silent` if it has not but still has its lease, `away` without
    /// one, or `cut-off` if it is the one that answers and cannot reach etcd.
    #[from(~.to_string())]
    pub state: String,
    pub version: Option<String>,
    pub reported: Option<Timestamp>,
    /// How many of the fleet's changes it is not known to have, and when the first of those was made.
    pub behind: Option<u64>,
    pub behind_since: Option<Timestamp>,
    /// Its own changes that etcd had not taken.
    pub unsent: u64,
    #[from(all(~))]
    pub vms: Vec<FleetVm>,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, o2o)]
#[from_owned(fleet::ReportedVm)]
pub struct FleetVm {
    pub name: String,
    pub uuid: Option<Uuid>,
    #[from(~.parse::<xfilter_model::Mode>().map(Into::into).unwrap_or_default())]
    pub mode: Mode,
    /// False while it is stopped or paused there, or migrates.
    pub runs: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Left {
    pub host: String,
    /// Changes that the fleet will now never get.
    pub unsent: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Removed {
    pub host: String,
    pub keys: usize,
}
