//! Tells of taps and macvtaps as the kernel makes and removes them.

use std::io;

use netlink_packet_core::NetlinkPayload;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_sys::protocols::NETLINK_ROUTE;
use netlink_sys::{Socket, SocketAddr};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::os::fd::AsFd;
use std::time::Duration;

use crate::hold::is_hold_device;
use crate::netlink::{Interface, Kind, receive};

#[derive(Debug)]
pub enum TapChange {
    Added(String),
    Removed(String),
    /// They came faster than they were read.
    Missed,
}

pub struct TapChanges(Socket);

impl TapChanges {
    /// In the calling thread's network namespace.
    pub fn subscribe() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind(&SocketAddr::new(0, libc::RTMGRP_LINK.cast_unsigned()))?;
        Ok(Self(socket))
    }

    /// It may return sooner, with none.
    pub fn wait(&self, patience: Option<Duration>) -> io::Result<Vec<TapChange>> {
        let timeout = patience.and_then(|it| it.try_into().ok()).unwrap_or(PollTimeout::NONE);
        if poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], timeout).unwrap_or(0) == 0 {
            return Ok(Vec::new());
        }
        match receive(&self.0) {
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                Ok(vec![TapChange::Missed])
            }
            messages => Ok(messages?.into_iter().flatten().filter_map(change).collect()),
        }
    }
}

fn change(message: NetlinkPayload<Message>) -> Option<TapChange> {
    let (link, change): (_, fn(_) -> _) = match message {
        // Only a new interface has changed in every flag.
        NetlinkPayload::InnerMessage(Message::NewLink(link))
            if link.header.change_mask.bits() == u32::MAX =>
        {
            (link, TapChange::Added)
        }
        NetlinkPayload::InnerMessage(Message::DelLink(link)) => (link, TapChange::Removed),
        _ => return None,
    };
    // A bridge tells of the ports that join and leave it in the same words.
    let is_of_a_bridge = link.header.interface_family == AddressFamily::Bridge;
    let Interface { name, kind, .. } = link.into();
    (matches!(kind, Kind::Tap | Kind::Macvtap) && !is_of_a_bridge && !is_hold_device(&name))
        .then(|| change(name))
}
