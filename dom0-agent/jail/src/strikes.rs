//! Counts each address's failures within `findtime`.

use std::net::IpAddr;
use std::time::Duration;

use lru::LruCache;
use smallvec::SmallVec;

/// Past either, the address that has been quiet for longest is forgotten.
const MAX_ADDRESSES: usize = 1 << 19;
const MAX_STRIKES: usize = 1 << 22;

pub struct Strikes {
    maxretry: usize,
    findtime_ms: u64,
    times_ms: LruCache<IpAddr, SmallVec<[u64; 2]>>,
    total: usize,
}

fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

impl Strikes {
    pub fn new(maxretry: usize, findtime: Duration) -> Self {
        Self { maxretry, findtime_ms: millis(findtime), times_ms: LruCache::unbounded(), total: 0 }
    }

    /// Returns whether this one makes `maxretry`. The count then starts over.
    pub fn add(&mut self, address: IpAddr, time: Duration) -> bool {
        let (time_ms, findtime_ms) = (millis(time), self.findtime_ms);
        let times = self.times_ms.get_or_insert_mut(address, SmallVec::new);
        self.total -= times.len();
        let stale = times.partition_point(|then| then.saturating_add(findtime_ms) < time_ms);
        times.drain(..stale);
        if times.len() + 1 >= self.maxretry {
            self.times_ms.pop(&address);
            return true;
        }
        times.insert(times.partition_point(|then| *then <= time_ms), time_ms);
        self.total += times.len();
        while self.times_ms.len() > MAX_ADDRESSES || self.total > MAX_STRIKES {
            self.forget_oldest();
        }
        false
    }

    pub fn expire(&mut self, now: Duration) {
        let since_ms = millis(now).saturating_sub(self.findtime_ms);
        while self.times_ms.peek_lru().is_some_and(|(_, times)| times.last() < Some(&since_ms)) {
            self.forget_oldest();
        }
    }

    pub fn addresses(&self) -> usize {
        self.times_ms.len()
    }

    fn forget_oldest(&mut self) {
        self.total -= self.times_ms.pop_lru().map_or(0, |(_, times)| times.len());
    }
}
