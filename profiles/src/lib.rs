//! A guest kernel's offsets and symbols.
//!
//! Everything read here may come from a hostile guest.

mod btf;
mod btf_files;
mod exports;
#[cfg(feature = "fuzz")]
mod fuzz;
mod image;
mod kallsyms;
mod library;
mod modules;
mod offline;
mod probe;
mod profile;
mod region;
#[cfg(any(test, feature = "fuzz"))]
mod samples;
mod schema;
mod tables;
mod unlisted;

pub use btf::{Btf, Member};
pub use btf_files::{btf_files, release_of};
pub use image::Image;
pub use library::{FileError, Library};
pub use modules::ModuleWatch;
pub use offline::BuildError;
pub use profile::{Build, Placed, Profile};
pub use region::Region;
pub use schema::Names;
pub use tables::Tables;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(
        "no 64-bit Linux kernel is running: the guest is still booting or was paused before that, runs another system, or has encrypted memory; in the last two cases, set introspection=off for it"
    )]
    NoKernel,
    #[error(
        "the kernel has not write-protected itself: it is still booting, or runs with rodata=off; have its owner take that off the command line"
    )]
    NotSealed,
    #[error("the kernel has no symbol table (CONFIG_KALLSYMS)")]
    NoSymbols,
    #[error("the kernel has no type information (CONFIG_DEBUG_INFO_BTF)")]
    NoBtf,
    #[error("the type information is damaged: {0}")]
    BadBtf(&'static str),
    #[error("the kernel lacks {0}")]
    Lacks(&'static str),
    #[error("the kernel's {0} has fewer bits than are read of it")]
    Narrow(&'static str),
    #[error("its stored profile lacks {0}; build that again")]
    ProfileLacks(&'static str),
    #[error("the guest has not loaded virtio")]
    NoVirtio,
    #[error("the profile does not fit the running kernel: {0}")]
    Misfit(&'static str),
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes.get(offset..)?.first_chunk().copied().map(u32::from_le_bytes)
}
