//! Whom a guest has been reaching, which tells an outage from a scan, and polling too.
//!
//! An outage silences what used to answer, and nothing else gets through either. Only the guest's own
//! traffic counts, so no tenant can make another's attack look like one.

use std::time::Duration;

use lru::LruCache;
use xfilter_rules::{Flow, Target};

use crate::failures::PATIENCE;
use crate::private::is_private;
use crate::usual::{Service, is_within, service};
use crate::{Happening, Observation, Usual, network_of};

const MAX_FAILING: usize = 2048;
/// A public destination that is still tried after this long is polled. Until then it may be a
/// scanner's retry.
const POLLED_AFTER: Duration = Duration::from_secs(60);
const FAILING_FOR: Duration = Duration::from_secs(3600);

/// Neighbours go on answering when the uplink fails, so they are judged apart from the rest.
#[derive(Clone, Copy, Default)]
struct Zone {
    last_heard: Duration,
    /// When a familiar destination was first tried, of those tried since.
    waiting_since: Option<Duration>,
}

pub(crate) struct Contacts {
    pub usual: Usual,
    /// Those that have never answered, with their first attempt and their last.
    failing: LruCache<Service, (Duration, Duration)>,
    /// Far, then near.
    zones: [Zone; 2],
}

/// Whether the destination is private, or probably on the guest's own link.
fn is_near(flow: &Flow) -> bool {
    is_private(flow.dst) || network_of(flow.src).contains(&flow.dst)
}

impl Contacts {
    pub fn new() -> Self {
        Self { usual: Usual::default(), failing: LruCache::unbounded(), zones: Default::default() }
    }

    pub fn remembered(&self) -> usize {
        self.usual.len() + self.failing.len()
    }

    pub fn observe(&mut self, &Observation { time, ref flow, happening }: &Observation) {
        let zone = usize::from(is_near(flow));
        match happening {
            Happening::Attempt if self.is_familiar(flow) => {
                self.zones[zone].waiting_since.get_or_insert(time);
            }
            Happening::Attempt => {
                let first = self.first_tried(flow, time).unwrap_or(time);
                self.failing.put(service(flow), (first, time));
                if self.failing.len() > MAX_FAILING {
                    self.failing.pop_lru();
                }
            }
            Happening::Answered | Happening::Refused => {
                self.zones[zone] = Zone { last_heard: time, waiting_since: None };
            }
            _ => {}
        }
        if happening == Happening::Answered {
            self.failing.pop(&service(flow));
            self.usual.note_answer(flow, time);
        }
    }

    pub fn is_familiar(&self, flow: &Flow) -> bool {
        self.usual.has_answered(flow)
    }

    fn first_tried(&self, flow: &Flow, now: Duration) -> Option<Duration> {
        let (first, last) = self.failing.peek(&service(flow))?;
        (now < *last + FAILING_FOR).then_some(*first)
    }

    /// Whether the guest only tries again what it knows to fail, as a monitor does.
    pub fn is_polled(&self, flow: &Flow, now: Duration) -> bool {
        let first = self.first_tried(flow, now);
        first.is_some_and(|first| is_private(flow.dst) || now >= first + POLLED_AFTER)
    }

    /// An attack must leave no habits behind.
    pub fn disown(&mut self, target: &Target, began: Duration) {
        self.usual.disown(target, began);
        let tried = self
            .failing
            .iter()
            .filter(|(it, (first, _))| *first + POLLED_AFTER >= began && is_within(target, **it));
        for service in tried.map(|(service, _)| *service).collect::<Vec<_>>() {
            self.failing.pop(&service);
        }
    }

    /// Whether anything as near or as far as the flow's destination has answered or refused.
    pub fn has_heard_since(&self, flow: &Flow, since: Duration) -> bool {
        self.zones[usize::from(is_near(flow))].last_heard > since
    }

    /// Whether a familiar destination there has not answered, and nor has anything else since.
    pub fn has_gone_silent(&self, flow: &Flow, now: Duration) -> bool {
        let Zone { waiting_since, .. } = self.zones[usize::from(is_near(flow))];
        waiting_since.is_some_and(|since| now >= since + PATIENCE)
    }
}
