//! Guest memory, and reading it through page tables.

use std::ffi::c_void;
use std::ops::Add;

use serde::{Deserialize, Serialize};

use crate::sys;
pub use crate::sys::{xf_paging as Paging, xf_window as Window};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GuestPhys(pub u64);

impl GuestPhys {
    /// How far into the `size` bytes at `start` this is, if `length` bytes from here lie among them.
    pub fn offset_in(self, start: Self, size: u64, length: usize) -> Option<u64> {
        let offset = self.0.checked_sub(start.0).filter(|offset| *offset < size)?;
        (length as u64 <= size - offset).then_some(offset)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GuestVirt(pub u64);

/// Addresses come from the guest, so they wrap instead of overflowing.
impl Add<u64> for GuestVirt {
    type Output = Self;

    fn add(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

/// A guest's physical memory.
///
/// # Safety
///
/// Each window must be aligned to 8 bytes, have a base and size that are multiples of 4096, and stay
/// readable while `self` is borrowed.
pub unsafe trait Memory {
    fn windows(&self) -> &[Window];

    /// Reads any RAM, in a window or not. Returns false if it is not RAM.
    fn read(&self, at: GuestPhys, into: &mut [u8]) -> bool;
}

/// The result points at `memory`, and must not outlive the borrow.
pub(crate) fn describe(memory: &&dyn Memory) -> sys::xf_memory {
    unsafe extern "C" fn read(context: *mut c_void, phys: u64, to: *mut c_void, size: u32) -> bool {
        // SAFETY: `context` is the reference stored below, and the inspector passes a buffer of
        // `size` bytes, which is initialised here before it is borrowed.
        let (memory, into) = unsafe {
            to.write_bytes(0, size as usize);
            (
                *context.cast::<&dyn Memory>(),
                std::slice::from_raw_parts_mut(to.cast(), size as usize),
            )
        };
        memory.read(GuestPhys(phys), into)
    }
    sys::xf_memory {
        windows: memory.windows().as_ptr(),
        window_count: memory.windows().len().try_into().unwrap_or(u32::MAX),
        read: Some(read),
        context: std::ptr::from_ref(memory).cast_mut().cast(),
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Mapping {
    /// `None` in a hole.
    pub phys: Option<GuestPhys>,
    /// Bytes to the end of the page or hole.
    pub span: u64,
    pub writable: bool,
}

#[derive(Clone, Copy)]
pub struct AddressSpace<'a> {
    pub memory: &'a dyn Memory,
    pub paging: Paging,
}

impl AddressSpace<'_> {
    pub fn translate(&self, at: GuestVirt) -> Mapping {
        let mut found = sys::xf_mapping::default();
        // SAFETY: all pointers are to live values.
        let mapped = unsafe {
            sys::xf_translate(&describe(&self.memory), &raw const self.paging, at.0, &raw mut found)
        };
        Mapping {
            phys: mapped.then_some(GuestPhys(found.phys)),
            span: found.span,
            writable: found.writable,
        }
    }

    #[must_use]
    pub fn read(&self, at: GuestVirt, into: &mut [u8]) -> bool {
        let memory = describe(&self.memory);
        // SAFETY: all pointers are to live values, and the size is the buffer's.
        unsafe {
            sys::xf_read_virtual(
                &raw const memory,
                &raw const self.paging,
                at.0,
                into.as_mut_ptr().cast(),
                into.len(),
            )
        }
    }

    pub fn array<const N: usize>(&self, at: GuestVirt) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.read(at, &mut bytes).then_some(bytes)
    }

    pub fn word(&self, at: GuestVirt) -> Option<u64> {
        self.array(at).map(u64::from_le_bytes)
    }
}
