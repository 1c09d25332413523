//! Tells a peer that has restarted from a recording of an earlier one.
//!
//! ESP vouches that a cell was made by the peer, but not when: its replay window may be off. So
//! each end names itself by a random session, and is taken up only when it echoes the other's
//! challenge. A challenge serves once.

use rand::{Rng, RngExt};

use crate::cell::Header;

/// What the receiving half of a link has its sending half say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Greeting {
    pub challenge: u32,
    pub echo: u32,
}

pub enum Standing {
    Current,
    New,
    Stranger,
}

pub struct Session {
    pub greeting: Greeting,
    peer: Option<u32>,
}

/// Never zero, which is the echo of an end that has heard nothing.
fn challenge(random: &mut impl Rng) -> u32 {
    random.random_range(1..=u32::MAX)
}

impl Session {
    pub fn new(random: &mut impl Rng) -> Self {
        Self { greeting: Greeting { challenge: challenge(random), echo: 0 }, peer: None }
    }

    pub fn has_peer(&self) -> bool {
        self.peer.is_some()
    }

    pub fn meet(&mut self, header: &Header, random: &mut impl Rng) -> Standing {
        self.greeting.echo = header.challenge.get();
        if self.peer == Some(header.session.get()) {
            return Standing::Current;
        }
        if header.echo.get() != self.greeting.challenge {
            return Standing::Stranger;
        }
        (self.peer, self.greeting.challenge) = (Some(header.session.get()), challenge(random));
        Standing::New
    }

    pub fn part(&mut self, random: &mut impl Rng) {
        (self.peer, self.greeting.challenge) = (None, challenge(random));
    }
}
