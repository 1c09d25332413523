//! Xen, from its control domain.

mod api;
mod domains;
mod foreign;
mod hypercall;
mod through_libvmi;
mod xenstore;

use std::sync::Arc;
use std::{fs, io, ptr};

use uuid::Uuid;
use xfilter_inspector::{GuestPhys, Paging};

use self::api::{Api, Handle, QUIET, VCPU_ONLINE, VcpuContext};
pub use self::domains::{Summary, Watch};
use self::foreign::ForeignRam;
pub use self::hypercall::Hypercall;
use self::xenstore::Xenstore;
use crate::Error;
use crate::hardware::{Hardware, PAGE_BYTES, Ram, Reader, paging};
use crate::library::Loaded;
use crate::libvmi::LibVmiRam;

const FEATURE_DOM0: u64 = 1 << 11;
/// Asking for a vCPU's registers stops it for a moment, and any one leads to the kernel.
const VCPUS_ASKED: u32 = 4;

/// There is one, and it is never closed.
pub struct Xen {
    api: &'static Api,
    xenstore: Xenstore,
    libxl: Handle,
    control: Handle,
    foreign: Handle,
    call: Handle,
}

// SAFETY: all of these handles are made for use by many threads.
unsafe impl Send for Xen {}
// SAFETY: as above.
unsafe impl Sync for Xen {}

/// The calling thread's last failure.
fn failure(action: &str) -> Error {
    let cause = io::Error::last_os_error();
    Error::Xen(format!("cannot {action}: {cause}"))
}

impl Xen {
    /// Whether this machine is a dom0. It loads nothing.
    pub fn is_here() -> bool {
        let features =
            fs::read_to_string("/sys/hypervisor/properties/features").unwrap_or_default();
        let first_word = features.trim().len().saturating_sub(8);
        u64::from_str_radix(&features.trim()[first_word..], 16)
            .is_ok_and(|features| features & FEATURE_DOM0 != 0)
    }

    /// Waits for as long as xenstored is starting.
    pub fn connect() -> Result<&'static Self, Error> {
        static API: Loaded<Api> = Loaded::new();
        static XEN: Loaded<Xen> = Loaded::new();
        if !Self::is_here() {
            return Err(Error::Xen("this machine is not its control domain".into()));
        }
        let api = API.get(api::load).map_err(|cause| {
            Error::Xen(format!("its libraries cannot be loaded ({cause}); install xen-utils"))
        })?;
        XEN.get(|| {
            let xenstore = Xenstore::open(api)?;
            let opened = |handle: Handle| match handle.is_null() {
                true => Err(failure("open /dev/xen/privcmd")),
                false => Ok(handle),
            };
            // SAFETY: the logger is static, and `libxl` is a place for the result.
            unsafe {
                let mut libxl = ptr::null_mut();
                (api.libxl_ctx_alloc)(&raw mut libxl, 0, 0, &raw const QUIET);
                Ok(Self {
                    api,
                    xenstore,
                    libxl: opened(libxl)?,
                    control: opened((api.xc_interface_open)(
                        &raw const QUIET,
                        &raw const QUIET,
                        0,
                    ))?,
                    foreign: opened((api.xenforeignmemory_open)(&raw const QUIET, 0))?,
                    call: opened((api.xencall_open)(&raw const QUIET, 0))?,
                })
            }
        })
    }

    /// Numbers are reused, so the UUID must be right too.
    pub fn machine(&'static self, number: u32, uuid: Uuid) -> Result<XenMachine, Error> {
        let summary = self.summary(number)?.filter(|summary| summary.uuid == uuid);
        let summary = summary.ok_or(Error::NotRunning)?;
        if self.is_arriving(&summary)? {
            return Err(Error::Arriving);
        }
        let domain = summary.number;
        let is_pv = self.xenstore.read(&format!("/libxl/{domain}/type"))?.as_deref() == Some("pv");
        Ok(XenMachine { xen: self, domain, uuid, is_pv })
    }
}

pub struct XenMachine {
    xen: &'static Xen,
    domain: u16,
    uuid: Uuid,
    /// Its page tables then hold the host's addresses, by which its pages are also mapped.
    is_pv: bool,
}

impl XenMachine {
    fn ram_end(&self) -> Result<GuestPhys, Error> {
        let (Xen { api, control, .. }, mut last) = (self.xen, 0);
        // SAFETY: the handle is open, and `last` is a place for the result.
        if unsafe { (api.xc_domain_maximum_gpfn)(*control, self.domain.into(), &raw mut last) } < 0
        {
            return Err(failure("ask for the size of the domain's RAM"));
        }
        Ok(GuestPhys(last.saturating_add(1).saturating_mul(PAGE_BYTES as u64)))
    }
}

impl Hardware for XenMachine {
    fn ram(&mut self, reader: Reader) -> Result<Arc<dyn Ram>, Error> {
        let end = (!self.is_pv).then(|| self.ram_end()).transpose()?;
        Ok(match reader {
            Reader::LibVmi => {
                Arc::new(LibVmiRam::of_xen(self.xen.libvmi_instance(self.domain, self.uuid)?, end))
            }
            _ => Arc::new(ForeignRam::new(self.xen, self.domain, end)),
        })
    }

    fn page_tables(&mut self) -> Result<Vec<Paging>, Error> {
        let Xen { api, control, .. } = self.xen;
        let of_vcpu = |vcpu| {
            // SAFETY: all zeroes is a valid context, and it is larger than what is written.
            let VcpuContext { flags, control: [cr0, _, _, cr3, cr4, ..], .. } = unsafe {
                let mut context = std::mem::zeroed();
                let status =
                    (api.xc_vcpu_getcontext)(*control, self.domain.into(), vcpu, &raw mut context);
                (status == 0).then_some(context)?
            };
            paging(cr0, cr3, cr4).filter(|_| flags & VCPU_ONLINE != 0)
        };
        Ok((0..VCPUS_ASKED).filter_map(of_vcpu).collect())
    }

    fn hypercall(&self) -> Option<Result<Hypercall, Error>> {
        Some(Hypercall::open(self.xen, self.domain))
    }
}
