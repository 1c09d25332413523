//! What the datapath tells the detectors.

use std::time::Duration;

use xfilter_model::Field;
use xfilter_packets::Packet;
use xfilter_rules::Flow;

/// The kinds of packet whose volumes are counted apart, in the order of the datapath's `xf_traffic`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Traffic {
    /// SYNs, pings, DNS queries, and datagrams of flows that have had no answer.
    Unasked,
    /// The packets of flows that are under way, and of protocols that are not followed, such as GRE.
    Running,
    /// TCP packets of no connection that was seen to open.
    Stray,
    /// Answers to datagrams whose source may have been forged.
    Replies,
}

impl Traffic {
    pub const ALL: [Self; 4] = [Self::Unasked, Self::Running, Self::Stray, Self::Replies];
}

/// What has gone to one [network](crate::network_of) in one protocol since its last volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Volume {
    pub traffic: Traffic,
    pub packets: u32,
    pub bytes: u32,
    /// Signs that the network takes part, and for replies the bytes of the requests.
    pub heard: u32,
    pub heard_bytes: u32,
    /// How many new flows and DNS queries it has answered.
    pub answered: u32,
}

impl Volume {
    pub fn empty(traffic: Traffic) -> Self {
        Self { traffic, packets: 0, bytes: 0, heard: 0, heard_bytes: 0, answered: 0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Happening {
    /// The first packet of a flow left the guest. Of many to one destination, only some are told.
    Attempt,
    Answered,
    /// The peer answered with a reset.
    Refused,
    /// These two are told of the connections whose attempts were. A position is the sum of both
    /// sides' sequence numbers, so two of them differ by the bytes that have passed.
    Established {
        position: u32,
    },
    Closed {
        position: Option<u32>,
    },
    /// The flow is that of its last packet, with no source.
    Volume(Volume),
    /// One of those packets, picked at random as [`crate::Watch::floods`] asks.
    Sample {
        one_in: u32,
        traffic: Traffic,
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
