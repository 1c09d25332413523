//! The second phase: the attempts that fit one symptom, with their senders.

use std::collections::VecDeque;
use std::time::Duration;

use xfilter_rules::{Flow, Sender};

use crate::Happening;
use crate::blame::{Conviction, convict};
use crate::contacts::Contacts;
use crate::symptom::destination;
use crate::tally::Bar;

/// An attempt that has had no answer for this long has failed.
pub const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Pending,
    Failed,
    /// It had no answer, in what looks like an outage.
    Excused,
    Answered,
}

struct Attempt {
    flow: Flow,
    sender: Sender,
    time: Duration,
    state: State,
    /// Nothing was getting through when it was made. `None` until the next review.
    in_silence: Option<bool>,
    fits_outage: bool,
}

pub(super) struct Inquiry {
    pub bar: Bar,
    attempts: VecDeque<Attempt>,
    pub opened: Duration,
    pub last_attempt: Duration,
    /// Nothing can have changed the verdict unless this is set.
    has_news: bool,
}

impl Inquiry {
    pub fn new(bar: Bar, now: Duration) -> Self {
        Self { bar, attempts: VecDeque::new(), opened: now, last_attempt: now, has_news: false }
    }

    fn pending(&self) -> impl Iterator<Item = &Attempt> {
        self.attempts.iter().filter(|attempt| attempt.state == State::Pending)
    }

    /// Whether enough attempts are under way to settle the matter, so that this sender's can wait.
    /// A sender with none of them is probably a bystander, and has some room beyond that.
    pub fn is_saturated_for(&self, sender: Option<&Sender>) -> bool {
        let is_involved = self.pending().any(|attempt| Some(&attempt.sender) == sender);
        self.pending().count() >= self.bar.threshold.confirm * if is_involved { 2 } else { 4 }
    }

    pub fn next_timeout(&self) -> Option<Duration> {
        self.pending().next().map(|attempt| attempt.time + PATIENCE)
    }

    pub fn attempt(&mut self, flow: Flow, sender: &Sender, now: Duration) {
        let same =
            |old: &Attempt| destination(&old.flow) == destination(&flow) && old.sender == *sender;
        // A retry is no new evidence. It takes over the entry, so that its answer still counts.
        if let Some(old) = self.attempts.iter_mut().find(|old| same(old)) {
            old.flow = flow;
            return;
        }
        if self.attempts.len() == self.bar.remembered() {
            self.attempts.pop_front();
        }
        self.last_attempt = now;
        self.attempts.push_back(Attempt {
            flow,
            sender: sender.clone(),
            time: now,
            state: State::Pending,
            in_silence: None,
            fits_outage: false,
        });
    }

    pub fn settle(&mut self, flow: &Flow, happening: Happening) {
        for attempt in &mut self.attempts {
            if happening == Happening::Answered && destination(&attempt.flow) == destination(flow) {
                attempt.state = State::Answered;
            } else if attempt.flow == *flow && attempt.state == State::Pending {
                attempt.state = State::Failed;
                self.has_news = true;
            }
        }
    }

    /// Settles the attempts whose time is up. `was_regular`: the symptom's destinations used to answer.
    ///
    /// Each is judged by how things stood when it was made, or those that are under way when an
    /// outage ends would convict.
    pub fn time_out(&mut self, now: Duration, contacts: &Contacts, was_regular: bool) {
        for attempt in self.attempts.iter_mut().filter(|it| it.state == State::Pending) {
            let flow = &attempt.flow;
            let lately = self.opened.max(attempt.time.saturating_sub(PATIENCE));
            let in_silence =
                *attempt.in_silence.get_or_insert(!contacts.has_heard_since(flow, lately));
            attempt.fits_outage |=
                (was_regular && in_silence) || contacts.has_gone_silent(flow, now);
            if now >= attempt.time + PATIENCE {
                let is_excused = attempt.fits_outage || contacts.is_familiar(flow);
                attempt.state = if is_excused { State::Excused } else { State::Failed };
                self.has_news = true;
            }
        }
    }

    /// Whether enough attempts were excused to have convicted, and still nothing gets through.
    pub fn is_outage(&self, contacts: &Contacts) -> bool {
        let excused = self.attempts.iter().filter(|attempt| attempt.state == State::Excused);
        let unheard = excused.filter(|it| !contacts.has_heard_since(&it.flow, it.time));
        unheard.count() >= self.bar.threshold.confirm
    }

    pub fn conclude(&mut self) -> Option<Conviction> {
        if !std::mem::take(&mut self.has_news) {
            return None;
        }
        let failed = self.attempts.iter().filter(|a| a.state == State::Failed);
        let failed: Vec<_> = failed.map(|a| (destination(&a.flow), &a.sender)).collect();
        convict(&failed, self.bar.threshold, |uid| self.answered_to(uid))
    }

    fn answered_to(&self, uid: u32) -> usize {
        self.attempts
            .iter()
            .filter(|a| a.state == State::Answered && a.sender.uid() == Some(uid))
            .count()
    }
}
