//! What a search asks for.

use ipnet::IpNet;
use xfilter_rules::{Flow, Proto, VmRef};

use super::Micros;
use super::record::{Tuple, number};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Endpoint {
    pub net: Option<IpNet>,
    pub port: Option<u16>,
}

/// A flow must fit everything that is given.
#[derive(Clone, Debug, Default)]
pub struct Query {
    pub source: Endpoint,
    pub victim: Endpoint,
    /// Each of these must be one of the two.
    pub either: Vec<Endpoint>,
    pub proto: Option<Proto>,
    pub vm: Option<VmRef>,
    /// Inclusive.
    pub span: (Micros, Micros),
    /// Of too many flows, the `limit` nearest to this time are returned.
    pub around: Micros,
    pub limit: usize,
}

impl Query {
    pub fn matches(&self, flow: &Flow) -> bool {
        Matcher::new(self).matches(&flow.into())
    }

    /// The part of `span` that is asked about.
    pub(crate) fn clip(&self, (from, until): (Micros, Micros)) -> Option<(Micros, Micros)> {
        Some((from.max(self.span.0), until.min(self.span.1))).filter(|(from, until)| from <= until)
    }

    pub(crate) fn distance(&self, (from, until): (Micros, Micros)) -> u64 {
        self.around.abs_diff(self.around.max(from).min(until))
    }
}

/// An endpoint as masks and values, which must fit one of the ends that `sides` allows.
struct Test {
    sides: [bool; 2],
    /// Whether IPv4 may fit, and IPv6.
    families: [bool; 2],
    address: (u128, u128),
    port: (u16, u16),
}

/// A query's conditions on a flow, made ready to be tried millions of times.
pub(crate) struct Matcher {
    tests: Vec<Test>,
    proto: Option<Proto>,
    needs_ports: bool,
}

impl Matcher {
    pub fn new(query: &Query) -> Self {
        let ends = [(&query.source, [true, false]), (&query.victim, [false, true])];
        let ends = ends.into_iter().chain(query.either.iter().map(|end| (end, [true, true])));
        let test = |(Endpoint { net, port }, sides): (&Endpoint, _)| Test {
            sides,
            families: net.map_or([true; 2], |net| [net.addr().is_ipv4(), net.addr().is_ipv6()]),
            address: net.map_or((0, 0), |net| (number(net.netmask()), number(net.network()))),
            port: port.map_or((0, 0), |port| (u16::MAX, port)),
        };
        let tests: Vec<_> =
            ends.filter(|(end, _)| **end != Endpoint::default()).map(test).collect();
        Self { needs_ports: tests.iter().any(|test| test.port.0 != 0), tests, proto: query.proto }
    }

    #[inline(always)]
    pub fn matches(&self, tuple: &Tuple) -> bool {
        let passes = |test: &Test| {
            let fits = |side: usize| {
                let (address, port) = tuple.ends[side];
                test.sides[side]
                    & (address & test.address.0 == test.address.1)
                    & (port & test.port.0 == test.port.1)
            };
            (fits(0) | fits(1)) & test.families[usize::from(tuple.is_ipv6)]
        };
        self.tests.iter().all(passes)
            && self.proto.is_none_or(|proto| proto == tuple.proto)
            && (!self.needs_ports || tuple.proto.has_ports())
    }
}
