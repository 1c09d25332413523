//! The state folder: its SQLite files, noticing that one has lost something, and backups.

mod backup;
mod database;
mod loss;
mod witness;

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, bail};

pub use self::backup::{back_up, restore};
pub use self::database::{Database, open_database};
pub use self::loss::{WAY_OUT, accept_loss, check_for_loss, is_damage};
pub use self::witness::Witness;

/// Keeps others out of the folder that `path` is in, for as long as the result lives.
pub fn claim(path: &Path, advice: &str) -> Result<File> {
    let folder = path.parent().unwrap_or(path);
    let file = fs::create_dir_all(folder)
        .and_then(|()| File::create(path))
        .with_context(|| format!("cannot write in {folder:?}"))?;
    if file.try_lock().is_err() {
        bail!("another agent uses {folder:?}; {advice}");
    }
    Ok(file)
}

fn claim_for_repair() -> Result<File> {
    claim(&crate::paths::state_lock(), "stop it first, which leaves the filters in place")
}
