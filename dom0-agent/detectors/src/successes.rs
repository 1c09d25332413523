//! Both phases, for attacks that consist of many connections which succeed. No outage looks like that.

use std::collections::VecDeque;
use std::time::Duration;

use lru::LruCache;
use xfilter_model::detection::Threshold;
use xfilter_rules::{Flow, Sender, Target};

use crate::blame::{Conviction, accused, expendable};
use crate::inquiries::Inquiries;
use crate::remedy::victims_among;
use crate::symptom::Destination;
use crate::tally::{Bar, Tallies, Tally};
use crate::{Gravity, Outcome, Remedy, Symptom};

const MAX_ITEMS: usize = 4096;
const MAX_INQUIRIES: usize = 6;
const MAX_UNSETTLED: usize = 512;
/// An inquiry that has seen so many times `confirm` connections, all explained, ends early.
const EXPLAINED_AFTER: usize = 4;
const UNLIKE_AN_ATTACK: &str = "no sender's connections look like an attack";

/// A connection, once it is known whether it speaks for an attack.
#[derive(Clone, Copy)]
pub(crate) struct Deed {
    pub flow: Flow,
    /// The same item counts once.
    pub item: Destination,
    pub is_innocent: bool,
    pub time: Duration,
    /// `None` until it has ended.
    pub bytes: Option<u32>,
}

/// What makes a symptom, and what confirms it.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    /// Its odds are for each sender, so that one's innocent connections hide no other's.
    pub bar: Bar,
    /// What else the first phase asks of the items. It gets the time too.
    pub is_ripe: fn(&Tally, &Bar, Duration) -> bool,
    /// Takes one sender's evidence, and returns `None` if that is no attack after all.
    pub gravity: fn(&[Deed]) -> Option<Gravity>,
}

impl Terms {
    pub fn new(bar: Bar, gravity: fn(&[Deed]) -> Option<Gravity>) -> Self {
        Self { bar, is_ripe: |_, _, _| true, gravity }
    }
}

struct Inquiry {
    symptom: Symptom,
    terms: Terms,
    opened: Duration,
    unsettled: LruCache<Flow, Sender>,
    deeds: VecDeque<(Deed, Sender)>,
    /// A sender has reached its threshold, and was found honest.
    is_explained: bool,
}

impl Inquiry {
    fn weigh(&mut self, deed: Deed, sender: Sender) -> Option<Outcome> {
        let bar @ Bar { threshold: Threshold { suspect, confirm }, window, .. } = self.terms.bar;
        self.deeds.retain(|(old, its)| old.item != deed.item || *its != sender);
        if self.deeds.len() == bar.remembered() {
            self.deeds.remove(expendable(self.deeds.iter().map(|(_, sender)| sender)));
        }
        self.deeds.push_back((deed, sender));
        // The lower count must come at the first phase's pace. Otherwise a modest sender would reach
        // it in the end, after the one behind the symptom has stopped.
        let lately = deed.time.saturating_sub(window.mul_f64(confirm as f64 / suspect as f64));
        let confirmed = self
            .convict(lately, bar.threshold)
            .or_else(|| self.convict(Duration::ZERO, Threshold { suspect, confirm: suspect }));
        let is_over = self.is_explained && self.deeds.len() >= EXPLAINED_AFTER * confirm;
        confirmed.or(is_over.then_some(Outcome::Cleared(UNLIKE_AN_ATTACK)))
    }

    fn convict(&mut self, since: Duration, threshold: Threshold) -> Option<Outcome> {
        let recent = || self.deeds.iter().filter(|(deed, _)| deed.time >= since);
        let against = recent().filter(|(deed, _)| !deed.is_innocent);
        let accused =
            accused(&against.map(|(deed, its)| (deed.item, its)).collect::<Vec<_>>(), threshold);
        self.is_explained |= !accused.is_empty();
        accused.into_iter().find_map(|conviction: Conviction| {
            let own = recent().filter(|(_, sender)| conviction.culprit.includes(sender));
            let (innocent, own): (Vec<Deed>, Vec<Deed>) =
                own.map(|(deed, _)| *deed).partition(|deed| deed.is_innocent);
            let Terms { bar, gravity, .. } = self.terms;
            let gravity = gravity(&own).filter(|_| own.len() > bar.odds * innocent.len())?;
            let victims = Some(victims_among(own.iter().map(|deed| &deed.flow)));
            Some(conviction.of(self.symptom.target, Remedy { gravity, rate: bar.limit(), victims }))
        })
    }

    fn given_up(&self) -> Outcome {
        match self.is_explained || self.deeds.iter().any(|(deed, _)| deed.is_innocent) {
            true => Outcome::Cleared(UNLIKE_AN_ATTACK),
            false => Outcome::Unconfirmed("no one sender went on at that pace"),
        }
    }
}

pub(crate) struct Successes {
    tallies: Tallies,
    inquiries: Vec<Inquiry>,
}

impl Successes {
    pub fn new() -> Self {
        Self { tallies: Tallies::new(MAX_ITEMS), inquiries: Vec::new() }
    }

    pub fn remembered(&self) -> usize {
        self.tallies.items()
    }

    pub fn attempt(&mut self, flow: &Flow, sender: Option<&Sender>, inquiries: &mut Inquiries) {
        let Some(sender) = sender else { return };
        for inquiry in self.inquiries.iter_mut().filter(|it| it.symptom.target.matches(flow)) {
            inquiry.unsettled.put(*flow, sender.clone());
            if inquiry.unsettled.len() > MAX_UNSETTLED {
                inquiry.unsettled.pop_lru();
            }
            inquiries.cited.push(inquiry.symptom);
        }
    }

    /// For a connection that was counted before it ended.
    pub fn note_size(&mut self, flow: &Flow, bytes: u32) {
        let deeds = self.inquiries.iter_mut().flat_map(|inquiry| &mut inquiry.deeds);
        deeds.filter(|(deed, _)| deed.flow == *flow).for_each(|(deed, _)| deed.bytes = Some(bytes));
    }

    pub fn count(&mut self, symptom: Symptom, terms: Terms, deed: Deed, inquiries: &mut Inquiries) {
        let (now, bar) = (deed.time, terms.bar);
        if let Some(inquiry) = self.inquiries.iter_mut().find(|it| it.symptom == symptom) {
            let sender = inquiry.unsettled.pop(&deed.flow);
            if let Some(outcome) = sender.and_then(|sender| inquiry.weigh(deed, sender)) {
                self.close(symptom, outcome, inquiries);
            }
        } else if !deed.is_innocent
            && let tally = self.tallies.count(symptom, deed.item, &bar, now)
            && tally.reaches(&bar)
            && self.inquiries.len() < MAX_INQUIRIES
            && inquiries.may_open(&symptom, now)
            && (terms.is_ripe)(tally, &bar, now)
        {
            inquiries.report(symptom, tally.suspicion(&bar));
            let (unsettled, deeds) = (LruCache::unbounded(), VecDeque::new());
            self.inquiries.push(Inquiry {
                symptom,
                terms,
                opened: now,
                unsettled,
                deeds,
                is_explained: false,
            });
        }
    }

    pub fn advance(&mut self, now: Duration, inquiries: &mut Inquiries) {
        while let Some(over) =
            self.inquiries.iter().find(|it| now >= it.opened + it.terms.bar.window)
        {
            self.close(over.symptom, over.given_up(), inquiries);
        }
    }

    /// A rule against the target keeps further evidence from the inquiries that it covers.
    pub fn spend(&mut self, target: &Target, inquiries: &mut Inquiries) {
        let is_moot = |it: &&Inquiry| target.covers(&it.symptom.target);
        while let Some(symptom) = self.inquiries.iter().find(is_moot).map(|it| it.symptom) {
            self.close(symptom, Outcome::Cleared("it was found to be another attack"), inquiries);
        }
    }

    fn close(&mut self, symptom: Symptom, outcome: Outcome, inquiries: &mut Inquiries) {
        self.inquiries.retain(|inquiry| inquiry.symptom != symptom);
        self.tallies.spend(&symptom);
        inquiries.report(symptom, outcome);
    }
}
