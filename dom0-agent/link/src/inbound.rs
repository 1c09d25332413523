//! Cells in, packets out: in order, and with any loss widened to a whole window.

use std::time::Duration;

use rand::Rng;

use crate::cell::{self, CLOSES, MAX_PACKET_BYTES, Pieces};
use crate::mode::MAX_CELL_BYTES;
use crate::order::Order;
use crate::session::{Greeting, Session, Standing};

/// Twenty cells at the lowest rate.
const SILENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Received {
    pub cells: u64,
    /// Malformed, or of another version.
    pub bad_cells: u64,
    /// Repeated, too late, or not of the peer's session.
    pub stale_cells: u64,
    pub reordered_cells: u64,
    pub lost_cells: u64,
    /// Dropped here, because another of their window was lost.
    pub blurred_cells: u64,
    pub sessions: u64,
}

struct Waiting {
    place: u16,
    closes: bool,
    pieces: Box<[u8]>,
}

pub struct Inbound<R> {
    random: R,
    patience: Duration,
    session: Session,
    heard: Duration,
    order: Order<Waiting>,
    /// The start of a window, with no gap in it.
    window: Vec<Waiting>,
    /// The start of a packet, or empty.
    packet: Vec<u8>,
    pub counts: Received,
}

impl<R: Rng> Inbound<R> {
    /// `patience` is how long a cell that has been overtaken is waited for.
    pub fn new(patience: Duration, mut random: R) -> Self {
        Self {
            session: Session::new(&mut random),
            random,
            patience,
            heard: Duration::ZERO,
            order: Order::starting_at(0),
            window: Vec::new(),
            packet: Vec::new(),
            counts: Received::default(),
        }
    }

    pub fn greeting(&self) -> Greeting {
        self.session.greeting()
    }

    /// Whether each end hears the other.
    pub fn is_mutual(&self) -> bool {
        self.session.is_mutual()
    }

    pub fn receive(&mut self, cell: &[u8], now: Duration, deliver: impl FnMut(&[u8])) {
        self.counts.cells += 1;
        match cell::parse(cell).filter(|_| cell.len() <= MAX_CELL_BYTES.into()) {
            Some((header, pieces)) => self.admit(&header, pieces, now),
            None => self.counts.bad_cells += 1,
        }
        self.advance(now, deliver);
    }

    fn admit(&mut self, header: &cell::Header, pieces: &[u8], now: Duration) {
        let sequence = header.sequence.get();
        match self.session.meet(header, &mut self.random) {
            Standing::Current if self.order.wants(sequence) => {}
            Standing::Current | Standing::Stranger => return self.counts.stale_cells += 1,
            Standing::New => {
                self.counts.sessions += 1;
                self.order = Order::starting_at(sequence);
                self.window.clear();
                self.packet.clear();
            }
        }
        self.heard = now;
        let (place, closes) = (header.place.get(), header.flags & CLOSES != 0);
        if self.order.push(sequence, Waiting { place, closes, pieces: pieces.into() }, now) {
            self.counts.reordered_cells += 1;
        } else {
            self.session.believe(header);
        }
    }

    /// To be called as time passes, if no cell comes.
    pub fn advance(&mut self, now: Duration, mut deliver: impl FnMut(&[u8])) {
        while let Some((cell, lost)) = self.order.pop(now, self.patience) {
            self.counts.lost_cells = self.counts.lost_cells.saturating_add(lost);
            if lost > 0 || usize::from(cell.place) != self.window.len() {
                self.counts.blurred_cells += self.window.drain(..).count() as u64;
                self.packet.clear();
                if cell.place != 0 {
                    self.counts.blurred_cells += 1;
                    continue;
                }
            }
            let is_last = cell.closes;
            self.window.push(cell);
            if is_last {
                self.unpack(&mut deliver);
            }
        }
        if self.greeting().hears && now >= self.heard + SILENCE {
            self.session.part(&mut self.random);
        }
    }

    fn unpack(&mut self, deliver: &mut impl FnMut(&[u8])) {
        for cell in self.window.drain(..) {
            for piece in Pieces(&cell.pieces) {
                if piece.starts {
                    self.packet.clear();
                } else if self.packet.is_empty() {
                    continue;
                }
                self.packet.extend_from_slice(piece.bytes);
                if self.packet.len() > MAX_PACKET_BYTES {
                    self.packet.clear();
                } else if piece.ends {
                    deliver(&self.packet);
                    self.packet.clear();
                }
            }
        }
    }
}
