//! What the kernel tells about an interface and its qdiscs, and the changes to them that libbpf cannot make.

use std::io;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_ECHO, NLM_F_REPLACE, NLM_F_REQUEST,
    NetlinkDeserializable, NetlinkMessage, NetlinkPayload, NetlinkSerializable, Nla,
};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkInfo, LinkMessage, Stats64};
use netlink_packet_route::tc::{
    TcAction, TcActionAttribute, TcActionOption, TcAttribute, TcFilterMatchAllOption, TcHandle,
    TcMessage, TcOption,
};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;

/// The handle that libvirt and Open vSwitch give a root qdisc, and expect of one that they replace.
pub(crate) const ROOT_MAJOR: u16 = 1;

/// One interface's odd attribute must not hide the others.
fn exchange(request: Message, flags: u16) -> io::Result<Vec<Message>> {
    Ok(ask_netlink(NETLINK_ROUTE, request, flags)?.into_iter().flatten().collect())
}

/// A reply that cannot be read is `None`.
pub fn ask_netlink<M>(protocol: isize, request: M, flags: u16) -> io::Result<Vec<Option<M>>>
where
    M: NetlinkSerializable + NetlinkDeserializable,
{
    let socket = Socket::new(protocol)?;
    let mut request =
        NetlinkMessage::new(Default::default(), NetlinkPayload::InnerMessage(request));
    request.header.flags = NLM_F_REQUEST | flags;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    socket.send(&bytes, 0)?;

    let mut replies = Vec::new();
    loop {
        for message in receive(&socket)? {
            match message {
                Some(NetlinkPayload::InnerMessage(reply)) => replies.push(Some(reply)),
                Some(NetlinkPayload::Error(error)) if error.code.is_some() => {
                    return Err(error.into());
                }
                Some(NetlinkPayload::Error(_) | NetlinkPayload::Done(_)) => return Ok(replies),
                Some(_) => {}
                None => replies.push(None),
            }
        }
    }
}

/// The messages of one datagram. One that cannot be read is `None`.
pub(crate) fn receive<M: NetlinkDeserializable>(
    socket: &Socket,
) -> io::Result<Vec<Option<NetlinkPayload<M>>>> {
    // The kernel sizes its replies by the reader's buffer, up to 32 KiB.
    let mut datagram = Vec::with_capacity(64 << 10);
    socket.recv(&mut datagram, 0)?;
    let (mut rest, mut messages) = (&datagram[..], Vec::new());
    while let Some(length) = rest.first_chunk().map(|length| u32::from_ne_bytes(*length)) {
        messages.push(NetlinkMessage::<M>::deserialize(rest).ok().map(|it| it.payload));
        rest = rest.get((length as usize).max(1).next_multiple_of(4)..).unwrap_or_default();
    }
    Ok(messages)
}

#[derive(Default, PartialEq, Eq)]
pub(crate) enum Kind {
    /// As a Xen vif is.
    #[default]
    Unnamed,
    Tap,
    Macvtap,
    Other(String),
}

#[derive(Default)]
pub(crate) struct Interface {
    pub name: String,
    pub kind: Kind,
    pub is_on_open_vswitch: bool,
    pub counts: Stats64,
}

impl From<LinkMessage> for Interface {
    fn from(link: LinkMessage) -> Self {
        let mut found = Self::default();
        for attribute in link.attributes {
            match attribute {
                LinkAttribute::IfName(name) => found.name = name,
                LinkAttribute::Stats64(counts) => found.counts = counts,
                LinkAttribute::LinkInfo(infos) => {
                    infos.into_iter().for_each(|info| found.learn(info))
                }
                _ => {}
            }
        }
        found
    }
}

impl Interface {
    fn learn(&mut self, info: LinkInfo) {
        match info {
            LinkInfo::Kind(InfoKind::Tun) => self.kind = Kind::Tap,
            LinkInfo::Kind(InfoKind::MacVtap) => self.kind = Kind::Macvtap,
            LinkInfo::Kind(kind) => self.kind = Kind::Other(kind.to_string()),
            LinkInfo::PortKind(kind) => self.is_on_open_vswitch = kind.to_string() == "openvswitch",
            _ => {}
        }
    }
}

fn link(ifindex: u32) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = ifindex;
    message
}

pub(crate) fn interface(ifindex: u32) -> io::Result<Interface> {
    match exchange(Message::GetLink(link(ifindex)), NLM_F_ACK)?.pop() {
        Some(Message::NewLink(link)) => Ok(link.into()),
        _ => Ok(Interface::default()),
    }
}

/// Whether the guest behind a port has sent nothing yet.
pub fn has_been_silent(ifindex: u32) -> bool {
    interface(ifindex).is_ok_and(|Interface { kind, counts, .. }| {
        0 == if kind == Kind::Macvtap { counts.tx_packets } else { counts.rx_packets }
    })
}

pub(crate) fn remove_interface(ifindex: u32) -> io::Result<()> {
    exchange(Message::DelLink(link(ifindex)), NLM_F_ACK).map(drop)
}

pub(crate) struct Qdiscs {
    /// `ingress` or `clsact`.
    pub ingress: Option<String>,
    /// Its kind and major number, unless it is the kernel's default or queues nothing.
    pub root: Option<(String, u16)>,
}

fn kind(message: &TcMessage) -> Option<String> {
    message.attributes.iter().find_map(|attribute| match attribute {
        TcAttribute::Kind(kind) => Some(kind.clone()),
        _ => None,
    })
}

/// A dump would list those of every interface.
fn qdisc(ifindex: u32, parent: TcHandle) -> io::Result<Option<(String, u16)>> {
    let mut request = TcMessage::with_index(ifindex.cast_signed());
    request.header.parent = parent;
    let reply = match exchange(Message::GetQueueDiscipline(request), NLM_F_ACK | NLM_F_ECHO) {
        // Kernels differ in how they say that there is none of the user's.
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINVAL)) => None,
        replies => replies?.pop(),
    };
    let Some(Message::NewQueueDiscipline(qdisc)) = reply else { return Ok(None) };
    Ok(kind(&qdisc).zip(Some(qdisc.header.handle.major)))
}

pub(crate) fn qdiscs(ifindex: u32) -> io::Result<Qdiscs> {
    Ok(Qdiscs {
        ingress: qdisc(ifindex, TcHandle::INGRESS)?.map(|(kind, _)| kind),
        root: qdisc(ifindex, TcHandle::ROOT)?
            .filter(|(kind, major)| *major != 0 && kind != "noqueue"),
    })
}

pub(crate) struct Filter {
    pub priority: u32,
    pub kind: String,
    /// It is a rate limit that hands what it lets through to the next filter.
    pub polices_and_continues: bool,
}

fn polices_and_continues(filter: &TcMessage) -> bool {
    const TCA_POLICE_RESULT: u16 = 5;
    const TC_ACT_UNSPEC: i32 = -1;
    let continues = |option: &TcActionOption| {
        let mut value = vec![0; option.value_len()];
        option.emit_value(&mut value);
        option.kind() == TCA_POLICE_RESULT && value == TC_ACT_UNSPEC.to_ne_bytes()
    };
    let is_such = |TcAction { attributes, .. }: &TcAction| {
        attributes.contains(&TcActionAttribute::Kind("police".into()))
            && attributes.iter().any(|attribute| {
                matches!(attribute, TcActionAttribute::Options(all) if all.iter().any(continues))
            })
    };
    filter.attributes.iter().any(|attribute| {
        let TcAttribute::Options(options) = attribute else { return false };
        options.iter().any(|option| {
            matches!(option, TcOption::MatchAll(TcFilterMatchAllOption::Action(actions))
                if matches!(&actions[..], [only] if is_such(only)))
        })
    })
}

/// The filters under `parent`. Each priority has one more entry, with no options.
pub(crate) fn filters(ifindex: u32, parent: TcHandle) -> io::Result<Vec<Filter>> {
    let mut request = TcMessage::with_index(ifindex.cast_signed());
    request.header.parent = parent;
    let filter = |reply| match reply {
        Message::NewTrafficFilter(filter) => Some(Filter {
            priority: filter.header.info >> 16,
            kind: kind(&filter)?,
            polices_and_continues: polices_and_continues(&filter),
        }),
        _ => None,
    };
    Ok(exchange(Message::GetTrafficFilter(request), NLM_F_DUMP)?
        .into_iter()
        .filter_map(filter)
        .collect())
}

/// A root qdisc that is only there to take a filter.
fn plain_root(ifindex: u32) -> TcMessage {
    let mut message = TcMessage::with_index(ifindex.cast_signed());
    message.header.parent = TcHandle::ROOT;
    message.header.handle = TcHandle { major: ROOT_MAJOR, minor: 0 };
    message.attributes.push(TcAttribute::Kind("prio".into()));
    message
}

pub(crate) fn add_plain_root(ifindex: u32) -> io::Result<()> {
    const TCA_OPTIONS: u16 = 2;
    // struct tc_prio_qopt: the fewest bands, and every priority in the first, so none is reordered.
    let options = [&2i32.to_ne_bytes()[..], &[0; 16]].concat();
    let mut message = plain_root(ifindex);
    message
        .attributes
        .push(TcAttribute::Other(netlink_packet_core::DefaultNla::new(TCA_OPTIONS, options)));
    let flags = NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE;
    exchange(Message::NewQueueDiscipline(message), flags).map(drop)
}

/// Fails if another kind of qdisc has taken its place.
pub(crate) fn remove_plain_root(ifindex: u32) -> io::Result<()> {
    exchange(Message::DelQueueDiscipline(plain_root(ifindex)), NLM_F_ACK).map(drop)
}
