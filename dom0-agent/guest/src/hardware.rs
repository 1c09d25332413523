//! What is needed of a guest's machine, whichever hypervisor runs it.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use xfilter_inspector::sys::xf_bank;
use xfilter_inspector::{GuestPhys, Memory, Paging};

use crate::Error;
use crate::xen::Hypercall;

pub(crate) const PAGE_BYTES: usize = 4096;
const CR0_PAGING: u64 = 1 << 31;
const CR4_FIVE_LEVELS: u64 = 1 << 12;

/// Who reads the guest's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reader {
    /// The hypervisor if it can, and otherwise this process.
    #[default]
    Fastest,
    Own,
    LibVmi,
}

pub trait Hardware {
    fn ram(&mut self, reader: Reader) -> Result<Arc<dyn Ram>, Error>;

    /// The page tables of vCPUs that could be running a 64-bit kernel.
    fn page_tables(&mut self) -> Result<Vec<Paging>, Error>;

    /// Fails while its memory is on its way here, or has left.
    fn require_settled(&mut self) -> Result<(), Error> {
        Ok(())
    }

    /// `None` unless the hypervisor is Xen.
    fn hypercall(&self) -> Option<Result<Hypercall, Error>> {
        None
    }
}

pub trait Ram: Memory + Send + Sync {
    /// Where RAM ends, unless its addresses are the host's and in no order.
    fn end(&self) -> Option<GuestPhys>;

    /// How it is read, in a word.
    fn access(&self) -> &'static str;

    /// Keeps it from showing what is out of date. Returns false if the machine has gone.
    fn refresh(&self, now: Duration) -> bool;

    /// Gives up the pages that have been touched.
    fn shed(&self);

    /// A file in /proc of the process that has it, and its banks there. The largest is first.
    fn in_qemu(&self) -> Option<(BorrowedFd<'_>, Vec<xf_bank>)> {
        None
    }
}

pub(crate) fn paging(cr0: u64, cr3: u64, cr4: u64) -> Option<Paging> {
    let levels = if cr4 & CR4_FIVE_LEVELS == 0 { 4 } else { 5 };
    (cr0 & CR0_PAGING != 0).then_some(Paging { root: cr3, levels })
}

/// How long Xen's pages stay mapped. A mapping keeps its page from being freed, and goes on showing
/// that page when the guest's balloon has exchanged it for another.
#[derive(Default)]
pub(crate) struct Lease(Mutex<Duration>);

impl Lease {
    const TERM: Duration = Duration::from_secs(2);

    /// Returns whether a term has ended, and then begins the next.
    pub fn renew(&self, now: Duration) -> bool {
        let mut ends = self.0.lock();
        let is_over = now >= *ends;
        if is_over {
            *ends = now + Self::TERM;
        }
        is_over
    }
}
