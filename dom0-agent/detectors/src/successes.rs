//! Both phases, for attacks that consist of many connections which succeed. No outage looks like that.

use std::collections::VecDeque;
use std::time::Duration;

use lru::LruCache;
use xfilter_rules::{Flow, Sender};

use crate::blame::{Conviction, convict};
use crate::inquiries::Inquiries;
use crate::symptom::Destination;
use crate::tally::{Bar, Tallies};
use crate::{Outcome, Symptom};

const MAX_ITEMS: usize = 3072;
const MAX_INQUIRIES: usize = 4;
const MAX_UNSETTLED: usize = 512;

/// A connection, once it is known whether it speaks for an attack.
pub(crate) struct Deed {
    pub flow: Flow,
    /// The same item counts once.
    pub item: Destination,
    pub is_innocent: bool,
    pub time: Duration,
}

struct Inquiry {
    symptom: Symptom,
    bar: Bar,
    opened: Duration,
    unsettled: LruCache<Flow, Sender>,
    deeds: VecDeque<(Deed, Sender)>,
}

impl Inquiry {
    fn weigh(&mut self, deed: Deed, sender: Sender) -> Option<Conviction> {
        let Bar { threshold, odds, window } = self.bar;
        let now = deed.time;
        self.deeds.retain(|(old, its)| old.item != deed.item || *its != sender);
        if self.deeds.len() == self.bar.remembered() {
            self.deeds.pop_front();
        }
        self.deeds.push_back((deed, sender));

        let deeds =
            |is_innocent| self.deeds.iter().filter(move |it| it.0.is_innocent == is_innocent);
        let against: Vec<_> = deeds(false).map(|(deed, sender)| (deed.item, sender)).collect();
        let to_its_credit = |uid| odds * deeds(true).filter(|it| it.1.uid() == Some(uid)).count();
        // The lower count must come at the first phase's pace. Otherwise a modest sender would reach
        // it in the end, after the one behind the symptom has stopped.
        let pace = |needed: usize| window.mul_f64(needed as f64 / threshold.suspect as f64);
        let since = |needed| now.saturating_sub(pace(needed));
        let needed = convict(&against, threshold, to_its_credit)?.needed;
        let stale = deeds(false).take_while(|(deed, _)| deed.time < since(needed)).count();
        convict(&against[stale..], threshold, to_its_credit)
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

    pub fn count(&mut self, symptom: Symptom, bar: Bar, deed: Deed, inquiries: &mut Inquiries) {
        let now = deed.time;
        self.tallies.count(symptom, deed.item, &bar, now);
        if deed.is_innocent {
            self.tallies.excuse(&symptom, &deed.item);
        }
        if let Some(index) = self.inquiries.iter().position(|it| it.symptom == symptom) {
            let inquiry = &mut self.inquiries[index];
            if let Some(sender) = inquiry.unsettled.pop(&deed.flow)
                && let Some(conviction) = inquiry.weigh(deed, sender)
            {
                self.close(index, conviction.of(symptom.target), inquiries);
            }
        } else if let Some(tally) = self.tallies.get(&symptom).filter(|it| it.reaches(&bar))
            && self.inquiries.len() < MAX_INQUIRIES
            && inquiries.may_open(&symptom, now)
        {
            inquiries.report(symptom, tally.suspicion(&bar));
            let (unsettled, deeds) = (LruCache::unbounded(), VecDeque::new());
            self.inquiries.push(Inquiry { symptom, bar, opened: now, unsettled, deeds });
        }
    }

    pub fn advance(&mut self, now: Duration, inquiries: &mut Inquiries) {
        while let Some(index) =
            self.inquiries.iter().position(|it| now >= it.opened + it.bar.window)
        {
            self.close(
                index,
                Outcome::Unconfirmed("no one sender went on at that pace"),
                inquiries,
            );
        }
    }

    fn close(&mut self, index: usize, outcome: Outcome, inquiries: &mut Inquiries) {
        let Inquiry { symptom, .. } = self.inquiries.remove(index);
        self.tallies.spend(&symptom);
        inquiries.report(symptom, outcome);
    }
}
