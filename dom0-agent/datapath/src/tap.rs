//! A tap that outlasts its process, and with it its addresses, routes and bridge.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use crate::Interfaces;
use crate::interfaces::{Request, flags};

/// Makes the device unless it is there, and brings it up. Reading blocks, and gives whole frames.
pub fn lasting_tap(name: &str) -> io::Result<File> {
    let tap = File::options().read(true).write(true).open("/dev/net/tun")?;
    let mut request = Request::named(name).ok_or(io::ErrorKind::InvalidInput)?;
    request.0.ifr_ifru.ifru_flags = flags(libc::IFF_TAP | libc::IFF_NO_PI);
    request.send(&tap, libc::TUNSETIFF)?;
    // An earlier user may have left offloads on.
    for (command, value) in [(libc::TUNSETOFFLOAD, 0), (libc::TUNSETPERSIST, 1)] {
        // SAFETY: these requests take their argument by value.
        let status = unsafe { libc::ioctl(tap.as_raw_fd(), command, value as libc::c_ulong) };
        nix::errno::Errno::result(status)?;
    }
    let interfaces = Interfaces::open()?;
    interfaces.ask(libc::SIOCGIFFLAGS, &mut request)?;
    // SAFETY: the request has just set this member.
    unsafe { request.0.ifr_ifru.ifru_flags |= flags(libc::IFF_UP) };
    interfaces.ask(libc::SIOCSIFFLAGS, &mut request)?;
    Ok(tap)
}
