//! An SQLite file: opening it, bringing it up to the current format, and writing to it.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::{Mutex, MutexGuard};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, Transaction};
use rusqlite_migration::{M, Migrations};

use crate::change_count::{ChangeCount, count_change, count_of};

/// Runs `open` on a new connection, and once more if that fails.
fn connect<T>(path: &Path, open: impl Fn(Connection) -> Result<T>) -> Result<T> {
    let attempt = |locking: &str| {
        let db = Connection::open(path)?;
        db.pragma_update(None, "locking_mode", locking)?;
        open(db)
    };
    // On a full disk there is no room for the file through which readers share it.
    attempt("NORMAL").or_else(|_| attempt("EXCLUSIVE"))
}

pub fn format_of(db: &Connection) -> rusqlite::Result<usize> {
    db.pragma_query_value(None, "user_version", |row| row.get(0))
}

/// The format's version is how many of the migrations have been applied. An empty one stands for a
/// format that was never released.
pub fn open_database(path: &Path, pragmas: &str, migrations: &[&str]) -> Result<Connection> {
    let open = |mut db: Connection| {
        let version = format_of(&db)?;
        if version > migrations.len() {
            bail!(
                "it has format {version}, from a newer xFilter; this one reads up to {}",
                migrations.len()
            );
        }
        ensure!(
            version == 0 || !migrations[version - 1].is_empty(),
            "it has format {version}, which no release has written"
        );
        db.execute_batch(pragmas)?;
        db.pragma_update(None, "journal_mode", "WAL")?;
        let all = Migrations::new(migrations.iter().copied().map(M::up).collect());
        // The library's own message would quote the whole migration.
        all.to_latest(&mut db).map_err(|error| match error {
            rusqlite_migration::Error::RusqliteError { err, .. } => anyhow::Error::from(err),
            other => other.into(),
        })?;
        Ok(db)
    };
    connect(path, open).with_context(|| format!("cannot open the store {path:?}"))
}

/// Moves everything from the write-ahead log into the file itself.
pub(crate) fn checkpoint(db: &Connection) -> Result<()> {
    let is_blocked: bool = db.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0))?;
    ensure!(!is_blocked, "another program is reading it");
    Ok(())
}

/// One whose changes must not be lost.
pub struct Database {
    db: Mutex<Connection>,
    path: PathBuf,
    noted: Option<ChangeCount>,
    /// The write-ahead log may have changes that the file lacks.
    is_ahead: AtomicBool,
}

impl Database {
    /// It is taken as it is, so the check for a loss comes first.
    pub fn open(path: &Path, pragmas: &str, migrations: &[&str]) -> Result<Self> {
        let noted = ChangeCount::of(path);
        // First, so that a kill leaves no half-made database without one.
        if noted.count(false).is_none() {
            noted.note(0);
        }
        let is_new = !path.exists();
        let db = open_database(path, pragmas, migrations)?;
        // What a release that did not count has stored must be missed too. A full disk may refuse.
        if !is_new && count_of(&db)? == 0 {
            let _ = noted.checkpoint(&db);
        }
        noted.note(count_of(&db)?);
        Ok(Self { noted: Some(noted), path: path.into(), ..Self::around(db) })
    }

    pub fn in_memory(migrations: &[&str]) -> Result<Self> {
        open_database(Path::new(":memory:"), "", migrations).map(Self::around)
    }

    fn around(db: Connection) -> Self {
        Self { db: Mutex::new(db), path: PathBuf::new(), noted: None, is_ahead: true.into() }
    }

    pub fn read(&self) -> MutexGuard<'_, Connection> {
        self.db.lock()
    }

    /// The change has reached the disk when this returns.
    pub fn write<T>(
        &self,
        write: impl FnOnce(&Transaction<'_>) -> rusqlite::Result<T>,
    ) -> rusqlite::Result<T> {
        let mut db = self.prepare("FULL")?;
        let (changes, all) = (db.total_changes(), db.transaction()?);
        let done = write(&all)?;
        let count = (all.total_changes() != changes).then(|| count_change(&all)).transpose()?;
        all.commit()?;
        self.noted.iter().zip(count).for_each(|(noted, count)| noted.note(count));
        Ok(done)
    }

    /// For what can be had again from elsewhere, and so may be lost with the power.
    pub fn write_lazily<T>(
        &self,
        write: impl FnOnce(&Transaction<'_>) -> rusqlite::Result<T>,
    ) -> rusqlite::Result<T> {
        let mut db = self.prepare("NORMAL")?;
        let all = db.transaction()?;
        write(&all).and_then(|done| all.commit().map(|()| done))
    }

    fn prepare(&self, synchronous: &str) -> rusqlite::Result<MutexGuard<'_, Connection>> {
        let db = self.db.lock();
        self.is_ahead.store(true, Relaxed);
        db.pragma_update(None, "synchronous", synchronous).map(|()| db)
    }

    /// Afterwards the file alone holds everything.
    pub fn checkpoint(&self) -> Result<()> {
        let db = self.db.lock();
        if self.is_ahead.load(Relaxed) {
            checkpoint(&db).with_context(|| format!("cannot bring {:?} up to date", self.path))?;
            self.is_ahead.store(false, Relaxed);
        }
        Ok(())
    }

    /// Leaves no trace in the files of what has been deleted.
    pub fn erase_traces(&self) -> Result<()> {
        let vacuum =
            |db: MutexGuard<'_, Connection>| db.execute_batch("PRAGMA temp_store = MEMORY; VACUUM");
        self.prepare("FULL")
            .and_then(vacuum)
            .with_context(|| format!("cannot rewrite {:?}", self.path))?;
        self.checkpoint()
    }
}

/// What the file holds, or `None` if it is too damaged to say.
pub fn inspect<T>(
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

pub fn is_whole(db: &Connection) -> rusqlite::Result<bool> {
    match db.query_row("PRAGMA quick_check(1)", [], |row| row.get::<_, String>(0)) {
        Err(error) if is_damage(&error) => Ok(false),
        found => found.map(|found| found == "ok"),
    }
}

pub fn is_damage(error: &rusqlite::Error) -> bool {
    matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}
