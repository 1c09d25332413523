//! The inspector inside a patched Xen. `inspector/include/xf_hypercall.h` describes the call.

use std::ptr::NonNull;
use std::time::Duration;

use nix::errno::Errno;
use parking_lot::{Mutex, MutexGuard};
use xfilter_inspector::sys::*;
use xfilter_inspector::{BLOCK_BYTES, Block, Found, GuestVirt, Method, Paging, Query};

use super::{Xen, failure};
use crate::Error;
use crate::hardware::PAGE_BYTES;

/// A guest holds its list lock for microseconds, once it gets to run.
const TRIES: usize = 5;
const RETRY_AFTER: Duration = Duration::from_micros(200);
const MAX_LOOKUPS: usize = XF_OP_MAX_LOOKUPS as usize;
const MAX_RANGES: usize = XF_OP_MAX_RANGES as usize;

#[repr(C)]
struct Arguments {
    op: xf_op,
    profile: xf_profile,
    pids: [u32; XF_OP_MAX_FILTER as usize],
    uids: [u32; XF_OP_MAX_FILTER as usize],
    lookups: [xf_lookup; MAX_LOOKUPS],
    ranges: [xf_range; MAX_RANGES],
    blocks: [Block; MAX_RANGES],
}

const PAGES: usize = size_of::<Arguments>().div_ceil(PAGE_BYTES);

/// Xen cannot wait for a page fault, so what it is passed lies in memory that never has one.
struct Buffer {
    xen: &'static Xen,
    domain: u16,
    arguments: NonNull<Arguments>,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for Buffer {}

fn array<T>(items: &mut [T]) -> xf_array {
    let small = |number| u32::try_from(number).expect("it lies in the buffer");
    xf_array {
        address: items.as_mut_ptr().expose_provenance() as u64,
        count: small(items.len()),
        item_size: small(size_of::<T>()),
    }
}

impl Buffer {
    fn get(&mut self) -> &mut Arguments {
        // SAFETY: the memory is ours, and began as zeroes, which are valid. Xen writes valid values.
        unsafe { self.arguments.as_mut() }
    }

    fn call(&mut self, command: xf_command, u: xf_arguments) -> Result<xf_arguments, Errno> {
        let (xen, command) = (self.xen, command.try_into().expect("there are few commands"));
        let op = xf_op { version: XF_OP_VERSION, command, domain: self.domain, u };
        for _ in 0..TRIES {
            self.get().op = op;
            let address = self.arguments.as_ptr().expose_provenance() as u64;
            // SAFETY: the handle is open, and every address in the arguments lies in the buffer.
            match Errno::result(unsafe { (xen.api.xencall1)(xen.call, XF_HYPERCALL, address) }) {
                Err(Errno::EAGAIN) => std::thread::sleep(RETRY_AFTER),
                done => return done.map(|_| self.get().op.u),
            }
        }
        Err(Errno::EAGAIN)
    }

    fn load(&mut self, profile: &xf_profile, tag: u64) -> Result<(), Errno> {
        self.get().profile = *profile;
        let profile = array(std::slice::from_mut(&mut self.get().profile));
        let load_profile = xf_op_load_profile { tag, profile };
        self.call(XF_OP_LOAD_PROFILE, xf_arguments { load_profile }).map(drop)
    }

    /// The senders of at least one of the first queries.
    fn find(
        &mut self,
        tag: u64,
        method: Method<'_>,
        queries: &[Query],
    ) -> Result<Vec<Found>, Errno> {
        let Arguments { pids, uids, lookups, .. } = self.get();
        let lookups = &mut lookups[..queries.len().min(MAX_LOOKUPS)];
        lookups.iter_mut().zip(queries).for_each(|(lookup, query)| lookup.flow = query.into());
        let mut find_senders =
            xf_op_find_senders { tag, lookups: array(lookups), ..Default::default() };
        if let Method::Traversal(filter) = method {
            find_senders.method = XF_BY_TRAVERSAL;
            // A filter only saves time, so one that is too long is left out.
            if let Some(filter) = filter
                && let Some(pids) = pids.get_mut(..filter.pids.len())
                && let Some(uids) = uids.get_mut(..filter.uids.len())
            {
                pids.copy_from_slice(&filter.pids);
                uids.copy_from_slice(&filter.uids);
                (find_senders.pids, find_senders.uids) = (array(pids), array(uids));
                find_senders.is_filtered = 1;
            }
        }
        let output = self.call(XF_OP_FIND_SENDERS, xf_arguments { find_senders })?;
        // SAFETY: this is the member that was passed.
        let done = unsafe { output.find_senders.done };
        Ok(self.get().lookups.iter().take(done as usize).map(Found::from).collect())
    }

    fn copy(
        &mut self,
        paging: Paging,
        addresses: &[GuestVirt],
    ) -> Result<Vec<Option<Block>>, Errno> {
        let Arguments { ranges, blocks, .. } = self.get();
        let size = u32::try_from(BLOCK_BYTES).expect("a block is small");
        for (range, address) in ranges.iter_mut().zip(addresses) {
            *range = xf_range { virt: address.0, size, is_copied: 0 };
        }
        let copy = xf_op_copy {
            root: paging.root,
            levels: paging.levels,
            zero: 0,
            ranges: array(&mut ranges[..addresses.len()]),
            to: array(blocks[..addresses.len()].as_flattened_mut()),
        };
        self.call(XF_OP_COPY, xf_arguments { copy })?;
        let Arguments { ranges, blocks, .. } = self.get();
        let copied = ranges.iter().zip(blocks).take(addresses.len());
        Ok(copied.map(|(range, block)| (range.is_copied != 0).then_some(*block)).collect())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let Xen { api, call, .. } = self.xen;
        // SAFETY: this is the whole allocation, and it is not used again.
        unsafe { (api.xencall_free_buffer_pages)(*call, self.arguments.as_ptr().cast(), PAGES) };
    }
}

pub struct Hypercall(Mutex<Buffer>);

impl Hypercall {
    pub(super) fn open(xen: &'static Xen, domain: u16) -> Result<Self, Error> {
        // SAFETY: the handle is open.
        let pages = unsafe { (xen.api.xencall_alloc_buffer_pages)(xen.call, PAGES) };
        let arguments = NonNull::new(pages.cast()).ok_or_else(|| failure("get a buffer"))?;
        Ok(Self(Mutex::new(Buffer { xen, domain, arguments })))
    }

    fn buffer(&self) -> MutexGuard<'_, Buffer> {
        self.0.lock()
    }

    /// If the guest is too busy now, the first lookup loads it.
    pub(crate) fn load(&self, profile: &xf_profile, tag: u64) -> Result<(), Error> {
        let cause = match self.buffer().load(profile, tag) {
            Ok(()) | Err(Errno::EAGAIN) => return Ok(()),
            Err(Errno::ENOSYS) => "it is not patched".into(),
            Err(Errno::EACCES | Errno::EINVAL) => {
                "its inspector is from another release, or refuses the profile".into()
            }
            Err(other) => format!("the hypercall fails: {}", other.desc()),
        };
        Err(Error::Xen(cause))
    }

    /// The senders of as many of the first queries as Xen can find within its bounds.
    pub(crate) fn senders(
        &self,
        (profile, tag): (&xf_profile, u64),
        method: Method<'_>,
        queries: &[Query],
    ) -> Vec<Found> {
        let (mut buffer, mut found, mut may_load) = (self.buffer(), Vec::new(), true);
        while found.len() < queries.len() {
            match buffer.find(tag, method, &queries[found.len()..]) {
                Ok(more) if !more.is_empty() => found.extend(more),
                Err(Errno::ENOENT)
                    if std::mem::take(&mut may_load) && buffer.load(profile, tag).is_ok() => {}
                _ => break,
            }
        }
        found
    }

    pub(crate) fn copy(
        &self,
        paging: Paging,
        addresses: &[GuestVirt],
    ) -> Option<Vec<Option<Block>>> {
        let (mut buffer, mut blocks) = (self.buffer(), Vec::with_capacity(addresses.len()));
        for some in addresses.chunks(MAX_RANGES) {
            blocks.extend(buffer.copy(paging, some).ok()?);
        }
        Some(blocks)
    }
}
