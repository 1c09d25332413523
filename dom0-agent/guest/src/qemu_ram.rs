//! Guest RAM in a QEMU process: mapped read-only where that is safe, and read from the process where not.
//!
//! The guest is never paused. Only a sealed memfd is mapped: with a shared file or huge pages, a read
//! through a mapping could kill the agent if the file shrank or the pages ran out.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::time::Duration;

use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use xfilter_inspector::sys::xf_bank;
use xfilter_inspector::{GuestPhys, Memory, Window};

use crate::hardware::{PAGE_BYTES, Ram};

pub(crate) struct Bank {
    pub start: GuestPhys,
    pub size: u64,
    /// In QEMU's address space.
    pub host_address: u64,
    pub file: Option<SharedFile>,
}

/// Where QEMU shares a bank.
pub(crate) struct SharedFile {
    pub path: PathBuf,
    pub offset: u64,
}

pub(crate) struct QemuRam {
    /// Stays with this process's memory even if its id is reused.
    process: File,
    banks: Vec<Bank>,
    mappings: Vec<MmapRaw>,
    windows: Vec<Window>,
}

// SAFETY: the windows point into mappings that move with them, and are only read.
unsafe impl Send for QemuRam {}
// SAFETY: as above.
unsafe impl Sync for QemuRam {}

impl QemuRam {
    pub fn open(pid: i32, mut banks: Vec<Bank>) -> io::Result<Self> {
        let process = File::open(format!("/proc/{pid}/mem"))?;
        let maps = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/maps"))?).into_owned();
        // The largest is the likeliest, so it is searched first.
        banks.sort_by_key(|bank| std::cmp::Reverse(bank.size));
        banks.iter_mut().for_each(|bank| bank.file = shared_file(pid, &maps, bank));
        Ok(Self { process, banks, mappings: Vec::new(), windows: Vec::new() })
    }

    pub fn mapped(mut self) -> Self {
        let with_window = |bank: &Bank| {
            let mapping = map(bank)?;
            Some((Window { phys: bank.start.0, size: bank.size, bytes: mapping.as_ptr() }, mapping))
        };
        (self.windows, self.mappings) = self.banks.iter().filter_map(with_window).unzip();
        self
    }

    /// Largest first.
    pub fn banks(&self) -> &[Bank] {
        &self.banks
    }
}

impl Ram for QemuRam {
    fn end(&self) -> Option<GuestPhys> {
        self.banks.iter().map(|bank| GuestPhys(bank.start.0.saturating_add(bank.size))).max()
    }

    fn access(&self) -> &'static str {
        match self.windows.first().zip(self.banks.first()) {
            Some((window, bank)) if window.phys == bank.start.0 => "mapped",
            _ => "process",
        }
    }

    /// A mapping outlives QEMU, and would go on showing its last state.
    fn refresh(&self, _: Duration) -> bool {
        // A dead process gives the end of file. At an unmapped address, the kernel would take a
        // live one's memory map for writing, and so stall its threads.
        let mapped = self.banks.first().map_or(0, |bank| bank.host_address);
        !matches!(self.process.read_at(&mut [0], mapped), Ok(0))
    }

    fn in_qemu(&self) -> Option<(BorrowedFd<'_>, Vec<xf_bank>)> {
        let bank = |it: &Bank| xf_bank { phys: it.start.0, size: it.size, host: it.host_address };
        Some((self.process.as_fd(), self.banks.iter().map(bank).collect()))
    }

    /// They count as the agent's memory too.
    fn shed(&self) {
        for mapping in &self.mappings {
            // SAFETY: on a shared mapping this drops page-table entries and changes no content.
            let _ = unsafe { mapping.unchecked_advise(UncheckedAdvice::DontNeed) };
        }
    }
}

// SAFETY: `map` checks the alignment, and the mappings live as long as `self`.
unsafe impl Memory for QemuRam {
    fn windows(&self) -> &[Window] {
        &self.windows
    }

    fn read(&self, at: GuestPhys, into: &mut [u8]) -> bool {
        self.banks.iter().any(|bank| {
            at.offset_in(bank.start, bank.size, into.len()).is_some_and(|offset| {
                self.process.read_exact_at(into, bank.host_address.wrapping_add(offset)).is_ok()
            })
        })
    }
}

fn shared_file(pid: i32, maps: &str, bank: &Bank) -> Option<SharedFile> {
    let (inode, name, offset) = maps.lines().find_map(|line| {
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let [range, flags, offset, _, inode, path, ..] =
            line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (start, end) = range.split_once('-')?;
        let within = bank.host_address.checked_sub(hex(start)?)?;
        let fits = bank.host_address.checked_add(bank.size)? <= hex(end)? && flags.ends_with('s');
        fits.then_some((inode.parse::<u64>().ok()?, path, hex(offset)? + within))
    })?;
    let is_it = |path: &PathBuf| {
        fs::read_link(path).is_ok_and(|target| target.to_string_lossy().starts_with(name))
            && fs::metadata(path).is_ok_and(|file| file.ino() == inode)
    };
    let path = fs::read_dir(format!("/proc/{pid}/fd"))
        .ok()?
        .flatten()
        .map(|entry| entry.path())
        .find(is_it)?;
    Some(SharedFile { path, offset })
}

/// Maps a bank if QEMU shares it through a sealed memfd, which is QEMU's default for one. Any other
/// file can be truncated or run out of pages, and a read through a mapping would then kill the agent.
fn map(bank: &Bank) -> Option<MmapRaw> {
    let &SharedFile { ref path, offset } = bank.file.as_ref()?;
    // Opening a device could have effects.
    fs::read_link(path).ok().filter(|target| target.to_string_lossy().starts_with("/memfd:"))?;
    let file = File::open(path).ok()?;
    let is_safe = SealFlag::from_bits_truncate(fcntl(&file, FcntlArg::F_GET_SEALS).ok()?)
        .contains(SealFlag::F_SEAL_SHRINK)
        && fstatfs(&file).ok()?.filesystem_type() == TMPFS_MAGIC
        && offset + bank.size <= file.metadata().ok()?.len()
        && (offset | bank.start.0 | bank.size).is_multiple_of(PAGE_BYTES as u64);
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
