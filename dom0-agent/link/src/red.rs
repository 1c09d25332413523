//! Random early detection: tells senders of a filling queue by single drops, before it overflows.

use std::time::Duration;

/// Shares of the queue's limit, and the chance of a drop at each. Between them it is linear.
const LOW: f64 = 0.25;
const HIGH: f64 = 0.75;
const CHANCE_AT_HIGH: f64 = 0.1;

pub struct Red {
    /// The average goes by time, not by packets, so that it decays while none come.
    memory: Duration,
    average: f64,
    updated: Duration,
}

impl Red {
    pub fn new(memory: Duration) -> Self {
        Self { memory, average: 0.0, updated: Duration::ZERO }
    }

    /// The chance with which to drop a packet that finds the queue this full, from 0 to 1.
    pub fn chance(&mut self, fullness: f64, now: Duration) -> f64 {
        let passed = now.saturating_sub(std::mem::replace(&mut self.updated, now));
        self.average += (fullness - self.average) * passed.div_duration_f64(self.memory).min(1.0);
        match self.average {
            ..LOW => 0.0,
            LOW..HIGH => CHANCE_AT_HIGH * (self.average - LOW) / (HIGH - LOW),
            _ => CHANCE_AT_HIGH + (1.0 - CHANCE_AT_HIGH) * (self.average - HIGH) / (1.0 - HIGH),
        }
    }
}
