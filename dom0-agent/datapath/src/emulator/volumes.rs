//! The volumes of `bpf/volume.h` and `bpf/traffic.h`. Every packet of a connection is counted here,
//! where the programs pick some.

use std::time::Duration;

use ipnet::IpNet;
use lru::LruCache;
use xfilter_detectors::{Traffic, Volume, network_of};
use xfilter_rules::{Flow, Proto};

use super::{MAX_DESTINATIONS, State, put};
use crate::shared::{XF_DNS_PORT, XF_VOLUME_EVERY_MS, XF_VOLUME_STEP};

fn is_amplifier(port: u16) -> bool {
    (port < 1024 && port != 443) || [1900, 3283, 3702, 5353, 5683, 10001, 11211].contains(&port)
}

pub(super) fn traffic_of_datagram(flow: &Flow, state: Option<State>) -> Option<Traffic> {
    if flow.proto == Proto::ICMP {
        return state.is_none_or(|it| it.by_guest).then_some(Traffic::Unasked);
    }
    Some(match state {
        _ if !flow.proto.is_udp() => Traffic::Running,
        None | Some(State { awaits_answer: true, .. }) => Traffic::Unasked,
        Some(State { by_guest: true, .. }) if u32::from(flow.dst_port) == XF_DNS_PORT => {
            Traffic::Unasked
        }
        Some(State { by_guest: true, .. }) => Traffic::Running,
        Some(it) if (it.credit > 0 && !it.is_routine) || is_amplifier(flow.src_port) => {
            Traffic::Replies
        }
        Some(_) => Traffic::Running,
    })
}

pub(super) fn traffic_of_stream(state: Option<State>) -> Traffic {
    if state.is_some() { Traffic::Running } else { Traffic::Stray }
}

#[derive(Clone, Copy)]
pub(super) struct Heard {
    pub signs: u32,
    pub bytes: u32,
    pub answers: bool,
}

impl Heard {
    pub fn signs(signs: u32) -> Self {
        Self { signs, bytes: 0, answers: false }
    }
}

/// Each with when it was last reported.
pub(super) struct Volumes(LruCache<(Proto, IpNet, Traffic), (Volume, Option<Duration>)>);

impl Volumes {
    pub fn new() -> Self {
        Self(LruCache::unbounded())
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Returns the volume if it is due to be reported.
    pub fn count(
        &mut self,
        flow: &Flow,
        traffic: Traffic,
        (packets, bytes): (u32, u32),
        now: Duration,
    ) -> Option<Volume> {
        let key = (flow.proto, network_of(flow.dst), traffic);
        if !self.0.contains(&key) {
            put(&mut self.0, MAX_DESTINATIONS, key, (Volume::empty(traffic), None));
        }
        let (volume, reported) = self.0.get_mut(&key)?;
        volume.packets = volume.packets.wrapping_add(packets);
        volume.bytes = volume.bytes.wrapping_add(bytes);
        let every = Duration::from_millis(XF_VOLUME_EVERY_MS.into());
        let is_due = volume.packets % XF_VOLUME_STEP < packets
            && reported.is_none_or(|last| now >= last + every);
        is_due.then(|| {
            *reported = Some(now);
            std::mem::replace(volume, Volume::empty(traffic))
        })
    }

    pub fn hear(&mut self, flow: &Flow, traffic: Traffic, Heard { signs, bytes, answers }: Heard) {
        if let Some((volume, _)) = self.0.peek_mut(&(flow.proto, network_of(flow.dst), traffic)) {
            volume.heard = volume.heard.saturating_add(signs);
            volume.heard_bytes = volume.heard_bytes.saturating_add(bytes);
            volume.answered = volume.answered.saturating_add(answers.into());
        }
    }
}
