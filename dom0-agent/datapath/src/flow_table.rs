//! The table of flows, in memory that is shared with the programs. `bpf/flows.h` describes it.

use std::hash::{BuildHasher, RandomState};
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use libbpf_rs::MapHandle;
use memmap2::{MmapOptions, MmapRaw};

use crate::shared::*;
use crate::{Doing, Error};

const WAYS: usize = XF_FLOW_WAYS as usize;

pub(crate) struct FlowTable {
    mapping: MmapRaw,
    secret: [u64; 5],
}

/// The programs change an entry at any time, so it is only ever copied in and out.
#[derive(Clone, Copy)]
struct Way<'a> {
    tag: &'a AtomicU32,
    entry: *mut xf_flow_entry,
}

impl Way<'_> {
    fn read(self) -> xf_flow_entry {
        // SAFETY: it lies in the mapping that `tag` borrows, and any bytes are a valid entry.
        unsafe { self.entry.read_volatile() }
    }

    fn write(self, entry: xf_flow_entry) {
        // SAFETY: as above.
        unsafe { self.entry.write_volatile(entry) }
    }

    /// The verdict counts only once all of it is there.
    fn write_flow(self, flow: xf_flow) {
        // SAFETY: as above.
        unsafe {
            let place = &raw mut (*self.entry).flow;
            (&raw mut (*place).generation).write_volatile(0);
            place.write_volatile(xf_flow { generation: 0, ..flow });
            (&raw mut (*place).generation).write_volatile(flow.generation);
        }
    }
}

impl FlowTable {
    pub fn map(map: &MapHandle) -> Result<Self, Error> {
        let mapping = MmapOptions::new().len(size_of::<xf_flow_table>()).map_raw(&map.as_fd());
        let mapping = mapping.doing("map the table of flows")?;
        // SAFETY: the table begins with its secret, which the programs only read.
        let secret = unsafe { &mut *mapping.as_mut_ptr().cast::<[u64; 5]>() };
        // An earlier agent's entries are found only by its secret.
        if *secret == [0; 5] {
            *secret = std::array::from_fn(|i| RandomState::new().hash_one(i));
        }
        Ok(Self { secret: *secret, mapping })
    }

    fn table(&self) -> *mut xf_flow_table {
        self.mapping.as_mut_ptr().cast()
    }

    fn clock(&self) -> &AtomicU32 {
        // SAFETY: it lies in the mapping, and is touched only atomically.
        unsafe { AtomicU32::from_ptr(&raw mut (*self.table()).clock) }
    }

    fn set(&self, index: usize) -> [Way<'_>; WAYS] {
        // SAFETY: the indices are checked, and a tag is touched only atomically.
        std::array::from_fn(|way| unsafe {
            let set = &raw mut (*self.table()).sets[index];
            let tag = AtomicU32::from_ptr(&raw mut (*set).tags[way]);
            Way { tag, entry: &raw mut (*set).ways[way] }
        })
    }

    /// The key's set and its tag.
    #[expect(clippy::cast_possible_truncation, reason = "both are parts of the hash")]
    fn place(&self, key: &xf_key) -> ([Way<'_>; WAYS], u32) {
        let words = bytemuck::cast::<_, [u64; 5]>(*key).into_iter().zip(self.secret);
        let words = words.map(|(word, secret)| word.wrapping_add(secret));
        let sum = words.map(|word| (word >> 32) * (word & 0xffff_ffff)).fold(0, u64::wrapping_add);
        let hash = (sum ^ sum >> 32).wrapping_mul(XF_FLOW_SPREAD);
        (self.set((hash >> (64 - XF_FLOW_SET_BITS)) as usize), (hash >> 16) as u32 | 1)
    }

    pub fn get(&self, key: &xf_key) -> Option<xf_flow> {
        let (ways, tag) = self.place(key);
        let entry = ways.into_iter().find(|way| way.tag.load(SeqCst) == tag)?.read();
        (entry.key == *key).then_some(entry.flow)
    }

    pub fn put(&self, key: &xf_key, flow: xf_flow) {
        let (ways, tag) = self.place(key);
        let flow = xf_flow { used: self.clock().fetch_add(1, SeqCst), ..flow };
        let claim = |way: &Way<'_>| {
            let (its_tag, its) = (way.tag.load(SeqCst), way.read().flow);
            let weight = if its.generation == 0 { XF_UNJUDGED_AGE_SHIFT } else { 0 };
            let age = flow.used.wrapping_sub(its.used).cast_signed();
            (its_tag == tag, its_tag == 0, i64::from(age) << weight)
        };
        let way = ways.into_iter().rev().max_by_key(claim).expect("a set has ways");
        let is_there = way.tag.load(SeqCst) == tag && way.read().key == *key;
        if is_there {
            way.write_flow(flow);
        } else {
            way.tag.store(0, SeqCst);
            way.write(xf_flow_entry { key: *key, flow });
        }
        way.tag.store(tag, SeqCst);
        let now = way.read();
        let verdict = |it: xf_flow| (it.verdict, it.generation, it.socket, it.opener);
        if now.key != *key || (!is_there && verdict(now.flow) != verdict(flow)) {
            way.tag.store(0, SeqCst);
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = xf_flow_entry> {
        let ways = (0..1 << XF_FLOW_SET_BITS).flat_map(|index| self.set(index));
        ways.filter(|way| way.tag.load(SeqCst) != 0).map(Way::read)
    }
}
