//! The token buckets of one guest's limits. `bpf/limit.h` spends from them.

use std::collections::HashMap;

use bytemuck::{bytes_of, pod_read_unaligned};
use libbpf_rs::{MapCore, MapFlags, MapHandle};
use xfilter_rules::{Rate, Rule, RuleId, Unit};

use crate::shared::{XF_BUCKET_BITS, XF_BUCKET_MUTES, XF_COST_SHIFT, xf_bucket};
use crate::{Doing, Error, now};

/// Of packets and bits.
const BURST_NS: u64 = 100_000_000;

/// What the programs need of a rule that limits.
#[derive(Clone, Copy)]
pub struct Limit {
    id: RuleId,
    pub(crate) rate: Rate,
    pub(crate) number: u32,
}

/// A flow's entry has no room for two ids. Of those that one host gives out, no two share a number.
pub(crate) fn bucket_number(id: RuleId) -> u32 {
    ((id % ((1 << (XF_BUCKET_BITS - 1)) - 1)) as u32 + 1) << 1
}

impl Limit {
    pub fn of(id: RuleId, rule: &Rule) -> Option<Self> {
        let mutes = if rule.is_generated_flow_limit() { XF_BUCKET_MUTES } else { 0 };
        Some(Self { id, rate: rule.action.rate()?, number: bucket_number(id) | mutes })
    }

    fn full_bucket(self) -> xf_bucket {
        let Rate { count, unit, per } = self.rate;
        let period_ns = per.length().as_secs() * 1_000_000_000;
        let cost = ((period_ns * if unit == Unit::Bits { 8 } else { 1 }) << XF_COST_SHIFT) / count;
        let burst_ns = if unit == Unit::Flows { period_ns } else { BURST_NS };
        // The last of a burst is let through before it is paid for.
        let burst_ns = burst_ns.saturating_sub(cost >> XF_COST_SHIFT);
        xf_bucket { rule: self.id, full_ns: 0, burst_ns, cost }
    }
}

pub struct Buckets(pub(crate) MapHandle);

impl Buckets {
    fn get(&self, limit: Limit) -> Option<xf_bucket> {
        let bytes = self.0.lookup(bytes_of(&limit.number), MapFlags::ANY).ok()??;
        let bucket: xf_bucket = pod_read_unaligned(&bytes);
        (xf_bucket { full_ns: 0, ..bucket } == limit.full_bucket()).then_some(bucket)
    }

    fn put(&self, limit: Limit, bucket: xf_bucket) -> Result<(), Error> {
        let stored = self.0.update(bytes_of(&limit.number), bytes_of(&bucket), MapFlags::ANY);
        stored.doing("make a limit's bucket")
    }

    /// Those that are there already keep their level.
    pub(crate) fn provide(&self, limits: impl Iterator<Item = Limit>) -> Result<(), Error> {
        let wanted: HashMap<_, _> = limits.map(|limit| (limit.number, limit)).collect();
        let spare = self.0.keys().filter(|key| !wanted.contains_key(&pod_read_unaligned(key)));
        for key in spare.collect::<Vec<_>>() {
            self.0.delete(&key).doing("remove a limit's bucket")?;
        }
        let mut missing = wanted.into_values().filter(|limit| self.get(*limit).is_none());
        missing.try_for_each(|limit| self.put(limit, limit.full_bucket()))
    }

    /// For a flow whose first packet was held. Returns whether there was room. What the programs
    /// spend in the same microseconds is not counted.
    pub fn spend_flow(&self, limit: Limit) -> bool {
        let bucket = self.get(limit).unwrap_or(limit.full_bucket());
        let now_ns = u64::try_from(now().as_nanos()).unwrap_or(u64::MAX);
        let full_ns = bucket.full_ns.max(now_ns) + (bucket.cost >> XF_COST_SHIFT);
        let has_room = bucket.full_ns <= now_ns + bucket.burst_ns;
        if has_room {
            // If the map is full, installing the rule says so.
            let _ = self.put(limit, xf_bucket { full_ns, ..bucket });
        }
        has_room
    }
}
