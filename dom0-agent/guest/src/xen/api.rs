//! The functions of Xen's libraries that are used, and the heads of the structs that they fill.
//!
//! libxl and libxenctrl promise no binary interface between releases. What is declared here has not
//! changed since Xen 4.8, and each struct leaves room for whatever follows its head.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::fs;

use crate::api;

pub type Handle = *mut c_void;

api! {
    libxl_ctx_alloc(*mut Handle, c_int, c_uint, *const Logger) -> c_int;
    libxl_domain_info(Handle, *mut DomainInfo, u32) -> c_int;
    libxl_dominfo_dispose(*mut DomainInfo) -> ();
    xc_interface_open(*const Logger, *const Logger, c_uint) -> Handle;
    xc_vcpu_getcontext(Handle, u32, u32, *mut VcpuContext) -> c_int;
    xc_domain_maximum_gpfn(Handle, u32, *mut u64) -> c_int;
    xc_domain_setmaxmem(Handle, u32, u64) -> c_int;
    xenforeignmemory_open(*const Logger, c_uint) -> Handle;
    xenforeignmemory_map(Handle, u32, c_int, usize, *const u64, *mut c_int) -> *mut u8;
    xenforeignmemory_unmap(Handle, *mut u8, usize) -> c_int;
    xencall_open(*const Logger, c_uint) -> Handle;
    xencall_alloc_buffer_pages(Handle, usize) -> *mut c_void;
    xencall_free_buffer_pages(Handle, *mut c_void, usize) -> ();
    xencall1(Handle, c_uint, u64) -> c_int;
    xs_open(u64) -> Handle;
    xs_close(Handle) -> ();
    xs_read(Handle, u32, *const c_char, *mut c_uint) -> *mut c_char;
    xs_directory(Handle, u32, *const c_char, *mut c_uint) -> *mut *mut c_char;
    xs_watch(Handle, *const c_char, *const c_char) -> bool;
    xs_fileno(Handle) -> c_int;
    xs_check_watch(Handle) -> *mut *mut c_char;
}

/// libxl is named after the Xen that it fits, and brings the other libraries with it.
pub fn load() -> Result<Api, String> {
    let version = |part| fs::read_to_string(format!("/sys/hypervisor/version/{part}"));
    let (major, minor) =
        version("major").ok().zip(version("minor").ok()).ok_or("no Xen is running")?;
    Api::open(&format!("libxenlight.so.{}.{}", major.trim(), minor.trim()))
}

pub const NO_SUCH_DOMAIN: c_int = -21;
pub const SHUTDOWN_TO_SUSPEND: c_int = 2;

/// `libxl_dominfo`
#[derive(Clone, Copy)]
#[repr(C)]
pub struct DomainInfo {
    pub uuid: [u8; 16],
    _number_and_label: [u64; 2],
    _running_and_blocked: [u8; 2],
    pub paused: u8,
    pub shutdown: u8,
    pub dying: u8,
    _never_stop: u8,
    pub shutdown_reason: c_int,
    _memory_in_use: [u64; 4],
    pub max_memory_kib: u64,
    _rest: [u64; 64],
}

pub const VCPU_ONLINE: u64 = 1 << 5;

/// `vcpu_guest_context_any_t`
#[repr(C)]
pub struct VcpuContext {
    _fpu: [u64; 64],
    pub flags: u64,
    _registers_and_tables: [u64; 558],
    pub control: [u64; 8],
    _rest: [u64; 128],
}

/// `xentoollog_logger`
#[repr(C)]
pub struct Logger {
    message: extern "C" fn(*mut c_void, c_int, c_int, *const c_char, *const c_char, *mut c_void),
    progress: Option<extern "C" fn()>,
    destroy: extern "C" fn(*mut c_void),
}

/// Errors are returned, and a guest could otherwise fill the log with bad pointers.
pub static QUIET: Logger = {
    extern "C" fn message(
        _: *mut c_void,
        _: c_int,
        _: c_int,
        _: *const c_char,
        _: *const c_char,
        _: *mut c_void,
    ) {
    }
    extern "C" fn destroy(_: *mut c_void) {}
    Logger { message, progress: None, destroy }
};
