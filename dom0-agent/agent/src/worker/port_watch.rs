//! Sees whether every VM's ports still have their filters.
//!
//! Looking at a port waits for a lock that others may hold for seconds, so no VM's thread does it.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use parking_lot::Mutex;
use xfilter_datapath::{Hook, PortCheck, now};

use super::background::Background;
use super::waker::Waker;
use super::{BUSY_TICK, IDLE_TICK, next_multiple};

/// Held packets wait meanwhile.
const PATIENCE: Duration = Duration::from_millis(50);

/// A port is watched for as long as this is kept.
pub struct Watched {
    check: PortCheck,
    waker: Arc<Waker>,
    pub is_lost: AtomicBool,
    /// Its VM has short ticks, and it is looked at as often.
    is_busy: AtomicBool,
    watcher: Thread,
}

impl Watched {
    pub fn set_busy(&self, is_busy: bool) {
        if !self.is_busy.swap(is_busy, Relaxed) && is_busy {
            self.watcher.unpark();
        }
    }
}

pub struct PortWatch {
    pub hook: Hook,
    /// For looks that are not routine.
    pub(super) background: Background,
    ports: Arc<Mutex<Vec<Weak<Watched>>>>,
    watcher: Thread,
}

impl PortWatch {
    pub fn start(hook: Hook) -> io::Result<Self> {
        let ports = Arc::<Mutex<_>>::default();
        let its_ports = Arc::clone(&ports);
        let watcher = thread::Builder::new()
            .name("port watch".into())
            .spawn(move || watch(&its_ports))?
            .thread()
            .clone();
        Ok(Self { hook, background: Background::spawn("ports")?, ports, watcher })
    }

    pub(super) fn add(&self, check: PortCheck, waker: Arc<Waker>) -> Arc<Watched> {
        let port = Arc::new(Watched {
            check,
            waker,
            is_lost: false.into(),
            is_busy: false.into(),
            watcher: self.watcher.clone(),
        });
        self.ports.lock().push(Arc::downgrade(&port));
        port
    }

    /// If the kernel is slow to say, they are taken to be.
    pub(super) fn are_attached(&self, checks: Vec<PortCheck>) -> bool {
        let check = move || checks.iter().all(PortCheck::is_attached);
        self.background.run(check, drop).recv_timeout(PATIENCE) != Ok(false)
    }
}

fn watch(all: &Mutex<Vec<Weak<Watched>>>) {
    let mut next_round_of_all = Duration::ZERO;
    loop {
        let ports: Vec<_> = {
            let mut all = all.lock();
            all.retain(|port| port.strong_count() > 0);
            all.clone()
        };
        let is_for_all = now() >= next_round_of_all;
        if is_for_all {
            next_round_of_all = next_multiple(now(), IDLE_TICK);
        }
        let mut period = IDLE_TICK;
        for port in ports.iter().filter_map(Weak::upgrade) {
            let is_busy = port.is_busy.load(Relaxed);
            if is_busy {
                period = BUSY_TICK;
            }
            if (is_for_all || is_busy) && !port.check.is_attached() {
                port.is_lost.store(true, Relaxed);
                port.waker.wake_for_tick();
            }
        }
        thread::park_timeout(next_multiple(now(), period).saturating_sub(now()));
    }
}
