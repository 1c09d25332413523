//! A guest whose kernel has been recognised.

use std::sync::Arc;
use std::time::Duration;

use sha2::{Digest, Sha256};
use xfilter_inspector::sys::{XF_INIT_NET, XF_NET_HASH_MIX};
use xfilter_inspector::{
    AddressSpace, Details, Found, GuestVirt, Inspector, Method, Query, Socket, Task,
};
use xfilter_profiles::{Placed, Profile};

use crate::Source;
use crate::ram::Ram;

#[derive(Clone)]
pub struct Kernel {
    pub profile: Arc<Profile>,
    pub source: Source,
    /// Tells this boot from any other.
    pub boot: u64,
}

/// Whether the recognised kernel is still the one that runs. A reboot can leave it whole in RAM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// Its clock last moved this long ago. It always has just before a packet is sent.
    Running {
        still_for: Duration,
    },
    /// RAM was added, which this view does not cover.
    Outgrown,
    Ended,
}

/// A clone reads the same guest, and can do so on another thread.
#[derive(Clone)]
pub struct Guest {
    pub kernel: Kernel,
    ram: Arc<Ram>,
    placed: Placed,
    inspector: Inspector,
    first_vitals: Vitals,
    jiffies: u64,
    ticked: Option<Duration>,
}

#[derive(Clone, Copy)]
struct Vitals {
    /// Drawn at random in each boot.
    hash_mix: [u8; 4],
    system_state: u32,
    last_page: u64,
    jiffies: u64,
}

impl Guest {
    pub(crate) fn new(
        ram: Ram,
        profile: Arc<Profile>,
        source: Source,
        placed: Placed,
    ) -> Option<Self> {
        let first_vitals = vitals(&ram, &placed)?;
        Some(Self {
            kernel: Kernel { profile, source, boot: boot_id(&placed, &first_vitals) },
            inspector: Inspector::new(placed.inspector),
            ram: Arc::new(ram),
            placed,
            first_vitals,
            jiffies: first_vitals.jiffies,
            ticked: None,
        })
    }

    /// Call this regularly, and before trusting a lookup. `now` is on any monotonic clock.
    pub fn check(&mut self, now: Duration) -> Health {
        let Some(vitals) = vitals(&self.ram, &self.placed).filter(|_| self.ram.process_lives())
        else {
            return Health::Ended;
        };
        if vitals.hash_mix != self.first_vitals.hash_mix
            || vitals.system_state != self.first_vitals.system_state
        {
            return Health::Ended;
        }
        if vitals.last_page != self.first_vitals.last_page {
            return Health::Outgrown;
        }
        if std::mem::replace(&mut self.jiffies, vitals.jiffies) != vitals.jiffies {
            self.ticked = Some(now);
        }
        Health::Running { still_for: now.saturating_sub(*self.ticked.get_or_insert(now)) }
    }

    /// Whether RAM is mapped, as opposed to read from QEMU's process.
    pub fn is_mapped(&self) -> bool {
        self.ram.is_mapped()
    }

    pub fn senders(&mut self, method: Method<'_>, queries: &[Query]) -> Vec<Found> {
        self.inspector.senders(&*self.ram, method, queries)
    }

    pub fn processes(&mut self) -> Result<Vec<Task>, xfilter_inspector::Error> {
        self.inspector.processes(&*self.ram)
    }

    pub fn process(&mut self, pid: u32) -> Result<Option<Found>, xfilter_inspector::Error> {
        self.inspector.process(&*self.ram, pid)
    }

    pub fn sockets(&mut self) -> Result<Vec<Socket>, xfilter_inspector::Error> {
        self.inspector.sockets(&*self.ram)
    }

    pub fn details(
        &mut self,
        pid: u32,
        start_ns: u64,
        with_command_line: bool,
    ) -> Result<Details, xfilter_inspector::Error> {
        self.inspector.details(&*self.ram, (pid, start_ns), with_command_line)
    }
}

fn vitals(ram: &Ram, placed: &Placed) -> Option<Vitals> {
    let profile = &placed.inspector;
    let space = AddressSpace { memory: ram, paging: profile.paging };
    let hash_mix = GuestVirt(profile.symbol[XF_INIT_NET as usize])
        + profile.field[XF_NET_HASH_MIX as usize].into();
    Some(Vitals {
        hash_mix: space.array(hash_mix)?,
        system_state: space.array(placed.system_state).map(u32::from_le_bytes)?,
        last_page: space.word(placed.last_page)?,
        jiffies: space.word(placed.jiffies)?,
    })
}

/// It is stored and exported, and its inputs are the guest's secrets, so they are hashed.
fn boot_id(placed: &Placed, vitals: &Vitals) -> u64 {
    let digest = Sha256::new()
        .chain_update(vitals.hash_mix)
        .chain_update(placed.jiffies.0.to_le_bytes())
        .chain_update(placed.inspector.direct_map.to_le_bytes())
        .finalize();
    u64::from_le_bytes(std::array::from_fn(|i| digest[i]))
}
