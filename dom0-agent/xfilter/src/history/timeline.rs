//! Running totals, with few enough points to keep.

use jiff::Timestamp;

use crate::api::model::{Point, Timeline};

const MAX_ATTEMPT_POINTS: usize = 64;
/// Points are at least this fraction of the rule's age apart, so their number grows with its logarithm.
const SPACING: i32 = 16;

pub fn attempts(mut times: Vec<Timestamp>) -> Timeline {
    times.sort();
    let (count, step) = (times.len(), times.len().div_ceil(MAX_ATTEMPT_POINTS));
    let kept = times.into_iter().enumerate().filter(|(at, _)| at % step == 0 || at + 1 == count);
    let attempts = kept.map(|(at, time)| Point { time, total: at as u64 + 1 }).collect();
    Timeline { attempts, hits: Vec::new() }
}

impl Timeline {
    pub(super) fn note_hits(&mut self, since: Timestamp, time: Timestamp, total: u64) {
        if let [.., before, last] = self.hits[..]
            && last.time.duration_since(before.time) * SPACING
                < last.time.duration_since(since).abs()
        {
            self.hits.pop();
        }
        self.hits.push(Point { time, total });
    }
}

#[test]
fn a_day_of_hits_takes_few_points_and_keeps_the_total() {
    let at = |secs| Timestamp::from_second(secs).unwrap();
    let mut timeline = attempts((0..1000).map(|_| at(0)).collect());
    (1..=86_400).for_each(|secs| timeline.note_hits(at(0), at(secs), secs.unsigned_abs()));
    assert!(timeline.attempts.len() <= 65 && (50..200).contains(&timeline.hits.len()));
    let totals = [&timeline.attempts, &timeline.hits].map(|points| points.last().unwrap().total);
    assert_eq!(totals, [1000, 86_400]);
}
