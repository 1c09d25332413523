//! Guest RAM in a QEMU process: mapped read-only where that is safe, and read from the process where not.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use xfilter_inspector::{GuestPhys, Memory, Window};

const PAGE_BYTES: u64 = 4096;

pub(crate) struct Bank {
    pub start: GuestPhys,
    pub size: u64,
    /// In QEMU's address space.
    pub host_address: u64,
}

pub(crate) struct Ram {
    /// Stays with this process's memory even if its id is reused.
    process: File,
    banks: Vec<Bank>,
    mappings: Vec<MmapRaw>,
    windows: Vec<Window>,
}

// SAFETY: the windows point into mappings that move with them, and are only read.
unsafe impl Send for Ram {}
// SAFETY: as above.
unsafe impl Sync for Ram {}

impl Ram {
    pub fn open(pid: i32, mut banks: Vec<Bank>) -> io::Result<Self> {
        let process = File::open(format!("/proc/{pid}/mem"))?;
        let maps = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/maps"))?).into_owned();
        // The largest is the likeliest, so it is searched first.
        banks.sort_by_key(|bank| std::cmp::Reverse(bank.size));
        let (windows, mappings) = banks
            .iter()
            .filter_map(|bank| {
                let mapping = map(pid, &maps, bank)?;
                Some((
                    Window { phys: bank.start.0, size: bank.size, bytes: mapping.as_ptr() },
                    mapping,
                ))
            })
            .unzip();
        Ok(Self { process, banks, mappings, windows })
    }

    pub fn end(&self) -> GuestPhys {
        GuestPhys(
            self.banks.iter().map(|bank| bank.start.0.saturating_add(bank.size)).max().unwrap_or(0),
        )
    }

    pub fn is_mapped(&self) -> bool {
        self.windows
            .first()
            .zip(self.banks.first())
            .is_some_and(|(window, bank)| window.phys == bank.start.0)
    }

    /// A mapping outlives QEMU, and would go on showing its last state.
    pub fn process_lives(&self) -> bool {
        // Nothing is mapped at address 0: a live process gives an error, and a dead one the end of file.
        !matches!(self.process.read_at(&mut [0], 0), Ok(0))
    }

    /// Gives up the pages that have been touched, which count as the agent's memory too.
    pub fn shed(&self) {
        for mapping in &self.mappings {
            // SAFETY: on a shared mapping this drops page-table entries and changes no content.
            let _ = unsafe { mapping.unchecked_advise(UncheckedAdvice::DontNeed) };
        }
    }
}

// SAFETY: `map` checks the alignment, and the mappings live as long as `self`.
unsafe impl Memory for Ram {
    fn windows(&self) -> &[Window] {
        &self.windows
    }

    fn read(&self, at: GuestPhys, into: &mut [u8]) -> bool {
        self.banks.iter().any(|bank| {
            let offset = at.0.wrapping_sub(bank.start.0);
            offset < bank.size
                && into.len() as u64 <= bank.size - offset
                && self.process.read_exact_at(into, bank.host_address.wrapping_add(offset)).is_ok()
        })
    }
}

/// Maps a bank if QEMU shares it through a sealed memfd, which is QEMU's default for one. Any other
/// file can be truncated or run out of pages, and a read through a mapping would then kill the agent.
fn map(pid: i32, maps: &str, bank: &Bank) -> Option<MmapRaw> {
    let (inode, offset) = maps.lines().find_map(|line| {
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let [range, flags, offset, _, inode, path, ..] =
            line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (start, end) = range.split_once('-')?;
        let within = bank.host_address.checked_sub(hex(start)?)?;
        let fits = bank.host_address.checked_add(bank.size)? <= hex(end)?
            && flags.ends_with('s')
            && path.starts_with("/memfd:");
        fits.then_some((inode.parse::<u64>().ok()?, hex(offset)? + within))
    })?;
    let is_it = |path: &std::path::PathBuf| {
        fs::read_link(path).is_ok_and(|target| target.to_string_lossy().starts_with("/memfd:"))
            && fs::metadata(path).is_ok_and(|file| file.ino() == inode)
    };
    let path = fs::read_dir(format!("/proc/{pid}/fd"))
        .ok()?
        .flatten()
        .map(|entry| entry.path())
        .find(is_it)?;
    let file = File::open(path).ok()?;
    let is_safe = SealFlag::from_bits_truncate(fcntl(&file, FcntlArg::F_GET_SEALS).ok()?)
        .contains(SealFlag::F_SEAL_SHRINK)
        && fstatfs(&file).ok()?.filesystem_type() == TMPFS_MAGIC
        && offset + bank.size <= file.metadata().ok()?.len()
        && (offset | bank.start.0 | bank.size).is_multiple_of(PAGE_BYTES);
    if !is_safe {
        return None;
    }
    let mapping = MmapOptions::new()
        .offset(offset)
        .len(bank.size.try_into().ok()?)
        .map_raw_read_only(&file)
        .ok()?;
    mapping.advise(Advice::DontDump).ok()?;
    Some(mapping)
}
