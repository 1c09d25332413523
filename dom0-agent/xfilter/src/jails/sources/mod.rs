//! Where lines come from. Each source is read until no jail wants it, or it must be opened anew.

mod file;
mod ring;
mod syslog;

use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

pub use self::file::Progress;
use super::desk::Desk;
use crate::config::Source;

/// After catching up, so that a busy writer's lines come in batches and wake nobody one by one.
const NAP: Duration = Duration::from_millis(4);

pub fn follow(source: &Source, desk: &mut Desk, progress: &mut Progress) -> Result<()> {
    match source {
        Source::Ring(path) => ring::follow(path, desk),
        Source::File(path) => file::follow(path, desk, progress),
        Source::Syslog(path) => syslog::follow(path, desk),
    }
}

fn await_input(fd: BorrowedFd<'_>, patience: Duration) {
    let timeout = PollTimeout::try_from(patience).unwrap_or(PollTimeout::MAX);
    let _ = poll(&mut [PollFd::new(fd, PollFlags::POLLIN)], timeout);
}
