//! Wakes a VM's thread.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use nix::sys::eventfd::{EfdFlags, EventFd};

pub struct Waker {
    fd: EventFd,
    wants_tick: AtomicBool,
}

impl Waker {
    pub fn new() -> nix::Result<Self> {
        let fd = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?;
        Ok(Self { fd, wants_tick: false.into() })
    }

    pub fn wake(&self) {
        let _ = self.fd.write(1);
    }

    /// For news that the next tick would find, and that cannot wait for it.
    pub fn wake_for_tick(&self) {
        self.wants_tick.store(true, SeqCst);
        self.wake();
    }

    pub fn take_wish_for_tick(&self) -> bool {
        self.wants_tick.swap(false, SeqCst)
    }

    pub fn reset(&self) {
        let _ = self.fd.read();
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
