//! Profiles for kernels that do not describe themselves, from the files that their build left.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::Command;

use object::{Object, ObjectSection, ObjectSymbol, ReadCache, SymbolKind};
use xfilter_inspector::{GuestVirt, printable};

use crate::btf_files::read_btf;
use crate::profile::{Build, MAX_BANNER_BYTES, banner, build_id};
use crate::schema::name;
use crate::tables::Symbols;
use crate::{Btf, Names, Profile};

const MAX_SYSTEM_MAP_BYTES: usize = 128 << 20;

#[derive(Debug, thiserror::Error)]
pub enum BuildError {
    #[error("cannot read {path:?}: {cause}")]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error(
        "{0:?} is not an x86-64 vmlinux; a compressed vmlinuz will not do, so take the one from the kernel's debug package, or give a BTF file with --btf"
    )]
    NotVmlinux(PathBuf),
    #[error("{0:?} has been stripped of its {1}; take the vmlinux from the kernel's debug package")]
    Stripped(PathBuf, &'static str),
    #[error("cannot run pahole ({0}); install Debian's dwarves package")]
    NoPahole(io::Error),
    #[error("pahole failed: {0}")]
    Pahole(String),
    #[error("{path:?}, line {line}: expected an address, a letter and a name")]
    BadMap { path: PathBuf, line: usize },
    #[error(
        "{0:?} has no addresses; it is a placeholder, or was copied from /proc/kallsyms without root"
    )]
    EmptyMap(PathBuf),
    #[error(transparent)]
    Kernel(#[from] crate::Error),
}

pub(crate) fn read_at_most(source: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit {
        Err(io::Error::other(format!("it is larger than {} MiB", limit >> 20)))
    } else {
        Ok(bytes)
    }
}

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> BuildError {
    |cause| {
        let is_short = cause.kind() == io::ErrorKind::UnexpectedEof;
        let cause = if is_short { io::Error::other("it is cut short") } else { cause };
        BuildError::Unreadable { path: path.to_owned(), cause }
    }
}

impl Profile {
    /// From a vmlinux with symbols, and with DWARF or else BTF.
    pub fn from_vmlinux(path: &Path) -> Result<Self, BuildError> {
        let file = ReadCache::new(File::open(path).map_err(unreadable(path))?);
        let elf = object::File::parse(&file)
            .ok()
            .filter(|elf| elf.architecture() == object::Architecture::X86_64);
        let elf = elf.ok_or_else(|| BuildError::NotVmlinux(path.to_owned()))?;
        let stripped = |what| BuildError::Stripped(path.to_owned(), what);

        let names = Names::own();
        let mut symbols = Symbols::new(&names);
        for symbol in elf.symbols() {
            symbols.offer(
                symbol.kind() == SymbolKind::Text,
                symbol.name_bytes().unwrap_or_default(),
                GuestVirt(symbol.address()),
            );
        }
        let banner_at = symbols.get(name::BANNER).ok_or_else(|| stripped("kernel symbols"))?;
        let banner = elf.sections().find_map(|section| {
            banner(section.data_range(banner_at.0, MAX_BANNER_BYTES as u64).ok()??)
        });
        let section = |name| elf.section_by_name(name).and_then(|section| section.data().ok());
        let build = Build::new(
            banner.ok_or_else(|| stripped("data"))?,
            section(".notes").and_then(build_id),
        );

        let btf = match elf.section_by_name(".debug_info") {
            Some(_) => pahole(path)?,
            None => section(".BTF").ok_or_else(|| stripped("DWARF and BTF"))?.to_vec(),
        };
        Ok(Self::of_types(build, &Btf::parse(&btf)?, &names)?
            .with_symbols(symbols.offsets(&names)?)?)
    }

    /// These two files do not say which kernel they are for, so the caller does.
    pub fn from_system_map(map: &Path, btf: &Path, release: &str) -> Result<Self, BuildError> {
        let text = File::open(map)
            .and_then(|it| read_at_most(it, MAX_SYSTEM_MAP_BYTES))
            .map_err(unreadable(map))?;
        let names = Names::own();
        let mut symbols = Symbols::new(&names);
        for (line, text) in
            (1..).zip(encoding_rs::UTF_8.decode(&text).0.replace("\r\n", "\n").split(['\n', '\r']))
        {
            let bad = || BuildError::BadMap { path: map.to_owned(), line };
            match text.split_whitespace().collect::<Vec<_>>()[..] {
                // A fourth word names a module.
                [] | [_, _, _, _, ..] => {}
                [address, letter, name] => {
                    let address = GuestVirt(u64::from_str_radix(address, 16).map_err(|_| bad())?);
                    symbols.offer(letter.starts_with(['t', 'T']), name.as_bytes(), address);
                }
                _ => return Err(bad()),
            }
        }
        if symbols.get(name::TEXT).is_none_or(|text| text.0 == 0) {
            return Err(BuildError::EmptyMap(map.to_owned()));
        }
        Ok(Self::from_btf(btf, release)?.with_symbols(symbols.offsets(&names)?)?)
    }

    /// It has only types, and serves a guest that has kallsyms.
    pub fn from_btf(path: &Path, release: &str) -> Result<Self, BuildError> {
        let btf = read_btf(path).map_err(unreadable(path))?;
        let build = Build { release: printable(release.as_bytes()), banner: None, build_id: None };
        Ok(Self::of_types(build, &Btf::parse(&btf)?, &Names::own())?)
    }
}

fn pahole(vmlinux: &Path) -> Result<Vec<u8>, BuildError> {
    let folder = tempfile::tempdir().map_err(BuildError::NoPahole)?;
    let btf = folder.path().join("btf");
    let mut command = Command::new("pahole");
    command
        .args([
            "--jobs",
            "--format_path=dwarf",
            "--skip_encoding_btf_vars",
            "--btf_encode_detached",
        ])
        .arg(&btf);
    let done = command
        .arg(std::path::absolute(vmlinux).map_err(unreadable(vmlinux))?)
        .output()
        .map_err(BuildError::NoPahole)?;
    let complaint = || {
        BuildError::Pahole(printable(
            done.stderr.trim_ascii().rsplit(|byte| *byte == b'\n').next().unwrap_or_default(),
        ))
    };
    fs::read(btf).ok().filter(|_| done.status.success()).ok_or_else(complaint)
}
