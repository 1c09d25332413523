//! What the probe needs of the host's kernel: a way to tell whose memory it would be reading.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use libbpf_rs::skel::{OpenSkel, SkelBuilder};

use crate::attach::test_run;
use crate::shared::xf_address_space;
use crate::{Doing, Error};

#[allow(clippy::all, clippy::undocumented_unsafe_blocks, clippy::cast_possible_truncation)]
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/address_space.skel.rs"));
}

/// Loading it reads all the host's BTF, so guests share it.
pub(crate) struct AddressSpaces(OwnedFd);

impl AddressSpaces {
    pub fn shared() -> Result<Arc<Self>, Error> {
        static LOADED: Mutex<Weak<AddressSpaces>> = Mutex::new(Weak::new());
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        let it = loaded.upgrade().map_or_else(|| Self::load().map(Arc::new), Ok)?;
        *loaded = Arc::downgrade(&it);
        Ok(it)
    }

    fn load() -> Result<Self, Error> {
        const ACTION: &str =
            "read the host's kernel (it needs BTF, and no lockdown=confidentiality)";
        let mut storage = MaybeUninit::uninit();
        let open = skeleton::AddressSpaceSkelBuilder::default().open(&mut storage).doing(ACTION)?;
        let loaded = open.load().doing(ACTION)?;
        loaded.progs.xf_address_space.as_fd().try_clone_to_owned().map(Self).doing(ACTION)
    }

    fn ask(&self, descriptor: u32) -> Result<xf_address_space, Error> {
        let mut question = xf_address_space { descriptor, ..Default::default() };
        test_run(self.0.as_fd(), bytemuck::bytes_of_mut(&mut question), 1)?;
        Ok(question)
    }

    /// Where a task has its address space, and that its number.
    pub fn offsets(&self) -> Result<(u32, u32), Error> {
        self.ask(0).map(|answer| (answer.task_mm_offset, answer.mm_number_offset))
    }

    /// The number of a process's address space. `file` is one in its folder in /proc.
    pub fn number_of(&self, file: BorrowedFd<'_>) -> Result<u64, Error> {
        let number = self.ask(file.as_raw_fd().cast_unsigned())?.number;
        (number != 0).then_some(number).ok_or("it has exited").doing("find QEMU's address space")
    }
}

/// Fails if the probe cannot run on this host.
pub fn check_host_for_probe() -> Result<(), Error> {
    AddressSpaces::shared()?.offsets().map(drop)
}
