//! A shaped link. [`process`] has its sockets, threads and clock, and `settings` its table in the
//! configuration. The rest only decides, and its times are spans since the start.
//!
//! It follows the covert-channel-resilient IPsec that docs/link.md describes.

mod budget;
mod cell;
mod controller;
#[cfg(feature = "fuzz")]
mod fuzz;
mod inbound;
mod mode;
mod order;
mod outbound;
mod path;
pub mod process;
mod queue;
mod red;
mod schedule;
mod session;
mod settings;

pub use budget::{Budget, SLOT};
pub use cell::{HEADER_BYTES, MAX_PACKET_BYTES, MAX_WINDOW_CELLS};
pub use controller::{Controller, Demand};
pub use inbound::{Inbound, Received};
pub use mode::{LEAST_CELLS_PER_SEC, MAX_CELL_BYTES, MIN_CELL_BYTES, Mode, Modes};
pub use order::MAX_WAITING_CELLS;
pub use outbound::Outbound;
pub use path::{Framing, MTU_HOLD, Path, PathMtu};
pub use queue::{Inlet, Outlet, QueueSize, queue};
pub use schedule::{Burst, MAX_LAG, Schedule, Timing};
pub use session::Greeting;
pub use settings::{Link, is_link_name};
