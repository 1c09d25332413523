//! The decision cache, which is also the record of who opened each flow.

use std::net::{IpAddr, Ipv6Addr};

use bytemuck::{bytes_of, cast};
use libbpf_rs::{MapCore, MapFlags, MapHandle};
use xfilter_inspector::ProbeFinding;
use xfilter_model::{Known, Lifetime, Ruling};
use xfilter_packets::{Kind, Packet};
use xfilter_rules::{Flow, Proto, RuleId, Situation, Unit, Verdict};

use crate::buckets::bucket_number;
use crate::flow_table::FlowTable;
use crate::shared::*;
use crate::{Control, Doing, Error, Probe};

pub(crate) fn address_number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().into(),
        IpAddr::V6(v6) => v6.into(),
    }
}

pub(crate) fn address_words(address: IpAddr) -> [u32; 4] {
    cast(address_number(address).to_be_bytes())
}

pub(crate) fn situation_number(situation: Option<Situation>) -> u32 {
    match situation {
        Some(Situation::Initiated) => XF_INITIATED,
        Some(Situation::Accepted) => XF_ACCEPTED,
        Some(Situation::Essential) => XF_ESSENTIAL,
        None => XF_UNDETERMINED,
    }
}

impl From<&Flow> for xf_key {
    fn from(flow: &Flow) -> Self {
        Self {
            src: address_words(flow.src),
            dst: address_words(flow.dst),
            src_port: flow.src_port,
            dst_port: flow.dst_port,
            proto: flow.proto.number().into(),
        }
    }
}

impl From<&xf_key> for Flow {
    fn from(key: &xf_key) -> Self {
        let address = |words| Ipv6Addr::from(cast::<[u32; 4], [u8; 16]>(words)).to_canonical();
        Self {
            proto: Proto::new(byte(key.proto)),
            src: address(key.src),
            dst: address(key.dst),
            src_port: key.src_port,
            dst_port: key.dst_port,
        }
    }
}

/// The C enumerations are stored in single bytes.
pub(crate) const fn byte(value: u32) -> u8 {
    value.to_le_bytes()[0]
}

/// Limits are left out, as the programs apply them to whatever passes.
pub(crate) fn verdict_of(stored: u64) -> Verdict {
    if stored == 0 || stored & LIMITED != 0 { Verdict::Pass } else { Verdict::Deny(stored) }
}

const LIMITED: u64 = XF_LIMITED as u64;

fn stored(verdict: Verdict) -> u64 {
    let bucket = |unit| u64::from(verdict.limits().on(unit).map_or(0, bucket_number));
    match bucket(Unit::Bits) << XF_BUCKET_BITS | bucket(Unit::Packets) {
        0 => verdict.denied_by().unwrap_or(0),
        both => LIMITED | both,
    }
}

/// A packet's socket, as far as the probe has told it from others.
#[derive(Clone, Copy, Debug)]
pub struct Probed(u32);

impl Probed {
    /// The probe does not run, so all the flow's packets share a verdict.
    pub const NOT: Self = Self(XF_ANY_SOCKET);

    pub fn new(finding: Option<&ProbeFinding>, probe: &Probe) -> Self {
        match finding {
            Some(ProbeFinding { inode: 0, .. }) => Self(XF_CLOSED_SOCKET),
            Some(finding) => Self(finding.inode),
            None if probe.is_aimed() => Self(XF_NO_SOCKET),
            None => Self::NOT,
        }
    }
}

pub struct Flows {
    pub(crate) cache: FlowTable,
    pub(crate) denied_openings: MapHandle,
}

impl Flows {
    pub fn contains(&self, flow: &Flow) -> bool {
        self.entry(flow).is_some()
    }

    pub fn awaits_answer(&self, flow: &Flow) -> bool {
        self.entry(flow).is_some_and(|entry| entry.awaits_answer != 0)
    }

    /// Each with whether it has been answered.
    pub fn opened_by_guest(&self) -> impl Iterator<Item = (Flow, bool)> {
        let opened = self.cache.entries().filter(|it| u32::from(it.flow.opener) == XF_OPENER_GUEST);
        opened.map(|entry| ((&entry.key).into(), entry.flow.awaits_answer == 0))
    }

    fn entry(&self, flow: &Flow) -> Option<xf_flow> {
        self.cache.get(&flow.into())
    }

    pub fn known(&self, packet: &Packet, socket: Probed, control: &Control) -> Known {
        let entry = if packet.kind == Kind::Opening { None } else { self.entry(&packet.flow) };
        let state = entry.unwrap_or_default();
        let situation = situation_of(packet.kind, &state);
        let is_its_socket = [XF_ANY_SOCKET, socket.0].contains(&state.socket);
        let is_current = is_its_socket
            && state.generation == control.generation()
            && u32::from(state.situation) == situation_number(situation)
            && control.epoch() <= state.last_epoch;
        let verdict = verdict_of(state.verdict);
        Known {
            situation,
            opens: opens(packet.kind, &state),
            unanswered: state.awaits_answer != 0,
            seen: entry.is_some(),
            verdict: is_current.then_some(verdict),
            last_verdict: (state.generation != 0 || verdict.drops())
                .then_some(verdict)
                .filter(|_| is_its_socket || [XF_ANY_SOCKET, XF_NO_SOCKET].contains(&socket.0)),
        }
    }

    /// A full table starts over. The SYNs that are still being sent come back into it.
    fn note_denied(&self, key: &xf_key, id: RuleId) -> Result<(), Error> {
        let (map, any) = (&self.denied_openings, MapFlags::ANY);
        let store = || map.update(bytes_of(key), bytes_of(&id), any);
        let stored = store().or_else(|_| {
            map.lookup_and_delete_batch(map.max_entries(), any, any)?.for_each(drop);
            store()
        });
        stored.doing("cache a verdict")
    }

    /// Caches a verdict. Call it before releasing the packet, or the next one is held too.
    pub fn record(
        &self,
        packet: &Packet,
        socket: Probed,
        ruling: &Ruling,
        control: &Control,
    ) -> Result<(), Error> {
        let key = xf_key::from(&packet.flow);
        let mut state = match (packet.kind, ruling.verdict.denied_by()) {
            (Kind::Reset, _) => return Ok(()),
            // A SYN is judged afresh anyway, and a blocked scan must not flush the cache.
            (Kind::Opening, Some(id)) => {
                let Some(sequence) = packet.syn else { return Ok(()) };
                return self.note_denied(&xf_key { proto: sequence, ..key }, id);
            }
            (Kind::Opening, None) => xf_flow::default(),
            _ => self.entry(&packet.flow).unwrap_or_default(),
        };
        if opens(packet.kind, &state) && !ruling.verdict.drops() {
            state.opener = byte(XF_OPENER_GUEST);
            state.awaits_answer = ruling.await_answer.into();
            state.is_routine = ruling.is_muted.into();
        } else if ruling.accepted && u32::from(state.opener) == XF_OPENER_UNKNOWN {
            state.opener = byte(XF_OPENER_PEER);
        }
        state.verdict = stored(ruling.verdict);
        state.situation = byte(situation_number(situation_of(packet.kind, &state)));
        (state.generation, state.last_epoch) = match ruling.lifetime {
            Lifetime::Flow => (control.generation(), u32::MAX),
            Lifetime::Epochs(epochs) => {
                (control.generation(), control.epoch().saturating_add(epochs))
            }
            Lifetime::Packet => (0, 0),
        };
        state.socket = match socket.0 {
            _ if ruling.lifetime == Lifetime::Flow => XF_ANY_SOCKET,
            XF_CLOSED_SOCKET => XF_NEVER_CACHED,
            other => other,
        };
        self.cache.put(&key, state);
        Ok(())
    }
}

fn opens(kind: Kind, state: &xf_flow) -> bool {
    kind == Kind::Opening
        || (kind == Kind::Datagram && u32::from(state.opener) == XF_OPENER_UNKNOWN)
}

/// Mirrors `situation_of` in `bpf/judge.h`.
fn situation_of(kind: Kind, state: &xf_flow) -> Option<Situation> {
    match (kind, state.opener.into()) {
        (Kind::Dhcp, _) => Some(Situation::Essential),
        (Kind::Datagram, XF_OPENER_PEER) if state.credit == 0 => Some(Situation::Initiated),
        (_, XF_OPENER_PEER) => Some(Situation::Accepted),
        (Kind::Opening | Kind::Datagram | Kind::Reset, _) | (_, XF_OPENER_GUEST) => {
            Some(Situation::Initiated)
        }
        _ => None,
    }
}
