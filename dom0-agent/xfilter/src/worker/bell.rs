//! Wakes a VM's thread.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use nix::sys::eventfd::{EfdFlags, EventFd};

pub struct Bell {
    fd: EventFd,
    wants_tick: AtomicBool,
}

impl Bell {
    pub fn new() -> nix::Result<Self> {
        let fd = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?;
        Ok(Self { fd, wants_tick: false.into() })
    }

    pub fn ring(&self) {
        let _ = self.fd.write(1);
    }

    /// For news that the next tick would find, and that cannot wait for it.
    pub fn ring_for_tick(&self) {
        self.wants_tick.store(true, SeqCst);
        self.ring();
    }

    pub fn take_wish_for_tick(&self) -> bool {
        self.wants_tick.swap(false, SeqCst)
    }

    pub fn silence(&self) {
        let _ = self.fd.read();
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
