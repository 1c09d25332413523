//! A guest kernel's offsets and symbols.
//!
//! Everything read here may come from a hostile guest.

mod btf;
#[cfg(feature = "fuzz")]
mod fuzz;
mod image;
mod kallsyms;
mod library;
mod offline;
mod probe;
mod profile;
#[cfg(any(test, feature = "fuzz"))]
mod samples;
mod schema;

pub use btf::Btf;
pub use image::Image;
pub use kallsyms::Region;
pub use library::{FileError, Library};
pub use offline::BuildError;
pub use profile::{Build, Placed, Profile};
pub use schema::Names;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(
        "no 64-bit Linux kernel is running: the guest is still booting, runs another system, or has encrypted memory"
    )]
    NoKernel,
    #[error(
        "the kernel has not write-protected itself: it is still booting, or runs with rodata=off"
    )]
    NotSealed,
    #[error("the kernel has no complete symbol table (CONFIG_KALLSYMS_ALL)")]
    NoSymbols,
    #[error("the kernel has no type information (CONFIG_DEBUG_INFO_BTF)")]
    NoBtf,
    #[error("the type information is damaged: {0}")]
    BadBtf(&'static str),
    #[error("the kernel lacks {0}")]
    Lacks(&'static str),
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
