//! Makes the next cell, of whatever is waiting.

use zerocopy::IntoBytes;

use crate::cell::{HEADER_BYTES, Header, MAX_WINDOW_CELLS, VERSION};
use crate::queue::Outlet;
use crate::session::Greeting;

pub struct Outbound {
    pub outlet: Outlet,
    session: u32,
    sequence: u64,
    place: u8,
    window: u8,
    next_window: u8,
}

impl Outbound {
    /// `session` must be random.
    pub fn new(outlet: Outlet, session: u32) -> Self {
        Self { outlet, session, sequence: 0, place: 0, window: 0, next_window: 1 }
    }

    /// How many cells the peer is to drop together, from the next window on.
    pub fn set_window(&mut self, cells: u64) {
        self.next_window = u8::try_from(cells).unwrap_or(u8::MAX).clamp(1, MAX_WINDOW_CELLS);
    }

    /// Overwrites all of `cell`, and returns how many of its bytes are of packets.
    pub fn fill(&mut self, cell: &mut [u8], greeting: Greeting) -> usize {
        if self.place == self.window {
            (self.place, self.window) = (0, self.next_window);
        }
        let header = Header {
            version: VERSION,
            reserved: 0,
            place: self.place,
            window: self.window,
            session: self.session.into(),
            challenge: greeting.challenge.into(),
            echo: greeting.echo.into(),
            sequence: self.sequence.into(),
        };
        (self.place, self.sequence) = (self.place + 1, self.sequence + 1);
        let (head, body) = cell.split_at_mut(HEADER_BYTES);
        head.copy_from_slice(header.as_bytes());
        self.outlet.fill(body)
    }
}
