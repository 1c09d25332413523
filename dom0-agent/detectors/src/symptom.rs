//! The shapes of a scan.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use xfilter_rules::{Flow, Proto, Target};

/// traceroute sends each probe to the next of these UDP ports, and few are ever answered.
const TRACEROUTE_PORTS: RangeInclusive<u16> = 33434..=33689;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Aim {
    Host(IpAddr),
    Port(u16),
    /// A scan of many hosts and ports in random order repeats neither often enough to show otherwise.
    Anywhere,
}

/// Many destinations that do not answer. The aim is the part of them that stays the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Symptom {
    pub proto: Proto,
    pub aim: Aim,
}

impl Symptom {
    /// The symptoms that a flow could be part of.
    pub(crate) fn of(flow: &Flow) -> impl Iterator<Item = Self> + use<> {
        let proto = flow.proto;
        // Answers to these come from other addresses, so they would all look unanswered.
        let to_group =
            flow.dst.is_multicast() || matches!(flow.dst, IpAddr::V4(v4) if v4.is_broadcast());
        let traceroute = proto == Proto::UDP && TRACEROUTE_PORTS.contains(&flow.dst_port);
        let counts = proto.has_ports() && !to_group && !traceroute;
        let aims = [Aim::Host(flow.dst), Aim::Port(flow.dst_port), Aim::Anywhere];
        aims.into_iter().filter(move |_| counts).map(move |aim| Self { proto, aim })
    }

    /// What a rule must match to stop it.
    pub fn target(&self) -> Target {
        let target = Target { proto: Some(self.proto), ..Target::default() };
        match self.aim {
            Aim::Host(address) => Target { ip: Some(address.into()), ..target },
            Aim::Port(port) => Target { port: Some(port.into()), ..target },
            Aim::Anywhere => target,
        }
    }
}

impl fmt::Display for Symptom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.aim {
            Aim::Host(address) => write!(f, "many {} ports on {address}", self.proto),
            Aim::Port(port) => write!(f, "{} port {port} on many hosts", self.proto),
            Aim::Anywhere => write!(f, "many {} ports on many hosts", self.proto),
        }
    }
}

pub(crate) type Destination = (IpAddr, u16);

pub(crate) fn destination(flow: &Flow) -> Destination {
    (flow.dst, flow.dst_port)
}
