//! Chooses the mode, once a slot: quick to rise, slow to fall, and never without a token.

use std::collections::VecDeque;
use std::time::Duration;

use crate::budget::{Budget, SLOT};
use crate::mode::{Mode, Modes};
use crate::path::Path;

/// A mode that is used beyond this share is too slow.
const BUSY: f64 = 0.9;
/// Senders that are held back do not show what they want, so this many rises reach the top.
const RISES: u32 = 2;
/// Of the top rate, what prompt answers alone may take. Acknowledgements ask for them too.
const PROMPT_SHARE: f64 = 0.05;
/// A question and its answer each wait for a cell, so they may fill only every second one.
const CELLS_PER_PACKET: f64 = 2.0;
/// How long demand must have been low; with at most half a bucket, the second.
const CALM_SLOTS: (usize, usize) = (10, 25);
/// A fall must leave this share of the rate at most; with a full bucket, the second.
const WORTH_A_TOKEN: (f64, f64) = (0.5, 0.85);

/// What the VMs offered in the last slot, whether the queue took it or not.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    pub bytes_per_sec: f64,
    pub packets_per_sec: f64,
    pub backlog_bytes: f64,
}

/// Bytes, and cells: a packet that would be answered at once should not wait for a cell.
#[derive(Clone, Copy, Default)]
struct Need {
    bytes_per_sec: f64,
    cells_per_sec: f64,
}

pub struct Controller {
    modes: Modes,
    budget: Budget,
    mode: Mode,
    prompt_cells_per_sec: f64,
    recent: VecDeque<Need>,
}

impl Controller {
    pub fn new(modes: Modes, budget: Budget, burst_gap: Duration) -> Self {
        let affordable = PROMPT_SHARE * modes.top().bits_per_sec as f64;
        let cheap = modes.all().iter().filter(|mode| mode.bits_per_sec as f64 <= affordable);
        let most_cells = cheap.map(|mode| mode.cells_per_sec()).fold(0.0, f64::max);
        // Past one in a gap, cells go in bursts, and more of them shorten no wait.
        Self {
            mode: modes.all()[0],
            prompt_cells_per_sec: BUSY * BUSY * most_cells.min(1.0 / burst_gap.as_secs_f64()),
            modes,
            budget,
            recent: VecDeque::with_capacity(CALM_SLOTS.1),
        }
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// Returns the mode for the next slot.
    pub fn step(&mut self, demand: Demand, path: Path) -> Mode {
        self.budget.pass_slot();
        let need = Need {
            bytes_per_sec: demand.bytes_per_sec + demand.backlog_bytes / SLOT.as_secs_f64(),
            cells_per_sec: (CELLS_PER_PACKET * demand.packets_per_sec)
                .min(self.prompt_cells_per_sec),
        };
        self.recent.truncate(CALM_SLOTS.1 - 1);
        self.recent.push_front(need);
        let is_enough = suffices(self.mode, need, path);
        let wanted = if is_enough { self.fall(path) } else { self.rise(need, path) };
        if wanted != self.mode && self.budget.spend() {
            self.mode = wanted;
        }
        self.mode
    }

    /// The fewer tokens are left, the further it goes, and the last goes to the top. So an empty
    /// bucket costs padding, and never throughput.
    fn rise(&self, need: Need, path: Path) -> Mode {
        let (top, tokens) = (self.modes.top(), self.budget.tokens());
        if tokens <= 1 {
            return top;
        }
        let is_held_back = need.bytes_per_sec > path.capacity(self.mode);
        let steps = if is_held_back { tokens.min(RISES) } else { tokens };
        let room = path.capacity(top) / need.bytes_per_sec.max(1.0);
        let factor = room.powf(1.0 / f64::from(steps)).max(2.0);
        let ahead = Need {
            bytes_per_sec: need.bytes_per_sec * factor,
            cells_per_sec: (need.cells_per_sec * 4.0).min(self.prompt_cells_per_sec),
        };
        let next = self.cheapest(ahead, path);
        // This near the top, a stop on the way would save little and likely cost another token.
        if is_held_back && 4 * next.bits_per_sec > top.bits_per_sec { top } else { next }
    }

    /// It keeps the tokens with which to rise again, and goes by the peak of the last seconds.
    fn fall(&self, path: Path) -> Mode {
        let calm = if self.budget.is_ample() { CALM_SLOTS.0 } else { CALM_SLOTS.1 };
        if self.budget.tokens() <= RISES || self.recent.len() < calm {
            return self.mode;
        }
        let peak = self.recent.iter().take(calm).fold(Need::default(), |peak, need| Need {
            bytes_per_sec: peak.bytes_per_sec.max(need.bytes_per_sec / BUSY),
            cells_per_sec: peak.cells_per_sec.max(need.cells_per_sec),
        });
        let lower = self.cheapest(peak, path);
        let share = if self.budget.is_full() { WORTH_A_TOKEN.1 } else { WORTH_A_TOKEN.0 };
        let is_worth = lower.bits_per_sec as f64 <= share * self.mode.bits_per_sec as f64;
        if is_worth { lower } else { self.mode }
    }

    fn cheapest(&self, need: Need, path: Path) -> Mode {
        let enough = self.modes.all().iter().find(|mode| suffices(**mode, need, path));
        enough.copied().unwrap_or(self.modes.top())
    }
}

fn suffices(mode: Mode, need: Need, path: Path) -> bool {
    need.bytes_per_sec <= BUSY * path.capacity(mode)
        && need.cells_per_sec <= BUSY * mode.cells_per_sec()
}
