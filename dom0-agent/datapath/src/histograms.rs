//! The counts of header fields' values, which the agent shares with the programs.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::Relaxed};

use libbpf_rs::MapHandle;
use memmap2::{MmapOptions, MmapRaw};
use xfilter_detectors::{Field, Histogram, MAX_BINS, Needs};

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

pub struct Histograms(MmapRaw);

fn take(count: &AtomicU32) -> u64 {
    // Most are zero, and a write would take their cache line from the programs.
    if count.load(Relaxed) == 0 { 0 } else { count.swap(0, Relaxed).into() }
}

impl Histograms {
    pub(crate) fn map(map: &MapHandle) -> Result<Self, Error> {
        let mapping = MmapOptions::new().len(size_of::<xf_histograms>()).map_raw(&map.as_fd());
        let histograms = Self(mapping.doing("map the histograms")?);
        histograms.mark(&[]);
        Ok(histograms)
    }

    fn of(&self, field: Field) -> &Shared {
        // SAFETY: the mapping begins with an aligned `xf_histogram` for each field, and lives as long
        // as `self`. Any bytes are valid for atomics.
        unsafe { &*self.0.as_ptr().cast::<Shared>().add(field as usize) }
    }

    /// What has been counted since the last call.
    pub fn take(&self, Needs { fields, bins, .. }: &Needs) -> Vec<(Field, Histogram)> {
        let of = |field: Field| {
            let shared = self.of(field);
            let bins = shared.bins[..field.bins(*bins)].iter().map(take).collect();
            (field, Histogram { bins, changes: take(&shared.changes) })
        };
        fields.iter().copied().map(of).collect()
    }

    pub(crate) fn mark(&self, marks: &[(Field, Vec<bool>)]) {
        for field in Field::ALL {
            let wanted = marks.iter().find(|(its, _)| *its == field).map_or(&[][..], |it| &it.1);
            for (bin, mark) in self.of(field).marks.iter().enumerate() {
                mark.store(wanted.get(bin).copied().unwrap_or(false).into(), Relaxed);
            }
        }
    }
}
