//! Rules and protected VMs, in SQLite. A write has reached the disk when it returns.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, bail};
use rusqlite::{Connection, Row, params};
use xfilter_rules::{Change, Entry, Full, Rulebook, VmId, parse_rule};

use super::lock;

/// The format's version is how many of these have been applied. Released ones never change.
const MIGRATIONS: [&str; 1] = ["
    CREATE TABLE rules (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        rule TEXT NOT NULL,
        created TEXT NOT NULL,
        hits INTEGER NOT NULL,
        last_hit TEXT
    );
    CREATE TABLE vms (name TEXT PRIMARY KEY, uuid TEXT, qmp TEXT NOT NULL, tap TEXT NOT NULL);
"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredVm {
    pub id: VmId,
    pub qmp: PathBuf,
    pub tap: String,
}

pub struct Store(Mutex<Connection>);

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let mut db = Connection::open(path)?;
            let version: usize = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
            if version > MIGRATIONS.len() {
                bail!(
                    "it has format {version}, from a newer xFilter; this one reads up to {}",
                    MIGRATIONS.len()
                );
            }
            db.pragma_update(None, "journal_mode", "WAL")?;
            db.pragma_update(None, "synchronous", "FULL")?;
            for (migration, next) in MIGRATIONS.iter().zip(1..).skip(version) {
                let transaction = db.transaction()?;
                transaction.execute_batch(migration)?;
                transaction.pragma_update(None, "user_version", next)?;
                transaction.commit()?;
            }
            Ok(Self(Mutex::new(db)))
        };
        open().with_context(|| format!("cannot open the store {path:?}"))
    }

    fn rows<T>(&self, query: &str, read: impl Fn(&Row<'_>) -> Result<T>) -> Result<Vec<T>> {
        lock(&self.0).prepare(query)?.query_and_then([], read)?.collect()
    }

    pub fn rulebook(&self) -> Result<Rulebook> {
        let entries = self.rows("SELECT id, rule, created, hits, last_hit FROM rules", |row| {
            let id = row.get(0)?;
            Ok(Entry {
                id,
                rule: parse_rule(&row.get::<_, String>(1)?)
                    .with_context(|| format!("stored rule {id} is damaged"))?,
                created: row.get::<_, String>(2)?.parse()?,
                hits: row.get(3)?,
                last_hit: row.get::<_, Option<String>>(4)?.map(|time| time.parse()).transpose()?,
            })
        })?;
        let last_id = self
            .rows("SELECT seq FROM sqlite_sequence WHERE name = 'rules'", |row| Ok(row.get(0)?))?;
        Ok(Rulebook::restore(entries, last_id.first().copied().unwrap_or(0)))
    }

    pub fn apply(&self, change: &Change) -> Result<()> {
        let write = || {
            let mut db = lock(&self.0);
            let transaction = db.transaction()?;
            for entry in &change.removed {
                transaction.execute("DELETE FROM rules WHERE id = ?", [entry.id])?;
            }
            let mut insert =
                transaction.prepare("INSERT OR REPLACE INTO rules VALUES (?, ?, ?, ?, ?)")?;
            for Entry { id, rule, created, hits, last_hit } in &change.added {
                let last_hit = last_hit.map(|time| time.to_string());
                insert.execute(params![
                    id,
                    Full(rule).to_string(),
                    created.to_string(),
                    hits,
                    last_hit
                ])?;
            }
            drop(insert);
            transaction.commit()
        };
        write().context("cannot store the rules")
    }

    pub fn vms(&self) -> Result<Vec<StoredVm>> {
        self.rows("SELECT name, uuid, qmp, tap FROM vms", |row| {
            let uuid = row.get::<_, Option<String>>(1)?.map(|uuid| uuid.parse()).transpose()?;
            Ok(StoredVm {
                id: VmId { name: row.get(0)?, uuid },
                qmp: row.get::<_, String>(2)?.into(),
                tap: row.get(3)?,
            })
        })
    }

    pub fn add_vm(&self, vm: &StoredVm) -> Result<()> {
        let values =
            params![vm.id.name, vm.id.uuid.map(|uuid| uuid.to_string()), vm.qmp.to_str(), vm.tap];
        lock(&self.0)
            .execute("INSERT INTO vms VALUES (?, ?, ?, ?)", values)
            .map(drop)
            .context("cannot store the VM")
    }

    pub fn remove_vm(&self, name: &str) -> Result<()> {
        lock(&self.0)
            .execute("DELETE FROM vms WHERE name = ?", [name])
            .map(drop)
            .context("cannot store the change")
    }
}
