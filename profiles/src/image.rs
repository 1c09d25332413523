//! The running kernel's image, found through a vCPU's page tables.
//!
//! RAM is never searched. That would take long on a large guest and touch pages that the guest has
//! not, and it would turn up what an earlier boot left or what a user put in a file. Only pages that
//! the running kernel maps read-only in its own image are searched, and no user can write those.

use std::cmp::Reverse;

use xfilter_inspector::{AddressSpace, GuestPhys, GuestVirt, Memory, Paging, Window};

use crate::{Error, Region};

/// KASLR places the image somewhere in this gigabyte.
const WINDOW: std::ops::Range<u64> = 0xffff_ffff_8000_0000..0xffff_ffff_c000_0000;
const MAX_READ_ONLY_BYTES: u64 = 256 << 20;
const MAX_RUN_BYTES: u64 = 2 << 20;
const MAX_REGIONS: usize = 4;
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

    /// Whether the page there is a top-level table that leads to this image.
    pub(crate) fn has_root_at(&self, page: GuestVirt) -> bool {
        self.space().word(page + 511 * 8).is_some_and(|entry| entry & FRAME == self.location().0)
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
        self.is_read_only(start, size).then_some(())?;
        Some(Region { start, bytes: self.copy(start, size)? })
    }

    /// For what the kernel's own symbols vouch for.
    pub(crate) fn copy(&self, start: GuestVirt, size: u64) -> Option<Vec<u8>> {
        (size <= MAX_READ_ONLY_BYTES).then_some(())?;
        let mut bytes = vec![0; size.try_into().ok()?];
        let mut rest = &mut bytes[..];
        while !rest.is_empty() {
            let (phys, run) = self.run_at(start + (size - rest.len() as u64), rest.len())?;
            let (part, after) = rest.split_at_mut(run);
            self.memory().read(phys, part).then_some(())?;
            rest = after;
        }
        Some(bytes)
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
    ///
    /// Only the largest count. Pages that the kernel has freed from its image stay mapped there, and
    /// turn read-only when a module or a BPF program gets them, so there may be any number of small ones.
    pub(crate) fn regions(&self) -> impl Iterator<Item = Region> {
        let mut largest = self.read_only.clone();
        largest.sort_by_key(|(_, size)| Reverse(*size));
        largest.truncate(MAX_REGIONS);
        largest.sort_by_key(|(start, _)| Reverse(start.0));
        largest.into_iter().filter_map(|(start, size)| self.constants(start, size))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: usize = 4096;
    const PRESENT: usize = 1;
    const WRITABLE: usize = 2;

    struct Ram(Vec<u8>);

    // SAFETY: it has no windows.
    unsafe impl Memory for Ram {
        fn windows(&self) -> &[Window] {
            &[]
        }

        fn read(&self, at: GuestPhys, into: &mut [u8]) -> bool {
            let rest = usize::try_from(at.0).ok().and_then(|at| self.0.get(at..));
            rest.and_then(|rest| rest.get(..into.len()))
                .map(|it| into.copy_from_slice(it))
                .is_some()
        }
    }

    /// Pages 1 to 4 are the tables, which map stretches of so many pages, read-only and writable in turn.
    fn ram_with(stretches: &[usize]) -> Ram {
        let mut bytes = vec![0; 5 * PAGE];
        let mut point = |table: usize, index: usize, entry: usize| {
            bytes[table * PAGE + 8 * index..][..8].copy_from_slice(&entry.to_le_bytes());
        };
        for (table, index) in [(1, 511), (2, 510), (3, 0)] {
            point(table, index, ((table + 1) * PAGE) | PRESENT | WRITABLE);
        }
        let modes = stretches.iter().zip([PRESENT, PRESENT | WRITABLE].into_iter().cycle());
        let pages = modes.flat_map(|(pages, mode)| std::iter::repeat_n(mode, *pages));
        pages.enumerate().for_each(|(index, mode)| point(4, index, mode));
        Ram(bytes)
    }

    #[test]
    fn the_kernels_constants_are_found_behind_any_number_of_modules_pages() {
        let ram = ram_with(&[[120, 1, 100, 1].as_slice(), &[20, 1].repeat(12)].concat());
        let paging = Paging { root: PAGE as u64, levels: 4 };
        let image = Image::locate(&ram, paging).unwrap();
        let pages: Vec<_> = image.regions().map(|region| region.bytes.len() / PAGE).collect();
        assert_eq!(pages, [20, 20, 100, 120]);
    }
}
