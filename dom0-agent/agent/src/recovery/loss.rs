//! Notices that a store has lost what it had.
//!
//! An agent that went on with less would take filters and rules off the host. So it does not start,
//! which leaves them in place, until the operator has restored the store or accepted the loss.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rusqlite::Connection;
use xfilter_config::paths;
use xfilter_datapath::Pins;
use xfilter_rulestore::{HostDb, Replica};
use xfilter_state::{ChangeCount, WAY_OUT, beside, count_of, format_of, inspect};

fn is_empty(path: &Path) -> bool {
    path.metadata().map_or(true, |file| file.len() == 0)
}

/// `filtered` are the pins of guests that the file must know, if nothing else can vouch for it.
fn check(path: &Path, has_filters: bool, filtered: Option<&Pins>) -> Result<()> {
    let noted = ChangeCount::of(path).count(has_filters);
    let unknown = |names: &[String]| {
        let pins = filtered.filter(|_| noted.is_none());
        pins.is_some_and(|pins| !pins.guests_but(names).is_empty())
    };
    // SQLite would delete the log of an empty file.
    if is_empty(path) {
        let has_log = !is_empty(&beside(path, "-wal"));
        ensure!(noted <= Some(0) && !has_log && !unknown(&[]), "{path:?} is missing or empty");
        return Ok(());
    }
    let read = |db: &Connection| {
        let format = format_of(db)?;
        let names =
            if format > 0 && filtered.is_some() { HostDb::vm_names(db)? } else { Vec::new() };
        Ok((format, count_of(db)?, names))
    };
    let Some((format, count, names)) = inspect(path, read)? else { bail!("{path:?} is damaged") };
    ensure!(format > 0 || noted.is_some(), "{path:?} holds nothing; its -wal file may be missing");
    ensure!(
        noted <= Some(count) && !unknown(&names),
        "{path:?} lacks its latest changes; it is an older copy, or its -wal file is missing or damaged"
    );
    Ok(())
}

pub fn check_for_loss() -> Result<()> {
    let pins = Pins::find(paths::pins()).filter(|pins| !pins.guests().is_empty());
    let checked = check(&paths::host_db(), pins.is_some(), pins.as_ref())
        .and_then(|()| check(&paths::fleet_db(), pins.is_some(), None));
    checked.map_err(|cause| anyhow!("{cause:#}. The filters stay as they are; {WAY_OUT}"))
}

/// A new folder in the state folder, for files that are replaced and may still be of use.
pub(super) fn folder_for_replaced() -> PathBuf {
    paths::state_dir()
        .join(format!("replaced-{}", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.3f")))
}

/// With its log, if it is a database.
pub(super) fn set_aside(path: &Path, folder: &Path) -> Result<()> {
    let files = ["-wal", "-shm", ""].map(|ending| beside(path, ending));
    for file in files.iter().filter(|file| file.exists()) {
        let to = folder.join(file.file_name().unwrap_or_default());
        let moved = fs::create_dir_all(folder).and_then(|()| fs::rename(file, to));
        moved.with_context(|| format!("cannot move {file:?} to {folder:?}"))?;
    }
    Ok(())
}

/// Makes the stores the truth as they are, so that the next agent starts with them.
pub(super) fn vouch_for_stores() -> Result<HostDb> {
    let store = HostDb::open(&paths::host_db())?;
    Replica::open(&paths::fleet_db()).map(|_| store)
}

/// Returns what it has done, in sentences.
pub fn accept_loss() -> Result<Vec<String>> {
    let (_claim, folder) = (super::claim_for_repair()?, folder_for_replaced());
    let mut done = Vec::from_iter(check_for_loss().err().map(|_| "the loss is accepted".into()));
    for path in [paths::host_db(), paths::fleet_db(), paths::history()] {
        if is_empty(&path) && is_empty(&beside(&path, "-wal")) {
            continue;
        }
        if is_empty(&path) || inspect(&path, |_| Ok(()))?.is_none() {
            set_aside(&path, &folder)?;
            ChangeCount::of(&path).note(0);
            done.push(format!("{path:?} cannot be read, and is now in {folder:?}"));
        }
    }
    let deleted = vouch_for_stores()?.delete_damaged()?;
    done.extend(deleted.into_iter().map(|what| format!("deleted: {what}")));
    Ok(done)
}
