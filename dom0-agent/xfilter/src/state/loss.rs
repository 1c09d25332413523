//! Notices that a store has lost what it had.
//!
//! An agent that went on with less would take filters and rules off the host. So it does not start,
//! which leaves them in place, until the operator has restored the store or accepted the loss.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode};
use xfilter_datapath::Pins;

use super::database::{connect, format_of};
use super::witness::{Witness, count_of};
use crate::agent::Store;
use crate::fleet::Fleet;
use crate::paths;

pub const WAY_OUT: &str = "with the agent stopped, run xfilter state restore BACKUP, or xfilter state accept-loss to go on with what is left";

/// What the file holds, or `None` if it is too damaged to say.
pub(super) fn inspect<T>(
    path: &Path,
    read: impl Fn(&Connection) -> rusqlite::Result<T>,
) -> Result<Option<T>> {
    let inspect = |db: Connection| {
        // A damaged log may be all that is left of something, so it stays as it is.
        db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        match is_whole(&db).and_then(|is_whole| is_whole.then(|| read(&db)).transpose()) {
            Err(error) if is_damage(&error) => Ok(None),
            read => Ok(read?),
        }
    };
    connect(path, inspect).with_context(|| format!("cannot read {path:?}"))
}

pub(super) fn is_whole(db: &Connection) -> rusqlite::Result<bool> {
    match db.query_row("PRAGMA quick_check(1)", [], |row| row.get::<_, String>(0)) {
        Err(error) if is_damage(&error) => Ok(false),
        found => found.map(|found| found == "ok"),
    }
}

pub fn is_damage(error: &rusqlite::Error) -> bool {
    matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}

fn is_empty(path: &Path) -> bool {
    path.metadata().map_or(true, |file| file.len() == 0)
}

/// `filtered` are the pins of guests that the file must know, if nothing else can vouch for it.
fn check(path: &Path, has_filters: bool, filtered: Option<&Pins>) -> Result<()> {
    let witnessed = Witness::of(path).count(has_filters);
    let unknown = |names: &[String]| {
        let pins = filtered.filter(|_| witnessed.is_none());
        pins.is_some_and(|pins| !pins.guests_but(names).is_empty())
    };
    // SQLite would delete the log of an empty file.
    if is_empty(path) {
        let has_log = !is_empty(&beside(path, "-wal"));
        ensure!(witnessed <= Some(0) && !has_log && !unknown(&[]), "{path:?} is missing or empty");
        return Ok(());
    }
    let read = |db: &Connection| {
        let format = format_of(db)?;
        let names =
            if format > 0 && filtered.is_some() { Store::vm_names(db)? } else { Vec::new() };
        Ok((format, count_of(db)?, names))
    };
    let Some((format, count, names)) = inspect(path, read)? else { bail!("{path:?} is damaged") };
    ensure!(
        format > 0 || witnessed.is_some(),
        "{path:?} holds nothing; its -wal file may be missing"
    );
    ensure!(
        witnessed <= Some(count) && !unknown(&names),
        "{path:?} lacks its latest changes; it is an older copy, or its -wal file is missing or damaged"
    );
    Ok(())
}

pub fn check_for_loss() -> Result<()> {
    let pins = Pins::find(paths::pins()).filter(|pins| !pins.guests().is_empty());
    let checked = check(&paths::store(), pins.is_some(), pins.as_ref())
        .and_then(|()| check(&paths::ledger(), pins.is_some(), None));
    checked.map_err(|cause| anyhow!("{cause:#}. The filters stay as they are; {WAY_OUT}"))
}

pub(super) fn beside(path: &Path, ending: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(ending);
    name.into()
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
pub(super) fn vouch_for_stores() -> Result<Store> {
    let store = Store::open(&paths::store())?;
    Fleet::open(&paths::ledger()).map(|_| store)
}

/// Returns what it has done, in sentences.
pub fn accept_loss() -> Result<Vec<String>> {
    let (_claim, folder) = (super::claim_for_repair()?, folder_for_replaced());
    let mut done = Vec::from_iter(check_for_loss().err().map(|_| "the loss is accepted".into()));
    for path in [paths::store(), paths::ledger(), paths::history()] {
        if is_empty(&path) && is_empty(&beside(&path, "-wal")) {
            continue;
        }
        if is_empty(&path) || inspect(&path, |_| Ok(()))?.is_none() {
            set_aside(&path, &folder)?;
            Witness::of(&path).note(0);
            done.push(format!("{path:?} cannot be read, and is now in {folder:?}"));
        }
    }
    let deleted = vouch_for_stores()?.delete_damaged()?;
    done.extend(deleted.into_iter().map(|what| format!("deleted: {what}")));
    Ok(done)
}
