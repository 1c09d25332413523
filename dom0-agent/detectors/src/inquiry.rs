//! The second phase: the attempts that fit one symptom, with their senders.

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::Hash;
use std::time::Duration;

use xfilter_rules::{Culprit, Flow, Sender};

use crate::symptom::destination;
use crate::{Happening, Threshold};

/// An attempt that has had no answer for this long has failed.
pub(crate) const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Pending,
    Failed,
    Answered,
}

struct Attempt {
    flow: Flow,
    sender: Sender,
    time: Duration,
    state: State,
}

pub(crate) struct Inquiry {
    threshold: Threshold,
    attempts: VecDeque<Attempt>,
    pub opened: Duration,
    pub last_attempt: Duration,
    /// Nothing can have changed the verdict unless this is set.
    has_news: bool,
    /// Some attempt got an answer or a reset, so the network is up.
    pub has_heard: bool,
}

impl Inquiry {
    pub fn new(threshold: Threshold, now: Duration) -> Self {
        Self {
            threshold,
            attempts: VecDeque::new(),
            opened: now,
            last_attempt: now,
            has_news: false,
            has_heard: false,
        }
    }

    fn pending(&self) -> impl Iterator<Item = &Attempt> {
        self.attempts.iter().filter(|attempt| attempt.state == State::Pending)
    }

    /// Whether enough attempts are under way to settle the matter, so that this sender's can wait.
    /// A sender with none of them is probably a bystander, and has some room beyond that.
    pub fn is_saturated_for(&self, sender: Option<&Sender>) -> bool {
        let is_involved = self.pending().any(|attempt| Some(&attempt.sender) == sender);
        self.pending().count() >= self.threshold.confirm * if is_involved { 2 } else { 4 }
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
        if self.attempts.len() == self.threshold.remembered() {
            self.attempts.pop_front();
        }
        self.last_attempt = now;
        self.attempts.push_back(Attempt {
            flow,
            sender: sender.clone(),
            time: now,
            state: State::Pending,
        });
    }

    pub fn settle(&mut self, flow: &Flow, happening: Happening) {
        for attempt in &mut self.attempts {
            self.has_heard |= attempt.flow == *flow;
            if happening == Happening::Answered && destination(&attempt.flow) == destination(flow) {
                attempt.state = State::Answered;
            } else if attempt.flow == *flow && attempt.state == State::Pending {
                attempt.state = State::Failed;
                self.has_news = true;
            }
        }
    }

    /// The narrowest sender that the evidence convicts, how many destinations it failed on, and how
    /// many that took.
    pub fn conclude(&mut self, now: Duration) -> Option<(Culprit, usize, usize)> {
        for attempt in &mut self.attempts {
            if attempt.state == State::Pending && now >= attempt.time + PATIENCE {
                attempt.state = State::Failed;
                self.has_news = true;
            }
        }
        if !std::mem::take(&mut self.has_news) {
            return None;
        }
        let failed: Vec<&Attempt> =
            self.attempts.iter().filter(|a| a.state == State::Failed).collect();
        if let Some((uid, own)) = largest(&failed, Sender::uid)
            && let needed = self.needed(&own, &failed)
            && spread(&own) >= needed
            && spread(&own) > self.answered_to(uid)
        {
            return Some((narrowest(uid, &own), spread(&own), needed));
        }
        // A header-only rule hits bystanders too, so it takes as much evidence as the first phase.
        let nameless: Vec<&Attempt> =
            failed.iter().copied().filter(|a| a.sender == Sender::Unknown).collect();
        (spread(&nameless) >= self.threshold.suspect && is_most(&nameless, &failed))
            .then(|| (Culprit::Unattributed, spread(&nameless), self.threshold.suspect))
    }

    /// The lower threshold is for the sender behind the symptom. One among several must reach the
    /// first phase's on its own.
    fn needed(&self, own: &[&Attempt], all: &[&Attempt]) -> usize {
        if is_most(own, all) { self.threshold.confirm } else { self.threshold.suspect }
    }

    fn answered_to(&self, uid: u32) -> usize {
        self.attempts
            .iter()
            .filter(|a| a.state == State::Answered && a.sender.uid() == Some(uid))
            .count()
    }
}

fn narrowest(uid: u32, evidence: &[&Attempt]) -> Culprit {
    let process = largest(evidence, |sender| sender.process().map(|p| (p.pid, p.start_ns)));
    if let Some((_, own)) = process.filter(|(_, own)| is_most(own, evidence))
        && let Some(process) = own[own.len() - 1].sender.process()
    {
        return Culprit::Process(process.clone());
    }
    let service = largest(evidence, Sender::service).filter(|(_, own)| is_most(own, evidence));
    Culprit::User { uid, cgroup: service.map(|(cgroup, _)| cgroup.to_owned()) }
}

/// How many different destinations the attempts went to.
fn spread(attempts: &[&Attempt]) -> usize {
    attempts.iter().map(|attempt| destination(&attempt.flow)).collect::<HashSet<_>>().len()
}

fn is_most(part: &[&Attempt], whole: &[&Attempt]) -> bool {
    2 * spread(part) > spread(whole)
}

/// Groups attempts by an owner, and returns the owner with the most destinations.
fn largest<'a, K: Copy + Ord + Hash>(
    attempts: &[&'a Attempt],
    owner: impl Fn(&'a Sender) -> Option<K>,
) -> Option<(K, Vec<&'a Attempt>)> {
    let mut groups: HashMap<K, Vec<&Attempt>> = HashMap::new();
    for attempt in attempts {
        if let Some(key) = owner(&attempt.sender) {
            groups.entry(key).or_default().push(attempt);
        }
    }
    groups.into_iter().max_by_key(|(key, own)| (spread(own), *key))
}
