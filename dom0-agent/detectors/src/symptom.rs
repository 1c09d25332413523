//! What the packets of a suspected attack have in common.

use std::net::IpAddr;

use ipnet::IpNet;
use xfilter_model::Field;
use xfilter_rules::{Flow, Proto, Target, Targets};

use crate::Traffic;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Symptom {
    pub target: Target,
    pub field: Option<Field>,
    pub manner: Manner,
}

/// Tells apart one detector's symptoms that have the same target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Manner {
    #[default]
    Plain,
    /// New hosts keep coming, at a low pace.
    Slow,
    /// The same hosts, over and over.
    Repeated,
    Flood(Traffic),
    /// A flood of requests that are answered.
    Requests,
}

impl Symptom {
    pub fn at(proto: Proto, ip: Option<IpAddr>, port: Option<u16>) -> Self {
        Target { proto: Some(proto), ip: ip.map(Into::into), port: port.map(Into::into) }.into()
    }

    #[must_use]
    pub(crate) fn in_manner(self, manner: Manner) -> Self {
        Self { manner, ..self }
    }

    /// Its address, if it has just one.
    pub fn ip(&self) -> Option<IpAddr> {
        self.target.ip.filter(|net| net.prefix_len() == net.max_prefix_len()).map(|net| net.addr())
    }

    /// Its port, if it has just one.
    pub fn port(&self) -> Option<u16> {
        self.target.port.filter(|range| range.first == range.last).map(|range| range.first)
    }

    /// These three are for sentences.
    pub fn proto_name(&self) -> String {
        self.target.proto.map_or_else(|| "ip".into(), |proto| proto.to_string())
    }

    pub(crate) fn hosts(&self) -> String {
        Targets::from(self.target).ip_text().unwrap_or_else(|| "many hosts".into())
    }

    pub(crate) fn service(&self) -> String {
        match self.port() {
            Some(port) => format!("{} port {port}", self.proto_name()),
            None => format!("many {} ports", self.proto_name()),
        }
    }
}

impl From<Target> for Symptom {
    fn from(target: Target) -> Self {
        Self { target, ..Self::default() }
    }
}

pub(crate) type Destination = (IpAddr, u16);

pub(crate) fn destination(flow: &Flow) -> Destination {
    (flow.dst, flow.dst_port)
}

/// The /24 or the /64.
pub fn network_of(address: IpAddr) -> IpNet {
    IpNet::new_assert(address, if address.is_ipv4() { 24 } else { 64 }).trunc()
}

/// Answers to these come from other addresses, so they would all look unanswered.
pub(crate) fn is_to_group(flow: &Flow) -> bool {
    flow.dst.is_multicast() || matches!(flow.dst, IpAddr::V4(v4) if v4.is_broadcast())
}

/// The narrowest target of flows that share an address and a protocol.
pub(crate) fn common_target<'a>(first: &Flow, mut all: impl Iterator<Item = &'a Flow>) -> Target {
    let has_one_port = first.proto.has_ports() && all.all(|flow| flow.dst_port == first.dst_port);
    Symptom::at(first.proto, Some(first.dst), has_one_port.then_some(first.dst_port)).target
}
