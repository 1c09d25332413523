//! Guest RAM as LibVMI reads it. Only physical memory is asked for, so it needs no configuration.

use std::collections::HashMap;
use std::ffi::{CString, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{self, null_mut};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use xfilter_inspector::{GuestPhys, Memory, Window};

use crate::hardware::{Lease, Ram};
use crate::library::Loaded;
use crate::qemu_ram::QemuRam;
use crate::{Error, api};

const SUCCESS: c_int = 0;
/// A driver, and how it is told the guest.
const XEN_BY_NUMBER: (c_int, u64) = (0, 2);
const FILE_BY_NAME: (c_int, u64) = (2, 1);

api! {
    vmi_init(*mut *mut c_void, c_int, *const c_void, u64, *mut c_void, *mut c_int) -> c_int;
    vmi_destroy(*mut c_void) -> c_int;
    vmi_read_pa(*mut c_void, u64, usize, *mut u8, *mut usize) -> c_int;
    vmi_pagecache_flush(*mut c_void) -> ();
}

pub(crate) struct Instance {
    api: &'static Api,
    vmi: Mutex<*mut c_void>,
    /// The file driver caches copies and never renews them. The Xen driver caches mappings.
    caches_copies: bool,
}

// SAFETY: an instance belongs to no thread, and the mutex keeps it to one at a time.
unsafe impl Send for Instance {}
// SAFETY: as above.
unsafe impl Sync for Instance {}

impl Instance {
    /// # Safety
    ///
    /// `guest` must point at what `way` calls for.
    unsafe fn open(way: (c_int, u64), guest: *const c_void) -> Result<Arc<Self>, Error> {
        static API: Loaded<Api> = Loaded::new();
        let api = API.get(|| Api::open("libvmi.so.0")).map_err(Error::LibVmi)?;
        let mut vmi = null_mut();
        // SAFETY: the caller vouches for `guest`, and the last two arguments are optional.
        if unsafe { (api.vmi_init)(&raw mut vmi, way.0, guest, way.1, null_mut(), null_mut()) }
            != SUCCESS
        {
            let driver = if way == FILE_BY_NAME { "file" } else { "Xen" };
            return Err(Error::LibVmi(format!("its {driver} driver does not open the guest")));
        }
        Ok(Arc::new(Self { api, vmi: Mutex::new(vmi), caches_copies: way == FILE_BY_NAME }))
    }

    pub fn of_xen(domain: u16) -> Result<Arc<Self>, Error> {
        let number = u64::from(domain);
        // SAFETY: the number has the 64 bits that are read.
        unsafe { Self::open(XEN_BY_NUMBER, ptr::from_ref(&number).cast()) }
    }

    fn of_file(path: &Path) -> Result<Arc<Self>, Error> {
        let name = CString::new(path.as_os_str().as_bytes()).unwrap_or_default();
        // SAFETY: the name is NUL-terminated.
        unsafe { Self::open(FILE_BY_NAME, name.as_ptr().cast()) }
    }

    fn flush(&self) {
        let vmi = self.vmi.lock();
        // SAFETY: the instance is open, and locked.
        unsafe { (self.api.vmi_pagecache_flush)(*vmi) };
    }

    fn read(&self, at: u64, into: &mut [u8]) -> bool {
        if self.caches_copies {
            self.flush();
        }
        let vmi = self.vmi.lock();
        // SAFETY: the instance is open and locked, and the size is the buffer's.
        unsafe {
            (self.api.vmi_read_pa)(*vmi, at, into.len(), into.as_mut_ptr(), null_mut()) == SUCCESS
        }
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        let vmi = self.vmi.get_mut();
        // SAFETY: the instance is open, and not used again.
        unsafe { (self.api.vmi_destroy)(*vmi) };
    }
}

/// A stretch of RAM, and where an instance has it.
struct Stretch {
    start: GuestPhys,
    size: u64,
    instance: Arc<Instance>,
    offset: u64,
}

pub(crate) struct LibVmiRam {
    stretches: Vec<Stretch>,
    end: Option<GuestPhys>,
    lease: Lease,
    /// Its files outlive it.
    qemu: Option<QemuRam>,
}

impl LibVmiRam {
    pub fn of_xen(instance: Arc<Instance>, end: Option<GuestPhys>) -> Self {
        let all = Stretch { start: GuestPhys(0), size: u64::MAX, instance, offset: 0 };
        Self { stretches: vec![all], end, lease: Lease::default(), qemu: None }
    }

    /// LibVMI's KVM driver needs a patched host, so the files behind shared RAM are read.
    pub fn of_qemu(qemu: QemuRam) -> Result<Self, Error> {
        let (mut instances, mut stretches) = (HashMap::new(), Vec::new());
        for (bank, file) in qemu.banks().iter().filter_map(|bank| Some((bank, bank.file.as_ref()?)))
        {
            if !instances.contains_key(&file.path) {
                instances.insert(&file.path, Instance::of_file(&file.path)?);
            }
            let instance = Arc::clone(&instances[&file.path]);
            stretches.push(Stretch {
                start: bank.start,
                size: bank.size,
                instance,
                offset: file.offset,
            });
        }
        if qemu.banks().first().is_none_or(|largest| largest.file.is_none()) {
            return Err(Error::LibVmi("QEMU does not share the guest's RAM through a file".into()));
        }
        Ok(Self { stretches, end: qemu.end(), lease: Lease::default(), qemu: Some(qemu) })
    }
}

/// A domain's instance stays open, and its mappings would keep the domain from ending.
impl Drop for LibVmiRam {
    fn drop(&mut self) {
        self.shed();
    }
}

// SAFETY: it has no windows.
unsafe impl Memory for LibVmiRam {
    fn windows(&self) -> &[Window] {
        &[]
    }

    fn read(&self, at: GuestPhys, into: &mut [u8]) -> bool {
        self.stretches.iter().any(|Stretch { start, size, instance, offset }| {
            at.offset_in(*start, *size, into.len())
                .is_some_and(|within| instance.read(offset + within, into))
        })
    }
}

impl Ram for LibVmiRam {
    fn end(&self) -> Option<GuestPhys> {
        self.end
    }

    fn access(&self) -> &'static str {
        "libvmi"
    }

    fn refresh(&self, now: Duration) -> bool {
        if self.lease.renew(now) {
            self.shed();
        }
        self.qemu.as_ref().is_none_or(|qemu| qemu.refresh(now))
    }

    fn shed(&self) {
        self.stretches.iter().for_each(|stretch| stretch.instance.flush());
    }
}
