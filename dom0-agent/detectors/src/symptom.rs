//! What the packets of a suspected attack have in common.

use std::net::IpAddr;

use xfilter_model::Field;
use xfilter_rules::{Flow, Proto, Target};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Symptom {
    pub target: Target,
    pub field: Option<Field>,
}

impl Symptom {
    pub fn at(proto: Proto, ip: Option<IpAddr>, port: Option<u16>) -> Self {
        Target { proto: Some(proto), ip: ip.map(Into::into), port: port.map(Into::into) }.into()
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
        self.ip().map_or_else(|| "many hosts".into(), |ip| ip.to_string())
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
        Self { target, field: None }
    }
}

pub(crate) type Destination = (IpAddr, u16);

pub(crate) fn destination(flow: &Flow) -> Destination {
    (flow.dst, flow.dst_port)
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
