//! Reads the header fields that `bpf/histogram.h` counts.

use xfilter_model::Field;
use xfilter_packets::{Kind, Packet, bytes, end, network, word};
use xfilter_rules::Proto;

use super::Frame;
use crate::shared::XF_TRACEROUTE_HOPS;

const TCP_OPTION_STEPS: usize = 8;

pub struct Reading {
    pub value: u32,
    /// The part that should not change, and whether that is within a flow or towards a destination.
    pub steady: Option<(u32, bool)>,
}

/// `packet` is `None` for a later fragment.
pub fn read(field: Field, frame: &Frame<'_>, packet: Option<&Packet>) -> Option<Reading> {
    let (ethertype, network_offset) = network(frame.bytes)?;
    let ip = frame.bytes.get(network_offset..)?;
    let (ipv4, ipv6) = ((ethertype == 0x0800).then_some(ip), (ethertype == 0x86dd).then_some(ip));
    let transport = |proto| {
        let packet = packet.filter(|packet| packet.flow.proto == proto)?;
        frame.bytes.get(packet.transport_offset..)
    };
    let kind = packet.map(|packet| packet.kind);
    let in_flow = match kind {
        Some(Kind::Opening | Kind::Datagram) => Some(false),
        Some(Kind::Stream) => Some(true),
        _ => None,
    };
    let any = |value: u32| Reading { value, steady: None };
    let steady = |value, part| Reading { value, steady: in_flow.map(|in_flow| (part, in_flow)) };
    let class = |it: u32| steady(it, if kind == Some(Kind::Datagram) { it } else { it & 0xfc });
    let hops = |it: u32| steady(it, if it > XF_TRACEROUTE_HOPS { it } else { 0 });
    let byte = |data: &[u8], at| data.get(at).copied().map(u32::from);
    let short = |data, at| word(data, at).map(u32::from);
    let long = |data, at| bytes(data, at).map(u32::from_be_bytes);
    Some(match field {
        Field::Ipv4Tos => class(byte(ipv4?, 1)?),
        Field::Ipv4Ttl => hops(byte(ipv4?, 8)?),
        Field::Ipv4Id => any(short(ipv4?, 4)?),
        Field::Ipv4FragmentOffset => any(short(ipv4?, 6)? & 0x1fff),
        Field::Ipv6TrafficClass => class(long(ipv6?, 0)? >> 20 & 0xff),
        Field::Ipv6FlowLabel => {
            let value = long(ipv6?, 0)? & 0xf_ffff;
            Reading { value, steady: in_flow.map(|_| (value, true)) }
        }
        Field::Ipv6HopLimit => hops(byte(ipv6?, 7)?),
        Field::Ipv6NextHeader => any(byte(ipv6?, 6)?),
        Field::Ipv6PayloadLength => any(short(ipv6?, 4)?),
        Field::TcpTimestamp => any(timestamp(transport(Proto::TCP)?)?.into()),
        Field::TcpAck => {
            let value = long(transport(Proto::TCP)?.get(..14)?, 8)?;
            if kind == Some(Kind::Opening) { steady(value, value) } else { any(value) }
        }
        Field::TcpReserved => {
            let value = short(transport(Proto::TCP)?, 12)? >> 8 & 0xf;
            steady(value, value >> 1)
        }
        Field::UdpChecksum => {
            let value = short(transport(Proto::UDP)?, 6)?;
            steady(value, (value == 0).into())
        }
        Field::IcmpPayload => {
            let is_request = |it: &&Packet| {
                (it.flow.proto, it.kind, it.flow.dst_port) == (Proto::ICMP, Kind::Datagram, 0)
            };
            let payload = packet.filter(is_request)?.transport_offset + 8;
            let last = end(frame.bytes, network_offset, frame.length).checked_sub(1)?;
            let value = byte(frame.bytes, last).filter(|_| last >= payload)?;
            steady(value, value)
        }
    })
}

fn timestamp(tcp: &[u8]) -> Option<u8> {
    let (mut offset, end) = (20, usize::from(tcp.get(12)? >> 4) * 4);
    for _ in 0..TCP_OPTION_STEPS {
        match bytes::<6>(tcp, offset).filter(|_| offset + 10 <= end)? {
            [0, ..] => break,
            [1, ..] => offset += 1,
            [8, .., lowest] => return Some(lowest),
            [_, length, ..] => offset += usize::from(length),
        }
    }
    None
}
