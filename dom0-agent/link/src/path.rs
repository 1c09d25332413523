//! What the way to the peer leaves of a cell: ESP's headers, and the path MTU.

use std::time::Duration;

use crate::cell::{HEADER_BYTES, TAG_BYTES};
use crate::mode::Mode;

/// The least time between two changes of the path MTU, unless cells would be lost.
pub const MTU_HOLD: Duration = Duration::from_secs(120);
/// Linux takes no path MTU below the last, for IPv4, or below 1280 for IPv6.
const PLATEAUS: [u16; 10] = [9000, 4352, 2000, 1500, 1492, 1460, 1400, 1280, 1004, 552];
const LEAST_IPV6_MTU: u16 = 1280;
const ESP_TRAILER_BYTES: u16 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Framing {
    /// The IP and ESP headers, the IV and the check value.
    pub clear_bytes: u16,
    /// What is encrypted is padded to a multiple of this.
    pub block_bytes: u16,
    /// The UDP header, and in tunnel mode an IP header.
    pub inner_bytes: u16,
}

impl Framing {
    /// AES-GCM in transport mode over IPv4.
    pub const USUAL: Self = Self { clear_bytes: 52, block_bytes: 4, inner_bytes: 8 };

    /// The longest datagram whose packet on the wire has at most `cell_bytes`.
    pub fn datagram_bytes(self, cell_bytes: u16) -> u16 {
        let blocks = cell_bytes.saturating_sub(self.clear_bytes) / self.block_bytes;
        (blocks * self.block_bytes).saturating_sub(ESP_TRAILER_BYTES + self.inner_bytes)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    pub framing: Framing,
    pub mtu: u16,
}

impl Path {
    /// As many cells, of a size that fits. To make up the rate with more of them would let anyone
    /// on the wire overload the host.
    pub fn fit(self, mode: Mode) -> Mode {
        let cell_bytes = mode.cell_bytes.min(self.mtu);
        let bits_per_sec = mode.bits_per_sec * u64::from(cell_bytes) / u64::from(mode.cell_bytes);
        Mode { bits_per_sec, cell_bytes }
    }

    /// The bytes a second that a mode has for the queue.
    pub fn capacity(self, mode: Mode) -> f64 {
        let mode = self.fit(mode);
        let datagram = usize::from(self.framing.datagram_bytes(mode.cell_bytes));
        datagram.saturating_sub(HEADER_BYTES + TAG_BYTES) as f64 * mode.cells_per_sec()
    }
}

/// Anyone on the wire can lower the path MTU, and VMs could tell by the throughput. So it takes
/// few values, and seldom changes.
pub struct PathMtu {
    /// From the largest down.
    values: Vec<u16>,
    mtu: u16,
    changed: Option<Duration>,
    has_fallen: bool,
}

impl PathMtu {
    pub fn new(cell_bytes: u16, is_ipv6: bool) -> Self {
        let least = if is_ipv6 { LEAST_IPV6_MTU } else { 0 };
        let lower = PLATEAUS.into_iter().filter(|it| (least..cell_bytes).contains(it));
        let values = [cell_bytes].into_iter().chain(lower).collect();
        Self { values, mtu: cell_bytes, changed: None, has_fallen: false }
    }

    /// To wait with a decrease would stop the link. So a second in a row goes to the lowest value,
    /// which leaves room for no third. The first is usual after a rise: the kernel forgets a path's
    /// MTU, and learns it again.
    pub fn follow(&mut self, fits: impl Fn(u16) -> bool, now: Duration) -> u16 {
        let lowest = self.values[self.values.len() - 1];
        let wanted = self.values.iter().copied().find(|mtu| fits(*mtu)).unwrap_or(lowest);
        let is_held = self.changed.is_some_and(|changed| now < changed + MTU_HOLD);
        let mtu = match (is_held, wanted < self.mtu) {
            (false, _) => wanted,
            (true, true) if self.has_fallen => lowest,
            (true, true) => wanted,
            (true, false) => self.mtu,
        };
        if mtu != self.mtu {
            (self.has_fallen, self.mtu, self.changed) = (mtu < self.mtu, mtu, Some(now));
        }
        self.mtu
    }
}
