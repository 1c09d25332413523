//! Finds what a kernel without `CONFIG_KALLSYMS_ALL` neither lists nor exports, by what points at it.

use xfilter_inspector::{AddressSpace, GuestVirt};

use crate::{Image, Region, u32_at};

const BANNER: &[u8] = b"Linux version ";
const PAGE_BYTES: usize = 4096;
const MAX_DATA_PAGES: usize = 8192;
/// Of the pointers to whole pages in the kernel's data.
const MAX_CANDIDATES: usize = 1024;
const CODE_BYTES: u64 = 2048;

/// From Linux 6.1 an unfinished copy may come first.
pub(crate) fn banner(constants: &Region) -> Option<GuestVirt> {
    let has_number =
        |at: &usize| constants.bytes.get(at + BANNER.len()).is_some_and(u8::is_ascii_digit);
    let last = memchr::memmem::rfind_iter(&constants.bytes, BANNER).find(has_number)?;
    Some(constants.address(last))
}

/// The first constant that points at `target`.
pub(crate) fn pointer_to(constants: &Region, target: GuestVirt) -> Option<GuestVirt> {
    let word = constants.bytes.as_chunks().0.iter().position(|it| *it == target.0.to_le_bytes())?;
    Some(constants.address(8 * word))
}

/// The kernel's own top-level page table, at which `init_mm` points.
///
/// `init_mm` follows the first task in the kernel's data. What lies before that task or after the data
/// has been freed, and may be any user's. So the search starts at the task, and takes the first find.
pub(crate) fn page_root(
    image: &Image<'_>,
    first_task: GuestVirt,
    init_code: GuestVirt,
) -> Option<GuestVirt> {
    let first_page = first_task.0 - first_task.0 % PAGE_BYTES as u64;
    let pages = (first_page..init_code.0).step_by(PAGE_BYTES).take(MAX_DATA_PAGES);
    pages
        .map_while(|at| image.space().array::<PAGE_BYTES>(GuestVirt(at)))
        .flat_map(|page| (0..PAGE_BYTES / 8).map(move |at| page.as_chunks().0[at]))
        .map(|word| GuestVirt(u64::from_le_bytes(word)))
        .filter(|at| {
            at.0.is_multiple_of(PAGE_BYTES as u64) && (image.start..init_code).contains(at)
        })
        .take(MAX_CANDIDATES)
        .find(|at| image.has_root_at(*at))
}

/// Whatever machine code may refer to, if any four of its bytes are an address or a distance.
pub(crate) fn operands(code: &Region) -> impl Iterator<Item = GuestVirt> {
    let both = |at| {
        let address = i64::from(u32_at(&code.bytes, at)?.cast_signed()).cast_unsigned();
        Some([code.relative(at)? + 4, GuestVirt(address)])
    };
    (0..).map_while(both).flatten()
}

/// The first list that a function refers to.
pub(crate) fn list_of(
    image: &Image<'_>,
    space: &AddressSpace<'_>,
    function: GuestVirt,
) -> Option<GuestVirt> {
    // One of the two links may be changing.
    let is_head = |head: &GuestVirt| {
        let leads_back = |out, back| space.word(GuestVirt(space.word(*head + out)?) + back);
        [leads_back(0, 8), leads_back(8, 0)].contains(&Some(head.0))
    };
    let code = image.constants(function, CODE_BYTES)?;
    operands(&code).filter(|at| *at > image.start && at.0.is_multiple_of(8)).find(is_head)
}
