//! The agent: the threads that protect VMs, and what connects the other crates.
//!
//! [`Agent`] holds the owners, and only the API is given all of it. A VM's own thread is in `worker`.

mod agent;
mod audit;
mod configuration;
mod explain;
mod flags;
mod forget;
mod guests;
mod housekeeping;
mod last_profiles;
mod open_vswitch;
mod overridden;
mod process;
mod recorder;
pub mod recovery;
mod roster;
mod unfit_rules;
mod vm;
mod vm_metrics;
mod vms;
mod worker;

pub use self::agent::Agent;
pub use self::audit::{Audited, act, identify};
pub use self::configuration::Configuration;
pub use self::flags::Flags;
pub use self::forget::Forgotten;
pub use self::process::{run, spawn_async};
pub use self::vm::Vm;
pub use self::vms::{BRIEFLY, Vms};
pub use self::worker::{Counters, Inspector, KernelStatus, Phase, PortStatus, Status};
