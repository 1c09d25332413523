//! The log on standard error, which under systemd is the journal.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

use super::outbox::Outbox;
use crate::health::Health;

const QUEUED_LINES: usize = 16_384;

#[derive(Clone)]
pub struct Log {
    lines: Arc<Outbox<Vec<u8>>>,
    is_journal: bool,
}

impl Log {
    pub fn start(level: Level) -> io::Result<Self> {
        // A descriptor of its own, so that a stuck reader does not keep the lock on standard error.
        let mut stderr = std::fs::File::from(io::stderr().as_fd().try_clone_to_owned()?);
        let is_journal = nix::sys::stat::fstat(&stderr).is_ok_and(|own| {
            std::env::var("JOURNAL_STREAM") == Ok(format!("{}:{}", own.st_dev, own.st_ino))
        });
        let write = move |line: Vec<u8>, _: &Health| stderr.write_all(&line).is_ok();
        let log = Self { lines: Arc::new(Outbox::spawn("log", QUEUED_LINES, write)?), is_journal };
        let format = tracing_subscriber::fmt().with_target(false).with_max_level(level);
        format.with_writer(log.clone()).init();
        Ok(log)
    }

    pub fn health(&self) -> &Health {
        &self.lines.health
    }

    pub fn flush(&self, deadline: Instant) {
        self.lines.flush(deadline);
    }
}

pub struct Line<'a>(&'a Log, Vec<u8>);

impl<'a> MakeWriter<'a> for Log {
    type Writer = Line<'a>;

    fn make_writer(&'a self) -> Line<'a> {
        Line(self, Vec::new())
    }

    /// The journal takes a line's priority from its start.
    fn make_writer_for(&'a self, event: &Metadata<'_>) -> Line<'a> {
        let is_warning = self.is_journal && *event.level() <= Level::WARN;
        Line(self, if is_warning { b"<4>".into() } else { Vec::new() })
    }
}

impl Write for Line<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Line<'_> {
    fn drop(&mut self) {
        self.0.lines.send(std::mem::take(&mut self.1));
    }
}
