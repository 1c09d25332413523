//! From evidence and its senders to the narrowest culprit that owns most of it.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use xfilter_model::detection::Threshold;
use xfilter_rules::{Culprit, Sender, Target};

use crate::Outcome;

/// What counts, such as a destination, and who sent it. The same item counts once for a sender.
pub(crate) type Evidence<'a, Item> = (Item, &'a Sender);

pub(crate) struct Conviction {
    pub culprit: Culprit,
    pub count: usize,
    pub needed: usize,
}

impl Conviction {
    pub fn of(self, target: Target) -> Outcome {
        Outcome::Confirmed { culprit: self.culprit, target, count: self.count, needed: self.needed }
    }
}

/// `to_its_credit` says how much speaks for a user, which the evidence must outweigh.
pub(crate) fn convict<Item: Copy + Eq + Hash>(
    all: &[Evidence<'_, Item>],
    threshold: Threshold,
    to_its_credit: impl Fn(u32) -> usize,
) -> Option<Conviction> {
    if let Some((uid, own)) = largest(all, Sender::uid) {
        // The lower threshold is for the sender behind the symptom. One among several must reach
        // the first phase's on its own.
        let needed = if is_most(&own, all) { threshold.confirm } else { threshold.suspect };
        let count = spread(&own);
        if count >= needed && count > to_its_credit(uid) {
            return Some(Conviction { culprit: narrowest(uid, &own), count, needed });
        }
    }
    // An unattributed rule hits every sender that cannot be named, so it takes as much evidence as the first phase.
    let nameless = nameless(all);
    let (count, needed) = (spread(&nameless), threshold.suspect);
    (count >= needed && is_most(&nameless, all)).then_some(Conviction {
        culprit: Culprit::Unattributed,
        count,
        needed,
    })
}

pub(crate) fn nameless<'a, Item: Copy>(all: &[Evidence<'a, Item>]) -> Vec<Evidence<'a, Item>> {
    all.iter().copied().filter(|(_, sender)| **sender == Sender::Unknown).collect()
}

/// `evidence` is all that user's.
pub(crate) fn narrowest<Item: Copy + Eq + Hash>(
    uid: u32,
    evidence: &[Evidence<'_, Item>],
) -> Culprit {
    let process = largest(evidence, |sender| sender.process().map(|p| (p.pid, p.start_ns)));
    if let Some((_, own)) = process.filter(|(_, own)| is_most(own, evidence))
        && let Some(process) = own[own.len() - 1].1.process()
    {
        return Culprit::Process(process.clone());
    }
    let service = largest(evidence, Sender::service).filter(|(_, own)| is_most(own, evidence));
    Culprit::User { uid, cgroup: service.map(|(cgroup, _)| cgroup.to_owned()) }
}

fn spread<Item: Copy + Eq + Hash>(evidence: &[Evidence<'_, Item>]) -> usize {
    evidence.iter().map(|(item, _)| *item).collect::<HashSet<_>>().len()
}

fn is_most<Item: Copy + Eq + Hash>(
    part: &[Evidence<'_, Item>],
    whole: &[Evidence<'_, Item>],
) -> bool {
    2 * spread(part) > spread(whole)
}

/// Groups evidence by an owner, and returns the owner with the most.
pub(crate) fn largest<'a, Item: Copy + Eq + Hash, Owner: Copy + Ord + Hash>(
    evidence: &[Evidence<'a, Item>],
    owner: impl Fn(&'a Sender) -> Option<Owner>,
) -> Option<(Owner, Vec<Evidence<'a, Item>>)> {
    let mut groups: HashMap<Owner, Vec<_>> = HashMap::new();
    for piece in evidence {
        if let Some(key) = owner(piece.1) {
            groups.entry(key).or_default().push(*piece);
        }
    }
    groups.into_iter().max_by_key(|(key, own)| (spread(own), *key))
}
