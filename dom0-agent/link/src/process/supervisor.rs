//! Keeps watch over a link's IPsec and path MTU, and knows its state.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};

use super::esp::{self, Templates};
use super::link_state::LinkState;
use super::status::{Counters, Leak, Mode, Running, Sent, State, Status};
use crate::{Framing, Link, Path, PathMtu, Timing};

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// Overhead and failures are taken over this many checks.
const RECENT_CHECKS: usize = 10;

pub struct Supervisor<'a> {
    link: &'a Link,
    live: &'a LinkState,
    /// Those that the socket has.
    templates: Option<Templates>,
    esp: Result<Framing, String>,
    mtu: PathMtu,
    next_check: Duration,
    recent: VecDeque<Sent>,
}

impl<'a> Supervisor<'a> {
    pub fn new(link: &'a Link, live: &'a LinkState) -> Self {
        Self {
            link,
            live,
            templates: None,
            esp: Err("IPsec has not been checked".into()),
            mtu: PathMtu::new(link.modes.top().cell_bytes, link.local.is_ipv6()),
            next_check: Duration::ZERO,
            recent: VecDeque::new(),
        }
    }

    /// To be called several times a second.
    pub fn review(&mut self) {
        let (live, now) = (self.live, self.live.start.elapsed());
        if now >= self.next_check {
            self.next_check = now + CHECK_EVERY;
            self.esp = self.check_esp().map_err(|error| format!("{error:#}"));
            self.recent.truncate(RECENT_CHECKS - 1);
            self.recent.push_front(live.pacer.lock().sent);
        }
        if let (&Ok(framing), Some(room)) = (&self.esp, live.wire.room()) {
            let mtu = self.mtu.follow(|mtu| i32::from(framing.datagram_bytes(mtu)) <= room, now);
            live.pacer.lock().path = Path { framing, mtu };
        }
        live.is_secure.store(self.esp.is_ok(), Relaxed);
    }

    fn check_esp(&mut self) -> Result<Framing> {
        let (wire, local, peer) = (&self.live.wire, self.link.local.ip(), self.link.peer.ip());
        let found = esp::templates(local, peer);
        let wanted = found.as_ref().ok().copied();
        if wanted != self.templates {
            self.live.is_secure.store(false, Relaxed);
            wire.require(wanted.as_ref())?;
            self.templates = wanted;
        }
        let templates = found?;
        let framing = esp::framing(&templates, local, peer);
        self.live.is_secure.fetch_and(framing.is_ok(), Relaxed);
        let connected = wire.connect();
        let framing = framing?;
        connected.with_context(|| format!("cannot reach {peer} from {local} under ESP"))?;
        Ok(framing)
    }

    pub fn state(&self) -> (State, Option<String>) {
        let sent = self.live.pacer.lock().sent;
        let earlier = self.recent.back().copied().unwrap_or_default();
        let failure = sent.failure.filter(|_| sent.failed_cells > earlier.failed_cells);
        let failure = failure.map(|errno| format!("some cells cannot be sent ({})", errno.desc()));
        let is_behind = sent.missed_cells > earlier.missed_cells;
        let behind = "the host has not kept the rate, which can show its load on the wire";
        let peer = self.link.peer;
        match &self.esp {
            Err(reason) => (State::NoEsp, Some(reason.clone())),
            _ if self.live.is_up() => (State::Up, failure.or(is_behind.then(|| behind.into()))),
            _ if self.live.greeting().hears => {
                (State::NoPeer, failure.or(Some(format!("{peer} is heard, but does not hear"))))
            }
            _ => (State::NoPeer, failure.or(Some(format!("no cell from {peer} answers ours")))),
        }
    }

    pub fn status(&self) -> Status {
        let (link, budget, (state, reason)) = (self.link, &self.link.budget, self.state());
        let (path, sent) = {
            let exchange = self.live.pacer.lock();
            (exchange.path, exchange.sent)
        };
        let earlier = self.recent.back().copied().unwrap_or_default();
        let wire_bytes = sent.wire_bytes - earlier.wire_bytes;
        let carried_bytes = sent.carried_bytes - earlier.carried_bytes;
        let modes = link.modes.all().len();
        let running = Running {
            local: link.local.ip(),
            peer: link.peer.ip(),
            policy: if link.is_on_demand { "on-demand" } else { "padded" }.into(),
            timing: if link.timing == Timing::Random { "random" } else { "fixed" }.into(),
            real_time: sent.is_real_time,
            mode: Mode { bits_per_sec: sent.bits_per_sec, cell_bytes: sent.cell_bytes },
            path_mtu: path.mtu,
            overhead: (wire_bytes > 0).then(|| 1.0 - carried_bytes as f64 / wire_bytes as f64),
            queued_bytes: sent.queued_bytes,
            leak: Leak {
                bits_per_sec: budget.bits_per_sec(),
                reserve_bits: budget.reserve_bits(),
                modes,
                secs_per_change: (modes > 1).then(|| budget.time_per_token().as_secs_f64()),
                saved_changes: (modes > 1).then_some(sent.saved_changes),
            },
            timing_error: sent.timing_error,
            counters: self.counters(&sent),
        };
        Status { name: link.name.clone(), state, reason, running: Some(running) }
    }

    fn counters(&self, sent: &Sent) -> Counters {
        let (live, inward) = (self.live, *self.live.inward.lock());
        Counters {
            mode_changes: sent.mode_changes,
            offered_packets: live.offered_packets.load(Relaxed),
            dropped_packets: live.dropped_packets.load(Relaxed),
            refused_packets: live.refused_packets.load(Relaxed) + inward.refused_packets,
            sent_cells: sent.cells,
            dummy_cells: sent.dummy_cells,
            missed_cells: sent.missed_cells,
            failed_cells: sent.failed_cells,
            wire_bytes: sent.wire_bytes,
            carried_bytes: sent.carried_bytes,
            received_cells: inward.cells.cells,
            bad_cells: inward.cells.bad_cells,
            stale_cells: inward.cells.stale_cells,
            reordered_cells: inward.cells.reordered_cells,
            lost_cells: inward.cells.lost_cells,
            blurred_cells: inward.cells.blurred_cells,
            sessions: inward.cells.sessions,
            delivered_packets: inward.packets,
            delivered_bytes: inward.bytes,
        }
    }
}
