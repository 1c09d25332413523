//! Makes the next cell, of whatever is waiting.

use zerocopy::IntoBytes;

use crate::cell::{CLOSES, HEADER_BYTES, HEARS, Header, MAX_WINDOW_CELLS, VERSION};
use crate::queue::Outlet;
use crate::session::Greeting;

pub struct Outbound {
    pub outlet: Outlet,
    session: u32,
    sequence: u64,
    place: u16,
    window: u16,
}

impl Outbound {
    /// `session` must be random.
    pub fn new(outlet: Outlet, session: u32) -> Self {
        Self { outlet, session, sequence: 0, place: 0, window: 1 }
    }

    /// How many cells the peer is to drop together. The open window follows it too.
    pub fn set_window(&mut self, cells: u64) {
        self.window = u16::try_from(cells).unwrap_or(u16::MAX).clamp(1, MAX_WINDOW_CELLS);
    }

    /// Overwrites all of `cell`, and returns how many of its bytes are of packets.
    pub fn fill(&mut self, cell: &mut [u8], greeting: Greeting) -> usize {
        let closes = self.place + 1 >= self.window;
        let header = Header {
            version: VERSION,
            flags: if closes { CLOSES } else { 0 } | if greeting.hears { HEARS } else { 0 },
            place: self.place.into(),
            session: self.session.into(),
            challenge: greeting.challenge.into(),
            echo: greeting.echo.into(),
            sequence: self.sequence.into(),
        };
        (self.place, self.sequence) = (if closes { 0 } else { self.place + 1 }, self.sequence + 1);
        let (head, body) = cell.split_at_mut(HEADER_BYTES);
        head.copy_from_slice(header.as_bytes());
        self.outlet.fill(body)
    }
}
