//! What the datapath tells the detectors.

use std::time::Duration;

use xfilter_model::Field;
use xfilter_packets::Packet;
use xfilter_rules::Flow;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Happening {
    /// The first packet of a flow left the guest. Of many to one destination, only some are told.
    Attempt,
    Answered,
    /// The peer answered with a reset.
    Refused,
    /// These two are told of connections to [`crate::Needs::ports`]. A position is the sum of both
    /// sides' sequence numbers, so two of them differ by the bytes that have passed.
    Established {
        position: u32,
    },
    Closed {
        position: Option<u32>,
    },
    /// Since the last of these for the flow's address and protocol, so many packets went there that
    /// the peer had not asked for, and so many signs came that it takes part all the same.
    Volume {
        sent: u32,
        heard: u32,
    },
    /// One of those packets, picked at random as [`crate::Watch::floods`] asks.
    Sample {
        one_in: u32,
    },
    /// A packet in which a field differs from the one before, picked as [`crate::Watch::marks`] asks.
    /// They are compared within their flow if `in_flow`, and otherwise by destination.
    Change {
        field: Field,
        value: u32,
        in_flow: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Observation {
    /// On any monotonic clock.
    pub time: Duration,
    pub flow: Flow,
    pub happening: Happening,
}

impl Happening {
    /// Whether it settles an attempt.
    pub fn is_outcome(self) -> bool {
        matches!(self, Self::Answered | Self::Refused)
    }
}

/// A packet that has passed, and that an inquiry wants the sender of.
pub struct Sample {
    pub observation: Observation,
    pub packet: Packet,
    pub headers: Vec<u8>,
    pub frame_bytes: usize,
}
