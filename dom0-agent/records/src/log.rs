//! The log on standard error, which under systemd is the journal. Writing to it never waits.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::channel;
use std::time::Duration;
use std::{fmt, io, thread};

use tracing::{Event, Level};
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::Registry;
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::fmt::{FmtContext, FormatEvent};

const QUEUED_LINES: usize = 16_384;

pub struct Log {
    unqueued: ErrorCounter,
    unwritten: Arc<AtomicU64>,
    writer: WorkerGuard,
}

impl Log {
    pub fn start(level: Level) -> io::Result<Self> {
        // A descriptor of its own, so that a stuck reader does not keep the lock on standard error.
        let stderr = File::from(io::stderr().as_fd().try_clone_to_owned()?);
        let is_journal = nix::sys::stat::fstat(&stderr).is_ok_and(|own| {
            std::env::var("JOURNAL_STREAM") == Ok(format!("{}:{}", own.st_dev, own.st_ino))
        });
        let queue = NonBlockingBuilder::default().buffered_lines_limit(QUEUED_LINES);
        let unwritten = Arc::default();
        let (lines, writer) =
            queue.thread_name("log").finish(CountingFailures(stderr, Arc::clone(&unwritten)));
        let unqueued = lines.error_counter();
        let subscriber = tracing_subscriber::fmt().with_max_level(level);
        subscriber.event_format(Format { is_journal }).with_writer(lines).init();
        Ok(Self { unqueued, unwritten, writer })
    }

    /// A way to ask how many lines have found the queue full, or could not be written.
    pub fn losses(&self) -> impl Fn() -> u64 + use<> {
        let (unqueued, unwritten) = (self.unqueued.clone(), Arc::clone(&self.unwritten));
        move || unqueued.dropped_lines() as u64 + unwritten.load(Relaxed)
    }

    /// Writes what is queued, unless the reader takes longer than a second, or than `patience`.
    pub fn close(self, patience: Duration) {
        let (done, closed) = channel::<()>();
        // The library complains of a stuck reader on the same stream, and would wait there for ever.
        let _ = thread::Builder::new().spawn(move || drop((self.writer, done)));
        let _ = closed.recv_timeout(patience);
    }
}

/// The library discards a failed write.
struct CountingFailures(File, Arc<AtomicU64>);

impl io::Write for CountingFailures {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.0.write_all(line).is_err() {
            self.1.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Format {
    is_journal: bool,
}

impl FormatEvent<Registry, DefaultFields> for Format {
    fn format_event(
        &self,
        context: &FmtContext<'_, Registry, DefaultFields>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        // The journal takes a line's priority from its start.
        if self.is_journal && *event.metadata().level() <= Level::WARN {
            line.write_str("<4>")?;
        }
        tracing_subscriber::fmt::format().with_target(false).format_event(context, line, event)
    }
}

#[test]
fn a_line_that_cannot_be_written_is_counted() {
    use io::Write;

    for (path, lost) in [("/dev/null", 0), ("/dev/full", 1)] {
        let mut log = CountingFailures(File::create(path).unwrap(), Arc::default());
        log.write_all(b"a line\n").unwrap();
        assert_eq!(log.1.load(Relaxed), lost);
    }
}
