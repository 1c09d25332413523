//! What has happened: events and alerts, incidents, the audit log and the journal of flows.
//!
//! A VM's thread never waits for any of it. It leaves things in bounded queues, which others empty.

mod alerts;
pub mod baselines;
mod events;
pub mod history;
pub mod journal;
mod log;
pub mod times;

pub use self::alerts::{AlertJson, Alerts};
pub use self::events::{EventLog, Recorded};
pub use self::log::Log;
