//! The first phase: which destinations of one symptom answered lately, and which did not.

use std::time::Duration;

use lru::LruCache;

use crate::Aim;

const WINDOW: Duration = Duration::from_secs(60);

struct Destination {
    last_tried: Duration,
    answered: bool,
}

pub(crate) struct Tally {
    destinations: LruCache<Aim, Destination>,
    answered: usize,
}

impl Tally {
    pub fn new() -> Self {
        Self { destinations: LruCache::unbounded(), answered: 0 }
    }

    pub fn len(&self) -> usize {
        self.destinations.len()
    }

    /// Destinations that refused, or have not answered yet.
    pub fn silent(&self) -> usize {
        self.len() - self.answered
    }

    /// A busy client has unanswered attempts too, but most of its destinations answer.
    pub fn is_mostly_silent(&self) -> bool {
        self.silent() >= 2 * self.answered
    }

    pub fn has_answered(&self, destination: &Aim) -> bool {
        self.destinations.peek(destination).is_some_and(|known| known.answered)
    }

    /// Keeps the latest `capacity` destinations.
    pub fn attempt(&mut self, destination: Aim, now: Duration, capacity: usize) {
        self.destinations
            .get_or_insert_mut(destination, || Destination { last_tried: now, answered: false })
            .last_tried = now;
        while let Some((_, oldest)) = self.destinations.peek_lru()
            && (self.len() > capacity || now.saturating_sub(oldest.last_tried) > WINDOW)
        {
            self.answered -= usize::from(oldest.answered);
            self.destinations.pop_lru();
        }
    }

    pub fn answer(&mut self, destination: &Aim) {
        if let Some(known) = self.destinations.peek_mut(destination) {
            self.answered += usize::from(!std::mem::replace(&mut known.answered, true));
        }
    }
}
