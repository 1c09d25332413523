//! The running kernel's image, found through a vCPU's page tables.
//!
//! RAM is never searched. That would take long on a large guest and touch pages that the guest has
//! not, and it would turn up what an earlier boot left or what a user put in a file. Only pages that
//! the running kernel maps read-only in its own image count, and no user can write those.

use xfilter_inspector::{AddressSpace, GuestPhys, GuestVirt, Memory, Paging, Window};

use crate::{Error, Region};

/// KASLR places the image somewhere in this gigabyte.
const WINDOW: std::ops::Range<u64> = 0xffff_ffff_8000_0000..0xffff_ffff_c000_0000;
const MAX_READ_ONLY_BYTES: u64 = 256 << 20;
const MAX_RUN_BYTES: u64 = 2 << 20;
/// Under page-table isolation, this bit of CR3 selects the half that user code runs on.
const USER_HALF: u64 = 0x1000;

const FRAME: u64 = 0x000f_ffff_ffff_f000;

/// Memory with a copy of the last entry of a vCPU's top-level table. That table goes with its
/// process, and may be a user's page a moment later. The tables below this entry are the kernel's.
struct Anchored<'a> {
    memory: &'a dyn Memory,
    at: GuestPhys,
    entry: [u8; 8],
}

// SAFETY: it has no windows.
unsafe impl Memory for Anchored<'_> {
    fn windows(&self) -> &[Window] {
        &[]
    }

    fn read(&self, at: GuestPhys, into: &mut [u8]) -> bool {
        if at != self.at || into.len() != self.entry.len() {
            return self.memory.read(at, into);
        }
        into.copy_from_slice(&self.entry);
        true
    }
}

pub struct Image<'a> {
    anchored: Anchored<'a>,
    pub(crate) paging: Paging,
    pub(crate) start: GuestVirt,
    pub(crate) start_phys: GuestPhys,
    /// Start and size.
    read_only: Vec<(GuestVirt, u64)>,
}

impl<'a> Image<'a> {
    /// `paging` has a vCPU's CR3 as its root.
    pub fn locate(memory: &'a dyn Memory, paging: Paging) -> Result<Self, Error> {
        // The user half maps some of the image, but none of its data. The root that the vCPU really
        // has comes first: without isolation, the page before it could be anyone's.
        let roots = [paging.root, paging.root & !USER_HALF];
        roots
            .into_iter()
            .find_map(|root| Self::map(memory, Paging { root, ..paging }))
            .ok_or(Error::NoKernel)
    }

    fn map(memory: &'a dyn Memory, paging: Paging) -> Option<Self> {
        let mut anchored =
            Anchored { memory, at: GuestPhys((paging.root & FRAME) + 511 * 8), entry: [0; 8] };
        memory.read(anchored.at, &mut anchored.entry).then_some(())?;
        let space = AddressSpace { memory: &anchored, paging };
        let (mut first, mut has_data, mut read_only) =
            (None, false, Vec::<(GuestVirt, u64)>::new());
        let mut at = GuestVirt(WINDOW.start);
        while WINDOW.contains(&at.0) {
            let mapping = space.translate(at);
            if let Some(phys) = mapping.phys {
                first = first.or(Some((at, phys)));
                has_data |= mapping.writable;
                match read_only.last_mut() {
                    _ if mapping.writable => {}
                    Some((start, size)) if *start + *size == at => *size += mapping.span,
                    _ => read_only.push((at, mapping.span)),
                }
            }
            at = at + mapping.span;
        }
        let (start, start_phys) = first.filter(|_| has_data)?;
        Some(Self { anchored, paging, start, start_phys, read_only })
    }

    pub(crate) fn memory(&self) -> &'a dyn Memory {
        self.anchored.memory
    }

    /// Good for addresses in the image only.
    pub(crate) fn space(&self) -> AddressSpace<'_> {
        AddressSpace { memory: &self.anchored, paging: self.paging }
    }

    /// Equal for every look at one running kernel.
    pub(crate) fn location(&self) -> (u64, GuestVirt, GuestPhys) {
        (u64::from_le_bytes(self.anchored.entry) & FRAME, self.start, self.start_phys)
    }

    pub(crate) fn is_read_only(&self, at: GuestVirt, size: u64) -> bool {
        self.read_only.iter().any(|(start, run)| {
            at.0.checked_sub(start.0).is_some_and(|skip| skip.saturating_add(size) <= *run)
        })
    }

    pub fn require_sealed(&self) -> Result<(), Error> {
        if self.is_read_only(self.start, 1) { Ok(()) } else { Err(Error::NotSealed) }
    }

    /// Copies bytes that must all be read-only.
    pub(crate) fn constants(&self, start: GuestVirt, size: u64) -> Option<Region> {
        if size > MAX_READ_ONLY_BYTES || !self.is_read_only(start, size) {
            return None;
        }
        let mut bytes = vec![0; size.try_into().ok()?];
        let mut rest = &mut bytes[..];
        while !rest.is_empty() {
            let (phys, run) = self.run_at(start + (size - rest.len() as u64), rest.len())?;
            let (part, after) = rest.split_at_mut(run);
            self.memory().read(phys, part).then_some(())?;
            rest = after;
        }
        Some(Region { start, bytes })
    }

    /// Where `at` is in RAM, and how many of `wanted` bytes follow it there.
    fn run_at(&self, at: GuestVirt, wanted: usize) -> Option<(GuestPhys, usize)> {
        let (space, wanted) = (self.space(), (wanted as u64).min(MAX_RUN_BYTES));
        let first = space.translate(at);
        let (phys, mut run) = (first.phys?, first.span);
        while run < wanted {
            let next = space.translate(at + run);
            if next.phys != Some(GuestPhys(phys.0 + run)) {
                break;
            }
            run += next.span;
        }
        Some((phys, run.min(wanted).try_into().ok()?))
    }

    /// The stretches that could hold a symbol table, one at a time. Data follows code, so the last is first.
    pub(crate) fn regions(&self) -> impl Iterator<Item = Region> {
        let large = self.read_only.iter().rev().filter(|(_, size)| *size >= 64 << 10);
        large.take(4).filter_map(|(start, size)| self.constants(*start, *size))
    }
}
