//! What a link's threads tell each other. The pacer never waits for any of it.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Instant;

use xfilter_link::{Greeting, Path};

use super::status::{Inward, Sent};
use super::wire::Wire;

pub struct Shared {
    pub start: Instant,
    pub wire: Wire,
    /// ESP has been found sound.
    pub may_send: AtomicBool,
    pub has_peer: AtomicBool,
    challenge: AtomicU32,
    echo: AtomicU32,
    pub bits_per_sec: AtomicU64,
    pub offered_packets: AtomicU64,
    pub offered_bytes: AtomicU64,
    /// By the queue.
    pub dropped_packets: AtomicU64,
    /// Too long, or offered while the link was not up.
    pub refused_packets: AtomicU64,
    pub pacer: Mutex<Exchange>,
    pub inward: Mutex<Inward>,
}

/// The pacer takes the one and leaves the other, once a slot.
pub struct Exchange {
    pub path: Path,
    pub sent: Sent,
}

impl Shared {
    pub fn new(wire: Wire, path: Path) -> Self {
        Self {
            start: Instant::now(),
            wire,
            may_send: false.into(),
            has_peer: false.into(),
            challenge: 0.into(),
            echo: 0.into(),
            bits_per_sec: 0.into(),
            offered_packets: 0.into(),
            offered_bytes: 0.into(),
            dropped_packets: 0.into(),
            refused_packets: 0.into(),
            pacer: Mutex::new(Exchange { path, sent: Sent::default() }),
            inward: Mutex::default(),
        }
    }

    /// A peer that is heard has checked its own IPsec. Until then only dummies go to it.
    pub fn is_up(&self) -> bool {
        self.may_send.load(Relaxed) && self.has_peer.load(Relaxed)
    }

    pub fn greeting(&self) -> Greeting {
        Greeting { challenge: self.challenge.load(Relaxed), echo: self.echo.load(Relaxed) }
    }

    pub fn greet(&self, greeting: Greeting) {
        self.challenge.store(greeting.challenge, Relaxed);
        self.echo.store(greeting.echo, Relaxed);
    }
}
