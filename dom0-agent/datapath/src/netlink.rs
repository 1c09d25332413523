//! What the kernel tells about an interface and its qdiscs, and the changes to them that libbpf cannot make.

use std::io;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REPLACE, NLM_F_REQUEST, NetlinkDeserializable,
    NetlinkMessage, NetlinkPayload, NetlinkSerializable, Nla,
};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkInfo, LinkMessage};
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
        // The kernel sizes its replies by the reader's buffer, up to 32 KiB.
        let mut datagram = Vec::with_capacity(64 << 10);
        socket.recv(&mut datagram, 0)?;
        let mut rest = &datagram[..];
        while let Some(length) = rest.first_chunk().map(|length| u32::from_ne_bytes(*length)) {
            match NetlinkMessage::<M>::deserialize(rest).map(|reply| reply.payload) {
                Ok(NetlinkPayload::InnerMessage(reply)) => replies.push(Some(reply)),
                Ok(NetlinkPayload::Error(error)) if error.code.is_some() => {
                    return Err(error.into());
                }
                Ok(NetlinkPayload::Error(_) | NetlinkPayload::Done(_)) => return Ok(replies),
                Ok(_) => {}
                Err(_) => replies.push(None),
            }
            rest = rest.get((length as usize).max(1).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

pub(crate) struct Interface {
    /// Its kind, if that is known and is neither a tap nor unnamed, as a Xen vif is.
    pub other_kind: Option<String>,
    pub is_on_open_vswitch: bool,
}

pub(crate) fn interface(ifindex: u32) -> io::Result<Interface> {
    let mut request = LinkMessage::default();
    request.header.index = ifindex;
    let mut found = Interface { other_kind: None, is_on_open_vswitch: false };
    for reply in exchange(Message::GetLink(request), NLM_F_ACK)? {
        let Message::NewLink(link) = reply else { continue };
        for attribute in link.attributes {
            let LinkAttribute::LinkInfo(infos) = attribute else { continue };
            for info in infos {
                match info {
                    LinkInfo::Kind(InfoKind::Tun) => {}
                    LinkInfo::Kind(kind) => found.other_kind = Some(kind.to_string()),
                    LinkInfo::PortKind(kind) => {
                        found.is_on_open_vswitch = kind.to_string() == "openvswitch";
                    }
                    _ => {}
                }
            }
        }
    }
    Ok(found)
}

#[derive(Default)]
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

pub(crate) fn qdiscs(ifindex: u32) -> io::Result<Qdiscs> {
    let mut found = Qdiscs::default();
    for reply in exchange(Message::GetQueueDiscipline(TcMessage::default()), NLM_F_DUMP)? {
        let Message::NewQueueDiscipline(qdisc) = reply else { continue };
        let major = qdisc.header.handle.major;
        match qdisc.header.parent {
            _ if qdisc.header.index != ifindex.cast_signed() => {}
            TcHandle::INGRESS => found.ingress = kind(&qdisc),
            TcHandle::ROOT if major != 0 => {
                found.root = kind(&qdisc).filter(|kind| kind != "noqueue").zip(Some(major));
            }
            _ => {}
        }
    }
    Ok(found)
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
