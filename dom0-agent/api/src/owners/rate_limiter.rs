//! How often one VM's owner may do a thing, with all its tokens together.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use uuid::Uuid;

pub struct RateLimiter {
    most: usize,
    within: Duration,
    used: Mutex<HashMap<Uuid, Vec<Instant>>>,
}

impl RateLimiter {
    pub fn new(most: usize, within: Duration) -> Self {
        Self { most, within, used: Mutex::default() }
    }

    /// Or how long it is until the next.
    pub fn take(&self, vm: Uuid, now: Instant) -> Result<(), Duration> {
        let mut used = self.used.lock();
        used.retain(|_, times| {
            times.retain(|time| *time + self.within > now);
            !times.is_empty()
        });
        let times = used.entry(vm).or_default();
        if times.len() >= self.most {
            return Err(times[0] + self.within - now);
        }
        times.push(now);
        Ok(())
    }
}

#[test]
fn a_limit_is_each_vms_own_and_comes_back() {
    let (limiter, start) = (RateLimiter::new(2, Duration::from_secs(60)), Instant::now());
    let take = |vm, secs| limiter.take(Uuid::from_u128(vm), start + Duration::from_secs(secs));
    assert_eq!([take(1, 0), take(1, 10), take(2, 20)], [Ok(()); 3]);
    assert_eq!(take(1, 20), Err(Duration::from_secs(40)));
    assert_eq!([take(1, 60), take(1, 61)], [Ok(()), Err(Duration::from_secs(9))]);
}
