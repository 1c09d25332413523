//! A file, followed by its name through rotation.

use std::fs::{self, File, Metadata};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use nix::libc::{O_NOCTTY, O_NONBLOCK};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use xfilter_records::times;

use super::{NAP, Reader, await_input};
use crate::{Clock, Pace, Tail};

/// A server writes to a rotated file until it is told to open the new one.
const ROTATED_FOR: Duration = Duration::from_secs(60);
/// Files are dated by a clock that lags up to a tick.
const TICK: Duration = Duration::from_millis(20);

fn clock() -> Clock {
    // Of several readings, the latest is the last to make a new line look old.
    let read_date = |text: &str| {
        let readings = times::parse(text, Some("UTC"), Timestamp::now()).ok()?;
        let secs = readings.iter().map(|reading| reading.time.as_second()).max()?;
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(secs.try_into().ok()?))
    };
    Clock { now: Instant::now(), wall: SystemTime::now(), read_date }
}

fn identity(about: &Metadata) -> (u64, u64) {
    (about.dev(), about.ino())
}

struct Followed {
    tail: Tail,
    identity: (u64, u64),
    grew: Instant,
}

impl Followed {
    fn read(&mut self, lines: &mut Reader) -> Result<Pace> {
        let clock = clock();
        let pace = self.tail.read(clock, |line| match line {
            Some(line) => lines.take(line, Duration::ZERO),
            None => lines.lose(1),
        })?;
        if pace != Pace::WhenWritten {
            self.grew = clock.now;
        }
        Ok(pace)
    }
}

/// It outlasts errors.
#[derive(Default)]
pub struct Progress {
    /// When the file was first looked for.
    since: Option<SystemTime>,
    current: Option<Followed>,
    rotated: Option<Followed>,
}

impl Progress {
    /// Makes the file that has the name the current one.
    fn open(&mut self, path: &Path, inotify: Option<&Inotify>) -> Result<()> {
        let since = self.since;
        self.since.get_or_insert_with(SystemTime::now);
        let file = File::options().read(true).custom_flags(O_NONBLOCK | O_NOCTTY).open(path)?;
        let about = file.metadata()?;
        ensure!(about.is_file(), "it is not a regular file");
        let own_path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let _ = inotify.map(|it| it.add_watch(own_path.as_str(), AddWatchFlags::IN_MODIFY));

        let (identity, grew) = (identity(&about), Instant::now());
        if self.current.as_ref().is_some_and(|it| it.identity == identity) {
            return Ok(());
        }
        let born = about.created().or_else(|_| about.modified())?;
        let start = if since.is_some_and(|since| born + TICK >= since) { 0 } else { about.len() };
        // A file that is moved away and back is not read twice.
        let tail = match (self.rotated.take_if(|it| it.identity == identity), &self.current) {
            (Some(back), _) => back.tail,
            (None, Some(former)) => former.tail.successor(file, start, clock()),
            (None, None) => Tail::new(file, start)?,
        };
        let former = self.current.replace(Followed { tail, identity, grew });
        self.rotated = former.map(|former| Followed { grew, ..former });
        Ok(())
    }
}

pub fn follow(path: &Path, lines: &mut Reader, progress: &mut Progress) -> Result<()> {
    // Without it, the file is only looked at a few times a second.
    let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok();
    progress.open(path, inotify.as_ref())?;
    lines.opened();
    while lines.begin() {
        // One that cannot be read must not hold up its successor.
        let rotated = progress.rotated.as_mut().and_then(|it| it.read(lines).ok());
        let current = progress.current.as_mut().map(|it| it.read(lines)).transpose()?;
        let pace = rotated.max(current);
        lines.finish();
        if pace == Some(Pace::AtOnce) {
            continue;
        }
        progress.rotated.take_if(|followed| followed.grew.elapsed() > ROTATED_FOR);
        let current = progress.current.as_ref().map(|it| it.identity);
        if fs::metadata(path).is_ok_and(|about| Some(identity(&about)) != current) {
            progress.open(path, inotify.as_ref())?;
            continue;
        }
        match &inotify {
            _ if pace == Some(Pace::Soon) => sleep(NAP),
            Some(inotify) => {
                await_input(inotify.as_fd(), lines.patience());
                let _ = inotify.read_events();
            }
            None => sleep(lines.patience()),
        }
    }
    Ok(())
}
