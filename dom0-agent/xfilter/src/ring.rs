//! `xfilter ring`

use std::fs::File;
use std::io::{self, BufWriter, IoSlice, IsTerminal, Read, Write, stdin, stdout};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use clap::{Args, Subcommand};
use serde_json::json;
use xfilter_inspector::printable;
use xfilter_jail::Lines;
use xfilter_ring::{Error, LAYOUT, Options, Ring, Writer};

use crate::output::{Output, table, titled};

/// A pipe waits this long for a reader that is behind, and after that not until it has caught up.
const PATIENCE: Duration = Duration::from_secs(1);
const CHECK_EVERY: Duration = Duration::from_millis(250);

#[derive(Subcommand)]
pub enum Command {
    /// Show a ring's size, its writers and its readers
    Stat { ring: PathBuf },
    /// Print a ring's records, a line each
    Tail(Tail),
    /// Write each line of standard input to a ring, which is made if there is none
    Write(Feed),
    /// Free the name of a reader that will not come back
    Forget { ring: PathBuf, reader: String },
}

#[derive(Args)]
pub struct Tail {
    ring: PathBuf,
    /// Keep printing records as they come
    #[arg(long, short)]
    follow: bool,
    /// Go on where the last reader of this name stopped, and have writers keep its records
    #[arg(long, value_name = "NAME")]
    reader: Option<String>,
    /// Append to this file, which may be rotated
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Args)]
pub struct Feed {
    ring: PathBuf,
    /// For a new ring: how many threads can write at once
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..=256))]
    segments: u32,
    /// For a new ring: a power of two from 4KiB to 1GiB
    #[arg(long, value_name = "SIZE", default_value = "1MiB", value_parser = segment_size)]
    segment_size: u32,
    /// For a new ring: give up the oldest record when a reader is behind, not the newest
    #[arg(long)]
    overwrite: bool,
}

fn segment_size(text: &str) -> Result<u32, &'static str> {
    let bytes = text.parse::<ByteSize>().ok().and_then(|size| u32::try_from(size.0).ok());
    let bytes =
        bytes.filter(|bytes| bytes.is_power_of_two() && (1 << 12..=1 << 30).contains(bytes));
    bytes.ok_or("expected a power of two from 4KiB to 1GiB")
}

fn open(path: &Path, create: Option<&Options>) -> Result<Ring> {
    Ring::open(path, create).with_context(|| format!("cannot open the ring {path:?}"))
}

impl Command {
    pub fn run(self, output: Output) -> Result<()> {
        match self {
            Self::Stat { ring } => stat(&open(&ring, None)?, output),
            Self::Tail(tail) => tail.run(output),
            Self::Write(feed) => feed.run(output),
            Self::Forget { ring, reader } => {
                open(&ring, None)?.forget(&reader).with_context(|| format!("{ring:?}"))?;
                output.show(&json!({"reader": reader}), |_| format!("{reader:?} is forgotten"))
            }
        }
    }
}

fn stat(ring: &Ring, output: Output) -> Result<()> {
    let stat = ring.stat();
    let readers = stat.readers().iter().map(|it| {
        json!({"name": printable(&it.name()), "attached": it.is_attached, "behind": it.behind, "lost": it.lost})
    });
    let all = json!({
        "layout": LAYOUT, "segments": stat.segments, "segment_bytes": stat.segment_bytes,
        "max_record_bytes": stat.max_record_bytes, "overwrite": stat.overwrite,
        "writers": stat.writers, "records": stat.records, "readers": readers.collect::<Vec<_>>(),
    });
    output.show(&all, |_| {
        let facts = [
            ("segments", format!("{} of {}", stat.segments, ByteSize(stat.segment_bytes.into()))),
            (
                "when full",
                if stat.overwrite {
                    "the oldest record is lost"
                } else {
                    "the newest record is lost"
                }
                .into(),
            ),
            ("writers", stat.writers.to_string()),
            ("records", stat.records.to_string()),
        ];
        let readers = stat.readers().iter().map(|it| {
            let attached = if it.is_attached { "yes" } else { "no" };
            [printable(&it.name()), attached.into(), it.behind.to_string(), it.lost.to_string()]
        });
        let facts = table(facts.map(|(name, value)| [name.into(), value]));
        format!("{facts}\n\n{}", titled(["READER", "ATTACHED", "BEHIND", "LOST"], readers))
    })
}

impl Tail {
    fn run(self, output: Output) -> Result<()> {
        loop {
            let ring = open(&self.ring, None)?;
            self.copy(&ring, output)?;
            if !self.follow {
                return Ok(());
            }
            while !self.ring.exists() {
                sleep(CHECK_EVERY);
            }
        }
    }

    /// The file is opened for each batch, so that it can be rotated.
    fn sink(&self) -> Result<BufWriter<Box<dyn Write>>> {
        let Some(path) = &self.output else { return Ok(BufWriter::new(Box::new(stdout()))) };
        let file = File::options().append(true).create(true).mode(0o640).open(path);
        Ok(BufWriter::new(Box::new(file.with_context(|| format!("cannot write {path:?}"))?)))
    }

    /// Until the ring is stale, or without `follow`, until it has given what it held at first.
    fn copy(&self, ring: &Ring, output: Output) -> Result<()> {
        let reader = ring.reader(self.reader.as_deref(), false);
        let mut reader = reader.with_context(|| format!("cannot read {:?}", self.ring))?;
        let is_terminal = self.output.is_none() && stdout().is_terminal();
        let (mut lost, mut left) = (reader.lost(), ring.stat().records);
        loop {
            let records = reader.read(if self.follow { CHECK_EVERY } else { Duration::ZERO })?;
            let (count, mut sink) = (records.len() as u64, self.sink()?);
            for record in records {
                let line = record.bytes.strip_suffix(b"\n").unwrap_or(record.bytes);
                if output.json {
                    let time = jiff::Timestamp::UNIX_EPOCH.checked_add(record.time).ok();
                    writeln!(
                        sink,
                        "{}",
                        json!({"time": time, "text": String::from_utf8_lossy(line)})
                    )?;
                } else {
                    write_line(&mut sink, line, is_terminal)?;
                }
            }
            sink.flush()?;
            reader.commit();
            let before = std::mem::replace(&mut lost, reader.lost());
            if lost > before {
                eprintln!("xfilter: records lost: {}", lost - before);
            }
            left = left.saturating_sub(count);
            if if self.follow { count == 0 && ring.is_stale() } else { count == 0 || left == 0 } {
                return Ok(());
            }
        }
    }
}

/// A record stays one line, or its writer's client could forge another.
fn write_line(sink: &mut impl Write, line: &[u8], is_terminal: bool) -> io::Result<()> {
    if is_terminal {
        return writeln!(sink, "{}", printable(line).replace("\\x22", "\""));
    }
    for (index, piece) in line.split(|byte| *byte == b'\n').enumerate() {
        sink.write_all(if index == 0 { b"" } else { br"\x0a" })?;
        sink.write_all(piece)?;
    }
    sink.write_all(b"\n")
}

#[derive(Default)]
struct Progress {
    written: usize,
    lost: usize,
    is_shedding: bool,
}

impl Progress {
    fn write(&mut self, writer: &mut Writer<'_>, lines: &[Vec<u8>]) -> Result<()> {
        let records: Vec<_> = lines.iter().map(|line| IoSlice::new(line)).collect();
        let (mut rest, mut moved) = (&records[..], Instant::now());
        while !rest.is_empty() {
            match writer.write(rest, true) {
                Ok(count) => {
                    (self.is_shedding, moved, rest) = (false, Instant::now(), &rest[count..]);
                    self.written += count;
                }
                Err(Error::TOO_LONG) => (self.lost, rest) = (self.lost + 1, &rest[1..]),
                Err(Error::FULL) if !self.is_shedding && moved.elapsed() < PATIENCE => {
                    sleep(Duration::from_millis(1));
                }
                Err(Error::FULL) => {
                    let count = writer.write(rest, false).unwrap_or(0);
                    (self.written, self.lost) =
                        (self.written + count, self.lost + rest.len() - count);
                    (self.is_shedding, rest) = (true, &[]);
                }
                Err(error) => bail!(error),
            }
        }
        Ok(())
    }
}

impl Feed {
    fn run(self, output: Output) -> Result<()> {
        let Self { ring: path, segments, segment_size: segment_bytes, overwrite } = self;
        let options = Options { segments, segment_bytes, overwrite, ..Options::default() };
        let (mut lines, mut buffer) = (Lines::default(), vec![0; 64 << 10]);
        let (mut progress, mut batch, mut is_over) = (Progress::default(), Vec::new(), false);
        while !is_over || !batch.is_empty() {
            let ring = open(&path, Some(&options))?;
            let mut writer = ring.writer().with_context(|| format!("cannot write {path:?}"))?;
            while !ring.is_stale() {
                progress.write(&mut writer, &std::mem::take(&mut batch))?;
                if is_over {
                    break;
                }
                // One that is too long is offered all the same, so that readers count it.
                let too_long = || vec![0; xfilter_jail::MAX_LINE_BYTES + 1];
                let take =
                    |line: Option<&[u8]>| {
                        batch.push(line.map_or_else(too_long, |it| {
                            it.strip_suffix(b"\r").unwrap_or(it).into()
                        }));
                    };
                let length = stdin().read(&mut buffer).context("cannot read standard input")?;
                is_over = length == 0;
                if is_over { lines.finish(take) } else { lines.feed(&buffer[..length], take) }
            }
        }
        let Progress { written, lost, .. } = progress;
        output.show(&json!({"written": written, "lost": lost}), |_| String::new())?;
        if lost > 0 {
            bail!("lines lost, for their length or to a reader that is behind: {lost}");
        }
        Ok(())
    }
}
