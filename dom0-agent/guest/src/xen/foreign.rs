//! A domain's RAM, mapped read-only a page at a time.

use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use xfilter_inspector::{GuestPhys, Memory, Window};

use super::Xen;
use crate::hardware::{Lease, PAGE_BYTES, Ram};

const MAX_PAGES: usize = 8192;
/// Each page is a mapping of its own, and Linux lets a process have 65,530.
const MAX_MAPPINGS_OF_ALL: usize = 32_768;
/// A guest may keep this many, however many the others have.
const SURE_PAGES: usize = 32;
static MAPPINGS_OF_ALL: AtomicUsize = AtomicUsize::new(0);

struct Mapping {
    xen: &'static Xen,
    bytes: NonNull<u8>,
    pages: usize,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Mapping {}

impl Mapping {
    /// `None` unless the domain owns every one of the pages.
    fn new(xen: &'static Xen, domain: u16, frames: &[u64]) -> Option<Self> {
        // SAFETY: the handle is open, and the count is that of the frames. With no array for each
        // page's error, any error fails the call.
        let bytes = NonNull::new(unsafe {
            (xen.api.xenforeignmemory_map)(
                xen.foreign,
                domain.into(),
                nix::libc::PROT_READ,
                frames.len(),
                frames.as_ptr(),
                ptr::null_mut(),
            )
        })?;
        MAPPINGS_OF_ALL.fetch_add(1, Relaxed);
        Some(Self { xen, bytes, pages: frames.len() })
    }

    fn copy(&self, skip: usize, into: &mut [u8]) {
        assert!(skip + into.len() <= self.pages * PAGE_BYTES);
        // SAFETY: the bytes lie in the mapping, which stays readable even if the domain is destroyed.
        unsafe {
            let from = self.bytes.add(skip);
            // A word is read in one piece, so that it is never half old and half new.
            if into.len() == 8 && skip.is_multiple_of(8) {
                into.copy_from_slice(&from.cast::<u64>().read_volatile().to_ne_bytes());
            } else {
                from.as_ptr().copy_to_nonoverlapping(into.as_mut_ptr(), into.len());
            }
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        MAPPINGS_OF_ALL.fetch_sub(1, Relaxed);
        // SAFETY: this is the whole mapping, and it is not used again.
        unsafe {
            (self.xen.api.xenforeignmemory_unmap)(self.xen.foreign, self.bytes.as_ptr(), self.pages)
        };
    }
}

pub(super) struct ForeignRam {
    xen: &'static Xen,
    domain: u16,
    end: Option<GuestPhys>,
    pages: Mutex<HashMap<u64, Mapping>>,
    lease: Lease,
}

impl ForeignRam {
    pub fn new(xen: &'static Xen, domain: u16, end: Option<GuestPhys>) -> Self {
        Self { xen, domain, end, pages: Mutex::default(), lease: Lease::default() }
    }

    fn read_in_page(&self, frame: u64, skip: usize, into: &mut [u8]) -> Option<()> {
        let mut pages = self.pages.lock();
        if let Some(page) = pages.get(&frame) {
            page.copy(skip, into);
            return Some(());
        }
        let is_crowded = MAPPINGS_OF_ALL.load(Relaxed) >= MAX_MAPPINGS_OF_ALL;
        if pages.len() >= if is_crowded { SURE_PAGES } else { MAX_PAGES } {
            pages.clear();
        }
        let page = Mapping::new(self.xen, self.domain, &[frame])?;
        pages.entry(frame).or_insert(page).copy(skip, into);
        Some(())
    }
}

// SAFETY: it has no windows.
unsafe impl Memory for ForeignRam {
    fn windows(&self) -> &[Window] {
        &[]
    }

    #[expect(clippy::cast_possible_truncation, reason = "the remainder is below a page")]
    fn read(&self, at: GuestPhys, into: &mut [u8]) -> bool {
        let (frame, skip) = (at.0 / PAGE_BYTES as u64, (at.0 % PAGE_BYTES as u64) as usize);
        let count = (skip + into.len()).div_ceil(PAGE_BYTES);
        if count <= 1 {
            return self.read_in_page(frame, skip, into).is_some();
        }
        // A kernel's constants are read once, and far faster in one piece.
        let frames: Vec<_> = (frame..).take(count).collect();
        Mapping::new(self.xen, self.domain, &frames).map(|all| all.copy(skip, into)).is_some()
    }
}

impl Ram for ForeignRam {
    fn end(&self) -> Option<GuestPhys> {
        self.end
    }

    fn access(&self) -> &'static str {
        "foreign"
    }

    /// A destroyed domain's pages cannot be mapped again, which is how it shows.
    fn refresh(&self, now: Duration) -> bool {
        if self.lease.renew(now) {
            self.shed();
        }
        true
    }

    fn shed(&self) {
        *self.pages.lock() = HashMap::default();
    }
}
