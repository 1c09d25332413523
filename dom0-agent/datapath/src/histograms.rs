//! The counts of header fields' values, which the agent shares with the programs.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32};

use libbpf_rs::MapHandle;
use memmap2::{MmapOptions, MmapRaw};
use xfilter_detectors::{Histogram, Needs};
use xfilter_model::{Field, MAX_BINS};

use crate::shared::{XF_FIELDS, XF_MAX_BINS, xf_histogram, xf_histograms};
use crate::{Doing, Error};

const BINS: usize = XF_MAX_BINS as usize;
const _: () = assert!(MAX_BINS == XF_MAX_BINS && Field::ALL.len() == XF_FIELDS as usize);
const _: () = assert!(size_of::<Shared>() == size_of::<xf_histogram>());

/// An `xf_histogram`, as this side may touch it.
#[repr(C)]
struct Shared {
    changes: AtomicU32,
    bins: [AtomicU32; BINS],
    marks: [AtomicU8; BINS],
}

/// A field's counts as they were last read.
#[derive(Default)]
struct Taken {
    changes: u32,
    bins: Vec<u32>,
}

pub struct Histograms {
    mapping: MmapRaw,
    taken: RefCell<BTreeMap<Field, Taken>>,
}

/// Queues that race can set a count back.
fn growth((count, taken): (&AtomicU32, &mut u32)) -> u64 {
    let before = std::mem::replace(taken, count.load(Relaxed));
    taken.wrapping_sub(before).cast_signed().try_into().unwrap_or(0)
}

impl Histograms {
    pub(crate) fn map(map: &MapHandle) -> Result<Self, Error> {
        let mapping = MmapOptions::new().len(size_of::<xf_histograms>()).map_raw(&map.as_fd());
        let histograms =
            Self { mapping: mapping.doing("map the histograms")?, taken: RefCell::default() };
        histograms.mark(&[]);
        Ok(histograms)
    }

    fn of(&self, field: Field) -> &Shared {
        // SAFETY: the mapping begins with an aligned `xf_histogram` for each field, and lives as long
        // as `self`. Any bytes are valid for atomics.
        unsafe { &*self.mapping.as_ptr().cast::<Shared>().add(field as usize) }
    }

    /// What has been counted in these fields and bins since they were last taken.
    pub fn take(&self, Needs { fields, bins, .. }: &Needs) -> Vec<(Field, Histogram)> {
        let mut taken = self.taken.borrow_mut();
        let of = |field: Field| {
            let (shared, taken) = (self.of(field), taken.entry(field).or_default());
            let used = &shared.bins[..field.bins(*bins)];
            taken.bins.resize(taken.bins.len().max(used.len()), 0);
            let bins = used.iter().zip(&mut taken.bins).map(growth).collect();
            (field, Histogram { bins, changes: growth((&shared.changes, &mut taken.changes)) })
        };
        fields.iter().copied().map(of).collect()
    }

    pub(crate) fn mark(&self, marks: &[(Field, Vec<bool>)]) {
        for field in Field::ALL.iter().copied() {
            let wanted = marks.iter().find(|(its, _)| *its == field).map_or(&[][..], |it| &it.1);
            for (bin, mark) in self.of(field).marks.iter().enumerate() {
                mark.store(wanted.get(bin).copied().unwrap_or(false).into(), Relaxed);
            }
        }
    }
}
