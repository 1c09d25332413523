//! What a guest's header fields hold.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Histogram {
    pub vm: String,
    pub field: String,
    /// When counting began. It starts over with the VM, the agent, or other bins.
    pub since: Timestamp,
    pub packets: u64,
    /// Packets in which the field differed from the one before, where Linux would keep it the same.
    pub changes: u64,
    pub baseline: Baseline,
    pub bins: Vec<Bin>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Baseline {
    /// For how long the guest has been watched.
    pub secs: u64,
    /// Until it is, nothing is compared with it.
    pub is_learnt: bool,
    pub packets: u64,
    pub changes: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Bin {
    /// Its lowest and highest value.
    pub first: usize,
    pub last: usize,
    pub packets: u64,
    /// The baseline's packets.
    pub baseline: u64,
}
