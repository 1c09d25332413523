//! What a log says of a guest, and what the detector may ask about it.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use xfilter_rules::{Flow, Sender, Target};

/// One line, as a jail has read it.
#[derive(Clone, Debug)]
pub struct LogLine {
    pub jail: Arc<str>,
    pub maxretry: usize,
    pub findtime: Duration,
    /// The guest's side of the flow, and the other, as far as they are told.
    pub address: Option<IpAddr>,
    pub port: Option<u16>,
    pub target: Target,
    /// Another guest has used that address too.
    pub is_address_shared: bool,
}

impl LogLine {
    pub(crate) fn fits(&self, flow: &Flow) -> bool {
        self.target.matches(flow)
            && self.address.is_none_or(|address| address == flow.src)
            && self.port.is_none_or(|port| port == flow.src_port)
    }
}

/// The guest as it is now.
pub trait GuestView {
    /// Those that the guest has opened, as far as the datapath remembers.
    fn flows(&mut self, target: &Target) -> Vec<Flow>;

    /// Who has held the flow's socket for at least `held_for`, or `None` if nobody holds it. The
    /// kernel stands for a sender that a rule allows or already denies.
    fn sender(&mut self, flow: &Flow, held_for: Duration) -> Option<Sender>;

    /// Whether a rule or the policy keeps some attempts on it from the detectors.
    fn is_partly_exempt(&self, target: &Target) -> bool;
}
