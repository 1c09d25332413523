//! A guest whose kernel has been recognised.

use std::sync::Arc;
use std::time::Duration;

use sha2::{Digest, Sha256};
use xfilter_inspector::sys::{XF_PROBE_FIELD_COUNT, xf_profile};
use xfilter_inspector::{
    AddressSpace, Block, Cgroups, Details, Doubt, Found, GuestVirt, Inspector, Method,
    ProbeFinding, Query, Socket, Task, Who,
};
use xfilter_profiles::{Image, ModuleWatch, Names, Placed, Profile, Tables};

use crate::hardware::Ram;
use crate::xen::Hypercall;
use crate::{Error, Source};

#[derive(Clone)]
pub struct Kernel {
    pub profile: Arc<Profile>,
    pub source: Source,
    /// Tells this boot from any other.
    pub boot: u64,
}

/// Whether the recognised kernel is still the one that runs. A reboot can leave it whole in RAM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Liveness {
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
    pub(crate) ram: Arc<dyn Ram>,
    probe_fields: Option<[u32; XF_PROBE_FIELD_COUNT as usize]>,
    /// Under Xen, the way to its inspector, or why there is none.
    in_xen: Option<Result<Arc<Hypercall>, String>>,
    placed: Placed,
    pub(crate) modules: ModuleWatch,
    inspector: Inspector,
    first_vitals: Vitals,
    jiffies: u64,
    ticked: Option<Duration>,
}

#[derive(Clone, Copy)]
struct Vitals {
    boot_mark: [u8; 4],
    system_state: u32,
    end_of_ram: u64,
    jiffies: u64,
}

impl Guest {
    pub(crate) fn new(
        ram: Arc<dyn Ram>,
        profile: Arc<Profile>,
        source: Source,
        placed: Placed,
    ) -> Option<Self> {
        let first_vitals = vitals(&*ram, &placed)?;
        Some(Self {
            probe_fields: profile.probe_fields().ok(),
            kernel: Kernel { profile, source, boot: boot_id(&placed, &first_vitals) },
            inspector: Inspector::new(placed.inspector),
            ram,
            in_xen: None,
            placed,
            modules: ModuleWatch::default(),
            first_vitals,
            jiffies: first_vitals.jiffies,
            ticked: None,
        })
    }

    pub(crate) fn look_up_through(&mut self, hypercall: Result<Hypercall, Error>) {
        let load = |hypercall: Hypercall| {
            hypercall.load(&self.placed.inspector, self.profile_tag()).map(|()| Arc::new(hypercall))
        };
        self.in_xen = Some(hypercall.and_then(load).map_err(|error| error.to_string()));
    }

    /// Call this regularly, and before trusting a lookup. `now` is on any monotonic clock.
    pub fn check(&mut self, now: Duration) -> Liveness {
        let Some(vitals) =
            self.ram.refresh(now).then(|| vitals(&*self.ram, &self.placed)).flatten()
        else {
            return Liveness::Ended;
        };
        if vitals.boot_mark != self.first_vitals.boot_mark
            || vitals.system_state != self.first_vitals.system_state
        {
            return Liveness::Ended;
        }
        if vitals.end_of_ram != self.first_vitals.end_of_ram {
            return Liveness::Outgrown;
        }
        if std::mem::replace(&mut self.jiffies, vitals.jiffies) != vitals.jiffies {
            self.ticked = Some(now);
        }
        Liveness::Running { still_for: now.saturating_sub(*self.ticked.get_or_insert(now)) }
    }

    /// Returns whether the profile has gained the types of a module that was loaded meanwhile.
    pub fn learn_modules(&mut self) -> bool {
        let space = AddressSpace { memory: &*self.ram, paging: self.placed.inspector.paging };
        let text = self.placed.text();
        let Some(profile) = self.modules.look(&self.kernel.profile, (&space, text), Names::own)
        else {
            return false;
        };
        self.ram.shed();
        let Ok(resolved) = profile.resolve(text) else { return false };
        self.placed.inspector.field = resolved.field;
        self.inspector = Inspector::new(self.placed.inspector);
        (self.probe_fields, self.kernel.profile) = (profile.probe_fields().ok(), profile.into());
        true
    }

    /// What Xen and a helper know the profile by. It changes with each boot, and as modules are learnt.
    pub fn profile_tag(&self) -> u64 {
        self.kernel.boot.wrapping_add(self.kernel.profile.layout.len() as u64)
    }

    pub fn cgroups(&mut self) -> Cgroups {
        self.inspector.cgroups(&*self.ram)
    }

    /// How RAM is read: `mapped`, `process`, `foreign` or `libvmi`.
    pub fn access(&self) -> &'static str {
        self.ram.access()
    }

    /// Gives up the mappings that have been made so far.
    pub fn shed(&self) {
        self.ram.shed();
    }

    fn hypercall(&self) -> Option<&Hypercall> {
        self.in_xen.as_ref()?.as_deref().ok()
    }

    pub fn is_inspected_in_xen(&self) -> bool {
        self.hypercall().is_some()
    }

    pub fn why_not_in_xen(&self) -> Option<&str> {
        self.in_xen.as_ref()?.as_ref().err().map(String::as_str)
    }

    /// The senders of the first queries, at least one, and how many of those the hypervisor found.
    /// What is beyond its bounds is done here.
    pub fn senders(&mut self, method: Method<'_>, queries: &[Query]) -> (Vec<Found>, usize) {
        let Some(xen) = self.hypercall() else {
            return (self.inspector.senders(&*self.ram, method, queries), 0);
        };
        let profile = (&self.placed.inspector, self.profile_tag());
        let mut found = xen.senders(profile, method, queries);
        // A guest that is paused in the middle of a change looks the same at every try.
        let is_sound = |found: &&Found| found.who != Who::Unknown(Doubt::Torn);
        let in_xen = found.iter().take_while(is_sound).count();
        found.truncate(in_xen);
        // Each such flow may take long, and the caller has other duties. A traversal serves them all.
        let most = if matches!(method, Method::Tables) { 1 } else { queries.len() };
        if let Some(rest) = queries[in_xen..].chunks(most.max(1)).next() {
            found.extend(self.inspector.senders(&*self.ram, method, rest));
        }
        (found, in_xen)
    }

    /// The sender of a packet whose socket the probe has found.
    pub fn probed_sender(&mut self, query: &Query, finding: &ProbeFinding) -> Option<Found> {
        Some(self.inspector.probed_sender(
            &*self.ram,
            self.probe_fields.as_ref()?,
            (query, finding),
        ))
    }

    /// The process that a lookup last had to search for.
    pub fn last_holder(&self) -> Option<GuestVirt> {
        self.inspector.last_holder()
    }

    /// Its value, and its address in the direct map.
    pub(crate) fn boot_mark(&self) -> Option<(u32, GuestVirt)> {
        let space = AddressSpace { memory: &*self.ram, paging: self.placed().paging };
        let phys = space.translate(self.placed.boot_mark).phys?;
        let value = u32::from_le_bytes(self.first_vitals.boot_mark);
        Some((value, GuestVirt(self.placed().direct_map) + phys.0))
    }

    /// Blocks of the kernel's virtual memory, or `None` for those that are not mapped.
    pub fn copy(&self, addresses: &[GuestVirt]) -> Vec<Option<Block>> {
        let space = AddressSpace { memory: &*self.ram, paging: self.placed.inspector.paging };
        let by_xen = self.hypercall().and_then(|xen| xen.copy(space.paging, addresses));
        by_xen.unwrap_or_else(|| addresses.iter().map(|at| space.array(*at)).collect())
    }

    /// The profile as the inspector has it.
    pub fn placed(&self) -> &xf_profile {
        &self.placed.inspector
    }

    /// A profile for another build of the inspector, which uses `names`, and where the image starts.
    pub fn profile_with(&self, names: Names) -> Result<(Profile, GuestVirt), Error> {
        let (all, text) = (Names::own().and(names), self.placed.text());
        if all == Names::own() {
            return Ok((Profile::clone(&self.kernel.profile), text));
        }
        let space = AddressSpace { memory: &*self.ram, paging: self.placed.inspector.paging };
        let profile =
            Tables::read(&Image::locate(space.memory, space.paging)?, &all)?.profile(&all)?;
        let extended = ModuleWatch::new(&profile).look(&profile, (&space, text), || all);
        Ok((extended.unwrap_or(profile), text))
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

fn vitals(ram: &dyn Ram, placed: &Placed) -> Option<Vitals> {
    let space = AddressSpace { memory: ram, paging: placed.inspector.paging };
    Some(Vitals {
        boot_mark: space.array(placed.boot_mark)?,
        system_state: space.array(placed.system_state).map(u32::from_le_bytes)?,
        end_of_ram: space.word(placed.end_of_ram)?,
        jiffies: space.word(placed.jiffies)?,
    })
}

/// It is stored and exported, and its inputs are the guest's secrets, so they are hashed.
fn boot_id(placed: &Placed, vitals: &Vitals) -> u64 {
    let digest = Sha256::new()
        .chain_update(vitals.boot_mark)
        .chain_update(placed.jiffies.0.to_le_bytes())
        .chain_update(placed.inspector.direct_map.to_le_bytes())
        .finalize();
    u64::from_le_bytes(std::array::from_fn(|i| digest[i]))
}
