//! When cells leave.
//!
//! Bursts stand on a grid that only the mode decides. One that is late does not move the next, so
//! load on the host cannot add up to a lower rate.

use std::f64::consts::TAU;
use std::time::Duration;

use rand::{Rng, RngExt};

use crate::mode::Mode;

/// A sender that is further behind gives up those cells. To send them all would flood the wire.
pub const MAX_LAG: Duration = Duration::from_millis(100);
/// It then rests too, or at real-time priority a rate that is beyond it would take a whole CPU.
const REST: Duration = Duration::from_millis(20);
/// Of the latest error, in its running mean and variance.
const WEIGHT: f64 = 1.0 / 32.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    Fixed,
    /// A burst leaves around the middle of its period, with a standard deviation of a sixth of it.
    /// The host's own error is measured and counts towards that.
    Random,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Burst {
    pub due: Duration,
    pub cells: u64,
}

pub struct Schedule {
    timing: Timing,
    burst_gap: Duration,
    mode: Mode,
    cells: u64,
    /// The grid starts here, and this many bursts of it are past.
    origin: Duration,
    past: u64,
    error_secs: f64,
    error_variance: f64,
}

impl Schedule {
    /// Bursts are at least `burst_gap` apart.
    pub fn new(mode: Mode, timing: Timing, burst_gap: Duration, origin: Duration) -> Self {
        let mut schedule = Self {
            timing,
            burst_gap,
            mode,
            cells: 0,
            origin,
            past: 0,
            error_secs: 0.0,
            error_variance: 0.0,
        };
        schedule.restart(mode, origin);
        schedule
    }

    pub fn restart(&mut self, mode: Mode, origin: Duration) {
        self.cells = mode.cells_to_fill(self.burst_gap);
        (self.mode, self.origin, self.past) = (mode, origin, 0);
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    fn start_of(&self, burst: u64) -> Duration {
        self.origin + self.mode.time_for(burst * self.cells)
    }

    pub fn period(&self) -> Duration {
        self.mode.time_for(self.cells)
    }

    /// When the period of the next burst is over.
    pub fn end_of_next(&self) -> Duration {
        self.start_of(self.past + 1)
    }

    /// Returns how many cells are given up.
    pub fn skip_if_behind(&mut self, now: Duration) -> u64 {
        if now <= self.end_of_next() + MAX_LAG {
            return 0;
        }
        let past = self.mode.cells_in(now + REST - self.origin) / self.cells;
        (past - std::mem::replace(&mut self.past, past)) * self.cells
    }

    pub fn next(&mut self, random: &mut impl Rng) -> Burst {
        let mut due = self.start_of(self.past);
        self.past += 1;
        if self.timing == Timing::Random {
            let period = self.period().as_secs_f64();
            let added = ((period / 6.0).powi(2) - self.error_variance).max(0.0).sqrt();
            let offset = period / 2.0 - self.error_secs + added * normal(random);
            due += Duration::from_secs_f64(offset.clamp(0.0, period));
        }
        Burst { due, cells: self.cells }
    }

    /// The last burst left this much after it was due.
    pub fn note_error(&mut self, error: Duration) {
        // No draw could make up for more, and one stall should not silence the draws after it.
        let deviation = error.min(self.period() / 2).as_secs_f64() - self.error_secs;
        self.error_secs += WEIGHT * deviation;
        self.error_variance += WEIGHT * (deviation.powi(2) - self.error_variance);
    }
}

/// By Box and Muller.
fn normal(random: &mut impl Rng) -> f64 {
    (-2.0 * (1.0 - random.random::<f64>()).ln()).sqrt() * (TAU * random.random::<f64>()).cos()
}
