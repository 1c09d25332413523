//! How far a guest has got on its way to this host, or from it.

use std::time::Duration;

use xfilter_engine::Blindness;
use xfilter_guest::Error;

/// How long after its first packet a guest's new flows may be kept back, while its memory arrives.
const ARRIVAL_PATIENCE: Duration = Duration::from_secs(30);
/// And how long after a search has failed all the same. The next may succeed, unless it is no Linux.
const SETTLING_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Migration {
    None,
    /// With the time of its first packet here, once it has sent one.
    Arriving(Option<Duration>),
    Settling {
        until: Duration,
    },
    Departed,
}

impl Migration {
    pub fn is_elsewhere(self) -> bool {
        matches!(self, Self::Arriving(None) | Self::Departed)
    }

    /// Takes the outcome of a search that got through. Returns whether the next should follow soon.
    pub fn learn(&mut self, failure: Option<&anyhow::Error>, now: Duration) -> bool {
        *self = match (failure.map(anyhow::Error::downcast_ref), *self) {
            (Some(Some(Error::Arriving)), Self::Arriving(first)) => Self::Arriving(first),
            (Some(Some(Error::Arriving)), _) => Self::Arriving(None),
            (Some(Some(Error::Departed)), _) => Self::Departed,
            (Some(_), Self::Arriving(_)) => Self::Settling { until: now + SETTLING_PATIENCE },
            (Some(_), Self::Settling { until }) if now < until => *self,
            _ => Self::None,
        };
        matches!(self, Self::Arriving(Some(_)) | Self::Settling { .. })
    }

    /// For a packet whose sender cannot be looked up, if the migration is why.
    pub fn blindness(&mut self, now: Duration) -> Option<Blindness> {
        match self {
            Self::Arriving(first) => {
                Some(match now < *first.get_or_insert(now) + ARRIVAL_PATIENCE {
                    true => Blindness::Arriving,
                    false => Blindness::Awaited,
                })
            }
            Self::Settling { until } => (now < *until).then_some(Blindness::Arriving),
            Self::None | Self::Departed => None,
        }
    }
}

#[test]
fn an_arrival_keeps_flows_back_only_for_a_bounded_time() {
    let (at, mut migration) = (Duration::from_secs, Migration::None);
    let (arriving, other) = (Error::Arriving.into(), Error::NotRunning.into());
    migration.learn(Some(&arriving), at(0));
    assert_eq!(migration.blindness(at(1000)), Some(Blindness::Arriving), "the first packet");
    migration.learn(Some(&arriving), at(1020));
    assert_eq!(migration.blindness(at(1030)), Some(Blindness::Awaited));

    let mut migration = Migration::Arriving(None);
    assert!(migration.learn(Some(&other), at(10)) && migration.learn(Some(&other), at(11)));
    assert_eq!(
        [11, 12].map(|secs| migration.blindness(at(secs))),
        [Some(Blindness::Arriving), None]
    );
    assert!(!migration.learn(Some(&other), at(12)) && migration == Migration::None);
}
