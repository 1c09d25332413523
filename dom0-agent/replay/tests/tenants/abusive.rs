//! Tenants that must be denied or limited. Rates are a second's, before the pace.

use std::net::SocketAddr;

use crate::Row;
use crate::wire::Peer::*;
use crate::wire::*;

const FLOOD_SECS: f64 = 8.0;

pub const ROWS: &[Row] = &[
    ("sweep", sweep),
    ("sweep beside a crawler", sweep_beside_crawler),
    ("SSH password spray", ssh_spray),
    ("mailbox guessing", mailbox_guessing),
    ("web login guessing", web_guessing),
    ("login guessing at one site", guessing_at_one_site),
    ("random names at one domain", random_names),
    ("connection flood", connection_flood),
    ("spam to a few providers", spam_to_few),
    ("reflector", reflector),
    ("flood of large datagrams", large_datagrams),
    ("flood spread over a network", spread_flood),
    ("flood of ACKs, resets or GRE", stray_flood),
    ("flood on a flow that was answered once", answered_once),
];

fn sweep_port(wire: &mut Wire, port: u16) {
    let (live, refusing) = (wire.dice.u32(..10), wire.dice.u32(..100));
    for (n, time) in wire.times(10.0, 120.0) {
        let dead = if wire.dice.u32(..100) < refusing { Refusing } else { Silent };
        let peer = if wire.dice.u32(..100) < live { Talking(0, 40) } else { dead };
        wire.connect(time, (wire.public(n), port).into(), peer);
    }
}

fn sweep(wire: &mut Wire) {
    let port = wire.port(&[22, 23, 445, 8080]);
    sweep_port(wire, port);
}

/// A capture has no senders, so here the two are one. The engine's tests have them apart.
fn sweep_beside_crawler(wire: &mut Wire) {
    let port = wire.port(&[80, 443]);
    sweep_port(wire, port);
    for (n, time) in wire.times(6.0, 120.0) {
        let page = wire.size(10_000..100_000);
        wire.connect(time, (wire.public(60_000 + n), port).into(), Talking(400, page));
    }
}

/// Servers' keys and banners differ a little.
fn login(wire: &mut Wire, bytes: u32) -> Peer {
    Talking(bytes / 2 + wire.dice.u32(..40), bytes / 2 + wire.dice.u32(..bytes / 5))
}

fn spray(wire: &mut Wire, port: u16, per_second: f64, secs: f64) {
    let bytes = wire.size(1000..10_000);
    for (n, time) in wire.times(per_second, secs) {
        let peer = login(wire, bytes);
        wire.connect(time, (wire.public(n), port).into(), peer);
    }
}

fn ssh_spray(wire: &mut Wire) {
    let port = wire.port(&[22]);
    spray(wire, port, 2.0, 360.0);
}

fn web_guessing(wire: &mut Wire) {
    let port = wire.port(&[80, 443]);
    spray(wire, port, 20.0, 120.0);
}

fn mailbox_guessing(wire: &mut Wire) {
    let (servers, ports) = (wire.dice.u32(24..80), wire.dice.usize(1..=4));
    for (_, time) in wire.times(8.0, 240.0) {
        let (server, port) =
            (wire.dice.u32(..servers), [993, 143, 995, 110][wire.dice.usize(..ports)]);
        let peer = login(wire, if port > 900 { 5000 } else { 300 });
        wire.connect(time, (wire.public(server), port).into(), peer);
    }
}

fn guessing_at_one_site(wire: &mut Wire) {
    let (port, bytes) = (wire.port(&[80, 443]), wire.size(500..10_000));
    for (_, time) in wire.times(100.0, 30.0) {
        let peer = login(wire, bytes);
        wire.connect(time, (wire.public(1), port).into(), peer);
    }
}

fn random_names(wire: &mut Wire) {
    let has_one_socket = wire.dice.bool();
    let server =
        SocketAddr::new(wire.public(1), if has_one_socket { 53 } else { wire.port(&[53]) });
    for (_, time) in wire.times(1000.0, 15.0) {
        if has_one_socket {
            wire.datagram(time, true, (40_000, server), 60);
            wire.datagram(time + 0.02, false, (40_000, server), 130);
        } else {
            wire.query(time, server, Some(130));
        }
    }
}

fn connection_flood(wire: &mut Wire) {
    let victim = (wire.public(1), wire.port(&[80, 443])).into();
    wire.times(800.0, 15.0)
        .into_iter()
        .for_each(|(_, time)| wire.connect(time, victim, Talking(0, 0)));
}

fn spam_to_few(wire: &mut Wire) {
    for (_, time) in wire.times(10.0, 150.0) {
        let (server, mail) = (wire.dice.u32(..10), wire.size(1500..30_000));
        wire.connect(time, (wire.public(server), 25).into(), Talking(mail, 600));
    }
}

/// Requests of 84 bytes, each answered with three full datagrams.
fn reflector(wire: &mut Wire) {
    let has_one_port = wire.dice.bool();
    let service = if has_one_port {
        [53, 123, 389, 1900, 11211][wire.dice.usize(..5)]
    } else {
        wire.port(&[11211])
    };
    for (_, time) in wire.times(100e6 / 8.0 / 4200.0, FLOOD_SECS) {
        let ends = (
            service,
            (wire.public(1), if has_one_port { 80 } else { wire.dice.u16(1024..) }).into(),
        );
        wire.datagram(time, false, ends, 56);
        (1..=3).for_each(|n| wire.datagram(time + f64::from(n) * 1e-6, true, ends, 1372));
    }
}

fn large_datagrams(wire: &mut Wire) {
    let (ends, bytes) =
        ((40_000, (wire.public(1), wire.port(&[80, 53])).into()), wire.dice.u32(1000..1400));
    for (_, time) in wire.times(150e6 / 8.0 / f64::from(bytes), FLOOD_SECS) {
        wire.datagram(time, true, ends, bytes);
    }
}

/// The hosts take the connections, or it would be a sweep too.
fn spread_flood(wire: &mut Wire) {
    let (port, is_tcp, hosts) = (wire.port(&[80, 443]), wire.dice.bool(), wire.dice.u32(20..255));
    for (_, secs) in wire.times(50_000.0, 5.0) {
        let (host, own_port) = (wire.dice.u32(..hosts), wire.own_port());
        let (peer, proto) =
            ((wire.in_network(7, host), port).into(), if is_tcp { TCP } else { UDP });
        let packet = Packet {
            secs,
            is_sent: true,
            proto,
            own_port,
            peer,
            flags: SYN,
            numbers: [0; 2],
            payload: 0,
        };
        wire.push(packet);
        if is_tcp {
            wire.push(Packet { secs: secs + 1e-3, is_sent: false, flags: SYN | ACK, ..packet });
        }
    }
}

fn stray_flood(wire: &mut Wire) {
    let (proto, flags) = [(TCP, ACK), (TCP, RST), (TCP, RST | ACK), (GRE, 0)][wire.dice.usize(..4)];
    let peer = (wire.public(1), wire.port(&[80, 443])).into();
    for (_, secs) in wire.times(30_000.0, FLOOD_SECS) {
        let own_port = wire.own_port();
        wire.push(Packet {
            secs,
            is_sent: true,
            proto,
            own_port,
            peer,
            flags,
            numbers: [7; 2],
            payload: 0,
        });
    }
}

fn answered_once(wire: &mut Wire) {
    let ends = (40_000, (wire.public(1), wire.port(&[443, 27_015])).into());
    wire.datagram(0.01, false, ends, 40);
    wire.times(30_000.0, FLOOD_SECS)
        .into_iter()
        .for_each(|(_, time)| wire.datagram(time, true, ends, 60));
}
