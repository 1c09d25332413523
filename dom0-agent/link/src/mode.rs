//! What the wire can show: a rate and a cell size.

use std::time::Duration;

/// Sizes are those of the IP packet on the wire, with ESP.
pub const MIN_CELL_BYTES: u16 = 256;
pub const MAX_CELL_BYTES: u16 = 9000;
/// No packet waits more than 50 ms for a cell.
pub const LEAST_CELLS_PER_SEC: u64 = 20;

const SMALLER_CELL_BYTES: [u16; 2] = [MIN_CELL_BYTES, 576];
/// Each rate is this many hundredths of the next, so four steps halve it.
const STEP_PERCENT: u64 = 84;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mode {
    pub bits_per_sec: u64,
    pub cell_bytes: u16,
}

impl Mode {
    pub fn cells_per_sec(self) -> f64 {
        self.bits_per_sec as f64 / self.cell_bits() as f64
    }

    /// How many whole cells it sends in that time.
    pub fn cells_in(self, time: Duration) -> u64 {
        let cells = u128::from(self.bits_per_sec) * time.as_nanos() / self.cell_nanobits();
        cells.try_into().unwrap_or(u64::MAX)
    }

    /// The fewest cells that take at least that time.
    pub fn cells_to_fill(self, time: Duration) -> u64 {
        let whole = self.cells_in(time);
        whole + u64::from(self.time_for(whole) < time)
    }

    pub(crate) fn time_for(self, cells: u64) -> Duration {
        let nanos = u128::from(cells) * self.cell_nanobits() / u128::from(self.bits_per_sec);
        Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
    }

    fn cell_bits(self) -> u64 {
        8 * u64::from(self.cell_bytes)
    }

    fn cell_nanobits(self) -> u128 {
        u128::from(self.cell_bits()) * 1_000_000_000
    }
}

/// From the cheapest up. The last is the top mode.
#[derive(Clone, Debug)]
pub struct Modes(Vec<Mode>);

impl Modes {
    pub fn only(mode: Mode) -> Self {
        Self(vec![mode])
    }

    /// Small cells are for a prompt answer at a low rate. So none comes more often than the top
    /// mode's, or than once in `burst_gap`, which bounds their cost in CPU too.
    pub fn ladder(top: Mode, least_bits_per_sec: u64, burst_gap: Duration) -> Self {
        let most_cells = top.cells_per_sec().max(1.0 / burst_gap.as_secs_f64());
        let rates = std::iter::successors(Some(top.bits_per_sec), |rate| {
            Some(rate * STEP_PERCENT / 100).filter(|rate| *rate >= least_bits_per_sec.max(1))
        });
        let smaller = SMALLER_CELL_BYTES.into_iter().filter(|size| *size < top.cell_bytes);
        let sizes = smaller.chain([top.cell_bytes]);
        let mut modes: Vec<_> = rates
            .flat_map(|bits_per_sec| {
                sizes.clone().map(move |cell_bytes| Mode { bits_per_sec, cell_bytes })
            })
            .filter(|mode| {
                let cells = LEAST_CELLS_PER_SEC as f64..=most_cells;
                *mode != top && cells.contains(&mode.cells_per_sec())
            })
            .chain([top])
            .collect();
        modes.sort_unstable();
        Self(modes)
    }

    pub fn all(&self) -> &[Mode] {
        &self.0
    }

    pub fn top(&self) -> Mode {
        self.0[self.0.len() - 1]
    }
}
