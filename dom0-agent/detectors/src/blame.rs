//! From evidence and its senders to the narrowest culprit that owns most of it.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use itertools::Itertools;
use xfilter_model::detection::Threshold;
use xfilter_rules::{Culprit, Sender, Target};

use crate::{Outcome, Remedy};

/// What counts, such as a destination, and who sent it. The same item counts once for a sender.
pub(crate) type Evidence<'a, Item> = (Item, &'a Sender);

pub(crate) struct Conviction {
    pub culprit: Culprit,
    pub count: usize,
    pub needed: usize,
}

impl Conviction {
    pub fn of(self, target: Target, remedy: Remedy) -> Outcome {
        let Self { culprit, count, needed } = self;
        Outcome::Confirmed { culprit, target, count, needed, remedy }
    }
}

/// Each user who has enough evidence against them, the worst first, and then the nameless. One who
/// turns out to be honest so hides no other.
pub(crate) fn accused<Item: Copy + Eq + Hash>(
    all: &[Evidence<'_, Item>],
    threshold: Threshold,
) -> Vec<Conviction> {
    if all.len() < threshold.confirm {
        return Vec::new();
    }
    let users = groups(all, Sender::uid).into_iter().filter_map(|(uid, own)| {
        // The lower threshold is for the sender behind the symptom. One among several must reach
        // the first phase's on its own.
        let needed = if is_most(&own, all) { threshold.confirm } else { threshold.suspect };
        let count = spread(&own);
        (count >= needed)
            .then(|| (uid, Conviction { culprit: narrowest(uid, &own), count, needed }))
    });
    let users = users.sorted_by_key(|(uid, it)| (it.count, *uid)).rev().map(|(_, it)| it);
    // An unattributed rule hits every sender that cannot be named, so it takes as much evidence as the first phase.
    let nameless = nameless(all);
    let (culprit, count, needed) = (Culprit::Unattributed, spread(&nameless), threshold.suspect);
    let is_enough = count >= needed && is_most(&nameless, all);
    users.chain(is_enough.then_some(Conviction { culprit, count, needed })).collect()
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
    groups(evidence, owner).into_iter().max_by_key(|(key, own)| (spread(own), *key))
}

fn groups<'a, Item: Copy, Owner: Eq + Hash>(
    evidence: &[Evidence<'a, Item>],
    owner: impl Fn(&'a Sender) -> Option<Owner>,
) -> HashMap<Owner, Vec<Evidence<'a, Item>>> {
    evidence.iter().filter_map(|piece| Some((owner(piece.1)?, *piece))).into_group_map()
}

/// Which of these senders' pieces to give up for a new one: the oldest of whoever has the most. A
/// busy sender then pushes out only its own.
pub(crate) fn expendable<'a>(mut senders: impl Iterator<Item = &'a Sender> + Clone) -> usize {
    let owner = |sender: &'a Sender| (sender.uid(), sender.service());
    let counts = senders.clone().map(owner).counts();
    let busiest = counts.into_iter().max_by_key(|(owner, count)| (*count, *owner));
    senders.position(|sender| busiest.is_some_and(|it| it.0 == owner(sender))).unwrap_or(0)
}
