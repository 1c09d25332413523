//! The socket to the peer. It has an IPsec policy of its own, so the kernel sends and takes its
//! datagrams under ESP or not at all, whatever becomes of the host's policies.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::{Context, Result};
use netlink_packet_core::Emitable;
use netlink_packet_xfrm::constants::{
    XFRM_POLICY_ALLOW, XFRM_POLICY_BLOCK, XFRM_POLICY_IN, XFRM_POLICY_OUT,
};
use netlink_packet_xfrm::{UserPolicyInfo, UserTemplate};
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{
    self, AddressFamily, MsgFlags, SockFlag, SockType, SockaddrStorage, setsockopt, sockopt,
};

use super::esp::Templates;

const BUFFER_BYTES: usize = 8 << 20;
const RECEIVE_PATIENCE: Duration = Duration::from_millis(10);

/// The names of one family's socket options.
struct Options {
    family: AddressFamily,
    level: i32,
    policy: i32,
    mtu_discovery: i32,
    mtu: i32,
    /// IP and UDP.
    header_bytes: i32,
}

const IPV4: Options = Options {
    family: AddressFamily::Inet,
    level: libc::IPPROTO_IP,
    policy: libc::IP_XFRM_POLICY,
    mtu_discovery: libc::IP_MTU_DISCOVER,
    mtu: libc::IP_MTU,
    header_bytes: 28,
};
const IPV6: Options = Options {
    family: AddressFamily::Inet6,
    level: libc::IPPROTO_IPV6,
    policy: libc::IPV6_XFRM_POLICY,
    mtu_discovery: libc::IPV6_MTU_DISCOVER,
    mtu: libc::IPV6_MTU,
    header_bytes: 48,
};

pub struct Wire {
    socket: UdpSocket,
    options: Options,
    peer: SocketAddr,
}

impl Wire {
    /// It starts out blocked.
    pub fn open(local: SocketAddr, peer: SocketAddr) -> Result<Self> {
        let options = if local.is_ipv4() { IPV4 } else { IPV6 };
        let socket =
            socket::socket(options.family, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None);
        let wire = Self { socket: socket.context("cannot open a socket")?.into(), options, peer };
        wire.require(None)?;
        // "Don't fragment" is always set. The value is the same for both families.
        wire.set(wire.options.mtu_discovery, &libc::IP_PMTUDISC_DO.to_ne_bytes())?;
        if local.is_ipv6() {
            wire.set(libc::IPV6_AUTOFLOWLABEL, &0i32.to_ne_bytes())?;
        }
        // The address may come after the link has started, and links to other peers share the port.
        setsockopt(&wire.socket, sockopt::IpFreebind, &true)?;
        setsockopt(&wire.socket, sockopt::ReusePort, &true)?;
        setsockopt(&wire.socket, sockopt::RcvBufForce, &BUFFER_BYTES)?;
        setsockopt(&wire.socket, sockopt::SndBufForce, &BUFFER_BYTES)?;
        wire.socket.set_read_timeout(Some(RECEIVE_PATIENCE))?;
        socket::bind(wire.socket.as_raw_fd(), &SockaddrStorage::from(local))
            .with_context(|| format!("cannot listen on {local}; the port must be free"))?;
        Ok(wire)
    }

    fn set(&self, option: i32, value: &[u8]) -> io::Result<()> {
        let length = value.len().try_into().map_err(io::Error::other)?;
        let (fd, level) = (self.socket.as_raw_fd(), self.options.level);
        // SAFETY: the kernel reads at most `length` bytes of `value`.
        let status = unsafe { libc::setsockopt(fd, level, option, value.as_ptr().cast(), length) };
        Ok(Errno::result(status).map(drop)?)
    }

    /// With none, nothing passes.
    pub fn require(&self, templates: Option<&Templates>) -> Result<()> {
        self.set_policy(XFRM_POLICY_OUT, templates.map(|it| &it.outbound))
            .and_then(|()| self.set_policy(XFRM_POLICY_IN, templates.map(|it| &it.inbound)))
            .context("cannot give the socket an IPsec policy; a link needs CAP_NET_ADMIN")
    }

    fn set_policy(&self, direction: u8, template: Option<&UserTemplate>) -> io::Result<()> {
        let action = if template.is_some() { XFRM_POLICY_ALLOW } else { XFRM_POLICY_BLOCK };
        let mut policy = UserPolicyInfo { direction, action, ..UserPolicyInfo::default() };
        policy.selector.family = self.options.family as u16;
        let mut bytes = vec![0; policy.buffer_len() + template.map_or(0, Emitable::buffer_len)];
        policy.emit(&mut bytes);
        template.inspect(|template| template.emit(&mut bytes[policy.buffer_len()..]));
        self.set(self.options.policy, &bytes)
    }

    /// If there is no ESP state, this has the kernel ask strongSwan for one.
    pub fn connect(&self) -> io::Result<()> {
        self.socket.connect(self.peer)
    }

    /// The longest datagram that the kernel would send now.
    pub fn room(&self) -> Option<i32> {
        let (mut mtu, mut length) = (0i32, 4);
        let (fd, level, option) = (self.socket.as_raw_fd(), self.options.level, self.options.mtu);
        // SAFETY: the kernel writes at most `length` bytes, which is the size of `mtu`.
        let status =
            unsafe { libc::getsockopt(fd, level, option, (&raw mut mtu).cast(), &raw mut length) };
        (status == 0).then_some(mtu - self.options.header_bytes)
    }

    pub fn send(&self, datagram: &[u8]) -> nix::Result<()> {
        let send = || socket::send(self.socket.as_raw_fd(), datagram, MsgFlags::MSG_DONTWAIT);
        // An error may be about an earlier datagram, and is told once.
        send().or_else(|_| send()).map(drop)
    }

    /// `None` after a short wait. ICMP errors, which anyone can forge, count for nothing.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let (length, from) = self.socket.recv_from(buffer).ok()?;
        (from == self.peer).then_some(&buffer[..length])
    }
}
