//! A thin binding to the C inspector. `include/xf_inspector.h` describes its behaviour.

mod copier;
mod inspector;
mod memory;
mod text;
mod types;

#[allow(non_camel_case_types, clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod sys {
    include!(concat!(env!("OUT_DIR"), "/sys.rs"));
}

pub use copier::{BLOCK_BYTES, Block, Copier, MAX_FETCH};
pub use inspector::{Cgroups, Error, Inspector, Method};
pub use memory::{AddressSpace, GuestPhys, GuestVirt, Mapping, Memory, Paging, Window};
pub use sys::xf_finding as ProbeFinding;
pub use text::{is_verbatim, printable};
pub use types::{Details, Doubt, Filter, Found, Origin, Query, Socket, SocketKind, Task, Who};
