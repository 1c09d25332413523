//! The second phase: the attempts that fit one symptom, with their senders.

use std::collections::VecDeque;
use std::time::Duration;

use itertools::Itertools;
use xfilter_model::detection::Threshold;
use xfilter_rules::{Culprit, Flow, Sender};

use crate::blame::{Conviction, Evidence, accused, expendable};
use crate::contacts::Contacts;
use crate::private::is_private;
use crate::symptom::{Destination, destination};
use crate::tally::Bar;
use crate::{Gravity, Happening};

/// An attempt that has had no answer for this long has failed.
pub const PATIENCE: Duration = Duration::from_secs(1);

/// Beyond its threshold, a sweep must fail so many times for each answer. A peer-to-peer node that
/// fails twice for each gets there by chance once in 25,000 inquiries.
const FAILURES_PER_ANSWER: usize = 5;
/// A sender that fails less surely is judged after so many times its threshold.
const DOUBTFUL_AFTER: usize = 6;
/// Of the hosts in a private network, so many count as one. Monitors and mesh VPNs list dead ones.
const PRIVATE_HOSTS_PER_FAILURE: usize = 4;

/// What the attempts under a symptom must show.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub bar: Bar,
    /// They go to many hosts.
    pub is_sweep: bool,
    /// Nearly all must fail. Otherwise most will do.
    pub is_strict: bool,
    /// If two in five do, it is doubtful.
    pub admits_doubt: bool,
    /// The guest as a whole succeeds too often for a scan, so this only looks behind that.
    pub is_masked: bool,
}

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
    pub terms: Terms,
    attempts: VecDeque<Attempt>,
    pub opened: Duration,
    pub last_attempt: Duration,
    /// Nothing can have changed the verdict unless this is set.
    has_news: bool,
}

impl Inquiry {
    pub fn new(terms: Terms, now: Duration) -> Self {
        Self { terms, attempts: VecDeque::new(), opened: now, last_attempt: now, has_news: false }
    }

    fn pending(&self) -> impl Iterator<Item = &Attempt> {
        self.attempts.iter().filter(|attempt| attempt.state == State::Pending)
    }

    /// Whether enough attempts are under way to settle the matter, so that this sender's can wait.
    /// A sender with none of them is probably a bystander, and has some room beyond that.
    pub fn is_saturated_for(&self, sender: Option<&Sender>) -> bool {
        let is_involved = self.pending().any(|attempt| Some(&attempt.sender) == sender);
        !self.terms.is_masked
            && self.pending().count()
                >= self.terms.bar.threshold.confirm * if is_involved { 2 } else { 4 }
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
        if self.attempts.len() == self.terms.bar.remembered() {
            self.attempts.remove(expendable(self.attempts.iter().map(|it| &it.sender)));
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
        unheard.count() >= self.terms.bar.threshold.confirm
    }

    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    fn failures(&self) -> impl Iterator<Item = &Attempt> {
        self.attempts.iter().filter(|attempt| attempt.state == State::Failed)
    }

    fn evidence(&self) -> Vec<Evidence<'_, Destination>> {
        let mut private = 0;
        let counts = |it: &&Attempt| {
            let is_discounted = self.terms.is_sweep && is_private(it.flow.dst);
            private += usize::from(is_discounted);
            !is_discounted || private % PRIVATE_HOSTS_PER_FAILURE == 0
        };
        self.failures().filter(counts).map(|it| (destination(&it.flow), &it.sender)).collect()
    }

    /// How many of its attempts have failed, and how many were answered.
    fn record_of(&self, culprit: &Culprit) -> (usize, usize) {
        let count = |state| {
            self.attempts
                .iter()
                .filter(|it| it.state == state && culprit.includes(&it.sender))
                .count()
        };
        (count(State::Failed), count(State::Answered))
    }

    /// The port of nine in ten of its failures.
    pub fn main_port(&self, culprit: &Culprit) -> Option<u16> {
        let own = self.failures().filter(|it| culprit.includes(&it.sender));
        let ports = own.filter(|it| it.flow.proto.has_ports()).map(|it| it.flow.dst_port).counts();
        let all: usize = ports.values().sum();
        ports.into_iter().find(|(_, count)| 10 * count >= 9 * all).map(|(port, _)| port)
    }

    pub fn is_mostly_private(&self) -> bool {
        let private = self.failures().filter(|it| is_private(it.flow.dst)).count();
        self.terms.is_sweep && 2 * private > self.failures().count()
    }

    fn fails_too_often(&self, (failed, answered): (usize, usize)) -> bool {
        match self.terms {
            Terms { admits_doubt: true, .. } => 3 * failed >= 2 * answered,
            Terms { is_strict: true, .. } => failed > FAILURES_PER_ANSWER * answered,
            _ => failed > answered,
        }
    }

    pub fn conviction(&self) -> Option<(Conviction, Gravity)> {
        let Terms { bar, is_strict, admits_doubt, .. } = self.terms;
        let doubtful_at = (DOUBTFUL_AFTER * bar.threshold.confirm).min(bar.remembered() * 9 / 20);
        accused(&self.evidence(), bar.threshold).into_iter().find_map(|it| {
            let (failed, answered) = self.record_of(&it.culprit);
            let is_sure =
                !is_strict || failed.max(it.count) >= it.needed + FAILURES_PER_ANSWER * answered;
            let gravity = match is_sure && !self.is_mostly_private() {
                true => Gravity::Certain,
                false => Gravity::Doubtful,
            };
            let is_proven = is_sure || (admits_doubt && failed >= doubtful_at);
            (is_proven && self.fails_too_often((failed, answered))).then_some((it, gravity))
        })
    }

    /// Whether there have been plenty of failures, all by senders that succeed far more often.
    pub fn is_explained(&self) -> bool {
        let (evidence, confirm) = (self.evidence(), self.terms.bar.threshold.confirm);
        let few = Threshold { suspect: confirm.div_ceil(6), confirm: confirm.div_ceil(6) };
        let is_suspect = |it: &Conviction| self.fails_too_often(self.record_of(&it.culprit));
        (evidence.len() >= 2 * confirm
            || (self.terms.is_masked
                && self.attempts.len() == self.terms.bar.remembered()
                && self.last_attempt >= self.opened + self.terms.bar.window / 6))
            && self.attempts.iter().any(|attempt| attempt.state == State::Answered)
            && !accused(&evidence, few).iter().any(is_suspect)
    }
}
