//! The first phase: what was tried lately under each symptom, and which of that was innocent.

use std::collections::VecDeque;
use std::time::Duration;

use itertools::Itertools;
use lru::LruCache;
use xfilter_model::detection::Threshold;
use xfilter_rules::{Period, Rate, Unit};

use crate::symptom::Destination;
use crate::{Outcome, Symptom};

/// With this many innocent items, and most of all, the guest is plainly a regular client.
const REGULAR_AT: usize = 10;

/// When a tally is a symptom.
#[derive(Clone, Copy)]
pub(crate) struct Bar {
    pub threshold: Threshold,
    /// For each innocent item there must be this many others. A busy client has failures too.
    pub odds: usize,
    pub window: Duration,
}

impl Bar {
    /// How many of the latest items are kept.
    pub fn remembered(&self) -> usize {
        (4 * self.threshold.suspect).min(self.threshold.suspect + 500)
    }

    /// Half the pace that raises the symptom.
    pub fn limit(&self) -> Rate {
        let count = self.threshold.suspect as u64 * 30 / self.window.as_secs().max(1);
        Rate { count: count.max(1), unit: Unit::Flows, per: Period::Minute }
    }
}

struct Tried {
    last: Duration,
    is_innocent: bool,
}

pub(crate) struct Tally {
    items: LruCache<Destination, Tried>,
    innocent: usize,
    /// When the suspect items were tried that newer ones have pushed out.
    displaced: VecDeque<Duration>,
    /// Its many suspect items have been explained by its innocent ones, which holds until then.
    explained_until: Duration,
    /// At some time, most of them were innocent.
    pub was_regular: bool,
}

impl Tally {
    fn new() -> Self {
        let (items, displaced) = (LruCache::unbounded(), VecDeque::new());
        Self { items, innocent: 0, displaced, explained_until: Duration::ZERO, was_regular: false }
    }

    /// When each suspect item was last tried, the oldest first.
    pub fn times(&self) -> impl Iterator<Item = Duration> {
        let suspect = self.items.iter().rev().filter(|(_, tried)| !tried.is_innocent);
        self.displaced.iter().copied().chain(suspect.map(|(_, tried)| tried.last))
    }

    pub fn hosts(&self) -> usize {
        self.items.iter().map(|((host, _), _)| host).unique().count()
    }

    fn suspect(&self) -> usize {
        self.items.len() - self.innocent
    }

    fn needed(&self, bar: &Bar) -> usize {
        bar.threshold.suspect.max(bar.odds * self.innocent)
    }

    pub fn reaches(&self, bar: &Bar) -> bool {
        self.suspect() >= self.needed(bar)
    }

    /// Whether enough items have stayed suspect for `age`, however many others were innocent. Those
    /// may be another sender's.
    pub fn could_hide(&self, bar: &Bar, age: Duration, now: Duration) -> bool {
        let needed = bar.threshold.suspect;
        now >= self.explained_until
            && self.suspect() + self.displaced.len() >= needed
            && self.times().nth(needed - 1).is_some_and(|time| now >= time + age)
    }

    /// Half the threshold, so that a symptom does not come and go with every packet.
    pub fn has_subsided(&self, bar: &Bar) -> bool {
        2 * self.suspect() < bar.threshold.suspect.max(self.items.len())
    }

    pub fn suspicion(&self, bar: &Bar) -> Outcome {
        Outcome::Suspected {
            count: self.times().count(),
            needed: if self.reaches(bar) { self.needed(bar) } else { bar.threshold.suspect },
            confirm: bar.threshold.confirm,
            earlier: self.times().collect(),
        }
    }

    /// `None` if it has not been tried.
    pub fn is_innocent(&self, item: &Destination) -> Option<bool> {
        self.items.peek(item).map(|tried| tried.is_innocent)
    }
}

/// Its limits bound a detector's memory. The symptoms tried least lately are forgotten first.
pub(crate) struct Tallies {
    by_symptom: LruCache<Symptom, Tally>,
    items: usize,
    max_items: usize,
}

impl Tallies {
    pub fn new(max_items: usize) -> Self {
        Self { by_symptom: LruCache::unbounded(), items: 0, max_items }
    }

    pub fn items(&self) -> usize {
        self.items
    }

    pub fn get(&self, symptom: &Symptom) -> Option<&Tally> {
        self.by_symptom.peek(symptom)
    }

    pub fn count(
        &mut self,
        symptom: Symptom,
        item: Destination,
        bar: &Bar,
        now: Duration,
    ) -> &Tally {
        // An empty tally costs about as much as three items.
        while 3 * self.by_symptom.len() >= self.max_items || self.items >= self.max_items {
            self.items -= self.by_symptom.pop_lru().map_or(0, |(_, tally)| tally.items.len());
        }
        let tally = self.by_symptom.get_or_insert_mut(symptom, Tally::new);
        self.items -= tally.items.len();
        tally.items.get_or_insert_mut(item, || Tried { last: now, is_innocent: false }).last = now;
        while let Some((_, oldest)) = tally.items.peek_lru()
            && (tally.items.len() > bar.remembered()
                || now.saturating_sub(oldest.last) > bar.window)
        {
            tally.innocent -= usize::from(oldest.is_innocent);
            tally.displaced.extend((!oldest.is_innocent).then_some(oldest.last));
            tally.items.pop_lru();
        }
        while tally.displaced.front().is_some_and(|time| {
            tally.displaced.len() > bar.threshold.suspect || now.saturating_sub(*time) > bar.window
        }) {
            tally.displaced.pop_front();
        }
        self.items += tally.items.len();
        tally
    }

    pub fn excuse(&mut self, symptom: &Symptom, item: &Destination) {
        if let Some(tally) = self.by_symptom.peek_mut(symptom)
            && let Some(tried) = tally.items.peek_mut(item)
        {
            tally.innocent += usize::from(!std::mem::replace(&mut tried.is_innocent, true));
            tally.was_regular |= tally.innocent >= REGULAR_AT.max(tally.suspect());
        }
    }

    pub fn explain(&mut self, symptom: &Symptom, until: Duration) {
        self.spend(symptom);
        self.by_symptom.peek_mut(symptom).into_iter().for_each(|it| it.explained_until = until);
    }

    /// Forgets a symptom's suspect items, which must not count against the next sender.
    pub fn spend(&mut self, symptom: &Symptom) {
        let Some(Tally { items, displaced, .. }) = self.by_symptom.peek_mut(symptom) else {
            return;
        };
        displaced.clear();
        let suspect = items.iter().filter(|(_, tried)| !tried.is_innocent);
        let suspect: Vec<_> = suspect.map(|(item, _)| *item).collect();
        suspect.iter().for_each(|item| _ = items.pop(item));
        self.items -= suspect.len();
    }
}
