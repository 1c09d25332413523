//! What a guest's header fields hold.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use xfilter_engine::FieldCounts;
use xfilter_model::Field;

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

impl Histogram {
    pub(crate) fn new(vm: String, field: Field, counts: FieldCounts, learning: Duration) -> Self {
        let FieldCounts { since, total, baseline } = counts;
        let bin = |(index, packets): (usize, &u64)| {
            let (first, last) = field.values_in(index, total.bins.len()).into_inner();
            let baseline = baseline.counts.bins.get(index).copied().unwrap_or(0);
            Bin { first, last, packets: *packets, baseline }
        };
        Self {
            vm,
            field: field.to_string(),
            since,
            packets: total.packets(),
            changes: total.changes,
            baseline: Baseline {
                secs: baseline.age().as_secs(),
                is_learnt: baseline.age() >= learning,
                packets: baseline.counts.packets(),
                changes: baseline.counts.changes,
            },
            bins: total.bins.iter().enumerate().map(bin).collect(),
        }
    }
}
