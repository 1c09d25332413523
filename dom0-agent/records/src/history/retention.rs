//! Deleting from the history. What is deleted is overwritten in the file.

use std::time::Duration;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use xfilter_rules::VmId;

use super::HistoryDb;

/// The audit log is shortened for room only while it takes more than this part of the limit.
const AUDIT_SHARE: u64 = 4;

impl HistoryDb {
    fn number(&self, query: &str) -> rusqlite::Result<u64> {
        self.db.query_row(query, [], |row| row.get(0))
    }

    pub fn bytes(&self) -> Result<u64> {
        Ok(self.number("PRAGMA page_count")? * self.number("PRAGMA page_size")?)
    }

    pub fn prune(&mut self, now: Timestamp, max_age: Duration, max_bytes: u64) -> Result<()> {
        let cutoff = now.checked_sub(max_age).unwrap_or(Timestamp::MIN).as_microsecond();
        let mut deleted = self.db.execute("DELETE FROM incidents WHERE time < ?", [cutoff])?
            + self.db.execute("DELETE FROM audit WHERE time < ?", [cutoff])?;
        while self.bytes()? > max_bytes {
            let audit = self.number("SELECT coalesce(sum(length(json) + 100), 0) FROM audit")?;
            let has_incidents = self.number("SELECT count(*) FROM incidents")? != 0;
            // A twentieth at a time, from the VM that has the most, so that it erases no other's past.
            let fewer = if has_incidents && audit <= max_bytes / AUDIT_SHARE {
                "WITH busiest AS (SELECT vm, count(*) AS n FROM incidents GROUP BY vm ORDER BY n DESC LIMIT 1)
                 DELETE FROM incidents WHERE id IN (
                     SELECT id FROM incidents WHERE vm = (SELECT vm FROM busiest)
                     ORDER BY time LIMIT (SELECT n / 20 + 1 FROM busiest))"
            } else {
                "DELETE FROM audit WHERE id IN (
                     SELECT id FROM audit ORDER BY id LIMIT (SELECT count(*) / 20 + 1 FROM audit))"
            };
            match self.db.execute(fewer, [])? {
                0 => break,
                more => deleted += more,
            }
        }
        if deleted == 0 { Ok(()) } else { self.checkpoint() }
    }

    /// Has the records up to a time sorted and aged as if they were so much later.
    pub fn redate(&mut self, until: Timestamp, by: SignedDuration) -> Result<()> {
        let times = (until.as_microsecond(), i64::try_from(by.as_micros())?);
        for table in ["incidents", "audit"] {
            self.db
                .execute(&format!("UPDATE {table} SET time = time + ?2 WHERE time <= ?1"), times)?;
        }
        Ok(())
    }

    /// Returns how many incidents it had.
    pub fn forget(&mut self, vm: &VmId) -> Result<usize> {
        let (db, id) = (self.db.transaction()?, (&vm.name, vm.uuid.map(|uuid| uuid.to_string())));
        let its = "uuid = ?2 OR (uuid IS NULL AND vm IN (?1, ?2))";
        let incidents = db.execute(&format!("DELETE FROM incidents WHERE {its}"), id.clone())?;
        db.execute(&format!("DELETE FROM audit WHERE {its}"), id)?;
        db.commit()?;
        self.checkpoint().map(|()| incidents)
    }
}
