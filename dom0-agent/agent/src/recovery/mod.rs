//! Noticing that a store has lost something, and what an operator can do about it.

mod backup;
mod loss;

use std::fs::File;

pub use self::backup::{back_up, restore};
pub use self::loss::{accept_loss, check_for_loss};

fn claim_for_repair() -> anyhow::Result<File> {
    let advice = "stop it first, which leaves the filters in place";
    xfilter_state::claim(&xfilter_config::paths::state_lock(), advice)
}
