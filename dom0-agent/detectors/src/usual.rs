//! The addresses and ports that have answered a guest, and since when.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use itertools::Itertools;
use lru::LruCache;
use xfilter_rules::{Flow, Proto, Target};

/// In each of the two tiers.
const MAX_KNOWN: usize = 1024;
/// A destination is usual if it first answered so long before the symptom began...
const EARNED_AFTER_SECS: i64 = 60;
/// ...and has answered within this long.
pub const USUAL_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

const DNS_PORT: u16 = 53;
/// A guest that began with more name servers than this resolves names by itself.
const MAX_FORWARDERS: usize = 4;

/// One as it is stored. The times are seconds on the caller's clock, and may lie before its start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Acquaintance {
    pub proto: Proto,
    pub address: SocketAddr,
    pub first_secs: i64,
    pub last_secs: i64,
}

pub(crate) type Service = (Proto, IpAddr, u16);

pub(crate) fn service(flow: &Flow) -> Service {
    (flow.proto, flow.dst, flow.dst_port)
}

pub(crate) fn is_within(target: &Target, (proto, dst, dst_port): Service) -> bool {
    target.matches(&Flow { proto, src: dst, dst, src_port: 0, dst_port })
}

fn secs(time: Duration) -> i64 {
    time.as_secs().try_into().unwrap_or(i64::MAX)
}

#[derive(Clone, Copy)]
struct Times {
    first: i64,
    last: i64,
}

pub struct Usual {
    /// Those that the guest has come back to, which no sweep or crawl can push out; then the others.
    tiers: [LruCache<Service, Times>; 2],
    /// When the first answered.
    since: Option<i64>,
    has_news: bool,
}

impl Default for Usual {
    fn default() -> Self {
        Self { tiers: [LruCache::unbounded(), LruCache::unbounded()], since: None, has_news: false }
    }
}

impl Usual {
    pub(crate) fn len(&self) -> usize {
        self.tiers.iter().map(LruCache::len).sum()
    }

    /// All of them, if any has changed since the last call. The least valued comes first.
    pub fn take_news(&mut self) -> Option<Vec<Acquaintance>> {
        let stored = |(&(proto, ip, port), times): (&Service, &Times)| Acquaintance {
            proto,
            address: SocketAddr::new(ip, port),
            first_secs: times.first,
            last_secs: times.last,
        };
        std::mem::take(&mut self.has_news).then(|| self.all().rev().map(stored).collect())
    }

    pub fn restore(&mut self, stored: impl IntoIterator<Item = Acquaintance>) {
        for Acquaintance { proto, address, first_secs: first, last_secs: last } in stored {
            self.add((proto, address.ip(), address.port()), Times { first, last });
        }
    }

    pub(crate) fn note_answer(&mut self, flow: &Flow, now: Duration) {
        self.add(service(flow), Times { first: secs(now), last: secs(now) });
        self.has_news = true;
    }

    fn add(&mut self, service: Service, new: Times) {
        let old = self.tiers.iter_mut().find_map(|tier| tier.pop(&service));
        let old = old.filter(|old| new.last - old.last <= secs(USUAL_FOR)).unwrap_or(new);
        let times = Times { first: old.first.min(new.first), last: old.last.max(new.last) };
        let tier = &mut self.tiers[usize::from(times.last - times.first < EARNED_AFTER_SECS)];
        tier.put(service, times);
        if tier.len() > MAX_KNOWN {
            tier.pop_lru();
        }
        self.since = Some(self.since.map_or(times.first, |since| since.min(times.first)));
    }

    fn all(&self) -> impl DoubleEndedIterator<Item = (&Service, &Times)> {
        self.tiers.iter().flatten()
    }

    fn times(&self, flow: &Flow) -> Option<Times> {
        self.tiers.iter().find_map(|tier| tier.peek(&service(flow)).copied())
    }

    pub(crate) fn has_answered(&self, flow: &Flow) -> bool {
        self.times(flow).is_some()
    }

    /// Give or take a second or two.
    pub(crate) fn has_answered_before(&self, flow: &Flow, time: Duration) -> bool {
        self.times(flow).is_some_and(|times| times.first < secs(time) - 1)
    }

    /// Whether it first answered after `time`, when the guest's habits had long been known.
    pub(crate) fn is_new_since(&self, flow: &Flow, time: Duration) -> bool {
        let both = self.times(flow).zip(self.since);
        both.is_some_and(|(it, since)| it.first >= secs(time).max(since + EARNED_AFTER_SECS))
    }

    pub(crate) fn was_usual(&self, flow: &Flow, began: Duration) -> bool {
        self.times(flow).is_some_and(|times| times.were_usual(began))
    }

    /// For a symptom that began then. The most valued comes first.
    pub(crate) fn at(&self, began: Duration) -> impl Iterator<Item = Service> {
        self.all().filter(move |(_, times)| times.were_usual(began)).map(|(service, _)| *service)
    }

    /// Whether all of the guest's lookups depend on it: it is among the few name servers that the
    /// guest began with. An attack's victim comes later.
    pub(crate) fn is_forwarder(&self, target: &Target, began: Duration) -> bool {
        let servers =
            || self.all().filter(|(it, times)| it.2 == DNS_PORT && times.were_usual(began));
        let Some(start) = servers().map(|(_, times)| times.first).min() else { return false };
        let first = || servers().filter(|(_, times)| times.first < start + EARNED_AFTER_SECS);
        first().map(|((_, ip, _), _)| ip).unique().count() <= MAX_FORWARDERS
            && target.port == Some(DNS_PORT.into())
            && first().any(|(it, _)| is_within(target, *it))
    }

    /// What has answered an attack must not be spared from the next one.
    pub(crate) fn disown(&mut self, target: &Target, began: Duration) {
        let earned =
            self.all().filter(|(it, times)| !times.were_usual(began) && is_within(target, **it));
        for service in earned.map(|(service, _)| *service).collect::<Vec<_>>() {
            self.tiers.iter_mut().for_each(|tier| _ = tier.pop(&service));
            self.has_news = true;
        }
    }
}

impl Times {
    fn were_usual(self, began: Duration) -> bool {
        self.first <= secs(began) - EARNED_AFTER_SECS && self.last >= secs(began) - secs(USUAL_FOR)
    }
}
