//! Reads a frame's headers exactly as the datapath's `parse.h` does. If the two disagreed about a frame, a
//! guest could have one flow judged and another sent, so this follows it step by step.

use std::net::{IpAddr, Ipv6Addr};

use xfilter_rules::{Flow, Proto};

pub const MAX_VLAN_TAGS: u32 = 2;
pub const MAX_EXTENSION_HEADERS: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// TCP with neither ACK nor RST: a SYN, or a FIN, NULL or Xmas probe.
    Opening,
    SynAck,
    Reset,
    Stream,
    Datagram,
    Dhcp,
    IcmpError,
    NeighbourDiscovery,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    pub kind: Kind,
    pub flow: Flow,
    /// The sequence number, if this is a plain SYN.
    pub syn: Option<u32>,
    /// It is a SYN with no option but the segment size. Linux offers several.
    pub is_bare_syn: bool,
    /// Where in the frame the IP header, the transport's and the payload begin.
    pub network_offset: usize,
    pub transport_offset: usize,
    pub header_bytes: usize,
}

impl Packet {
    /// Whether its checksum is just the sum that Linux leaves for a device to finish. `frame` may
    /// end after the headers.
    pub fn has_unfinished_checksum(&self, frame: &[u8], frame_bytes: usize) -> bool {
        let Flow { proto, src, dst, .. } = self.flow;
        let at = match proto {
            Proto::TCP => 16,
            Proto::UDP => 6,
            _ => return false,
        };
        let number = |address| match address {
            IpAddr::V4(v4) => v4.to_bits().into(),
            IpAddr::V6(v6) => v6.to_bits(),
        };
        let length =
            end(frame, self.network_offset, frame_bytes).saturating_sub(self.transport_offset);
        // A one's complement sum of words is the remainder of their whole.
        let parts = [number(src), number(dst), proto.number().into(), length as u128];
        let sum = parts.map(|part| part % 0xffff).iter().sum::<u128>() % 0xffff;
        word(frame, self.transport_offset + at).is_some_and(|its| u128::from(its) % 0xffff == sum)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parsed {
    NotIp,
    Malformed,
    LaterFragment,
    Packet(Packet),
}

pub fn parse(frame: &[u8]) -> Parsed {
    ethernet(frame).unwrap_or(Parsed::Malformed)
}

pub fn bytes<const N: usize>(data: &[u8], offset: usize) -> Option<[u8; N]> {
    data.get(offset..)?.first_chunk().copied()
}

pub fn word(data: &[u8], offset: usize) -> Option<u16> {
    bytes(data, offset).map(u16::from_be_bytes)
}

/// Cuts off the padding. A length of 0 stands for a GSO packet above 64 KiB.
fn limit(packet: &[u8], stated: u16, header_size: usize) -> &[u8] {
    if stated == 0 {
        packet
    } else {
        packet.get(..header_size + usize::from(stated)).unwrap_or(packet)
    }
}

/// Where the IP packet ends, in a frame of `frame_bytes` that may have been cut short.
pub fn end(frame: &[u8], network_offset: usize, frame_bytes: usize) -> usize {
    let is_ipv6 = frame.get(network_offset).is_some_and(|first| first >> 4 == 6);
    let (at, header_size) = if is_ipv6 { (4, 40) } else { (2, 0) };
    let stated = word(frame, network_offset + at).filter(|stated| *stated != 0);
    stated.map_or(frame_bytes, |it| frame_bytes.min(network_offset + header_size + usize::from(it)))
}

/// The ethertype behind any VLAN tags, and where its packet begins.
pub fn network(frame: &[u8]) -> Option<(u16, usize)> {
    for offset in (12..).step_by(4).take(MAX_VLAN_TAGS as usize + 1) {
        match word(frame, offset)? {
            0x8100 | 0x88a8 | 0x9100 => {}
            ethertype => return Some((ethertype, offset + 2)),
        }
    }
    None
}

fn ethernet(frame: &[u8]) -> Option<Parsed> {
    match network(frame)? {
        (0x0800, offset) => ipv4(&frame[offset..], offset),
        (0x86dd, offset) => ipv6(&frame[offset..], offset),
        _ => Some(Parsed::NotIp),
    }
}

fn ipv4(packet: &[u8], offset: usize) -> Option<Parsed> {
    let header: [u8; 20] = bytes(packet, 0)?;
    let header_size = usize::from(header[0] & 0xf) * 4;
    if header[0] >> 4 != 4 || header_size < header.len() {
        return None;
    }
    let payload = limit(packet, word(&header, 2)?, 0).get(header_size..)?;
    if word(&header, 6)? & 0x1fff != 0 {
        return Some(Parsed::LaterFragment);
    }
    transport(
        header[9],
        bytes::<4>(&header, 12)?.into(),
        bytes::<4>(&header, 16)?.into(),
        payload,
        (offset, offset + header_size),
    )
}

fn ipv6(packet: &[u8], network_offset: usize) -> Option<Parsed> {
    const FRAGMENT: u8 = 44;
    const AUTHENTICATION: u8 = 51;
    let header: [u8; 40] = bytes(packet, 0)?;
    let src = Ipv6Addr::from(bytes::<16>(&header, 8)?);
    let dst = Ipv6Addr::from(bytes::<16>(&header, 24)?);
    if header[0] >> 4 != 6 || src.to_ipv4_mapped().is_some() || dst.to_ipv4_mapped().is_some() {
        return None;
    }
    let mut rest = &limit(packet, word(&header, 4)?, header.len())[header.len()..];
    let mut next = header[6];
    let (mut offset, mut fragmented) = (network_offset + header.len(), false);
    for _ in 0..=MAX_EXTENSION_HEADERS {
        if !matches!(next, 0 | 43 | FRAGMENT | AUTHENTICATION | 60) {
            return transport(next, src.into(), dst.into(), rest, (network_offset, offset));
        }
        let extension: [u8; 8] = bytes(rest, 0)?;
        let more = match next {
            FRAGMENT if std::mem::replace(&mut fragmented, true) => return None,
            FRAGMENT if word(&extension, 2)? & 0xfff8 != 0 => return Some(Parsed::LaterFragment),
            FRAGMENT => 0,
            AUTHENTICATION => usize::from(extension[1]) * 4,
            _ => usize::from(extension[1]) * 8,
        };
        rest = rest.get(extension.len() + more..)?;
        offset += extension.len() + more;
        next = extension[0];
    }
    None
}

fn transport(
    number: u8,
    src: IpAddr,
    dst: IpAddr,
    data: &[u8],
    (network_offset, transport_offset): (usize, usize),
) -> Option<Parsed> {
    let mut flow = Flow { proto: Proto::new(number), src, dst, src_port: 0, dst_port: 0 };
    if flow.proto.has_ports() {
        (flow.src_port, flow.dst_port) = (word(data, 0)?, word(data, 2)?);
    }
    let dhcp_ports = if dst.is_ipv6() { (546, 547) } else { (68, 67) };
    let kind = match flow.proto {
        Proto::TCP => tcp_kind(data.get(13).copied().unwrap_or(0)),
        Proto::UDP if (flow.src_port, flow.dst_port) == dhcp_ports => Kind::Dhcp,
        Proto::ICMP if dst.is_ipv6() == (number == 1) => return None,
        Proto::ICMP => {
            let id = word(data, 4)?;
            match (dst.is_ipv6(), data[0]) {
                (false, 8) | (true, 128) => flow.src_port = id,
                (false, 0) | (true, 129) => flow.dst_port = id,
                _ => {}
            }
            match (dst.is_ipv6(), data[0]) {
                (false, 3 | 5 | 11 | 12) | (true, ..128) => Kind::IcmpError,
                (true, 130..=137 | 143) => Kind::NeighbourDiscovery,
                _ => Kind::Datagram,
            }
        }
        _ => Kind::Datagram,
    };
    // Of FIN, SYN, PSH and URG, the TCP stack opens with SYN, and with PSH too in Fast Open.
    let is_syn = kind == Kind::Opening && data.get(13).is_some_and(|flags| flags & 0x23 == 0x02);
    let syn = bytes(data, 4).filter(|_| is_syn).map(u32::from_be_bytes);
    let is_bare_syn = is_syn && data[12] >> 4 <= 6;
    let own_bytes = match flow.proto {
        Proto::TCP => data.get(12).map_or(0, |words| usize::from(words >> 4) * 4).max(20),
        Proto::UDP | Proto::UDP_LITE | Proto::ICMP | Proto::SCTP | Proto::DCCP => 8,
        _ => 0,
    };
    let header_bytes = transport_offset + own_bytes.min(data.len());
    Some(Parsed::Packet(Packet {
        kind,
        flow,
        syn,
        is_bare_syn,
        network_offset,
        transport_offset,
        header_bytes,
    }))
}

fn tcp_kind(flags: u8) -> Kind {
    let [syn, rst, ack] = [0x02, 0x04, 0x10].map(|flag| flags & flag != 0);
    match (rst, ack, syn) {
        (true, ..) => Kind::Reset,
        (_, false, _) => Kind::Opening,
        (_, true, true) => Kind::SynAck,
        (_, true, false) => Kind::Stream,
    }
}
