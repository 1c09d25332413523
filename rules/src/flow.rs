//! What a packet's headers say about it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

/// An IP protocol number. ICMP and ICMPv6 are one protocol to rules, [`Proto::ICMP`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Proto(u8);

impl Proto {
    pub const ICMP: Self = Self(1);
    pub const TCP: Self = Self(6);
    pub const UDP: Self = Self(17);
    pub const DCCP: Self = Self(33);
    pub const SCTP: Self = Self(132);
    pub const UDP_LITE: Self = Self(136);
    const ICMPV6: u8 = 58;

    pub const fn new(number: u8) -> Self {
        if number == Self::ICMPV6 { Self::ICMP } else { Self(number) }
    }

    pub fn named(name: &str) -> Option<Self> {
        match name.to_ascii_lowercase().as_str() {
            "tcp" => Some(Self::TCP),
            "udp" => Some(Self::UDP),
            "icmp" | "icmpv6" => Some(Self::ICMP),
            _ => None,
        }
    }

    pub const fn number(self) -> u8 {
        self.0
    }

    pub fn has_ports(self) -> bool {
        self.is_tcp_or_udp() || [Self::DCCP, Self::SCTP, Self::UDP_LITE].contains(&self)
    }

    /// These are what a port means in a rule that names no protocol.
    pub fn is_tcp_or_udp(self) -> bool {
        self == Self::TCP || self == Self::UDP
    }

    /// UDP, with or without a whole checksum.
    pub fn is_udp(self) -> bool {
        self == Self::UDP || self == Self::UDP_LITE
    }
}

impl fmt::Display for Proto {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::ICMP => f.write_str("icmp"),
            Self::TCP => f.write_str("tcp"),
            Self::UDP => f.write_str("udp"),
            Self(number) => write!(f, "{number}"),
        }
    }
}

/// A flow, as the guest sends it.
///
/// An ICMP echo carries its identifier as the port of the side that asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    pub proto: Proto,
    pub src: IpAddr,
    pub dst: IpAddr,
    pub src_port: u16,
    pub dst_port: u16,
}

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let src = SocketAddr::new(self.src, self.src_port);
        let dst = SocketAddr::new(self.dst, self.dst_port);
        write!(f, "{} {src} > {dst}", self.proto)
    }
}

/// Why the guest sends a packet, as far as rules care.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Situation {
    /// The guest opened the flow.
    Initiated,
    /// The packet answers a flow that was opened from outside.
    Accepted,
    /// Neighbour discovery or DHCP, without which the guest falls off the network.
    Essential,
}
