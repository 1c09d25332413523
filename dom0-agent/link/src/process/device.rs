//! The two threads at the link's device: from it to the queue, and from the wire to it.

use std::convert::Infallible;
use std::fs::File;
use std::io::{Read, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use rand::rngs::StdRng;

use super::link_state::LinkState;
use super::status::Inward;
use crate::{Inbound, Inlet, MAX_CELL_BYTES, MAX_PACKET_BYTES};

pub fn take_packets(mut device: &File, live: &LinkState, mut inlet: Inlet) -> Result<Infallible> {
    let mut random: StdRng = rand::make_rng();
    // The kernel cuts a longer packet to the buffer's size.
    let mut buffer = vec![0; MAX_PACKET_BYTES + 1];
    loop {
        let length = device.read(&mut buffer).context("cannot read its device")?;
        if length > MAX_PACKET_BYTES || !live.is_up() {
            live.refused_packets.fetch_add(1, Relaxed);
            continue;
        }
        live.offered_packets.fetch_add(1, Relaxed);
        live.offered_bytes.fetch_add(length as u64, Relaxed);
        let (rate, now) = (live.bits_per_sec.load(Relaxed), live.start.elapsed());
        if !inlet.offer(&buffer[..length], rate, now, &mut random) {
            live.dropped_packets.fetch_add(1, Relaxed);
        }
    }
}

pub fn deliver_packets(mut device: &File, live: &LinkState, reorder_wait: Duration) -> ! {
    let mut inbound = Inbound::new(reorder_wait, rand::make_rng::<StdRng>());
    let mut buffer = vec![0; usize::from(MAX_CELL_BYTES) + 1];
    let mut inward = Inward::default();
    loop {
        live.greet(inbound.greeting());
        live.is_mutual.store(inbound.is_mutual(), Relaxed);
        *live.inward.lock() = Inward { cells: inbound.counts, ..inward };
        let cell = live.wire.receive(&mut buffer).filter(|_| live.is_secure.load(Relaxed));
        // The device refuses a frame while it is down, and one that is too short.
        let deliver = |packet: &[u8]| match device.write(packet) {
            Ok(length) => {
                (inward.packets, inward.bytes) = (inward.packets + 1, inward.bytes + length as u64);
            }
            Err(_) => inward.refused_packets += 1,
        };
        match cell {
            Some(cell) => inbound.receive(cell, live.start.elapsed(), deliver),
            None => inbound.advance(live.start.elapsed(), deliver),
        }
    }
}
