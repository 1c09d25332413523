//! The destination fields of a rule.

use std::net::SocketAddr;

use ipnet::IpNet;
use itertools::Itertools;
use smallvec::SmallVec;

use crate::{Flow, Proto};

/// Inclusive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortRange {
    pub first: u16,
    pub last: u16,
}

impl From<u16> for PortRange {
    fn from(port: u16) -> Self {
        Self { first: port, last: port }
    }
}

/// At most one value of each field. `None` is a wildcard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Target {
    pub ip: Option<IpNet>,
    pub port: Option<PortRange>,
    pub proto: Option<Proto>,
}

impl Target {
    pub fn matches(&self, flow: &Flow) -> bool {
        self.ip.is_none_or(|net| net.contains(&flow.dst))
            && self.includes(flow.proto)
            && self.port.is_none_or(|range| (range.first..=range.last).contains(&flow.dst_port))
    }

    fn includes(&self, proto: Proto) -> bool {
        self.proto.map_or(self.port.is_none() || proto.is_tcp_or_udp(), |own| own == proto)
    }

    /// Whether every flow that `other` matches is matched by this target too.
    pub fn covers(&self, other: &Self) -> bool {
        self.ip.is_none_or(|net| other.ip.is_some_and(|inner| net.contains(&inner)))
            && other.proto.map_or(self.proto.is_none(), |proto| self.includes(proto))
            && self.port.is_none_or(|range| {
                other
                    .port
                    .is_some_and(|inner| range.first <= inner.first && inner.last <= range.last)
            })
    }

    /// Whether both could match one flow.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.ip
            .zip(other.ip)
            .is_none_or(|(one, other)| one.contains(&other) || other.contains(&one))
            && self.proto.zip(other.proto).is_none_or(|(one, other)| one == other)
            && (self.port.zip(other.port))
                .is_none_or(|(one, other)| one.first <= other.last && other.first <= one.last)
    }
}

/// Each of the networks on each of the ports. An empty list is a wildcard.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Targets {
    pub ips: SmallVec<[IpNet; 1]>,
    pub ports: SmallVec<[PortRange; 2]>,
    pub proto: Option<Proto>,
}

impl From<Target> for Targets {
    fn from(Target { ip, port, proto }: Target) -> Self {
        Self { ips: ip.into_iter().collect(), ports: port.into_iter().collect(), proto }
    }
}

impl Targets {
    pub fn each(&self) -> impl Iterator<Item = Target> + Clone {
        let with_ip = move |ip| {
            or_wildcard(&self.ports).map(move |port| Target { ip, port, proto: self.proto })
        };
        or_wildcard(&self.ips).flat_map(with_ip)
    }

    /// How many [`Self::each`] has.
    pub fn pairs(&self) -> usize {
        self.ips.len().max(1) * self.ports.len().max(1)
    }

    pub fn matches(&self, flow: &Flow) -> bool {
        let port = self.ports.first().copied();
        self.has(SocketAddr::new(flow.dst, flow.dst_port))
            && Target { ip: None, port, proto: self.proto }.includes(flow.proto)
    }

    /// In any protocol.
    pub(crate) fn has(&self, destination: SocketAddr) -> bool {
        let has_port = |range: &PortRange| (range.first..=range.last).contains(&destination.port());
        (self.ips.is_empty() || self.ips.iter().any(|net| net.contains(&destination.ip())))
            && (self.ports.is_empty() || self.ports.iter().any(has_port))
    }

    pub fn covers(&self, other: &Target) -> bool {
        self.each().any(|own| own.covers(other))
    }

    /// Sorts the lists and joins what overlaps, so that no flow matches twice.
    #[must_use]
    pub(crate) fn normalized(self) -> Self {
        let ips = self.ips.into_iter().sorted();
        let ips = ips.coalesce(|outer, next| match outer.contains(&next) {
            true => Ok(outer),
            false => Err((outer, next)),
        });
        let ports = self.ports.into_iter().sorted();
        let ports = ports.coalesce(|lower, next| match next.first <= lower.last {
            true => Ok(PortRange { last: lower.last.max(next.last), ..lower }),
            false => Err((lower, next)),
        });
        Self { ips: ips.collect(), ports: ports.collect(), proto: self.proto }
    }
}

fn or_wildcard<T: Copy>(list: &[T]) -> impl Iterator<Item = Option<T>> + Clone {
    list.iter().copied().map(Some).chain(list.is_empty().then_some(None))
}
