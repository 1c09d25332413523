//! The thread that tells the toolstacks of new taps, sooner than their own events could.
//!
//! libvirt and Incus name a tap at will, set its rate limit, and only then hand it to a QEMU. So that is
//! the first moment at which its VM is known, and at which a filter cannot be in the limit's way.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use xfilter_datapath::{Interfaces, TapChange, TapChanges};

use crate::{Process, Protected, Toolstack};

/// A tap that no QEMU holds by then is no VM's.
const PATIENCE: Duration = Duration::from_secs(60);
const SHORTEST_PAUSE: Duration = Duration::from_millis(2);

struct Search {
    interfaces: Interfaces,
    /// With when each appeared.
    taps: HashMap<String, Instant>,
    /// Descriptors that were open at the last round. With hundreds of QEMUs, to read all takes long.
    seen: HashSet<(Process, i32)>,
    next_round: Instant,
    /// A descriptor's number may have been used again meanwhile, so all are read then.
    next_full_round: Instant,
}

impl Search {
    fn add(&mut self, tap: String) {
        self.taps.insert(tap, Instant::now());
        self.next_full_round = Instant::now();
    }

    /// The taps that QEMUs have come to hold.
    fn round(&mut self) -> Vec<(Process, String)> {
        let (start, mut before) = (Instant::now(), std::mem::take(&mut self.seen));
        let is_full = start >= self.next_full_round;
        before.retain(|_| !is_full);
        let is_qemu = |name: String| name.starts_with("qemu") || name == "kvm";
        for qemu in Process::all().filter(|it| is_qemu(it.name())) {
            self.seen.extend(qemu.descriptors().into_iter().flatten().map(|it| (qemu, it)));
        }
        let held = self.seen.difference(&before).filter_map(|&(qemu, descriptor)| {
            let tap = qemu.tap_at(descriptor, &self.interfaces)?;
            (qemu.shares_our_network() && self.taps.remove(&tap).is_some()).then_some((qemu, tap))
        });
        let held = held.collect();
        self.taps.retain(|_, since| since.elapsed() < PATIENCE);
        let age = self.taps.values().map(Instant::elapsed).min().unwrap_or_default();
        // It takes a third of a core at most, and less the longer a tap has waited.
        self.next_round = Instant::now() + SHORTEST_PAUSE.max(age / 20).max(2 * start.elapsed());
        if is_full {
            self.next_full_round = Instant::now() + (10 * SHORTEST_PAUSE).max(10 * start.elapsed());
        }
        held
    }
}

pub(crate) fn follow(toolstacks: &[Arc<dyn Toolstack>], vms: &dyn Protected) -> io::Result<()> {
    let changes = TapChanges::subscribe()?;
    let mut search = Search {
        interfaces: Interfaces::open()?,
        taps: HashMap::new(),
        seen: HashSet::new(),
        next_round: Instant::now(),
        next_full_round: Instant::now(),
    };
    loop {
        let pause = search.next_round.saturating_duration_since(Instant::now());
        let news =
            changes.wait((!search.taps.is_empty()).then_some(pause + Duration::from_millis(1)))?;
        let needed = || toolstacks.iter().filter(|it| it.is_needed(vms));
        for change in news {
            needed().for_each(|toolstack| toolstack.hear_of_tap(&change));
            match change {
                TapChange::Added(tap) if needed().any(|it| it.hands_taps_over()) => search.add(tap),
                TapChange::Removed(tap) => drop(search.taps.remove(&tap)),
                _ => {}
            }
        }
        if !search.taps.is_empty() && Instant::now() >= search.next_round {
            for (qemu, tap) in search.round() {
                needed().for_each(|toolstack| toolstack.hear_of_handover(qemu, &tap));
            }
        }
    }
}
