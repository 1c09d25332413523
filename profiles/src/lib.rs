//! A guest kernel's offsets and symbols.
//!
//! Everything read here may come from a hostile guest.

mod btf;
mod image;
mod kallsyms;
mod profile;
mod schema;

pub use btf::Btf;
pub use image::Image;
pub use kallsyms::Region;
pub use profile::{Placed, Profile};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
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
    #[error("the profile does not fit the running kernel: {0}")]
    Misfit(&'static str),
}

impl Error {
    /// Whether waiting may cure it.
    pub fn may_be_booting(&self) -> bool {
        matches!(self, Self::NoKernel | Self::NotSealed)
    }
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes.get(offset..)?.first_chunk().copied().map(u32::from_le_bytes)
}
