//! A capture has no ports, so addresses stand in for guests.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Source {
    /// Each address in it is a guest.
    Network(IpNet),
    /// All that it sends is one guest's, whatever IP addresses it claims.
    Mac([u8; 6]),
}

impl Source {
    /// The guest at one end of a packet, if it is one of `wanted`. An empty list wants every address.
    pub(crate) fn of(wanted: &[Self], ip: IpAddr, mac: &[u8]) -> Option<Self> {
        let by_address = Self::Network(ip.into());
        let matching = wanted.iter().find_map(|source| match source {
            Self::Network(network) => network.contains(&ip).then_some(by_address),
            Self::Mac(own) => (own == mac).then_some(*source),
        });
        matching.or(wanted.is_empty().then_some(by_address))
    }
}

impl FromStr for Source {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let byte = |part: &str| u8::from_str_radix(part, 16).ok().filter(|_| part.len() == 2);
        let mac = text.split([':', '-']).map(byte).collect::<Option<Vec<_>>>();
        let network = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(Into::into));
        let source = mac.and_then(|mac| mac.try_into().ok()).map(Self::Mac);
        source
            .or(network.map(Self::Network))
            .ok_or("expected an IP address, a network or a MAC address")
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Network(one) if one.prefix_len() == one.max_prefix_len() => one.addr().fmt(f),
            Self::Network(network) => network.fmt(f),
            Self::Mac(mac) => f.write_str(&mac.map(|byte| format!("{byte:02x}")).join(":")),
        }
    }
}
