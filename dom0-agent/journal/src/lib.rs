//! A bounded record of the flows that guests open, and of when it was kept.
//!
//! Each VM appends to files of its own, so that one can be erased, and cannot push out another's.
//! There is no index: a file's header says which times it holds, and reading the rest is cheap.

mod journal;
mod query;
mod record;
mod search;
mod segment;

pub use journal::{Journal, Limits};
pub use query::{Endpoint, Query};
pub use record::{Batch, Entry, Loss, Sender, Verdict};
pub use search::{Cause, Findings, Gap, Group, Hit, View};

/// Since the Unix epoch.
pub type Micros = i64;
