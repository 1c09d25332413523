//! Puts programs on an interface, through tcx or clsact.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use libbpf_rs::{Link, TC_EGRESS, TC_INGRESS, TcHook, libbpf_sys as sys};

use crate::{Doing, Error};

/// Ours among the interface's clsact filters: first in line, under a handle that spells "xf".
const PRIORITY: u32 = 1;
const HANDLE: u32 = 0x7866;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Tcx,
    Clsact,
}

impl Hook {
    /// tcx where the kernel has it, which is from 6.6.
    pub fn best() -> Self {
        let mut query = sys::bpf_prog_query_opts {
            sz: size_of::<sys::bpf_prog_query_opts>() as _,
            ..Default::default()
        };
        const LOOPBACK: i32 = 1;
        // SAFETY: the options are initialised and name no output buffer. The call only counts programs.
        let status =
            unsafe { sys::bpf_prog_query_opts(LOOPBACK, sys::BPF_TCX_INGRESS, &raw mut query) };
        if status == 0 { Self::Tcx } else { Self::Clsact }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Side {
    Ingress,
    Egress,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Ingress, Self::Egress];

    pub fn pin_name(self) -> &'static str {
        match self {
            Self::Ingress => "ingress",
            Self::Egress => "egress",
        }
    }
}

fn checked(status: i32) -> io::Result<i32> {
    if status < 0 { Err(io::Error::from_raw_os_error(-status)) } else { Ok(status) }
}

/// The program stays attached until the link is closed, or with clsact until it is detached.
pub(crate) fn attach(
    hook: Hook,
    program: BorrowedFd<'_>,
    ifindex: u32,
    side: Side,
) -> Result<Option<OwnedFd>, Error> {
    if hook == Hook::Clsact {
        let mut filter = filter(program, ifindex, side);
        // Callers do egress first, and the two sides share the qdisc.
        if matches!(side, Side::Egress) {
            filter.create().doing("add a clsact qdisc")?;
        }
        filter.attach().doing("add a clsact filter")?;
        return Ok(None);
    }
    let options = sys::bpf_link_create_opts {
        sz: size_of::<sys::bpf_link_create_opts>() as _,
        flags: sys::BPF_F_BEFORE,
        ..Default::default()
    };
    let point = match side {
        Side::Ingress => sys::BPF_TCX_INGRESS,
        Side::Egress => sys::BPF_TCX_EGRESS,
    };
    // SAFETY: the options are initialised and outlive the call.
    let status = unsafe {
        sys::bpf_link_create(program.as_raw_fd(), ifindex.cast_signed(), point, &raw const options)
    };
    let link = checked(status).doing("attach with tcx")?;
    // SAFETY: the descriptor is new and ours.
    Ok(Some(unsafe { OwnedFd::from_raw_fd(link) }))
}

/// Attaches past the agent's end. An earlier agent's program is replaced with no packet in between.
///
/// `pin` becomes the tcx link, or for clsact, which has none, an empty folder.
pub(crate) fn attach_pinned(
    hook: Hook,
    program: BorrowedFd<'_>,
    ifindex: u32,
    side: Side,
    pin: &Path,
) -> Result<(), Error> {
    if pin.is_file() {
        let link = Link::open(pin).doing("open the pinned attachment")?;
        // SAFETY: both descriptors are open, and the options may be null.
        let status = unsafe {
            sys::bpf_link_update(link.as_fd().as_raw_fd(), program.as_raw_fd(), std::ptr::null())
        };
        return checked(status).map(drop).doing("replace the attached program");
    }
    let hook = if pin.is_dir() { Hook::Clsact } else { hook };
    let Some(link) = attach(hook, program, ifindex, side)? else {
        return std::fs::create_dir_all(pin).doing("record the attachment");
    };
    let path = CString::new(pin.as_os_str().as_bytes()).doing("pin the attachment")?;
    // SAFETY: the descriptor is open and the path is NUL-terminated.
    checked(unsafe { sys::bpf_obj_pin(link.as_raw_fd(), path.as_ptr()) })
        .map(drop)
        .doing("pin the attachment")
}

/// Removes whatever [`attach_pinned`] put there. The clsact qdisc stays, as others may use it by now.
pub(crate) fn detach(ifindex: u32, side: Side, pin: &Path) {
    // Either fails only if the interface or the filter has gone already.
    if pin.is_file() {
        let _ = Link::open(pin).and_then(|link| link.detach());
    } else if pin.is_dir() {
        // Detaching ignores the program, but the type wants a descriptor.
        let _ = filter(io::stderr().as_fd(), ifindex, side).detach();
    }
}

fn filter(program: BorrowedFd<'_>, ifindex: u32, side: Side) -> TcHook {
    let point = match side {
        Side::Ingress => TC_INGRESS,
        Side::Egress => TC_EGRESS,
    };
    *TcHook::new(program)
        .ifindex(ifindex.cast_signed())
        .attach_point(point)
        .priority(PRIORITY)
        .handle(HANDLE)
        .replace(true)
}
