//! The guest's usual destinations, as they are stored.

use xfilter_detectors::{Acquaintance, USUAL_FOR};

use crate::{Engine, Now};

fn shifted(it: Acquaintance, secs: i64) -> Acquaintance {
    let (first_secs, last_secs) =
        (it.first_secs.saturating_add(secs), it.last_secs.saturating_add(secs));
    Acquaintance { first_secs, last_secs, ..it }
}

impl Engine {
    /// In seconds since 1970, if they have changed since the last call.
    pub fn take_usual(&mut self, now: Now) -> Option<Vec<Acquaintance>> {
        let all = self.detectors.usual().take_news()?.into_iter();
        let all = all.map(|it| shifted(it, now.wall_secs_at_zero()));
        Some(
            all.filter(|it| now.wall.as_second().abs_diff(it.last_secs) <= USUAL_FOR.as_secs())
                .collect(),
        )
    }

    pub fn restore_usual(&mut self, stored: &[Acquaintance], now: Now) {
        self.detectors
            .usual()
            .restore(stored.iter().map(|it| shifted(*it, -now.wall_secs_at_zero())));
    }

    pub fn forget_usual(&mut self) {
        *self.detectors.usual() = Default::default();
    }
}
