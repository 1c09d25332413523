//! What a link's threads tell each other. The pacer never waits for any of it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Instant;

use parking_lot::Mutex;

use super::status::{Inward, Sent};
use super::wire::Wire;
use crate::{Greeting, Path};

pub struct LinkState {
    pub start: Instant,
    pub wire: Wire,
    /// ESP has been found sound.
    pub is_secure: AtomicBool,
    pub is_mutual: AtomicBool,
    hears: AtomicBool,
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

impl LinkState {
    pub fn new(wire: Wire, path: Path) -> Self {
        Self {
            start: Instant::now(),
            wire,
            is_secure: false.into(),
            is_mutual: false.into(),
            hears: false.into(),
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
        self.is_secure.load(Relaxed) && self.is_mutual.load(Relaxed)
    }

    pub fn greeting(&self) -> Greeting {
        let challenge = self.challenge.load(Acquire);
        Greeting { challenge, echo: self.echo.load(Relaxed), hears: self.hears.load(Relaxed) }
    }

    /// The challenge that follows a silence never goes out as if the peer were still heard.
    pub fn greet(&self, greeting: Greeting) {
        self.hears.store(greeting.hears, Relaxed);
        self.challenge.store(greeting.challenge, Release);
        self.echo.store(greeting.echo, Relaxed);
    }
}
