//! The source addresses that a VM has been seen to use. A guest may forge them, so they only say
//! where to look, and an answer is what shows that one is its own.

use std::net::IpAddr;
use std::sync::Mutex;

use lru::LruCache;

use crate::agent::lock;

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
        let known = &mut lock(&self.0)[usize::from(is_answered)];
        known.put(address, ());
        if known.len() > MAX_ADDRESSES {
            known.pop_lru();
        }
    }

    pub fn clear(&self) {
        lock(&self.0).iter_mut().for_each(LruCache::clear);
    }

    pub(super) fn used(&self) -> Vec<IpAddr> {
        lock(&self.0).iter().flatten().map(|(address, ())| *address).collect()
    }

    pub(super) fn answered(&self) -> Vec<IpAddr> {
        lock(&self.0)[1].iter().map(|(address, ())| *address).collect()
    }
}
