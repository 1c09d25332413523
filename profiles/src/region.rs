//! A copy of a stretch of kernel memory.

use xfilter_inspector::GuestVirt;

use crate::u32_at;

pub struct Region {
    pub start: GuestVirt,
    pub bytes: Vec<u8>,
}

impl Region {
    pub(crate) fn from(&self, at: GuestVirt) -> Option<&[u8]> {
        self.bytes.get(usize::try_from(at.0.checked_sub(self.start.0)?).ok()?..)
    }

    pub(crate) fn address(&self, offset: usize) -> GuestVirt {
        self.start + offset as u64
    }

    /// Where the pointer at that offset leads.
    pub(crate) fn pointer(&self, offset: usize) -> Option<GuestVirt> {
        self.bytes.get(offset..)?.first_chunk().copied().map(u64::from_le_bytes).map(GuestVirt)
    }

    /// Where the four bytes at that offset lead, as a distance from themselves.
    pub(crate) fn relative(&self, offset: usize) -> Option<GuestVirt> {
        let distance = i64::from(u32_at(&self.bytes, offset)?.cast_signed());
        Some(self.address(offset) + distance.cast_unsigned())
    }
}
