//! What the datapath's probe must be told to read a guest from the host's kernel.

use std::os::fd::BorrowedFd;

use xfilter_inspector::sys::{XF_MAX_BANKS, XF_NO_BANK, xf_bank, xf_probed_guest};

use crate::{Error, Guest};

pub struct ProbeTarget<'a> {
    /// A file in /proc of the process that has the guest's RAM.
    pub qemu: BorrowedFd<'a>,
    pub guest: Box<xf_probed_guest>,
}

impl Guest {
    pub fn probe_target(&self) -> Result<ProbeTarget<'_>, Error> {
        let (qemu, mut found) = self.ram.in_qemu().ok_or(Error::NotInQemu)?;
        let field = self.kernel.profile.probe_fields()?;
        let (boot_mark, address) = self.boot_mark().ok_or(Error::Gone)?;
        // The smallest are left out.
        found.truncate(XF_MAX_BANKS as usize);
        found.sort_by_key(|bank| bank.phys);
        let unused = xf_bank { phys: XF_NO_BANK, size: 0, host: 0 };
        let guest = Box::new(xf_probed_guest {
            profile: *self.placed(),
            field,
            boot: self.kernel.boot,
            boot_mark_address: address.0,
            boot_mark,
            banks: std::array::from_fn(|at| found.get(at).copied().unwrap_or(unused)),
        });
        Ok(ProbeTarget { qemu, guest })
    }
}
