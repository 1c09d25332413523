//! Tells a peer that has restarted from a recording of an earlier one.
//!
//! ESP vouches that a cell was made by the peer, but not when: its replay window may be off. So
//! each end names itself by a random session, and is taken up only when it echoes the other's
//! challenge. A challenge serves once.

use rand::{Rng, RngExt};

use crate::cell::{HEARS, Header};

/// What the receiving half of a link has its sending half say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Greeting {
    pub challenge: u32,
    pub echo: u32,
    pub hears: bool,
}

pub enum Standing {
    Current,
    New,
    Stranger,
}

pub struct Session {
    challenge: u32,
    echo: u32,
    peer: Option<u32>,
    is_heard: bool,
}

/// Never zero, which is the echo of an end that has heard nothing.
fn challenge(random: &mut impl Rng) -> u32 {
    random.random_range(1..=u32::MAX)
}

impl Session {
    pub fn new(random: &mut impl Rng) -> Self {
        Self { challenge: challenge(random), echo: 0, peer: None, is_heard: false }
    }

    pub fn greeting(&self) -> Greeting {
        Greeting { challenge: self.challenge, echo: self.echo, hears: self.peer.is_some() }
    }

    pub fn is_mutual(&self) -> bool {
        self.peer.is_some() && self.is_heard
    }

    pub fn meet(&mut self, header: &Header, random: &mut impl Rng) -> Standing {
        self.echo = header.challenge.get();
        if self.peer == Some(header.session.get()) {
            return Standing::Current;
        }
        if header.echo.get() != self.challenge {
            return Standing::Stranger;
        }
        (self.peer, self.challenge) = (Some(header.session.get()), challenge(random));
        Standing::New
    }

    /// For the newest cell of the peer, since an overtaken one tells of the past.
    pub fn believe(&mut self, header: &Header) {
        self.is_heard = header.flags & HEARS != 0;
    }

    pub fn part(&mut self, random: &mut impl Rng) {
        (self.peer, self.challenge) = (None, challenge(random));
    }
}
