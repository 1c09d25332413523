//! Access to a running guest: its machine, its memory and its kernel. The guest is never paused.

mod guest;
mod qemu;
mod qmp;
mod ram;

use std::io;
use std::path::PathBuf;

pub use guest::{Guest, Health, Kernel};
pub use qemu::Qemu;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot reach QEMU's monitor at {path:?} ({cause}); start QEMU with -qmp unix:PATH,server,nowait"
    )]
    Unreachable { path: PathBuf, cause: io::Error },
    #[error(
        "QEMU's monitor at {0:?} does not answer; it serves one client at a time, so give xFilter a -qmp socket of its own"
    )]
    Busy(PathBuf),
    #[error("unexpected answer from QEMU's monitor: {0}")]
    Monitor(String),
    #[error("guest RAM is not readable ({0}); run the agent as root, in QEMU's pid namespace")]
    Unreadable(io::Error),
    #[error(transparent)]
    Kernel(#[from] xfilter_profiles::Error),
}
