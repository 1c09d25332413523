//! What the probe needs of the host's kernel: a way to tell whose memory it would be reading.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::LazyLock;

use libbpf_rs::skel::{OpenSkel, SkelBuilder};

use crate::attach::test_run;
use crate::shared::xf_address_space;
use crate::{Doing, Error};

#[allow(clippy::all, clippy::undocumented_unsafe_blocks, clippy::cast_possible_truncation)]
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/address_space.skel.rs"));
}

/// Loading it reads all the host's BTF, so that is done once.
static PROGRAM: LazyLock<Result<OwnedFd, Error>> = LazyLock::new(|| {
    const ACTION: &str = "read the host's kernel (it needs BTF, and no lockdown=confidentiality)";
    let mut storage = MaybeUninit::uninit();
    let open = skeleton::AddressSpaceSkelBuilder::default().open(&mut storage).doing(ACTION)?;
    let loaded = open.load().doing(ACTION)?;
    loaded.progs.xf_address_space.as_fd().try_clone_to_owned().doing(ACTION)
});

fn ask(descriptor: u32) -> Result<xf_address_space, Error> {
    let mut question = xf_address_space { descriptor, ..Default::default() };
    let program = PROGRAM.as_ref().map_err(Error::clone)?;
    test_run(program.as_fd(), bytemuck::bytes_of_mut(&mut question), 1)?;
    Ok(question)
}

/// Where a task has its address space, and that its number.
pub(crate) fn offsets() -> Result<(u32, u32), Error> {
    ask(0).map(|answer| (answer.task_mm_offset, answer.mm_number_offset))
}

/// Fails if the probe cannot run on this host.
pub fn check_host_for_probe() -> Result<(), Error> {
    offsets().map(drop)
}

/// The number of a process's address space. `file` is one in its folder in /proc.
pub(crate) fn number_of(file: BorrowedFd<'_>) -> Result<u64, Error> {
    let number = ask(file.as_raw_fd().cast_unsigned())?.number;
    (number != 0).then_some(number).ok_or("it has exited").doing("find QEMU's address space")
}
