//! One guest's packets, both ways, as a capture of their headers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;

use fastrand::Rng;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const GRE: u8 = 47;
const SEGMENT_BYTES: u32 = 1400;

#[derive(Clone, Copy)]
pub struct Packet {
    pub secs: f64,
    pub is_sent: bool,
    pub proto: u8,
    pub own_port: u16,
    pub peer: SocketAddr,
    pub flags: u8,
    /// The guest's sequence number, and the peer's.
    pub numbers: [u32; 2],
    pub payload: u32,
}

#[derive(Clone, Copy)]
pub enum Peer {
    Silent,
    Refusing,
    /// The guest sends so many bytes, and gets so many.
    Talking(u32, u32),
}

pub struct Wire {
    pub dice: Rng,
    /// Each rate of the row is multiplied by this.
    pub pace: f64,
    is_ipv6: bool,
    next_port: u16,
    packets: Vec<Packet>,
}

impl Wire {
    pub fn new(seed: u64) -> Self {
        let mut dice = Rng::with_seed(seed);
        // The ends of the range are where a detector fails, so half of the runs are at one.
        let pace = [0.5, 4.0].get(dice.usize(..4)).copied().unwrap_or(0.5 * 8_f64.powf(dice.f64()));
        Self { is_ipv6: dice.u8(..4) == 0, dice, pace, next_port: 0, packets: Vec::new() }
    }

    pub fn guest(&self) -> IpAddr {
        if self.is_ipv6 { "2001:db8::10" } else { "192.0.2.10" }.parse().unwrap()
    }

    /// Neighbours in number lie in different networks.
    pub fn public(&self, number: u32) -> IpAddr {
        self.in_network(number % 509, 1 + number / 509)
    }

    pub fn in_network(&self, network: u32, host: u32) -> IpAddr {
        match self.is_ipv6 {
            true => Ipv6Addr::from_bits(
                0x2001_0db8_0001 << 80 | u128::from(network) << 64 | u128::from(host),
            )
            .into(),
            false => Ipv4Addr::from_bits(0xc612_0000 | network << 8 | (host % 256)).into(),
        }
    }

    pub fn private(&self, number: u32) -> IpAddr {
        match self.is_ipv6 {
            true => Ipv6Addr::from_bits(0xfd00 << 112 | u128::from(number + 1)).into(),
            false => Ipv4Addr::from_bits(0x0a14_0001 + number).into(),
        }
    }

    /// One of the usual ports, or now and then any other.
    pub fn port(&mut self, usual: &[u16]) -> u16 {
        match self.dice.u8(..3) {
            0 => self.dice.u16(2000..30_000),
            _ => usual[self.dice.usize(..usual.len())],
        }
    }

    pub fn own_port(&mut self) -> u16 {
        self.next_port = (self.next_port + 7919) % 28_229;
        32_768 + self.next_port
    }

    /// When each event happens, at the row's rate times the pace. They come a little unevenly.
    pub fn times(&mut self, per_second: f64, secs: f64) -> Vec<(u32, f64)> {
        let step = 1.0 / (per_second * self.pace);
        let times = (0..).map(|n| (n, (f64::from(n) + self.dice.f64()) * step));
        times.take_while(|(_, time)| *time < secs).collect()
    }

    /// Sizes that are spread evenly over their orders of magnitude.
    pub fn size(&mut self, Range { start, end }: Range<u32>) -> u32 {
        #[expect(clippy::cast_possible_truncation, reason = "it lies in the range")]
        let size =
            (f64::from(start) * (f64::from(end) / f64::from(start)).powf(self.dice.f64())) as u32;
        size
    }

    pub fn push(&mut self, packet: Packet) {
        self.packets.push(packet);
    }

    pub fn datagram(
        &mut self,
        secs: f64,
        is_sent: bool,
        (own_port, peer): (u16, SocketAddr),
        payload: u32,
    ) {
        self.push(Packet {
            secs,
            is_sent,
            proto: UDP,
            own_port,
            peer,
            flags: 0,
            numbers: [0; 2],
            payload,
        });
    }

    /// A datagram from a new socket, and its answer if that has a size.
    pub fn query(&mut self, secs: f64, peer: SocketAddr, answer: Option<u32>) {
        let (ends, delay) = ((self.own_port(), peer), 0.005 + 0.1 * self.dice.f64());
        self.datagram(secs, true, ends, 60);
        answer.into_iter().for_each(|bytes| self.datagram(secs + delay, false, ends, bytes));
    }

    pub fn connect(&mut self, secs: f64, peer: SocketAddr, how: Peer) {
        let own_port = self.own_port();
        self.connection(secs, (own_port, peer), true, how);
    }

    /// With `is_own` the guest opens it.
    pub fn connection(
        &mut self,
        mut secs: f64,
        (own_port, peer): (u16, SocketAddr),
        is_own: bool,
        how: Peer,
    ) {
        let (mut numbers, rtt) =
            ([self.dice.u32(..), self.dice.u32(..)], 0.005 + 0.1 * self.dice.f64());
        let mut step = |wait: f64, by_client: bool, flags: u8, payload: u32| {
            let is_sent = by_client == is_own;
            secs += wait;
            self.push(Packet {
                secs,
                is_sent,
                proto: TCP,
                own_port,
                peer,
                flags,
                numbers,
                payload,
            });
            let own = &mut numbers[usize::from(!is_sent)];
            *own = own.wrapping_add(payload + u32::from(flags & (SYN | FIN) != 0));
        };
        step(0.0, true, SYN, 0);
        match how {
            Peer::Silent => [1.0, 2.0].into_iter().for_each(|wait| step(wait, true, SYN, 0)),
            Peer::Refusing => step(rtt, false, RST | ACK, 0),
            Peer::Talking(sent, received) => {
                step(rtt, false, SYN | ACK, 0);
                step(0.0, true, ACK, 0);
                for (by_client, bytes) in [(true, sent), (false, received)] {
                    for segment in 0..bytes.div_ceil(SEGMENT_BYTES) {
                        let payload = SEGMENT_BYTES.min(bytes - segment * SEGMENT_BYTES);
                        step(if segment == 0 { rtt } else { 2e-5 }, by_client, ACK, payload);
                        // As a receiver that joins segments does.
                        if segment % 40 == 1 {
                            step(0.0, !by_client, ACK, 0);
                        }
                    }
                }
                step(0.0, true, FIN | ACK, 0);
                step(rtt, false, FIN | ACK, 0);
                step(0.0, true, ACK, 0);
            }
        }
    }

    /// A pcap file of raw IP packets, cut after their headers.
    pub fn capture(mut self) -> Vec<u8> {
        self.packets.sort_by(|one, other| one.secs.total_cmp(&other.secs));
        let header = [0xa1b2_c3d4_u32, 0x0004_0002, 0, 0, 128, 101];
        let (mut file, guest) = (header.map(u32::to_le_bytes).concat(), self.guest());
        for packet in &self.packets {
            let (time, bytes) =
                (std::time::Duration::from_secs_f64(packet.secs), packet.headers(guest));
            let kept = u32::try_from(bytes.len()).unwrap();
            let record = [
                time.as_secs().try_into().unwrap(),
                time.subsec_micros(),
                kept,
                kept + packet.payload,
            ];
            file.extend(record.map(u32::to_le_bytes).as_flattened());
            file.extend(bytes);
        }
        file
    }
}

impl Packet {
    fn headers(&self, guest: IpAddr) -> Vec<u8> {
        let (mut ends, mut numbers) =
            ([SocketAddr::new(guest, self.own_port), self.peer], self.numbers);
        if !self.is_sent {
            ends.reverse();
            numbers.reverse();
        }
        let length = |headers: u32| u16::try_from(headers + self.payload).unwrap().to_be_bytes();
        let ports = ends.map(|end| end.port().to_be_bytes());
        let (ports, numbers) = (ports.as_flattened(), numbers.map(u32::to_be_bytes));
        let (transport, size) = match self.proto {
            TCP => (
                [ports, numbers.as_flattened(), &[0x50, self.flags, 0xff, 0xff, 0, 0, 0, 0]]
                    .concat(),
                20,
            ),
            UDP => ([ports, &length(8), &[0; 2]].concat(), 8),
            _ => (vec![0, 0, 8, 0], 4),
        };
        match ends.map(|end| end.ip()) {
            [IpAddr::V4(src), IpAddr::V4(dst)] => {
                let middle = [0, 0, 0, 0, 64, self.proto, 0, 0];
                [
                    &[0x45, 0][..],
                    &length(20 + size),
                    &middle,
                    &src.octets(),
                    &dst.octets(),
                    &transport,
                ]
                .concat()
            }
            [IpAddr::V6(src), IpAddr::V6(dst)] => [
                &[0x60, 0, 0, 0][..],
                &length(size),
                &[self.proto, 64],
                &src.octets(),
                &dst.octets(),
                &transport,
            ]
            .concat(),
            _ => unreachable!("one family"),
        }
    }
}
