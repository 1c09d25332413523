//! What the programs would tell the detectors of one guest that has no rules, without a kernel.
//!
//! It follows `bpf/track.h`, and property tests hold it to them. Its tables are
//! as large as theirs, but lose their oldest entry and not one that happens to share a slot.

mod fields;
mod survey;
mod volumes;

use std::hash::Hash;
use std::net::IpAddr;
use std::time::Duration;

use lru::LruCache;
use xfilter_detectors::{Happening, Histogram, Needs, Observation, Traffic, Watch};
use xfilter_model::Field;
use xfilter_packets::{Kind, Packet, Parsed, bytes, parse, word};
use xfilter_rules::{Flow, Proto};

use self::survey::Survey;
use self::volumes::{Heard, Volumes, traffic_of_datagram, traffic_of_stream};
use crate::shared::{
    XF_ATTEMPTS_PER_EPOCH, XF_CREDIT_PER_DATAGRAM, XF_FLOWS, XF_FRAGMENT_BYTES, XF_MAX_CREDIT,
    XF_SIGNS_UNASKED,
};

const MAX_DESTINATIONS: u32 = 1024;
const MAX_PENDING: u32 = 2048;
const FIN: u8 = 0x01;
const ACK: u8 = 0x10;

/// An Ethernet frame, of which a capture may hold only the start.
pub struct Frame<'a> {
    pub time: Duration,
    pub parsed: Parsed,
    bytes: &'a [u8],
    length: usize,
}

impl<'a> Frame<'a> {
    pub fn new(time: Duration, bytes: &'a [u8], length: usize) -> Self {
        let parsed = match parse(bytes) {
            // Without its flags it would pass for a probe.
            Parsed::Packet(Packet { flow, transport_offset, .. })
                if flow.proto == Proto::TCP && bytes.len() < length.min(transport_offset + 14) =>
            {
                Parsed::Malformed
            }
            parsed => parsed,
        };
        Self { time, parsed, bytes, length: length.max(bytes.len()) }
    }

    /// Its source and destination, which a later fragment has too.
    pub fn addresses(&self) -> Option<(IpAddr, IpAddr)> {
        fn pair<const N: usize>(frame: &[u8], at: usize) -> Option<(IpAddr, IpAddr)>
        where
            IpAddr: From<[u8; N]>,
        {
            Some((bytes::<N>(frame, at)?.into(), bytes::<N>(frame, at + N)?.into()))
        }
        match xfilter_packets::network(self.bytes)? {
            (0x0800, offset) => pair::<4>(self.bytes, offset + 12),
            (0x86dd, offset) => pair::<16>(self.bytes, offset + 8),
            _ => None,
        }
    }

    /// The packets and bytes that the wire gets for it. Only a first fragment's UDP length reaches
    /// beyond the packet.
    fn size(&self, packet: &Packet) -> (u32, u32) {
        let stated = word(self.bytes, packet.transport_offset + 4).filter(|stated| {
            packet.flow.proto == Proto::UDP
                && packet.transport_offset + usize::from(*stated) > self.length
        });
        let stated = u32::from(stated.unwrap_or(0));
        let bytes =
            u32::try_from(self.length.saturating_sub(packet.network_offset)).unwrap_or(u32::MAX);
        (stated / XF_FRAGMENT_BYTES + 1, bytes.max(stated))
    }

    fn has_flag(&self, packet: &Packet, flag: u8) -> bool {
        let flags = self.bytes.get(packet.transport_offset + 13);
        packet.flow.proto == Proto::TCP && flags.is_some_and(|flags| flags & flag != 0)
    }

    fn is_fin(&self, packet: &Packet) -> bool {
        matches!(packet.kind, Kind::Stream | Kind::SynAck) && self.has_flag(packet, FIN)
    }
}

#[derive(Clone, Copy, Default)]
struct State {
    by_guest: bool,
    awaits_answer: bool,
    /// As in `struct xf_flow`, like the credit.
    is_routine: bool,
    credit: u32,
    guest_fin: bool,
    peer_fin: bool,
}

pub struct Emulator {
    flows: LruCache<Flow, State>,
    /// The attempts that were told and have no outcome. They outlast their flows.
    pending: LruCache<Flow, ()>,
    /// By destination: an epoch, and the attempts in it.
    attempts: LruCache<(Proto, IpAddr, u16), (u64, u32)>,
    volumes: Volumes,
    survey: Survey,
    dice: fastrand::Rng,
    pub observations: Vec<Observation>,
}

/// Returns the value that it replaces.
fn put<K: Hash + Eq, V>(table: &mut LruCache<K, V>, most: u32, key: K, value: V) -> Option<V> {
    let old = table.put(key, value);
    if table.len() > most as usize {
        table.pop_lru();
    }
    old
}

impl Default for Emulator {
    fn default() -> Self {
        Self {
            flows: LruCache::unbounded(),
            pending: LruCache::unbounded(),
            attempts: LruCache::unbounded(),
            volumes: Volumes::new(),
            survey: Survey::new(),
            // So that a replay gives the same result each time.
            dice: fastrand::Rng::with_seed(1),
            observations: Vec::new(),
        }
    }
}

impl Emulator {
    pub fn remembered(&self) -> usize {
        self.flows.len()
            + self.pending.len()
            + self.attempts.len()
            + self.volumes.len()
            + self.survey.remembered()
    }

    pub fn take_histograms(&mut self, needs: &Needs) -> Vec<(Field, Histogram)> {
        self.survey.take(needs)
    }

    fn tell(&mut self, frame: &Frame<'_>, flow: Flow, happening: Happening) {
        self.observations.push(Observation { time: frame.time, flow, happening });
    }

    fn is_picked(&mut self, one_in: u32) -> bool {
        one_in != 0 && self.dice.u32(..one_in) == 0
    }

    pub fn sent(&mut self, frame: &Frame<'_>, needs: &Needs, watch: &Watch) {
        let packet = match &frame.parsed {
            Parsed::Packet(packet) => Some(packet),
            Parsed::LaterFragment => None,
            Parsed::NotIp | Parsed::Malformed => return,
        };
        if let Some(packet) = packet {
            self.follow_sent(frame, packet, watch);
        }
        for field in &needs.fields {
            let change = self.survey.count((*field, needs.bins), (frame, packet), watch);
            if let Some((change, packet)) = change.zip(packet)
                && self.is_picked(watch.changes_one_in)
            {
                self.tell(frame, packet.flow, change);
            }
        }
    }

    fn follow_sent(&mut self, frame: &Frame<'_>, packet: &Packet, watch: &Watch) {
        let (Packet { flow, kind, .. }, fin) = (*packet, frame.is_fin(packet));
        if kind == Kind::Reset || (kind == Kind::Stream && fin) {
            self.note_milestone(frame, packet, flow);
        }
        let state = self.flows.get(&flow).copied();
        let traffic = match kind {
            Kind::Opening => Some(Traffic::Unasked),
            Kind::Datagram => traffic_of_datagram(&flow, state),
            Kind::Stream | Kind::Reset => Some(traffic_of_stream(state)),
            _ => None,
        };
        match (kind, state) {
            (Kind::Opening, _) | (Kind::Datagram, None) => self.open(frame, flow),
            (Kind::Reset, _) => {
                self.volumes.hear(
                    &flow,
                    Traffic::Unasked,
                    Heard::signs(frame.has_flag(packet, ACK).into()),
                );
                self.flows.pop(&flow);
            }
            (Kind::Stream | Kind::SynAck, Some(state)) => {
                if state.peer_fin && (fin || state.guest_fin) {
                    self.flows.pop(&flow);
                } else if fin {
                    self.flows.put(flow, State { guest_fin: true, ..state });
                }
            }
            (Kind::Datagram, Some(state)) => {
                self.flows.put(flow, State { credit: state.credit.saturating_sub(1), ..state });
            }
            _ => {}
        }
        if let Some(traffic) = traffic {
            self.count_sent(frame, packet, traffic, watch);
        }
    }

    fn open(&mut self, frame: &Frame<'_>, flow: Flow) {
        let (destination, epoch) = ((flow.proto, flow.dst, flow.dst_port), frame.time.as_secs());
        let earlier = self.attempts.peek(&destination).filter(|(its, _)| *its == epoch);
        let earlier = earlier.map_or(0, |(_, count)| *count);
        put(&mut self.attempts, MAX_DESTINATIONS, destination, (epoch, earlier.saturating_add(1)));
        let is_quiet = earlier >= XF_ATTEMPTS_PER_EPOCH;
        let state =
            State { by_guest: true, awaits_answer: true, is_routine: is_quiet, ..State::default() };
        put(&mut self.flows, XF_FLOWS, flow, state);
        if !is_quiet {
            put(&mut self.pending, MAX_PENDING, flow, ());
            self.tell(frame, flow, Happening::Attempt);
        }
    }

    fn count_sent(&mut self, frame: &Frame<'_>, packet: &Packet, traffic: Traffic, watch: &Watch) {
        let (flow, size @ (packets, _)) = (packet.flow, frame.size(packet));
        if let Some(volume) = self.volumes.count(&flow, traffic, size, frame.time) {
            self.tell(frame, flow, Happening::Volume(volume));
        }
        let one_in = watch.floods_one_in.max(packets);
        if watch.floods.iter().any(|(target, its)| *its == traffic && target.matches(&flow))
            && self.is_picked(one_in / packets)
        {
            self.tell(frame, flow, Happening::Sample { one_in, traffic });
        }
    }

    fn note_signs(
        &mut self,
        frame: &Frame<'_>,
        packet: &Packet,
        flow: &Flow,
        state: Option<State>,
    ) {
        let mut hear = |traffic, heard| self.volumes.hear(flow, traffic, heard);
        let (sign, is_awaited) = (Heard::signs(1), state.is_some_and(|it| it.awaits_answer));
        match packet.kind {
            Kind::Opening => hear(Traffic::Running, sign),
            _ if frame.is_fin(packet) => {
                [Traffic::Unasked, Traffic::Stray].into_iter().for_each(|it| hear(it, sign))
            }
            Kind::Stream => hear(traffic_of_stream(state), sign),
            Kind::SynAck => {
                hear(Traffic::Unasked, Heard { answers: is_awaited, ..Heard::signs(0) })
            }
            Kind::Datagram if flow.proto == Proto::ICMP => {}
            Kind::Datagram if state.is_some_and(|it| it.by_guest) => {
                let traffic = traffic_of_datagram(flow, state).unwrap_or(Traffic::Running);
                hear(traffic, Heard { answers: traffic == Traffic::Unasked, ..sign });
            }
            Kind::Datagram => {
                hear(Traffic::Unasked, Heard::signs(XF_SIGNS_UNASKED));
                hear(Traffic::Replies, Heard { bytes: frame.size(packet).1, ..sign });
                hear(Traffic::Running, sign);
            }
            _ => {}
        }
    }

    fn note_milestone(&mut self, frame: &Frame<'_>, packet: &Packet, flow: Flow) {
        let is_due = |it: &State| {
            it.by_guest
                && !(it.is_routine || it.guest_fin || it.peer_fin)
                && it.awaits_answer == (packet.kind == Kind::SynAck)
        };
        let is_late = || packet.kind == Kind::SynAck && self.pending.contains(&flow);
        if !self.flows.peek(&flow).map_or_else(is_late, is_due) {
            return;
        }
        let number =
            |at| bytes(frame.bytes, packet.transport_offset + at).map_or(0, u32::from_be_bytes);
        let segment =
            u32::try_from(frame.length.saturating_sub(packet.transport_offset)).unwrap_or(0);
        let carried =
            if frame.is_fin(packet) { segment.wrapping_sub(4 * (number(12) >> 28)) } else { 0 };
        let position = number(4).wrapping_add(number(8)).wrapping_add(carried);
        let happening = match packet.kind {
            Kind::SynAck => Happening::Established { position },
            _ => Happening::Closed { position: frame.has_flag(packet, ACK).then_some(position) },
        };
        self.tell(frame, flow, happening);
    }

    pub fn received(&mut self, frame: &Frame<'_>) {
        let Parsed::Packet(packet @ Packet { kind, flow: theirs, .. }) = frame.parsed else {
            return;
        };
        let (Flow { src, dst, src_port, dst_port, proto }, fin) = (theirs, frame.is_fin(&packet));
        let flow = Flow { src: dst, dst: src, src_port: dst_port, dst_port: src_port, proto };
        let known = self.flows.get(&flow).copied();
        self.note_signs(frame, &packet, &flow, known);
        match kind {
            Kind::Opening | Kind::Datagram => {}
            Kind::SynAck | Kind::Reset => self.note_milestone(frame, &packet, flow),
            _ if fin => self.note_milestone(frame, &packet, flow),
            _ => return,
        }
        let mut state = known.unwrap_or_default();
        let is_late = known.is_none() && kind != Kind::Opening && self.pending.contains(&flow);
        if std::mem::take(&mut state.awaits_answer) || is_late {
            if !state.is_routine {
                self.pending.pop(&flow);
                let outcome =
                    if kind == Kind::Reset { Happening::Refused } else { Happening::Answered };
                self.tell(frame, flow, outcome);
            }
        } else if kind == Kind::Opening || (kind == Kind::Datagram && known.is_none()) {
            if !state.by_guest || state.guest_fin || state.peer_fin {
                let credit = if kind == Kind::Datagram { XF_CREDIT_PER_DATAGRAM } else { 0 };
                put(&mut self.flows, XF_FLOWS, flow, State { credit, ..State::default() });
            }
            return;
        }
        if kind == Kind::Datagram && !state.by_guest {
            state.is_routine = true;
            state.credit += if state.credit < XF_MAX_CREDIT { XF_CREDIT_PER_DATAGRAM } else { 0 };
        }
        if kind == Kind::Reset || (fin && state.guest_fin) {
            self.flows.pop(&flow);
        } else if known.is_some() {
            self.flows.put(flow, State { peer_fin: state.peer_fin || fin, ..state });
        }
    }
}
