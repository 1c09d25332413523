//! The two threads at the link's device: from it to the queue, and from the wire to it.

use std::convert::Infallible;
use std::fs::File;
use std::io::{Read, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use rand::rngs::StdRng;
use xfilter_link::{Inbound, Inlet, MAX_CELL_BYTES, MAX_PACKET_BYTES};

use super::shared::Shared;
use super::status::Inward;

pub fn take_packets(mut device: &File, shared: &Shared, mut inlet: Inlet) -> Result<Infallible> {
    let mut random: StdRng = rand::make_rng();
    // The kernel cuts a longer packet to the buffer's size.
    let mut buffer = vec![0; MAX_PACKET_BYTES + 1];
    loop {
        let length = device.read(&mut buffer).context("cannot read its device")?;
        if length > MAX_PACKET_BYTES || !shared.is_up() {
            shared.refused_packets.fetch_add(1, Relaxed);
            continue;
        }
        shared.offered_packets.fetch_add(1, Relaxed);
        shared.offered_bytes.fetch_add(length as u64, Relaxed);
        let (rate, now) = (shared.bits_per_sec.load(Relaxed), shared.start.elapsed());
        if !inlet.offer(&buffer[..length], rate, now, &mut random) {
            shared.dropped_packets.fetch_add(1, Relaxed);
        }
    }
}

pub fn deliver_packets(mut device: &File, shared: &Shared, reorder_wait: Duration) -> ! {
    let mut inbound = Inbound::new(reorder_wait, rand::make_rng::<StdRng>());
    let mut buffer = vec![0; usize::from(MAX_CELL_BYTES) + 1];
    let mut inward = Inward::default();
    loop {
        shared.greet(inbound.greeting());
        shared.is_mutual.store(inbound.is_mutual(), Relaxed);
        *shared.inward.lock() = Inward { cells: inbound.counts, ..inward };
        let cell = shared.wire.receive(&mut buffer).filter(|_| shared.is_secure.load(Relaxed));
        // The device refuses a frame while it is down, and one that is too short.
        let deliver = |packet: &[u8]| match device.write(packet) {
            Ok(length) => {
                (inward.packets, inward.bytes) = (inward.packets + 1, inward.bytes + length as u64);
            }
            Err(_) => inward.refused_packets += 1,
        };
        match cell {
            Some(cell) => inbound.receive(cell, shared.start.elapsed(), deliver),
            None => inbound.advance(shared.start.elapsed(), deliver),
        }
    }
}
