//! The first phase: which destinations of one symptom answered lately, and which did not.

use std::time::Duration;

use lru::LruCache;

use crate::symptom::Destination;

const WINDOW: Duration = Duration::from_secs(60);
/// With this many destinations answering, and most of all, the guest is plainly a client of them.
const REGULAR_AT: usize = 10;

struct Tried {
    last: Duration,
    answered: bool,
}

pub(crate) struct Tally {
    destinations: LruCache<Destination, Tried>,
    answered: usize,
    /// At some time, most of these destinations did answer.
    pub was_regular: bool,
}

impl Tally {
    pub fn new() -> Self {
        Self { destinations: LruCache::unbounded(), answered: 0, was_regular: false }
    }

    pub fn silent_attempts(&self) -> impl Iterator<Item = Duration> {
        self.destinations.iter().filter(|(_, tried)| !tried.answered).map(|(_, tried)| tried.last)
    }

    pub fn len(&self) -> usize {
        self.destinations.len()
    }

    pub fn answered(&self) -> usize {
        self.answered
    }

    /// Destinations that refused, or have not answered yet.
    pub fn silent(&self) -> usize {
        self.len() - self.answered
    }

    pub fn has_answered(&self, destination: &Destination) -> bool {
        self.destinations.peek(destination).is_some_and(|tried| tried.answered)
    }

    /// Keeps the latest `capacity` destinations.
    pub fn attempt(&mut self, destination: Destination, now: Duration, capacity: usize) {
        self.destinations
            .get_or_insert_mut(destination, || Tried { last: now, answered: false })
            .last = now;
        while let Some((_, oldest)) = self.destinations.peek_lru()
            && (self.len() > capacity || now.saturating_sub(oldest.last) > WINDOW)
        {
            self.answered -= usize::from(oldest.answered);
            self.destinations.pop_lru();
        }
    }

    pub fn answer(&mut self, destination: &Destination) {
        if let Some(tried) = self.destinations.peek_mut(destination) {
            self.answered += usize::from(!std::mem::replace(&mut tried.answered, true));
            self.was_regular |= self.answered >= REGULAR_AT.max(self.silent());
        }
    }

    /// Forgets the destinations that did not answer, and returns how many there were.
    pub fn forget_silent(&mut self) -> usize {
        let silent: Vec<_> = self
            .destinations
            .iter()
            .filter(|(_, tried)| !tried.answered)
            .map(|(key, _)| *key)
            .collect();
        silent.iter().for_each(|destination| _ = self.destinations.pop(destination));
        silent.len()
    }
}
