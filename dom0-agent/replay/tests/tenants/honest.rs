//! Honest tenants. Rates are a second's, before the pace.

use std::net::SocketAddr;

use crate::Row;
use crate::wire::Peer::*;
use crate::wire::*;

const LONG_SECS: f64 = 1200.0;
const STREAM_SECS: f64 = 10.0;

/// They may be limited.
pub const CLOSE_TO_ABUSE: &[Row] = &[
    ("peer-to-peer node on one port", |wire| {
        let port = wire.port(&[4001, 30_303, 6881]);
        peer_to_peer(wire, Some(port));
    }),
    ("mesh VPN", mesh_vpn),
    ("metrics stream", metrics_stream),
    ("deployment", deployment),
    ("newsletter", newsletter),
    ("resolver led to dead servers", misled_resolver),
    ("monitoring with dead targets", monitoring),
];

pub const UNTOUCHED: &[Row] = &[
    ("time server", time_server),
    ("QUIC or TURN server", media_server),
    ("SSH monitor", ssh_monitor),
    ("passive FTP", passive_ftp),
    ("crawler", crawler),
    ("peer-to-peer node on random ports", |wire| peer_to_peer(wire, None)),
    ("reverse proxy", reverse_proxy),
    ("recursive resolver", resolver),
    ("package mirror", mirror),
    ("backup", backup),
    ("game server", game_server),
];

fn dead(wire: &mut Wire) -> Peer {
    if wire.dice.bool() { Silent } else { Refusing }
}

fn peer_to_peer(wire: &mut Wire, port: Option<u16>) {
    for (n, time) in wire.times(10.0, LONG_SECS) {
        let peer =
            if wire.dice.u8(..3) == 0 { Talking(600, wire.size(500..20_000)) } else { dead(wire) };
        let port = port.unwrap_or(wire.dice.u16(1024..));
        wire.connect(time, (wire.public(n), port).into(), peer);
    }
}

/// Each round goes out in a burst, or spread over the interval.
fn rounds(wire: &mut Wire, hosts: u32, every_secs: f64) -> Vec<(u32, f64)> {
    let spread = every_secs / wire.pace * [0.02, 1.0][wire.dice.usize(..2)];
    let (every, count) = (every_secs / wire.pace, f64::from(hosts));
    let starts = (0..).map(|round| f64::from(round) * every).take_while(|start| *start < LONG_SECS);
    starts
        .flat_map(|start| {
            (0..hosts).map(move |host| (host, start + spread * f64::from(host) / count))
        })
        .collect()
}

fn mesh_vpn(wire: &mut Wire) {
    let port = wire.port(&[41_641, 51_820]);
    for (host, time) in rounds(wire, 155, 4.0) {
        let is_live = host % 31 == 0;
        let peer =
            SocketAddr::new(if is_live { wire.public(host) } else { wire.private(host) }, port);
        // It binds a new socket now and then.
        let ends = (40_000 + u16::from(time % 200.0 < 100.0), peer);
        wire.datagram(time, true, ends, 124);
        if is_live {
            wire.datagram(time + 0.03, false, ends, 110);
        }
    }
}

fn metrics_stream(wire: &mut Wire) {
    let ends = (40_000, (wire.private(1), wire.port(&[8125])).into());
    wire.times(25_000.0, STREAM_SECS)
        .into_iter()
        .for_each(|(_, time)| wire.datagram(time, true, ends, 60));
}

fn deployment(wire: &mut Wire) {
    let host = SocketAddr::new(wire.public(1), wire.port(&[22]));
    let largest = 2000 + (1000 << wire.dice.u32(..9));
    for (_, time) in wire.times(2.0, LONG_SECS) {
        let task = wire.dice.u32(2000..largest);
        wire.connect(time, host, Talking(task, 2500));
    }
}

fn newsletter(wire: &mut Wire) {
    let mail = wire.size(30_000..200_000);
    for (n, time) in wire.times(1.0, 300.0) {
        wire.connect(time, (wire.public(n), 25).into(), Talking(mail, 600));
    }
}

fn misled_resolver(wire: &mut Wire) {
    for (n, time) in wire.times(20.0, 10.0) {
        [0.0, 0.4, 1.2, 2.8]
            .into_iter()
            .for_each(|wait| wire.query(time + wait, (wire.public(10 + n), 53).into(), None));
    }
    for (n, time) in wire.times(1.0, 60.0) {
        wire.query(time, (wire.public(n % 3), 53).into(), Some(200));
    }
}

fn monitoring(wire: &mut Wire) {
    let port = wire.port(&[9100]);
    for (host, time) in rounds(wire, 150, 15.0) {
        wire.connect(time, (wire.private(host), port).into(), Refusing);
    }
}

fn time_server(wire: &mut Wire) {
    for (_, time) in wire.times(10_000.0, STREAM_SECS) {
        let client = wire.dice.u32(..120_000);
        let ends = (123, (wire.public(client), wire.dice.u16(123..)).into());
        wire.datagram(time, false, ends, 48);
        wire.datagram(time + 1e-5, true, ends, 48);
    }
}

fn media_server(wire: &mut Wire) {
    let ends = (wire.port(&[443, 3478]), (wire.public(1), 50_000).into());
    for (n, time) in wire.times(15_000.0, STREAM_SECS) {
        if n % 10 == 0 {
            wire.datagram(time, false, ends, 40);
        }
        wire.datagram(time + 1e-6, true, ends, 1250);
    }
}

fn ssh_monitor(wire: &mut Wire) {
    let port = wire.port(&[22]);
    for (host, time) in rounds(wire, 200, 60.0) {
        wire.connect(time, (wire.public(host), port).into(), Talking(1500, 1800));
    }
}

fn passive_ftp(wire: &mut Wire) {
    wire.connect(0.0, (wire.public(1), 21).into(), Talking(5000, 20_000));
    for (_, time) in wire.times(10.0, 120.0) {
        let (port, file) = (wire.dice.u16(30_000..31_000), wire.size(200..100_000));
        wire.connect(time, (wire.public(1), port).into(), Talking(0, file));
    }
}

fn crawler(wire: &mut Wire) {
    let port = wire.port(&[80, 443]);
    for (n, time) in wire.times(4.0, LONG_SECS) {
        let peer = if wire.dice.u8(..10) == 0 {
            dead(wire)
        } else {
            Talking(700, wire.size(10_000..200_000))
        };
        wire.connect(time, (wire.public(n), port).into(), peer);
    }
}

fn reverse_proxy(wire: &mut Wire) {
    let port = wire.port(&[8080]);
    for (n, time) in wire.times(1000.0, 30.0) {
        wire.connect(time, (wire.private(n % 3), port).into(), Talking(400, 1200));
    }
}

/// A few servers get many of its queries, and one server in twenty is dead.
fn resolver(wire: &mut Wire) {
    for (_, time) in wire.times(150.0, 300.0) {
        let server = wire.size(1..50_000);
        wire.query(time, (wire.public(server), 53).into(), (server % 20 != 19).then_some(300));
    }
}

fn mirror(wire: &mut Wire) {
    for (n, time) in wire.times(20.0, 20.0) {
        let (client, package) =
            ((wire.public(n % 50), wire.own_port()).into(), wire.size(5000..5_000_000));
        wire.connection(time, (443, client), false, Talking(300, package));
    }
}

fn backup(wire: &mut Wire) {
    let store = (wire.public(1), wire.port(&[22, 443])).into();
    wire.times(1.0, STREAM_SECS)
        .into_iter()
        .for_each(|(_, time)| wire.connect(time, store, Talking(30_000_000, 900)));
}

/// 64 players get 60 updates a second, and send half as many.
fn game_server(wire: &mut Wire) {
    let port = wire.port(&[27_015]);
    for (n, time) in wire.times(64.0 * 60.0, 20.0) {
        let ends = (port, (wire.public(n % 64), 27_005).into());
        if n / 64 % 2 == 0 {
            wire.datagram(time, false, ends, 60);
        }
        wire.datagram(time + 1e-5, true, ends, 700);
    }
}
