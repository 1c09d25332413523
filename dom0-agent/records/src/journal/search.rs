//! Finds flows, and says for which times their absence proves nothing.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;

use xfilter_rules::{VmId, VmRef};

use super::query::Matcher;
use super::record::{self, Record};
use super::segment::Segment;
use super::{Entry, Loss, Micros, Query, Sender, Verdict};

/// Further senders are counted with their VM's unknown ones.
const MAX_GROUPS: usize = 10_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hit {
    pub vm: VmId,
    pub entry: Entry<String>,
}

/// All the matching flows of one sender.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub vm: VmId,
    pub sender: Sender<String>,
    pub passed: u64,
    pub dropped: u64,
    pub span: (Micros, Micros),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    NotRecording,
    /// To stay within the limits.
    Erased,
    TooFast,
    Unfiltered,
    Damaged,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gap {
    pub cause: Cause,
    pub vm: Option<String>,
    pub span: (Micros, Micros),
}

#[derive(Debug, Default)]
pub struct Findings {
    pub matches: u64,
    /// Oldest first.
    pub hits: Vec<Hit>,
    /// The busiest first.
    pub groups: Vec<Group>,
    /// Oldest first.
    pub gaps: Vec<Gap>,
    /// The VMs that were recorded for any of the time.
    pub vms: BTreeSet<String>,
}

pub struct View {
    pub(crate) folder: PathBuf,
    pub(crate) segments: Vec<Segment>,
}

impl View {
    /// Since when it has anything to say, about one VM or about all.
    pub fn start(&self, vm: Option<&VmRef>) -> Option<Micros> {
        let own = self.segments.iter().filter(|segment| is_wanted(segment, vm));
        own.flat_map(|segment| [Some(segment.covers), segment.holds]).flatten().map(|s| s.0).min()
    }

    pub fn search(&self, query: &Query) -> Findings {
        let wanted =
            || self.segments.iter().filter(|segment| is_wanted(segment, query.vm.as_ref()));
        let mut search = Search {
            query,
            findings: Findings::default(),
            nearest: BTreeMap::new(),
            groups: HashMap::new(),
        };
        let mut relevant: Vec<_> = wanted()
            .filter_map(|segment| {
                Some((query.clip(segment.holds?)?, segment.vm.as_ref()?, segment))
            })
            .collect();
        // Then few of the later segments' flows are nearer than those already kept.
        relevant.sort_by_key(|(span, ..)| query.distance(*span));
        let mut records = Vec::new();
        for (span, vm, segment) in relevant {
            if segment.is_erased {
                search.note_gap(Cause::Erased, vm, span);
                continue;
            }
            let is_read = segment.read(&self.folder, &mut records).is_ok();
            let is_whole =
                search.scan(vm, &records) && records.len() as u64 == segment.record_bytes;
            if !(is_read && is_whole) {
                search.note_gap(Cause::Damaged, vm, span);
            }
        }

        let Search { mut findings, nearest, groups, .. } = search;
        findings.hits = nearest.into_values().collect();
        findings.hits.sort_by_key(|hit| hit.entry.time);
        findings.groups = groups.into_values().collect();
        findings.groups.sort_by_key(|group| (!(group.passed + group.dropped), group.span));
        let mut covered = Vec::new();
        for segment in wanted() {
            // An erased segment's stand-in covers all that it replaced, and has its own gap.
            let span = segment.holds.filter(|_| segment.is_erased);
            for span in span.into_iter().chain([segment.covers]).filter_map(|s| query.clip(s)) {
                findings.vms.extend(segment.vm.as_ref().map(|vm| vm.name.clone()));
                covered.extend((segment.vm.is_some() == query.vm.is_some()).then_some(span));
            }
        }
        let holes = holes(covered, query.span);
        findings.gaps.extend(holes.map(|span| Gap { cause: Cause::NotRecording, vm: None, span }));
        merge(&mut findings.gaps);
        findings
    }
}

fn is_wanted(segment: &Segment, wanted: Option<&VmRef>) -> bool {
    wanted.is_none_or(|wanted| segment.vm.as_ref().is_some_and(|vm| vm.is(wanted)))
}

fn holes(
    mut covered: Vec<(Micros, Micros)>,
    (start, end): (Micros, Micros),
) -> impl Iterator<Item = (Micros, Micros)> {
    covered.sort_unstable();
    let (is_empty, mut reached) = (covered.is_empty(), start);
    covered.into_iter().chain([(end, end)]).filter_map(move |(from, until)| {
        let hole = (from > reached || is_empty).then_some((reached, from));
        reached = reached.max(until);
        hole
    })
}

fn merge(gaps: &mut Vec<Gap>) {
    gaps.sort();
    gaps.dedup_by(|next, gap| {
        let joins = (next.cause, &next.vm) == (gap.cause, &gap.vm) && next.span.0 <= gap.span.1;
        if joins {
            gap.span.1 = gap.span.1.max(next.span.1);
        }
        joins
    });
    gaps.sort_by_key(|gap| gap.span);
}

struct Search<'a> {
    query: &'a Query,
    findings: Findings,
    /// By distance from the time that was asked about, and then as they were found.
    nearest: BTreeMap<(u64, u64), Hit>,
    groups: HashMap<(VmRef, Sender<String>), Group>,
}

/// Flows that passed and were dropped, and when.
type Tally = (u64, u64, (Micros, Micros));

impl Search<'_> {
    fn note_gap(&mut self, cause: Cause, vm: &VmId, span: (Micros, Micros)) {
        match self.findings.gaps.last_mut() {
            Some(last)
                if (last.cause, last.vm.as_ref(), last.span.1)
                    == (cause, Some(&vm.name), span.0) =>
            {
                last.span.1 = span.1;
            }
            _ => self.findings.gaps.push(Gap { cause, vm: Some(vm.name.clone()), span }),
        }
    }

    /// Returns whether all the records could be read.
    fn scan(&mut self, vm: &VmId, mut records: &[u8]) -> bool {
        const NONE: Tally = (0, 0, (Micros::MAX, Micros::MIN));
        let (query, matcher) = (self.query, Matcher::new(self.query));
        let (mut unknown, mut known) = (NONE, BTreeMap::new());
        let (mut near, mut worst) = (Vec::new(), self.worst());
        while let Some(record) = record::next(&mut records) {
            let entry = match record {
                Record::Entry(entry) => entry,
                Record::Loss { from, until, loss } => {
                    let cause =
                        if loss == Loss::Unfiltered { Cause::Unfiltered } else { Cause::TooFast };
                    query.clip((from, until)).into_iter().for_each(|s| self.note_gap(cause, vm, s));
                    continue;
                }
            };
            if !(query.span.0..=query.span.1).contains(&entry.time)
                || !matcher.matches(&entry.tuple)
            {
                continue;
            }
            let (passed, dropped, span) = match entry.has_sender() {
                false => &mut unknown,
                true => known.entry(entry.sender()).or_insert(NONE),
            };
            *if entry.verdict() == Verdict::Dropped { dropped } else { passed } += 1;
            *span = (span.0.min(entry.time), span.1.max(entry.time));
            self.findings.matches += 1;
            let rank = (query.around.abs_diff(entry.time), self.findings.matches);
            if rank.0 < worst {
                near.push((rank, entry));
            }
            if near.len() > 2 * query.limit + 64 {
                near.select_nth_unstable_by_key(query.limit, |(rank, _)| *rank);
                worst = near[query.limit].0.0;
                near.truncate(query.limit);
            }
        }
        for (rank, entry) in near {
            self.nearest.insert(rank, Hit { vm: vm.clone(), entry: entry.entry() });
            if self.nearest.len() > query.limit {
                self.nearest.pop_last();
            }
        }
        let unknown = (unknown != NONE).then_some((Sender::Unknown, unknown));
        for (sender, tally) in known.into_iter().chain(unknown) {
            self.count(vm, sender.to_owned(), tally);
        }
        records.is_empty()
    }

    /// A flow this far away is not worth keeping.
    fn worst(&self) -> u64 {
        let is_full = self.nearest.len() >= self.query.limit;
        if is_full { self.nearest.last_key_value().map_or(0, |(rank, _)| rank.0) } else { u64::MAX }
    }

    fn count(&mut self, vm: &VmId, sender: Sender<String>, (passed, dropped, span): Tally) {
        let mut key = (vm.reference(), sender);
        if self.groups.len() >= MAX_GROUPS && !self.groups.contains_key(&key) {
            key.1 = Sender::Unknown;
        }
        let group = self.groups.entry(key).or_insert_with_key(|(_, sender)| Group {
            vm: vm.clone(),
            sender: sender.clone(),
            passed: 0,
            dropped: 0,
            span,
        });
        group.passed += passed;
        group.dropped += dropped;
        group.span = (group.span.0.min(span.0), group.span.1.max(span.1));
    }
}
