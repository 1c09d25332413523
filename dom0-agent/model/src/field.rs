//! The header fields that can carry a covert channel.

use std::ops::RangeInclusive;
use std::str::FromStr;

use strum::{Display, VariantArray};

pub const MAX_BINS: u32 = 1024;

/// In the order of the datapath's `enum xf_field`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Field {
    Ipv4Tos,
    Ipv4Ttl,
    Ipv4Id,
    Ipv4FragmentOffset,
    Ipv6TrafficClass,
    Ipv6FlowLabel,
    Ipv6HopLimit,
    Ipv6NextHeader,
    Ipv6PayloadLength,
    /// Its lowest byte.
    TcpTimestamp,
    TcpAck,
    TcpReserved,
    UdpChecksum,
    /// Its last byte, as ping begins its payload with the time.
    IcmpPayload,
}

impl Field {
    pub const ALL: &[Self] = <Self as VariantArray>::VARIANTS;

    pub fn bits(self) -> u32 {
        match self {
            Self::TcpReserved => 4,
            Self::Ipv4FragmentOffset => 13,
            Self::Ipv4Id | Self::Ipv6PayloadLength | Self::UdpChecksum => 16,
            Self::Ipv6FlowLabel => 20,
            Self::TcpAck => 32,
            _ => 8,
        }
    }

    /// How many bins it has if `wanted` are asked for.
    pub fn bins(self, wanted: u32) -> usize {
        (wanted as usize).min(1 << self.bits())
    }

    pub fn bin_of(self, value: u32, bins: usize) -> usize {
        (value as usize * bins) >> self.bits()
    }

    pub fn values_in(self, bin: usize, bins: usize) -> RangeInclusive<usize> {
        let first = |bin: usize| (bin << self.bits()).div_ceil(bins);
        first(bin)..=first(bin + 1) - 1
    }
}

impl FromStr for Field {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let name = name.trim().to_lowercase().replace('_', "-");
        let names: Vec<_> = Self::ALL.iter().map(Self::to_string).collect();
        let index = names.iter().position(|known| *known == name);
        index.map(|at| Self::ALL[at]).ok_or_else(|| format!("expected one of {}", names.join(", ")))
    }
}

#[test]
fn bins_cover_every_value_once() {
    for &field in Field::ALL {
        for bins in [2, 10, 256, MAX_BINS].map(|wanted| field.bins(wanted)) {
            let mut next = 0;
            for bin in 0..bins {
                let (first, last) = field.values_in(bin, bins).into_inner();
                let bin_of = |value: usize| field.bin_of(value.try_into().unwrap(), bins);
                assert_eq!((first, bin_of(first), bin_of(last)), (next, bin, bin));
                next = last + 1;
            }
            assert_eq!(next, 1 << field.bits());
        }
    }
}
