//! How many changes a database has had, noted outside it.
//!
//! SQLite takes an emptied file for a new one, and a damaged write-ahead log for a shorter one. So
//! each database counts its changes, and one that has fewer than were noted has lost some.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rusqlite::Connection;
use xfilter_config::paths;

/// The header's one spare field. Unlike a table, it needs no room on a full disk.
const COUNT: &str = "application_id";

pub fn count_of(db: &Connection) -> rusqlite::Result<i32> {
    db.pragma_query_value(None, COUNT, |row| row.get(0))
}

/// Returns the new count.
pub fn count_change(db: &Connection) -> rusqlite::Result<i32> {
    let count = count_of(db)?.wrapping_add(1);
    db.pragma_update(None, COUNT, count).map(|()| count)
}

/// One file beside the database, and one beside the filters, which outlasts the state folder.
pub struct ChangeCount([PathBuf; 2]);

impl ChangeCount {
    pub fn of(database: &Path) -> Self {
        let mut name = database.file_name().unwrap_or_default().to_owned();
        name.push("-count");
        Self([database.with_file_name(&name), paths::run_dir().join(name)])
    }

    /// `None` if no release that counts has opened the database. Without filters on the host, the
    /// state folder may have been cleared on purpose.
    pub fn count(&self, has_filters: bool) -> Option<i32> {
        let files = self.0.iter().take(if has_filters { 2 } else { 1 });
        let texts = files.filter_map(|path| fs::read_to_string(path).ok());
        texts.map(|text| text.trim().parse().unwrap_or(0)).max()
    }

    /// Call it once the change is on the disk. It need not get there itself: a note that is behind
    /// only notices less.
    pub fn note(&self, count: i32) {
        for path in &self.0 {
            let file = File::options().write(true).create(true).truncate(false).open(path);
            let _ = file.and_then(|it| it.write_all_at(format!("{count:11}\n").as_bytes(), 0));
        }
    }

    pub fn misses_changes_in(&self, db: &Connection) -> rusqlite::Result<bool> {
        Ok(self.count(false) > Some(count_of(db)?))
    }

    /// Flushes whatever has not been counted, and counts it as one change.
    pub fn checkpoint(&self, db: &Connection) -> anyhow::Result<()> {
        let count = count_change(db)?;
        crate::database::checkpoint(db).map(|()| self.note(count))
    }
}
