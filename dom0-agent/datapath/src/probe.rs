//! The agent's side of the probe, which finds a packet's socket from the host's kernel.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use bytemuck::pod_read_unaligned;
use libbpf_rs::{MapHandle, MapType, OpenMapMut, libbpf_sys as sys};
use lru::LruCache;
use memmap2::{MmapOptions, MmapRaw};
use xfilter_inspector::ProbeFinding;
use xfilter_inspector::sys::xf_probed_guest;
use xfilter_rules::RuleId;

use self::shared::*;
use crate::address_space::AddressSpaces;
use crate::{Doing, Error, HeldFrame, QUEUE_PACKETS, Ring};

#[allow(non_camel_case_types, dead_code, clippy::all, clippy::undocumented_unsafe_blocks)]
mod shared {
    use xfilter_inspector::sys::{xf_finding, xf_probed_guest};

    include!(concat!(env!("OUT_DIR"), "/probe.rs"));
}

/// More findings than the queues can have packets. Those of packets that were lost make way in time.
const MAX_FINDINGS: usize = 8 * QUEUE_PACKETS as usize;

/// It has an entry for each CPU, so one for each guest would be large on a large host.
pub(crate) fn share_scratch(map: &mut OpenMapMut<'_>) -> Result<(), Error> {
    static SCRATCH: OnceLock<Result<MapHandle, Error>> = OnceLock::new();
    let create = || {
        let sz = size_of::<sys::bpf_map_create_opts>() as _;
        let options = sys::bpf_map_create_opts { sz, ..Default::default() };
        MapHandle::create(MapType::PercpuArray, Some("scratch"), 4, map.value_size(), 1, &options)
            .doing("create the probe's scratch")
    };
    let scratch = SCRATCH.get_or_init(create).as_ref().map_err(Error::clone)?;
    map.reuse_fd(scratch.as_fd()).doing("share the probe's scratch")
}

/// A finding, with its stamp and the bytes that the stamp has replaced.
struct Stamped(ProbeFinding, u32, u32);

impl From<[u64; size_of::<xf_stamped>() / 8]> for Stamped {
    fn from(words: [u64; size_of::<xf_stamped>() / 8]) -> Self {
        // SAFETY: the struct is made of integers alone.
        let record: xf_stamped = unsafe { std::mem::transmute(words) };
        Self(record.finding, record.stamp, record.original)
    }
}

pub struct Probe {
    mapping: MmapRaw,
    spaces: Result<Arc<AddressSpaces>, Error>,
    findings: Ring<Stamped>,
    /// By stamp. A packet that the kernel splits on its way here needs its finding several times.
    waiting: LruCache<u32, (ProbeFinding, u32)>,
}

macro_rules! word {
    ($probe:expr, $($place:tt)+) => {
        // SAFETY: the mapping holds an aligned `xf_probe` for as long as `$probe` lives, and this
        // side touches the word only atomically.
        unsafe { AtomicU64::from_ptr(&raw mut (*$probe.shared()).$($place)+) }
    };
}

impl Probe {
    pub(crate) fn open(
        map: &MapHandle,
        findings: MapHandle,
        spaces: Result<Arc<AddressSpaces>, Error>,
    ) -> Result<Self, Error> {
        let mapping = MmapOptions::new().len(size_of::<xf_probe>()).map_raw(&map.as_fd());
        let probe = Self {
            mapping: mapping.doing("map the probe's state")?,
            spaces,
            findings: Ring::open::<[u64; size_of::<xf_stamped>() / 8]>(findings)?,
            waiting: LruCache::unbounded(),
        };
        probe.follow([]);
        Ok(probe)
    }

    fn shared(&self) -> *mut xf_probe {
        self.mapping.as_mut_ptr().cast()
    }

    fn current(&self) -> usize {
        usize::from(word!(self, current).load(SeqCst) & 1 == 1)
    }

    /// Lets it read a guest. `qemu` is a file in /proc of the process that has the guest's RAM. That
    /// lasts until the guest reboots, even if the agent ends.
    pub fn aim(&self, qemu: BorrowedFd<'_>, guest: &xf_probed_guest) -> Result<(), Error> {
        let number = self.spaces.clone().and_then(|spaces| spaces.number_of(qemu));
        let address_space = number.inspect_err(|_| self.stop())?;
        let next = 1 - self.current();
        // SAFETY: it lies in the mapping, and only the agent writes it.
        let last_boot = unsafe { (*self.shared()).targets[self.current()].guest.boot };
        let is_same_guest = self.is_aimed() && last_boot == guest.boot;
        let target = xf_target { address_space, guest: *guest };
        // SAFETY: it lies in the mapping, and no program reads it until the change below.
        unsafe { (&raw mut (*self.shared()).targets[next]).write_volatile(target) };
        word!(self, current).store(next as u64, SeqCst);
        if !is_same_guest {
            word!(self, listed_ns).store(0, SeqCst);
        }
        Ok(())
    }

    pub fn stop(&self) {
        word!(self, targets[self.current()].address_space).store(0, SeqCst);
    }

    pub fn is_aimed(&self) -> bool {
        word!(self, targets[self.current()].address_space).load(SeqCst) != 0
    }

    /// Whether it has looked for the guest's transmit queues, and found none.
    pub fn finds_no_queue(&self) -> bool {
        word!(self, listed_ns).load(SeqCst) != 0 && word!(self, queue_count).load(SeqCst) == 0
    }

    /// How many packets it has decided by their senders.
    pub fn decided(&self) -> u64 {
        word!(self, decided).load(SeqCst)
    }

    /// Tells it of a process that has sent, which may be too old for it to think of.
    pub fn suggest(&self, process: u64) {
        const LAST: usize = XF_LIKELY_SENDERS as usize - 1;
        if (0..LAST).all(|at| word!(self, senders[at]).load(SeqCst) != process) {
            word!(self, senders[LAST]).store(process, SeqCst);
        }
    }

    /// What the first few of these rules deny is held, and not dropped at once.
    pub fn follow(&self, rules: impl IntoIterator<Item = RuleId>) {
        let mut rules = rules.into_iter();
        for at in 0..XF_FOLLOWED_RULES as usize {
            word!(self, followed[at]).store(rules.next().unwrap_or(0), SeqCst);
        }
    }

    /// Puts the finding in the place of the frame's stamp. `None` if the finding has been lost, and
    /// with it a part of the frame.
    pub(crate) fn unstamp(&mut self, mut held: HeldFrame) -> Option<HeldFrame> {
        let stamp = held.frame_mut().get_mut(XF_STAMP_OFFSET as usize..);
        let Some(stamp) = stamp.and_then(<[u8]>::first_chunk_mut::<4>) else { return Some(held) };
        if u32::from(stamp[0]) != XF_STAMPED {
            return Some(held);
        }
        for Stamped(finding, stamp, original) in self.findings.take() {
            self.waiting.put(stamp, (finding, original));
            if self.waiting.len() > MAX_FINDINGS {
                self.waiting.pop_lru();
            }
        }
        let &(finding, original) = self.waiting.peek(&pod_read_unaligned(stamp))?;
        *stamp = original.to_ne_bytes();
        held.finding = Some(finding);
        Some(held)
    }

    /// Call it when no packet has been held for a while.
    pub fn forget_findings(&mut self) {
        if !self.waiting.is_empty() {
            self.waiting = LruCache::unbounded();
        }
    }
}
