//! Puts cells back in the order in which they were sent.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

/// With more than this behind it, a missing cell is given up at once.
pub const MAX_WAITING_CELLS: usize = 4096;

pub struct Order<T> {
    next: u64,
    waiting: BTreeMap<u64, T>,
    /// When each cell came that was the highest so far. The first tells how long a gap has stood.
    leaders: VecDeque<(u64, Duration)>,
}

impl<T> Order<T> {
    pub fn starting_at(next: u64) -> Self {
        Self { next, waiting: BTreeMap::new(), leaders: VecDeque::new() }
    }

    /// Whether it has neither come before nor been given up.
    pub fn wants(&self, sequence: u64) -> bool {
        sequence >= self.next && !self.waiting.contains_key(&sequence)
    }

    /// Returns whether it was overtaken. `pop` must be drained before the next.
    pub fn push(&mut self, sequence: u64, cell: T, now: Duration) -> bool {
        self.waiting.insert(sequence, cell);
        let is_overtaken = self.leaders.back().is_some_and(|(leader, _)| *leader > sequence);
        if !is_overtaken {
            self.leaders.push_back((sequence, now));
        }
        is_overtaken
    }

    /// The next cell, and how many were given up before it.
    pub fn pop(&mut self, now: Duration, patience: Duration) -> Option<(T, u64)> {
        let &(leader, came) = self.leaders.front()?;
        let is_due = self.waiting.len() > MAX_WAITING_CELLS || now >= came + patience;
        let first = self.waiting.first_entry().filter(|it| is_due || *it.key() == self.next)?;
        let (sequence, cell) = first.remove_entry();
        if sequence == leader {
            self.leaders.pop_front();
        }
        Some((cell, sequence - std::mem::replace(&mut self.next, sequence + 1)))
    }
}
