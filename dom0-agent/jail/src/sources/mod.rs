//! Where lines come from. Each source is read until no jail wants it, or it must be opened anew.

mod file;
mod ring;
mod syslog;

use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

pub use self::file::Progress;
use crate::reader::Reader;
use crate::settings::Source;

/// After catching up, so that a busy writer's lines come in batches and wake nobody one by one.
const NAP: Duration = Duration::from_millis(4);

pub fn follow(source: &Source, lines: &mut Reader, progress: &mut Progress) -> Result<()> {
    match source {
        Source::Ring(path) => ring::follow(path, lines),
        Source::File(path) => file::follow(path, lines, progress),
        Source::Syslog(path) => syslog::follow(path, lines),
    }
}

fn await_input(fd: BorrowedFd<'_>, patience: Duration) {
    let timeout = PollTimeout::try_from(patience).unwrap_or(PollTimeout::MAX);
    let _ = poll(&mut [PollFd::new(fd, PollFlags::POLLIN)], timeout);
}
