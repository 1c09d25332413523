//! Opens an SQLite file, and brings it up to the current format.

use std::path::Path;

use anyhow::{Context, Result, bail};
use rusqlite::Connection;

/// The format's version is how many of the migrations have been applied.
pub fn open_database(path: &Path, pragmas: &str, migrations: &[&str]) -> Result<Connection> {
    let open = |locking: &str| {
        let mut db = Connection::open(path)?;
        db.pragma_update(None, "locking_mode", locking)?;
        let version: usize = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if version > migrations.len() {
            bail!(
                "it has format {version}, from a newer xFilter; this one reads up to {}",
                migrations.len()
            );
        }
        db.execute_batch(pragmas)?;
        db.pragma_update(None, "journal_mode", "WAL")?;
        for (migration, next) in migrations.iter().zip(1..).skip(version) {
            let transaction = db.transaction()?;
            transaction.execute_batch(migration)?;
            transaction.pragma_update(None, "user_version", next)?;
            transaction.commit()?;
        }
        Ok(db)
    };
    // On a full disk there is no room for the file through which readers share it.
    open("NORMAL")
        .or_else(|_| open("EXCLUSIVE"))
        .with_context(|| format!("cannot open the store {path:?}"))
}
