//! How fast each kind of traffic must be to be a flood, and what it then deserves.

use xfilter_model::detection::{Key, Settings, Threshold};
use xfilter_rules::{Flow, Period, Proto, Rate, Unit};

use super::meter::Reading;
use crate::Traffic;
use crate::private::is_private;

pub(super) const PACKETS: Key = Key::rates("flood.packets-per-second", 20_000, 10_000, 500);
pub(super) const MEGABITS: Key = Key::rates("flood.megabits-per-second", 50, 25, 2);
pub(super) const REQUESTS: Key = Key::rates("flood.requests-per-second", 300, 150, 200);
/// Metrics and logs stream one way to private hosts, so it takes so many times as much there.
const PRIVATE_ROOM: usize = 10;

#[derive(Clone, Copy)]
pub(super) struct Terms {
    /// In packets a second.
    pub threshold: Threshold,
    /// A sender is certainly an attacker at so many packets a second.
    pub certain_at: Option<usize>,
    pub limit: Rate,
}

pub(super) struct Thresholds {
    pub packets: Threshold,
    megabits: Threshold,
    requests: Threshold,
}

fn scaled(Threshold { suspect, confirm }: Threshold, times: usize, parts: usize) -> Threshold {
    let scale = |count: usize| count.saturating_mul(times).div_ceil(parts.max(1));
    Threshold { suspect: scale(suspect), confirm: scale(confirm) }
}

fn each_second(count: usize, unit: Unit) -> Rate {
    Rate { count: count as u64, unit, per: Period::Second }
}

impl Thresholds {
    pub fn of(settings: &Settings) -> Self {
        let [packets, megabits, requests] =
            [PACKETS, MEGABITS, REQUESTS].map(|key| settings.threshold(&key));
        Self { packets, megabits, requests }
    }

    /// For packets in which the peer takes no part.
    pub fn for_flood(&self, flow: &Flow, traffic: Traffic, reading: &Reading) -> Terms {
        let has_room = is_private(flow.dst) && ![Proto::TCP, Proto::ICMP].contains(&flow.proto);
        let room = if has_room { PRIVATE_ROOM } else { 1 };
        // Hardly anything honest goes on for long without a word from its peer.
        let packets = scaled(self.packets, room, if traffic == Traffic::Unasked { 1 } else { 2 });
        let fifths = if traffic == Traffic::Replies { 2 } else { 5 };
        let bits = scaled(self.megabits, room * fifths * 200_000, 1);
        let by_size = scaled(bits, 1, 8 * reading.mean_bytes);
        let is_plain = traffic == Traffic::Unasked || flow.proto == Proto::TCP;
        let goes_by_size = traffic == Traffic::Replies
            || (by_size.suspect < packets.suspect
                && (flow.proto != Proto::TCP || traffic == Traffic::Unasked));
        Terms {
            threshold: if goes_by_size { by_size } else { packets },
            certain_at: (is_plain
                && !has_room
                && (!goes_by_size || reading.packets >= packets.suspect))
                .then_some(packets.confirm),
            limit: match goes_by_size {
                true => each_second(bits.confirm, Unit::Bits),
                false => each_second(packets.confirm, Unit::Packets),
            },
        }
    }

    /// For requests that it answers.
    pub fn for_requests(&self, flow: &Flow) -> Option<Terms> {
        // One socket can send any number of DNS queries.
        let unit = if flow.proto == Proto::TCP { Unit::Flows } else { Unit::Packets };
        let limit = each_second(self.requests.confirm, unit);
        (!is_private(flow.dst) && flow.proto.is_tcp_or_udp()).then_some(Terms {
            threshold: self.requests,
            certain_at: None,
            limit,
        })
    }
}
