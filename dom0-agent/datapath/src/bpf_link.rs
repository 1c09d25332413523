//! BPF links, by which a program stays on an interface.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use libbpf_rs::{Link, libbpf_sys as sys};

use crate::{Doing, Error};

pub(crate) struct Program {
    pub fd: OwnedFd,
    pub id: u32,
}

impl Program {
    pub fn keep(fd: BorrowedFd<'_>) -> Result<Self, Error> {
        Ok(Self {
            id: libbpf_rs::Program::id_from_fd(fd).doing("keep a program")?,
            fd: fd.try_clone_to_owned().doing("keep a program")?,
        })
    }
}

pub(crate) fn checked(status: i32) -> io::Result<i32> {
    if status < 0 { Err(io::Error::from_raw_os_error(-status)) } else { Ok(status) }
}

pub(crate) fn create_link(
    program: &Program,
    ifindex: u32,
    point: sys::bpf_attach_type,
    flags: u32,
) -> io::Result<OwnedFd> {
    let options = sys::bpf_link_create_opts {
        sz: size_of::<sys::bpf_link_create_opts>() as _,
        flags,
        ..Default::default()
    };
    // SAFETY: the options are initialised and outlive the call.
    let link = checked(unsafe {
        sys::bpf_link_create(
            program.fd.as_raw_fd(),
            ifindex.cast_signed(),
            point,
            &raw const options,
        )
    })?;
    // SAFETY: the descriptor is new and ours.
    Ok(unsafe { OwnedFd::from_raw_fd(link) })
}

/// A link, a program or a map.
pub(crate) fn pin(object: impl AsFd, at: &Path) -> Result<(), Error> {
    const ACTION: &str = "pin a BPF object";
    let path = CString::new(at.as_os_str().as_bytes()).doing(ACTION)?;
    // SAFETY: the descriptor is open and the path is NUL-terminated.
    checked(unsafe { sys::bpf_obj_pin(object.as_fd().as_raw_fd(), path.as_ptr()) })
        .map(drop)
        .doing(ACTION)
}

pub(crate) fn pinned(at: &Path) -> Option<OwnedFd> {
    let path = CString::new(at.as_os_str().as_bytes()).ok()?;
    // SAFETY: the path is NUL-terminated.
    let object = checked(unsafe { sys::bpf_obj_get(path.as_ptr()) }).ok()?;
    // SAFETY: the descriptor is new and ours.
    Some(unsafe { OwnedFd::from_raw_fd(object) })
}

pub(crate) fn pinned_link(pin: &Path) -> Option<Link> {
    pin.is_file().then(|| Link::open(pin).ok())?
}

pub(crate) fn replace_program(link: impl AsFd, program: &Program) -> io::Result<()> {
    let (link, program) = (link.as_fd().as_raw_fd(), program.fd.as_raw_fd());
    // SAFETY: both descriptors are open, and the options may be null.
    checked(unsafe { sys::bpf_link_update(link, program, std::ptr::null()) }).map(drop)
}
