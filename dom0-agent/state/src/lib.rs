//! The state folder: SQLite files that notice a loss, the form in which records are stored, and the
//! clock by which deadlines pass.

mod change_count;
pub mod clock;
mod database;
pub mod stored;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

pub use self::change_count::{ChangeCount, count_of};
pub use self::database::{Database, format_of, inspect, is_damage, is_whole, open_database};

pub const WAY_OUT: &str = "with the agent stopped, run xfilter state restore BACKUP, or xfilter state accept-loss to go on with what is left";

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

/// The path with more at the end of its name.
pub fn beside(path: &Path, ending: impl AsRef<OsStr>) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(ending);
    name.into()
}
