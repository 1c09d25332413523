//! Questions about network interfaces that are asked every second.

use std::ffi::CStr;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

/// The C library opens a socket for each question, which costs several times the answer.
pub struct Interfaces(UnixDatagram);

impl Interfaces {
    /// Those of the calling thread's network namespace.
    pub fn open() -> io::Result<Self> {
        UnixDatagram::unbound().map(Self)
    }

    pub fn index_of(&self, name: &str) -> Option<u32> {
        let mut request = Request::named(name)?;
        self.ask(libc::SIOCGIFINDEX, &mut request).ok()?;
        // SAFETY: the call has just set this member.
        Some(unsafe { request.0.ifr_ifru.ifru_ifindex }.cast_unsigned())
    }

    pub fn name_of(&self, ifindex: u32) -> Option<String> {
        let mut request = Request::default();
        request.0.ifr_ifru.ifru_ifindex = ifindex.cast_signed();
        self.ask(libc::SIOCGIFNAME, &mut request).ok().map(|()| request.name())
    }

    pub(crate) fn mtu_of(&self, name: &str) -> Option<u32> {
        let mut request = Request::named(name)?;
        self.ask(libc::SIOCGIFMTU, &mut request).ok()?;
        // SAFETY: the call has just set this member.
        Some(unsafe { request.0.ifr_ifru.ifru_mtu }.cast_unsigned())
    }

    pub(crate) fn has_ethernet_frames(&self, name: &str) -> bool {
        Request::named(name).is_some_and(|mut request| {
            let is_known = self.ask(libc::SIOCGIFHWADDR, &mut request).is_ok();
            // SAFETY: any bytes are a valid family.
            let family = unsafe { request.0.ifr_ifru.ifru_hwaddr.sa_family };
            is_known && [libc::ARPHRD_ETHER, libc::ARPHRD_LOOPBACK].contains(&family)
        })
    }

    pub(crate) fn ask(&self, command: libc::Ioctl, request: &mut Request) -> io::Result<()> {
        request.send(&self.0, command)
    }
}

pub(crate) struct Request(pub libc::ifreq);

impl Default for Request {
    fn default() -> Self {
        // SAFETY: all zeroes is a valid `ifreq`.
        Self(unsafe { std::mem::zeroed() })
    }
}

impl Request {
    /// `None` if no interface can have that name.
    pub fn named(name: &str) -> Option<Self> {
        let mut request = Self::default();
        for (to, from) in request.0.ifr_name.iter_mut().zip(name.bytes()) {
            *to = from.cast_signed();
        }
        (name.len() < libc::IFNAMSIZ && !name.contains('\0')).then_some(request)
    }

    pub fn name(&self) -> String {
        let name = CStr::from_bytes_until_nul(bytemuck::cast_slice(&self.0.ifr_name));
        name.unwrap_or_default().to_string_lossy().into()
    }

    pub fn send(&mut self, fd: &impl AsRawFd, command: libc::Ioctl) -> io::Result<()> {
        // SAFETY: each command that this crate sends reads or writes one `ifreq`, and follows no
        // pointer in it.
        let status = unsafe { libc::ioctl(fd.as_raw_fd(), command, &raw mut self.0) };
        Ok(nix::errno::Errno::result(status).map(drop)?)
    }
}

pub(crate) fn flags(flags: libc::c_int) -> libc::c_short {
    flags.try_into().expect("these interface flags fit a short")
}
