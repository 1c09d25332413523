//! A file, followed by its name through rotation and truncation.
//!
//! Dates are not read, so old lines must never pass for new: spread over months, anyone's failures
//! make a ban.

use std::fs::{self, File, Metadata};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use nix::libc::{O_NOCTTY, O_NONBLOCK};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use xfilter_jail::Lines;

use super::{Desk, NAP, await_input};

const CHUNK_BYTES: usize = 256 << 10;
const MARK_BYTES: usize = 256;
/// A server writes to a rotated file until it is told to open the new one.
const ROTATED_FOR: Duration = Duration::from_secs(60);
/// Files are dated by a clock that lags up to a tick.
const TICK: Duration = Duration::from_millis(20);

/// The last bytes that were read. They are read again each time, to see that the file was not
/// emptied and filled meanwhile.
#[derive(Clone, Default)]
struct Mark {
    offset: u64,
    seen: Vec<u8>,
}

impl Mark {
    fn at(file: &File, offset: u64, length: usize) -> Result<Self> {
        let mut seen = vec![0; length];
        let length = file.read_at(&mut seen, offset)?;
        seen.truncate(length);
        Ok(Self { offset, seen })
    }

    /// In a file that may be an edited copy of the one that it was taken from.
    fn find_in(&self, file: &File) -> Result<Option<Self>> {
        if !self.seen.is_empty() && Self::at(file, self.offset, self.seen.len())?.seen == self.seen
        {
            return Ok(Some(self.clone()));
        }
        let mut end = if self.seen.len() == MARK_BYTES { file.metadata()?.len() } else { 0 };
        while end >= MARK_BYTES as u64 {
            let chunk = Self::at(file, end.saturating_sub(CHUNK_BYTES as u64), CHUNK_BYTES)?;
            if let Some(at) = memchr::memmem::rfind(&chunk.seen, &self.seen) {
                return Ok(Some(Self { offset: chunk.offset + at as u64, ..self.clone() }));
            }
            end = chunk.offset + MARK_BYTES as u64 - 1;
        }
        Ok(None)
    }

    fn lines_after(&self) -> Lines {
        let is_within_line = self.seen.last().is_some_and(|byte| *byte != b'\n');
        if is_within_line { Lines::after_next_newline() } else { Lines::default() }
    }
}

fn identity(about: &Metadata) -> (u64, u64) {
    (about.dev(), about.ino())
}

struct Followed {
    file: File,
    identity: (u64, u64),
    mark: Mark,
    lines: Lines,
    grew: Instant,
}

impl Followed {
    /// Returns how many bytes were new.
    fn read(&mut self, buffer: &mut [u8], desk: &mut Desk) -> Result<usize> {
        let length = self.file.read_at(buffer, self.mark.offset)?;
        let Some(new) = buffer[..length].strip_prefix(&self.mark.seen[..]) else {
            self.mark = self.mark.find_in(&self.file)?.unwrap_or_default();
            self.lines = self.mark.lines_after();
            return Ok(1);
        };
        if !new.is_empty() {
            let kept = length.saturating_sub(MARK_BYTES);
            let offset = self.mark.offset + kept as u64;
            self.mark = Mark { offset, seen: buffer[kept..length].into() };
            self.grew = Instant::now();
        }
        self.lines.feed(new, |line| match line {
            Some(line) => desk.take(line, Duration::ZERO),
            None => desk.lose(1),
        });
        Ok(new.len())
    }
}

/// It outlasts errors.
#[derive(Default)]
pub struct Progress {
    /// When the file was first looked for.
    since: Option<SystemTime>,
    current: Option<Followed>,
}

impl Progress {
    fn open(&mut self, path: &Path, inotify: Option<&Inotify>) -> Result<Followed> {
        let since = self.since;
        self.since.get_or_insert_with(SystemTime::now);
        let file = File::options().read(true).custom_flags(O_NONBLOCK | O_NOCTTY).open(path)?;
        let about = file.metadata()?;
        ensure!(about.is_file(), "it is not a regular file");
        let own_path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let _ = inotify.map(|it| it.add_watch(own_path.as_str(), AddWatchFlags::IN_MODIFY));

        let born = about.created().or_else(|_| about.modified())?;
        let known = self.current.as_ref().map(|former| former.mark.find_in(&file)).transpose()?;
        let mark = match known.flatten() {
            Some(mark) => mark,
            None if since.is_some_and(|since| born + TICK >= since) => Mark::default(),
            None => Mark::at(&file, about.len().saturating_sub(MARK_BYTES as u64), MARK_BYTES)?,
        };
        let (identity, lines) = (identity(&about), mark.lines_after());
        Ok(Followed { file, identity, mark, lines, grew: Instant::now() })
    }
}

pub fn follow(path: &Path, desk: &mut Desk, progress: &mut Progress) -> Result<()> {
    // Without it, the file is only looked at a few times a second.
    let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok();
    progress.current = Some(progress.open(path, inotify.as_ref())?);
    let (mut rotated, mut buffer) = (None::<Followed>, vec![0; CHUNK_BYTES]);
    desk.opened();
    while desk.begin() {
        let mut most = 0;
        for followed in rotated.iter_mut().chain(&mut progress.current) {
            most = most.max(followed.read(&mut buffer, desk)?);
        }
        desk.finish();
        if most >= CHUNK_BYTES - MARK_BYTES {
            continue;
        }
        rotated.take_if(|followed| followed.grew.elapsed() > ROTATED_FOR);
        let current = progress.current.as_ref().map(|it| it.identity);
        if fs::metadata(path).is_ok_and(|about| Some(identity(&about)) != current) {
            // A file that is moved away and back is not read twice.
            let next = progress.open(path, inotify.as_ref())?;
            let next = rotated.take().filter(|it| it.identity == next.identity).unwrap_or(next);
            let former = progress.current.replace(next);
            rotated = former.map(|former| Followed { grew: Instant::now(), ..former });
            continue;
        }
        match &inotify {
            _ if most > 0 => sleep(NAP),
            Some(inotify) => {
                await_input(inotify.as_fd(), desk.patience());
                let _ = inotify.read_events();
            }
            None => sleep(desk.patience()),
        }
    }
    Ok(())
}
