//! What the programs would tell the detectors of one guest that has no rules, without a kernel.
//!
//! It follows `bpf/track.h` and `bpf/volume.h`, and property tests hold it to them. Its tables are
//! as large as theirs, but lose their oldest entry and not one that happens to share a slot.

mod fields;
mod survey;

use std::hash::Hash;
use std::net::IpAddr;
use std::time::Duration;

use lru::LruCache;
use xfilter_detectors::{Happening, Histogram, Needs, Observation, Watch};
use xfilter_model::Field;
use xfilter_packets::{Kind, Packet, Parsed, bytes, parse, word};
use xfilter_rules::{Flow, Proto};

use self::survey::Survey;
use crate::shared::{
    XF_ATTEMPTS_PER_EPOCH, XF_FLOWS, XF_FRAGMENT_BYTES, XF_SIGNS_UNASKED, XF_VOLUME_EVERY_MS,
    XF_VOLUME_STEP,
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

    /// How many the wire gets for it. Only a first fragment's UDP length reaches beyond the packet.
    fn packets(&self, packet: &Packet) -> u32 {
        let stated = word(self.bytes, packet.transport_offset + 4).filter(|stated| {
            packet.flow.proto == Proto::UDP
                && packet.transport_offset + usize::from(*stated) > self.length
        });
        u32::from(stated.unwrap_or(0)) / XF_FRAGMENT_BYTES + 1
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
    is_quiet: bool,
    guest_fin: bool,
    peer_fin: bool,
}

#[derive(Default)]
struct Volume {
    reported: Option<Duration>,
    sent: u32,
    heard: u32,
}

pub struct Emulator {
    flows: LruCache<Flow, State>,
    /// The attempts that were told and have no outcome. They outlast their flows.
    pending: LruCache<Flow, ()>,
    /// By destination: an epoch, and the attempts in it.
    attempts: LruCache<(Proto, IpAddr, u16), (u64, u32)>,
    volumes: LruCache<(Proto, IpAddr), Volume>,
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
            volumes: LruCache::unbounded(),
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
            self.follow_sent(frame, packet, needs, watch);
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

    fn follow_sent(&mut self, frame: &Frame<'_>, packet: &Packet, needs: &Needs, watch: &Watch) {
        let (Packet { flow, kind, .. }, fin) = (*packet, frame.is_fin(packet));
        if kind == Kind::Reset || (kind == Kind::Stream && fin) {
            self.note_milestone(frame, packet, flow, needs);
        }
        if kind == Kind::Stream && !fin {
            return;
        }
        let state = self.flows.get(&flow).copied();
        let is_unasked = match (kind, flow.proto) {
            (Kind::Opening, _) => true,
            (Kind::Datagram, Proto::ICMP) => state.is_none_or(|state| state.by_guest),
            (Kind::Datagram, Proto::UDP | Proto::UDP_LITE) => {
                state.is_none_or(|state| state.awaits_answer)
            }
            _ => false,
        };
        match (kind, state) {
            (Kind::Opening, _) | (Kind::Datagram, None) => self.open(frame, flow),
            (Kind::Reset, _) => {
                self.count_heard(&flow, frame.has_flag(packet, ACK).into());
                self.flows.pop(&flow);
            }
            (Kind::Stream | Kind::SynAck, Some(state)) => {
                if state.peer_fin && (fin || state.guest_fin) {
                    self.flows.pop(&flow);
                } else if fin {
                    self.flows.put(flow, State { guest_fin: true, ..state });
                }
            }
            _ => {}
        }
        if is_unasked {
            self.count_sent(frame, packet, watch);
        }
    }

    fn open(&mut self, frame: &Frame<'_>, flow: Flow) {
        let (destination, epoch) = ((flow.proto, flow.dst, flow.dst_port), frame.time.as_secs());
        let earlier = self.attempts.peek(&destination).filter(|(its, _)| *its == epoch);
        let earlier = earlier.map_or(0, |(_, count)| *count);
        put(&mut self.attempts, MAX_DESTINATIONS, destination, (epoch, earlier.saturating_add(1)));
        let is_quiet = earlier >= XF_ATTEMPTS_PER_EPOCH;
        let state = State { by_guest: true, awaits_answer: true, is_quiet, ..State::default() };
        put(&mut self.flows, XF_FLOWS, flow, state);
        if !is_quiet {
            put(&mut self.pending, MAX_PENDING, flow, ());
            self.tell(frame, flow, Happening::Attempt);
        }
    }

    fn count_sent(&mut self, frame: &Frame<'_>, packet: &Packet, watch: &Watch) {
        let (flow, packets) = (packet.flow, frame.packets(packet));
        let key = (flow.proto, flow.dst);
        if !self.volumes.contains(&key) {
            put(&mut self.volumes, MAX_DESTINATIONS, key, Volume::default());
        }
        let Some(volume) = self.volumes.get_mut(&key) else { return };
        volume.sent = volume.sent.wrapping_add(packets);
        let every = Duration::from_millis(XF_VOLUME_EVERY_MS.into());
        if volume.sent % XF_VOLUME_STEP < packets
            && volume.reported.is_none_or(|last| frame.time >= last + every)
        {
            let reported = Some(frame.time);
            let Volume { sent, heard, .. } =
                std::mem::replace(volume, Volume { reported, ..Volume::default() });
            self.tell(frame, flow, Happening::Volume { sent, heard });
        }
        let one_in = watch.floods_one_in.max(packets);
        if watch.floods.iter().any(|it| it.target.matches(&flow))
            && self.is_picked(one_in / packets)
        {
            self.tell(frame, flow, Happening::Sample { one_in });
        }
    }

    fn count_heard(&mut self, flow: &Flow, signs: u32) {
        if let Some(volume) = self.volumes.peek_mut(&(flow.proto, flow.dst)) {
            volume.heard = volume.heard.saturating_add(signs);
        }
    }

    fn note_milestone(&mut self, frame: &Frame<'_>, packet: &Packet, flow: Flow, needs: &Needs) {
        let is_due = |it: &State| {
            it.by_guest
                && !(it.is_quiet || it.guest_fin || it.peer_fin)
                && it.awaits_answer == (packet.kind == Kind::SynAck)
        };
        let is_late = || packet.kind == Kind::SynAck && self.pending.contains(&flow);
        if !needs.ports.contains(&flow.dst_port)
            || !self.flows.peek(&flow).map_or_else(is_late, is_due)
        {
            return;
        }
        let number =
            |at| bytes(frame.bytes, packet.transport_offset + at).map_or(0, u32::from_be_bytes);
        let position = number(4).wrapping_add(number(8));
        let happening = match packet.kind {
            Kind::SynAck => Happening::Established { position },
            _ => Happening::Closed { position: frame.has_flag(packet, ACK).then_some(position) },
        };
        self.tell(frame, flow, happening);
    }

    pub fn received(&mut self, frame: &Frame<'_>, needs: &Needs) {
        let Parsed::Packet(packet @ Packet { kind, flow: theirs, .. }) = frame.parsed else {
            return;
        };
        let (Flow { src, dst, src_port, dst_port, proto }, fin) = (theirs, frame.is_fin(&packet));
        let flow = Flow { src: dst, dst: src, src_port: dst_port, dst_port: src_port, proto };
        match kind {
            Kind::Opening | Kind::Datagram => {}
            Kind::SynAck | Kind::Reset => self.note_milestone(frame, &packet, flow, needs),
            _ if fin => self.note_milestone(frame, &packet, flow, needs),
            _ => return,
        }
        let known = self.flows.get(&flow).copied();
        let mut state = known.unwrap_or_default();
        let is_udp = kind == Kind::Datagram && proto.is_udp();
        if fin || (is_udp && state.awaits_answer) {
            self.count_heard(&flow, 1);
        } else if is_udp && !state.by_guest {
            self.count_heard(&flow, XF_SIGNS_UNASKED);
        }
        let is_late = known.is_none() && kind != Kind::Opening && self.pending.contains(&flow);
        if std::mem::take(&mut state.awaits_answer) || is_late {
            if !state.is_quiet {
                self.pending.pop(&flow);
                let outcome =
                    if kind == Kind::Reset { Happening::Refused } else { Happening::Answered };
                self.tell(frame, flow, outcome);
            }
        } else if kind == Kind::Opening || (kind == Kind::Datagram && known.is_none()) {
            if !state.by_guest || state.guest_fin || state.peer_fin {
                put(&mut self.flows, XF_FLOWS, flow, State::default());
            }
            return;
        }
        if kind == Kind::Reset || (fin && state.guest_fin) {
            self.flows.pop(&flow);
        } else if known.is_some() {
            self.flows.put(flow, State { peer_fin: state.peer_fin || fin, ..state });
        }
    }
}
