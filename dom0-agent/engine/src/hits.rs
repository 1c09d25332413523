//! Counts what each rule decides, and tells which of that renews a generated rule.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use lru::LruCache;
use xfilter_model::HitCount;
use xfilter_rules::{Action, Flow, Hits, RuleId, Verdict};

use crate::Engine;
use crate::relays::MAIL_PORTS;

/// A scan goes on if it meets so many new destinations within so long. Honest retries go to the
/// same few.
const NOVEL_HITS: u64 = 10;
const WITHIN: Duration = Duration::from_secs(5 * 60);
const MAX_DENIED: usize = 1024;

pub(crate) struct HitCounter {
    counts: HashMap<RuleId, HitCount>,
    denied: LruCache<(IpAddr, u16), ()>,
    /// By rule: the novel hits that have not renewed it yet, and when the first came.
    novel: HashMap<RuleId, (u64, Duration)>,
}

impl HitCounter {
    pub fn new() -> Self {
        Self { counts: HashMap::new(), denied: LruCache::unbounded(), novel: HashMap::new() }
    }

    /// A limit is hit only by what exceeds it, which comes here as denied.
    pub fn count(&mut self, verdict: Verdict, flow: &Flow) {
        let (Verdict::Allow(id) | Verdict::Deny(id)) = verdict else { return };
        let is_novel = verdict.drops() && self.denied.put((flow.dst, flow.dst_port), ()).is_none();
        if self.denied.len() > MAX_DENIED {
            self.denied.pop_lru();
        }
        self.add(id, HitCount { all: 1, novel: is_novel.into() });
    }

    fn add(&mut self, id: RuleId, more: HitCount) {
        let count = self.counts.entry(id).or_default();
        (count.all, count.novel) = (count.all + more.all, count.novel + more.novel);
    }
}

impl Engine {
    /// Those since the last call, with the datapath's own.
    pub fn take_hits(
        &mut self,
        in_datapath: Vec<(RuleId, HitCount)>,
        now: Duration,
    ) -> Vec<(RuleId, Hits)> {
        let (hits, ruleset) = (&mut self.hits, &self.ruleset);
        in_datapath.into_iter().for_each(|(id, count)| hits.add(id, count));
        hits.novel.retain(|_, (_, since)| now < *since + WITHIN);
        let judge = |(id, HitCount { all, novel }): (RuleId, HitCount)| {
            let open_ended = ruleset.rule(id).filter(|rule| rule.is_open_ended());
            let renews = open_ended.is_none_or(|rule| match rule.action {
                // A busy resolver or proxy would stay over its limit by honest work alone. Mail
                // waits in a queue, and would all leave at once.
                Action::Limit(_) => {
                    rule.target.only_port().is_some_and(|it| MAIL_PORTS.contains(&it))
                }
                Action::Allow | Action::Deny => {
                    let (so_far, _) = hits.novel.entry(id).or_insert((0, now));
                    *so_far += novel;
                    *so_far >= NOVEL_HITS
                }
            });
            if renews {
                hits.novel.remove(&id);
            }
            (id, Hits { count: all, renews })
        };
        hits.counts.drain().map(judge).collect()
    }
}
