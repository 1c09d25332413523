//! The packets that wait for a cell.
//!
//! Its ends share no lock, so whatever the VMs do to one, the thread at the other keeps its time.

use std::time::Duration;

use rand::{Rng, RngExt};
use rtrb::{Consumer, Producer, RingBuffer};

use crate::cell::{MAX_PACKET_BYTES, TAG_BYTES, tag};
use crate::red::Red;

const LEAST_BYTES: usize = 2 * (MAX_PACKET_BYTES + TAG_BYTES);
/// What a connection's start may send before a low rate has been raised.
const START_BYTES: usize = 64 << 10;
const MOST_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, Debug)]
pub struct QueueSize {
    /// How long a full queue takes to empty.
    pub delay: Duration,
    pub top_bits_per_sec: u64,
}

impl QueueSize {
    pub fn bytes_at(self, bits_per_sec: u64) -> usize {
        let sent = |bits_per_sec: u64| {
            let bytes = u128::from(bits_per_sec / 8) * self.delay.as_micros() / 1_000_000;
            usize::try_from(bytes).unwrap_or(usize::MAX).clamp(LEAST_BYTES, MOST_BYTES)
        };
        sent(bits_per_sec).max(START_BYTES).min(sent(self.top_bits_per_sec))
    }
}

pub fn queue(size: QueueSize) -> (Inlet, Outlet) {
    let (producer, consumer) = RingBuffer::new(size.bytes_at(size.top_bits_per_sec));
    (
        Inlet { ring: producer, size, red: Red::new(size.delay), entry: Vec::new() },
        Outlet { ring: consumer, left: 0 },
    )
}

/// In the ring a packet has its length before it.
pub struct Inlet {
    ring: Producer<u8>,
    size: QueueSize,
    red: Red,
    entry: Vec<u8>,
}

impl Inlet {
    /// Returns whether it was taken, by a queue that is sized to `bits_per_sec`.
    pub fn offer(
        &mut self,
        packet: &[u8],
        bits_per_sec: u64,
        now: Duration,
        random: &mut impl Rng,
    ) -> bool {
        let is_sound = (1..=MAX_PACKET_BYTES).contains(&packet.len());
        let Some(length) = u16::try_from(packet.len()).ok().filter(|_| is_sound) else {
            return false;
        };
        let limit = self.size.bytes_at(bits_per_sec);
        let backlog = self.ring.buffer().capacity() - self.ring.slots();
        let chance = self.red.chance(backlog as f64 / limit as f64, now);
        if backlog + TAG_BYTES + packet.len() > limit || random.random::<f64>() < chance {
            return false;
        }
        self.entry.clear();
        self.entry.extend_from_slice(&length.to_ne_bytes());
        self.entry.extend_from_slice(packet);
        self.ring.push_entire_slice(&self.entry).is_ok()
    }
}

pub struct Outlet {
    ring: Consumer<u8>,
    /// Of the packet whose start has been sent.
    left: u16,
}

impl Outlet {
    pub fn backlog_bytes(&self) -> usize {
        self.ring.slots()
    }

    pub fn clear(&mut self) {
        self.left = 0;
        if let Ok(all) = self.ring.read_chunk(self.ring.slots()) {
            all.commit_all();
        }
    }

    /// Writes pieces and then padding. Returns how many bytes are of packets.
    pub(crate) fn fill(&mut self, mut body: &mut [u8]) -> usize {
        let mut carried = 0;
        while body.len() > TAG_BYTES {
            let starts = self.left == 0;
            if starts {
                let mut length = [0; TAG_BYTES];
                if self.ring.pop_entire_slice(&mut length).is_err() {
                    break;
                }
                self.left = u16::from_ne_bytes(length);
            }
            let length = self.left.min((body.len() - TAG_BYTES).try_into().unwrap_or(u16::MAX));
            self.left -= length;
            let (piece, rest) = body.split_at_mut(TAG_BYTES + usize::from(length));
            let (head, bytes) = piece.split_at_mut(TAG_BYTES);
            head.copy_from_slice(&tag(starts, self.left == 0, length));
            self.ring.pop_entire_slice(bytes).expect("a packet enters the ring whole");
            (carried, body) = (carried + bytes.len(), rest);
        }
        body.fill(0);
        carried
    }
}
