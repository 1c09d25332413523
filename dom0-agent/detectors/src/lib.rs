//! Attack detectors: pure state machines over observations and time.
//!
//! Detection sees headers only. When it finds a [`Symptom`] it opens an inquiry, and from then on the
//! caller supplies the sender of each attempt that fits, until the inquiry ends in a [`Finding`].

mod inquiry;
mod portscan;
mod symptom;
mod tally;

use std::time::Duration;

pub use portscan::{Finding, MAX_INQUIRIES, Outcome, PortScan, Threshold, Thresholds};
pub use symptom::{Aim, Symptom};
use xfilter_rules::Flow;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Happening {
    /// The first packet of a flow left the guest.
    Attempt,
    Answered,
    /// The peer answered with a reset.
    Refused,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Observation {
    /// On any monotonic clock.
    pub time: Duration,
    pub flow: Flow,
    pub happening: Happening,
}
