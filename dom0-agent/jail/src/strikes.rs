//! Counts each address's failures within `findtime`.

use std::net::IpAddr;
use std::time::Duration;

use foldhash::HashMap;
use smallvec::SmallVec;

/// Past either, those that have been quiet since the last time are forgotten.
const MAX_ADDRESSES: usize = 1 << 18;
const MAX_STRIKES: usize = 1 << 21;

type Times = HashMap<IpAddr, SmallVec<[u64; 2]>>;

/// It forgets a generation at a time, which costs a failure fewer cache misses than a list in order
/// of use does.
pub struct Strikes {
    maxretry: usize,
    findtime_ms: u64,
    /// Those that have failed since `turned_ms`, and how often.
    recent: Times,
    count: usize,
    earlier: Times,
    turned_ms: u64,
}

fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

impl Strikes {
    pub fn new(maxretry: usize, findtime: Duration) -> Self {
        let (recent, count, earlier, turned_ms) = Default::default();
        Self { maxretry, findtime_ms: millis(findtime), recent, count, earlier, turned_ms }
    }

    /// Returns whether this one makes `maxretry`. The count then starts over.
    pub fn add(&mut self, address: IpAddr, time: Duration) -> bool {
        let (time_ms, findtime_ms) = (millis(time), self.findtime_ms);
        let times = self.recent.entry(address).or_insert_with(|| {
            let times = self.earlier.remove(&address).unwrap_or_default();
            self.count += times.len();
            times
        });
        self.count -= times.len();
        times.drain(..times.partition_point(|then| then.saturating_add(findtime_ms) < time_ms));
        if times.len() + 1 >= self.maxretry {
            self.recent.remove(&address);
            return true;
        }
        times.insert(times.partition_point(|then| *then <= time_ms), time_ms);
        self.count += times.len();
        if self.recent.len() >= MAX_ADDRESSES || self.count >= MAX_STRIKES {
            self.turn(time_ms);
        }
        false
    }

    pub fn expire(&mut self, now: Duration) {
        if millis(now) > self.turned_ms.saturating_add(self.findtime_ms) {
            self.turn(millis(now));
        }
    }

    fn turn(&mut self, now_ms: u64) {
        (self.earlier, self.count, self.turned_ms) = (std::mem::take(&mut self.recent), 0, now_ms);
    }
}
