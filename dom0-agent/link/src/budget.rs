//! The token bucket of mode changes, and what they can leak.
//!
//! A change tells by its new mode, and by its moment too. With M modes, and a token for a share p of
//! the slots, weigh a history of k changes in n slots by (p / (M - 1))^k (1 - p)^(n - k). The weights
//! of all histories sum to 1, and the bucket keeps k at most B + pn, where B is its size. So there
//! are at most 2^bits of them, with
//!
//! bits = n (H(p) + p log2(M - 1)) + B log2((M - 1) (1 - p) / p).

use std::time::Duration;

/// The mode changes only at multiples of this.
pub const SLOT: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    modes: usize,
    slots_per_token: u32,
    size: u32,
    /// In slots.
    credit: u64,
}

impl Budget {
    /// The most generous one within `bits_per_sec`. It starts full, with `size` tokens.
    pub fn new(bits_per_sec: f64, modes: usize, size: u32) -> Self {
        let at = |slots_per_token| {
            let credit = u64::from(size) * u64::from(slots_per_token);
            Self { modes, slots_per_token, size, credit }
        };
        let (mut low, mut high) = (2, u32::MAX);
        while low < high {
            let middle = low.midpoint(high);
            if at(middle).bits_per_sec() <= bits_per_sec { high = middle } else { low = middle + 1 }
        }
        at(low)
    }

    /// Over any time, the modes tell at most this for each second, and `reserve_bits`.
    pub fn bits_per_sec(&self) -> f64 {
        let Some(others) = self.others() else { return 0.0 };
        let p = 1.0 / f64::from(self.slots_per_token);
        (p * (others / p).log2() - (1.0 - p) * (1.0 - p).log2()) / SLOT.as_secs_f64()
    }

    /// What a full bucket can tell at once.
    pub fn reserve_bits(&self) -> f64 {
        let each = |others: f64| (others * f64::from(self.slots_per_token - 1)).log2();
        self.others().map_or(0.0, each) * f64::from(self.size)
    }

    fn others(&self) -> Option<f64> {
        (self.modes > 1).then(|| (self.modes - 1) as f64)
    }

    pub fn time_per_token(&self) -> Duration {
        SLOT * self.slots_per_token
    }

    pub fn tokens(&self) -> u32 {
        (self.credit / u64::from(self.slots_per_token)).try_into().unwrap_or(self.size)
    }

    pub(crate) fn is_full(&self) -> bool {
        self.tokens() == self.size
    }

    pub(crate) fn is_ample(&self) -> bool {
        2 * self.tokens() > self.size
    }

    pub(crate) fn pass_slot(&mut self) {
        self.credit += u64::from(!self.is_full());
    }

    /// Returns whether there was a token.
    pub(crate) fn spend(&mut self) -> bool {
        let left = self.credit.checked_sub(self.slots_per_token.into());
        self.credit = left.unwrap_or(self.credit);
        left.is_some()
    }
}
