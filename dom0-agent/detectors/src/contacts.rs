//! Whom a guest has been reaching, which tells an outage from a scan.
//!
//! An outage silences what used to answer, and nothing else gets through either. Only the guest's own
//! traffic counts, so no tenant can make another's attack look like one.

use std::net::IpAddr;
use std::time::Duration;

use lru::LruCache;
use xfilter_rules::{Flow, Proto};

use crate::failures::PATIENCE;
use crate::{Happening, Observation};

const MAX_FAMILIAR: usize = 1024;

/// Neighbours go on answering when the uplink fails, so they are judged apart from the rest.
#[derive(Clone, Copy, Default)]
struct Zone {
    last_heard: Duration,
    /// When a familiar destination was first tried, of those tried since.
    waiting_since: Option<Duration>,
}

pub(crate) struct Contacts {
    /// The destinations that have answered most lately.
    familiar: LruCache<(Proto, IpAddr, u16), ()>,
    /// Far, then near.
    zones: [Zone; 2],
}

/// Whether the destination is private, or probably on the guest's own link.
fn is_near(flow: &Flow) -> bool {
    match (flow.src, flow.dst) {
        (IpAddr::V4(src), IpAddr::V4(dst)) => {
            dst.is_private() || dst.is_link_local() || (src.to_bits() ^ dst.to_bits()) >> 8 == 0
        }
        (IpAddr::V6(src), IpAddr::V6(dst)) => {
            dst.is_unique_local()
                || dst.is_unicast_link_local()
                || (src.to_bits() ^ dst.to_bits()) >> 64 == 0
        }
        _ => false,
    }
}

impl Contacts {
    pub fn new() -> Self {
        Self { familiar: LruCache::unbounded(), zones: Default::default() }
    }

    pub fn remembered(&self) -> usize {
        self.familiar.len()
    }

    pub fn observe(&mut self, &Observation { time, ref flow, happening }: &Observation) {
        let zone = usize::from(is_near(flow));
        match happening {
            Happening::Attempt if self.is_familiar(flow) => {
                self.zones[zone].waiting_since.get_or_insert(time);
            }
            Happening::Answered | Happening::Refused => {
                self.zones[zone] = Zone { last_heard: time, waiting_since: None };
            }
            _ => {}
        }
        if happening == Happening::Answered {
            self.familiar.put((flow.proto, flow.dst, flow.dst_port), ());
            if self.familiar.len() > MAX_FAMILIAR {
                self.familiar.pop_lru();
            }
        }
    }

    pub fn is_familiar(&self, flow: &Flow) -> bool {
        self.familiar.contains(&(flow.proto, flow.dst, flow.dst_port))
    }

    /// Whether anything as near or as far as the flow's destination has answered or refused.
    pub fn has_heard_since(&self, flow: &Flow, since: Duration) -> bool {
        self.zones[usize::from(is_near(flow))].last_heard > since
    }

    /// Whether a familiar destination there has not answered, and nor has anything else since.
    pub fn has_gone_silent(&self, flow: &Flow, now: Duration) -> bool {
        let Zone { waiting_since, .. } = self.zones[usize::from(is_near(flow))];
        waiting_since.is_some_and(|since| now >= since + PATIENCE)
    }
}
