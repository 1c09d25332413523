//! The source addresses that a VM has been seen to use. A guest may forge them, so they only say
//! where to look, and an answer is what shows that one is its own.

use std::net::IpAddr;

use lru::LruCache;
use parking_lot::Mutex;

const MAX_ADDRESSES: usize = 256;

/// Forged ones are kept apart, so that they push out none that was answered.
pub struct Addresses(Mutex<[LruCache<IpAddr, ()>; 2]>);

impl Default for Addresses {
    fn default() -> Self {
        Self(Mutex::new([LruCache::unbounded(), LruCache::unbounded()]))
    }
}

impl Addresses {
    pub fn note(&self, address: IpAddr, is_answered: bool) {
        let known = &mut self.0.lock()[usize::from(is_answered)];
        known.put(address, ());
        if known.len() > MAX_ADDRESSES {
            known.pop_lru();
        }
    }

    pub fn clear(&self) {
        self.0.lock().iter_mut().for_each(LruCache::clear);
    }

    pub(super) fn used(&self) -> Vec<IpAddr> {
        self.0.lock().iter().flatten().map(|(address, ())| *address).collect()
    }

    pub(super) fn answered(&self) -> Vec<IpAddr> {
        self.0.lock()[1].iter().map(|(address, ())| *address).collect()
    }
}
