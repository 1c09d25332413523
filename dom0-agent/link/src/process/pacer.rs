//! The thread that sends cells on time. Its only work on the VMs' packets is to copy them.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nix::libc;
use rand::RngExt;
use rand::rngs::StdRng;

use super::link_state::LinkState;
use super::status::Sent;
use crate::{
    Burst, Controller, Demand, Link, MAX_CELL_BYTES, Outbound, Outlet, Path, SLOT, Schedule,
};

pub struct Pacer<'a> {
    live: &'a LinkState,
    blur: Duration,
    random: StdRng,
    outbound: Outbound,
    controller: Controller,
    schedule: Schedule,
    path: Path,
    slot_end: Duration,
    /// When the demand was last taken, and the packets and bytes offered until then.
    offered: (Duration, u64, u64),
    sent: Sent,
    buffer: Vec<u8>,
}

/// Returns whether the calling thread has it.
fn ask_for_real_time() -> bool {
    let _ = nix::sys::prctl::set_timerslack(1);
    let priority = libc::sched_param { sched_priority: 1 };
    // SAFETY: the kernel only reads `priority`.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &raw const priority) == 0 }
}

impl<'a> Pacer<'a> {
    pub fn new(link: &Link, live: &'a LinkState, outlet: Outlet) -> Self {
        let mut random: StdRng = rand::make_rng();
        let controller = Controller::new(link.modes.clone(), link.budget, link.burst_gap);
        let (path, now) = (live.pacer.lock().path, live.start.elapsed());
        let mut pacer = Self {
            live,
            blur: link.blur,
            outbound: Outbound::new(outlet, random.random()),
            random,
            schedule: Schedule::new(path.fit(controller.mode()), link.timing, link.burst_gap, now),
            controller,
            path,
            slot_end: now + SLOT,
            offered: (now, 0, 0),
            sent: Sent { is_real_time: ask_for_real_time(), ..Sent::default() },
            buffer: vec![0; MAX_CELL_BYTES.into()],
        };
        pacer.publish();
        pacer
    }

    pub fn run(mut self) -> ! {
        loop {
            self.sent.missed_cells += self.schedule.skip_if_behind(self.live.start.elapsed());
            while self.schedule.end_of_next() > self.slot_end {
                self.end_slot();
            }
            let burst = self.schedule.next(&mut self.random);
            std::thread::sleep(burst.due.saturating_sub(self.live.start.elapsed()));
            self.send(burst);
        }
    }

    fn send(&mut self, burst: Burst) {
        let (live, cell_bytes) = (self.live, self.schedule.mode().cell_bytes);
        if !live.is_up() {
            self.outbound.outlet.clear();
        }
        if !live.is_secure.load(Relaxed) {
            return;
        }
        let cell = &mut self.buffer[..self.path.framing.datagram_bytes(cell_bytes).into()];
        for index in 0..burst.cells {
            let carried = self.outbound.fill(cell, live.greeting());
            if index == 0 {
                let error = live.start.elapsed().saturating_sub(burst.due);
                self.schedule.note_error(error);
                let errors = &mut self.sent.timing_error;
                if carried == 0 { &mut errors.idle } else { &mut errors.loaded }.note(error);
            }
            match live.wire.send(cell) {
                Ok(()) => {
                    self.sent.cells += 1;
                    self.sent.dummy_cells += u64::from(carried == 0);
                    self.sent.wire_bytes += u64::from(cell_bytes);
                    self.sent.carried_bytes += carried as u64;
                }
                Err(errno) => {
                    self.sent.failed_cells += 1;
                    self.sent.failure = Some(errno);
                }
            }
        }
    }

    /// Runs after the slot's last burst. A new mode starts at the slot's end, to the nanosecond.
    fn end_slot(&mut self) {
        let (live, before) = (self.live, self.controller.mode());
        let offered = (
            live.start.elapsed(),
            live.offered_packets.load(Relaxed),
            live.offered_bytes.load(Relaxed),
        );
        let (then, packets, bytes) = std::mem::replace(&mut self.offered, offered);
        // After a stall, slots end in quick succession.
        let secs = (offered.0 - then).max(SLOT / 2).as_secs_f64();
        let demand = Demand {
            packets_per_sec: (offered.1 - packets) as f64 / secs,
            bytes_per_sec: (offered.2 - bytes) as f64 / secs,
            backlog_bytes: self.outbound.outlet.backlog_bytes() as f64,
        };
        if let Some(exchange) = live.pacer.try_lock() {
            self.path = exchange.path;
        }
        let mode = self.controller.step(demand, self.path);
        self.sent.mode_changes += u64::from(mode != before);
        if self.path.fit(mode) != self.schedule.mode() {
            self.schedule.restart(self.path.fit(mode), self.slot_end);
        }
        self.slot_end += SLOT;
        self.publish();
    }

    fn publish(&mut self) {
        let mode = self.schedule.mode();
        self.outbound.set_window(mode.cells_to_fill(self.blur));
        self.live.bits_per_sec.store(mode.bits_per_sec, Relaxed);
        (self.sent.bits_per_sec, self.sent.cell_bytes) = (mode.bits_per_sec, mode.cell_bytes);
        self.sent.saved_changes = self.controller.budget().tokens();
        self.sent.queued_bytes = self.outbound.outlet.backlog_bytes() as u64;
        if let Some(mut exchange) = self.live.pacer.try_lock() {
            exchange.sent = self.sent;
        }
    }
}
