//! The host, its brakes and its events.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;
use xfilter_rules::{VmId, VmRef};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Host {
    pub version: String,
    #[schema(value_type = String)]
    pub config: PathBuf,
    pub paused_until: Option<Timestamp>,
    /// Many VMs have seen an outage at once, and that is taken to last until then.
    pub braked_until: Option<Timestamp>,
    /// `None` while nothing calls for libvirt.
    pub libvirt: Option<Libvirt>,
    /// `None` while nothing calls for Xen.
    #[serde(default)]
    pub xen: Option<Xen>,
    /// Its name in its fleet, if it is in one.
    pub fleet: Option<String>,
    /// Why alerts, records, metrics or the fleet's changes do not get through at present.
    #[serde(default)]
    pub problems: Vec<String>,
    /// What is in the store and cannot be read.
    #[serde(default)]
    pub damage: Option<String>,
    /// After a reload: the file's settings that a command or a flag overrides.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Libvirt {
    pub uri: String,
    pub problem: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Xen {
    pub problem: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct StartingVif {
    /// Its domain's number.
    pub domain: u16,
}

/// Without a VM, these are for the whole host, or with `fleet` for every host.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Pause {
    pub vm: Option<String>,
    pub for_secs: u64,
    #[serde(default, skip_serializing_if = "super::is_off")]
    pub fleet: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Resume {
    pub vm: Option<String>,
    #[serde(default, skip_serializing_if = "super::is_off")]
    pub fleet: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Paused {
    pub vm: Option<String>,
    /// `None` if it is not paused.
    pub until: Option<Timestamp>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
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
    #[schema(value_type = std::collections::HashMap<String, Value>)]
    pub details: serde_json::Map<String, Value>,
}

impl Event {
    pub fn is_of(&self, vm: &VmId) -> bool {
        let is_it = |text: &str| VmRef::parse(text).is_some_and(|named| vm.is(&named));
        let own = self.details.get("uuid").and_then(Value::as_str).or(self.vm.as_deref());
        let among = self.details.get("vms").and_then(Value::as_array).into_iter().flatten();
        among.filter_map(Value::as_str).chain(own).any(is_it)
    }
}
