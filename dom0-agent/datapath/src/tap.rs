//! Opens taps.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use crate::Interfaces;
use crate::interfaces::{Request, flags};

/// Makes the device unless it is there. The request has its name, with any `%d` filled in.
pub(crate) fn open(
    name: &str,
    tap_flags: libc::c_int,
    file_flags: libc::c_int,
) -> io::Result<(File, Request)> {
    let tap =
        File::options().read(true).write(true).custom_flags(file_flags).open("/dev/net/tun")?;
    let mut request = Request::named(name).ok_or(io::ErrorKind::InvalidInput)?;
    request.0.ifr_ifru.ifru_flags = flags(libc::IFF_TAP | libc::IFF_NO_PI | tap_flags);
    request.send(&tap, libc::TUNSETIFF)?;
    Ok((tap, request))
}

/// For the commands that take a number.
pub(crate) fn set(tap: &File, command: libc::Ioctl, value: libc::c_uint) -> io::Result<()> {
    // SAFETY: the callers' requests take their argument by value.
    let status = unsafe { libc::ioctl(tap.as_raw_fd(), command, libc::c_ulong::from(value)) };
    Ok(nix::errno::Errno::result(status).map(drop)?)
}

/// It is up, and outlasts its process with its addresses, routes and bridge. Reading blocks, and gives
/// whole frames.
pub fn lasting_tap(name: &str) -> io::Result<File> {
    let (tap, mut request) = open(name, 0, 0)?;
    // An earlier user may have left offloads on.
    set(&tap, libc::TUNSETOFFLOAD, 0)?;
    set(&tap, libc::TUNSETPERSIST, 1)?;
    let interfaces = Interfaces::open()?;
    interfaces.ask(libc::SIOCGIFFLAGS, &mut request)?;
    // SAFETY: the request has just set this member.
    unsafe { request.0.ifr_ifru.ifru_flags |= flags(libc::IFF_UP) };
    interfaces.ask(libc::SIOCSIFFLAGS, &mut request)?;
    Ok(tap)
}
