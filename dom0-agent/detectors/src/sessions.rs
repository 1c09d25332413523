//! Pairs the beginning of each connection with its end.

use std::time::Duration;

use lru::LruCache;
use xfilter_rules::Flow;

use crate::{Happening, Observation};

const MAX_OPEN: usize = 1024;
/// A key exchange and a few passwords take under half of this, and so does most spam.
pub(crate) const SMALL_BYTES: u32 = 16 << 10;

pub(crate) struct Session {
    pub began: Duration,
    /// In both directions.
    pub bytes: u32,
}

/// When each was established, and at which position.
pub(crate) struct Sessions(LruCache<Flow, (Duration, u32)>);

impl Sessions {
    pub fn new() -> Self {
        Self(LruCache::unbounded())
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// With when each began.
    pub fn open(&self) -> impl Iterator<Item = (&Flow, Duration)> {
        self.0.iter().map(|(flow, (began, _))| (flow, *began))
    }

    /// Returns the one that has just ended.
    pub fn observe(
        &mut self,
        &Observation { time, flow, happening }: &Observation,
    ) -> Option<Session> {
        match happening {
            Happening::Established { position } => {
                self.0.put(flow, (time, position));
                if self.0.len() > MAX_OPEN {
                    self.0.pop_lru();
                }
                None
            }
            Happening::Closed { position } => {
                let (began, start) = self.0.pop(&flow)?;
                // A bare reset does not tell the bytes. It also ends a half-open probe, which
                // carries nothing.
                Some(Session { began, bytes: position?.wrapping_sub(start) })
            }
            _ => None,
        }
    }
}
