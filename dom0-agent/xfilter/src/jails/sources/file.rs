//! A file, followed by its name through rotation and truncation.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::libc::{O_NOCTTY, O_NONBLOCK};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use xfilter_jail::Lines;

use super::{Desk, NAP, await_input};

const CHUNK_BYTES: usize = 256 << 10;
/// So much of what was read is read again, to see that the file was not emptied and filled meanwhile.
const OVERLAP_BYTES: usize = 256;
/// A server writes to a rotated file until it is told to open the new one.
const ROTATED_FOR: Duration = Duration::from_secs(60);

struct Followed {
    file: File,
    identity: (u64, u64),
    /// Where `seen` begins.
    offset: u64,
    seen: Vec<u8>,
    lines: Lines,
    grew: Instant,
}

impl Followed {
    fn open(path: &Path, from_end: bool, inotify: Option<&Inotify>) -> Result<Self> {
        let file = File::options().read(true).custom_flags(O_NONBLOCK | O_NOCTTY).open(path)?;
        let about = file.metadata()?;
        ensure!(about.is_file(), "it is not a regular file");
        let own_path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let _ = inotify.map(|it| it.add_watch(own_path.as_str(), AddWatchFlags::IN_MODIFY));
        let (mut offset, mut seen) = (0, vec![0; OVERLAP_BYTES]);
        if from_end {
            offset = about.len().saturating_sub(OVERLAP_BYTES as u64);
        }
        let length = if from_end { file.read_at(&mut seen, offset)? } else { 0 };
        seen.truncate(length);
        let is_within_line = seen.last().is_some_and(|byte| *byte != b'\n');
        let lines = if is_within_line { Lines::after_next_newline() } else { Lines::default() };
        Ok(Self {
            file,
            identity: (about.dev(), about.ino()),
            offset,
            seen,
            lines,
            grew: Instant::now(),
        })
    }

    /// Returns how many bytes were new.
    fn read(&mut self, buffer: &mut [u8], desk: &mut Desk) -> Result<usize> {
        let length = self.file.read_at(buffer, self.offset)?;
        let Some(new) = buffer[..length].strip_prefix(&self.seen[..]) else {
            (self.offset, self.seen, self.lines) = Default::default();
            return self.read(buffer, desk);
        };
        self.lines.feed(new, |line| match line {
            Some(line) => desk.take(line, Duration::ZERO),
            None => desk.lose(1),
        });
        if !new.is_empty() {
            let kept = length.saturating_sub(OVERLAP_BYTES);
            (self.seen, self.grew) = (buffer[kept..length].into(), Instant::now());
            self.offset += kept as u64;
        }
        Ok(new.len())
    }
}

pub fn follow(path: &Path, desk: &mut Desk) -> Result<()> {
    // Without it, the file is only looked at a few times a second.
    let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok();
    let mut current = Followed::open(path, !desk.is_reopening(), inotify.as_ref())?;
    let (mut rotated, mut buffer) = (None::<Followed>, vec![0; CHUNK_BYTES]);
    desk.opened();
    while desk.begin() {
        let mut most = 0;
        for followed in rotated.iter_mut().chain([&mut current]) {
            most = most.max(followed.read(&mut buffer, desk)?);
        }
        desk.finish();
        if most >= CHUNK_BYTES - OVERLAP_BYTES {
            continue;
        }
        rotated.take_if(|followed| followed.grew.elapsed() > ROTATED_FOR);
        if fs::metadata(path).is_ok_and(|about| (about.dev(), about.ino()) != current.identity) {
            // A file that is moved away and back is not read twice.
            let next = Followed::open(path, false, inotify.as_ref())?;
            let next = rotated.take().filter(|it| it.identity == next.identity).unwrap_or(next);
            rotated =
                Some(Followed { grew: Instant::now(), ..std::mem::replace(&mut current, next) });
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
