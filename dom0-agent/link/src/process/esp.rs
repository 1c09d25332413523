//! Finds the IPsec that protects the way to the peer, and judges it.

use std::io;
use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use netlink_packet_core::{NLM_F_DUMP, NetlinkSerializable};
use netlink_packet_xfrm::constants::{
    XFRM_MODE_TRANSPORT, XFRM_MODE_TUNNEL, XFRM_POLICY_ALLOW, XFRM_POLICY_IN, XFRM_POLICY_OUT,
};
use netlink_packet_xfrm::policy::{DelGetMessage, ModifyMessage as Policy};
use netlink_packet_xfrm::state::{GetDumpMessage, ModifyMessage as State};
use netlink_packet_xfrm::{Address, Id, Selector, UserTemplate, XfrmAttrs, XfrmMessage};
use nix::libc;

use crate::Framing;

const UDP_BYTES: u16 = 8;
const ESP_HEADER_BYTES: u16 = 8;
/// Ciphers that hide, by the kernel's names, with the sizes of their IV and block. Any other, such
/// as the null cipher or GMAC, is refused.
const CIPHERS: [(&str, u16, u16); 8] = [
    ("rfc4106(gcm(aes))", 8, 4),
    ("rfc4309(ccm(aes))", 8, 4),
    ("rfc7539esp(chacha20,poly1305)", 8, 4),
    ("rfc3686(ctr(aes))", 8, 4),
    ("cbc(aes)", 16, 16),
    ("cbc(camellia)", 16, 16),
    ("cbc(serpent)", 16, 16),
    ("cbc(twofish)", 16, 16),
];

/// The ESP that the host's policies demand, each way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Templates {
    pub outbound: UserTemplate,
    pub inbound: UserTemplate,
}

fn dump(request: XfrmMessage) -> Result<Vec<XfrmMessage>> {
    let kind = NetlinkSerializable::message_type(&request);
    let replies = xfilter_datapath::ask_netlink(libc::NETLINK_XFRM as isize, request, NLM_F_DUMP);
    let replies = replies.map_err(|error| match error.raw_os_error() {
        Some(libc::EPROTONOSUPPORT) => io::Error::other("it has none; load the xfrm_user module"),
        _ => error,
    });
    // One that is skipped could be the one that lets the link's traffic out bare.
    let replies: Option<_> =
        replies.context("cannot ask the kernel's IPsec")?.into_iter().collect();
    replies.with_context(|| format!("cannot read the kernel's answer to XFRM request {kind}"))
}

/// Has the kernel load the module that a socket's policy needs.
pub fn load() -> Result<()> {
    dump(XfrmMessage::GetPolicy(DelGetMessage::default())).map(drop)
}

fn ip(address: Address, family: u16) -> Option<IpAddr> {
    match family.into() {
        libc::AF_INET => Some(address.to_ipv4().into()),
        libc::AF_INET6 => Some(address.to_ipv6().into()),
        _ => None,
    }
}

/// A marked policy or state, or one of an xfrm interface, does not apply to the link's socket.
fn is_plain(attributes: &[XfrmAttrs]) -> bool {
    attributes.iter().all(|attribute| match attribute {
        XfrmAttrs::Mark(mark) => mark.value == 0,
        XfrmAttrs::IfId(id) => *id == 0,
        _ => true,
    })
}

/// Whether it takes all traffic between the two, or the ICMP error for a closed port.
fn concerns(selector: &Selector, from: IpAddr, to: IpAddr) -> bool {
    let covers = |address, length, host: IpAddr| {
        let network = ip(address, selector.family).and_then(|it| IpNet::new(it, length).ok());
        network.is_some_and(|network| network.contains(&host))
    };
    let (icmp, unreachable) =
        if from.is_ipv4() { (libc::IPPROTO_ICMP, 3) } else { (libc::IPPROTO_ICMPV6, 1) };
    // For ICMP a selector's source port is the type.
    let is_error = (selector.sport ^ unreachable) & selector.sport_mask == 0;
    covers(selector.saddr, selector.prefixlen_s, from)
        && covers(selector.daddr, selector.prefixlen_d, to)
        && (selector.proto == 0 || i32::from(selector.proto) == icmp && is_error)
}

/// The policy must take every protocol. While the link is stopped, the kernel answers a cell with
/// an ICMP error that quotes it, decrypted.
fn template(policies: &[Policy], direction: u8, from: IpAddr, to: IpAddr) -> Result<UserTemplate> {
    let mut found: Vec<_> = policies
        .iter()
        .filter(|it| it.user_policy_info.direction == direction && is_plain(&it.nlas))
        .filter(|it| concerns(&it.user_policy_info.selector, from, to))
        .collect();
    let first = found.iter().map(|it| it.user_policy_info.priority).min();
    found.retain(|it| Some(it.user_policy_info.priority) == first);
    let way = format!("from {from} to {to}");
    // Of equals the kernel takes the oldest, which it lists last. All must be sound in any case.
    let demands = found.into_iter().map(|policy| demand(policy, &way));
    let oldest = demands.collect::<Result<Vec<_>>>()?.pop();
    oldest.with_context(|| format!("no IPsec policy takes all protocols {way}"))
}

fn demand(Policy { user_policy_info: info, nlas }: &Policy, way: &str) -> Result<UserTemplate> {
    let Selector { proto, sport_mask, dport_mask, ifindex, .. } = info.selector;
    ensure!(
        (proto, sport_mask, dport_mask, ifindex) == (0, 0, 0, 0),
        "a narrower IPsec policy comes before the one for all traffic {way}"
    );
    let templates = nlas.iter().find_map(|attribute| match attribute {
        XfrmAttrs::Template(templates) => Some(&templates[..]),
        _ => None,
    });
    match (info.action, templates) {
        // Compression would let a cell's size tell what is in it.
        (XFRM_POLICY_ALLOW, Some([only]))
            if i32::from(only.id.proto) == libc::IPPROTO_ESP
                && only.optional == 0
                && [XFRM_MODE_TRANSPORT, XFRM_MODE_TUNNEL].contains(&only.mode) =>
        {
            // Inbound, zero would admit any state, also another peer's.
            ensure!(only.reqid != 0, "the IPsec policy {way} and its state need a reqid");
            // strongSwan names the state too, but the socket must go on with the next at once.
            Ok(UserTemplate { id: Id { spi: 0, ..only.id }, ..*only })
        }
        _ => bail!("the IPsec policy {way} must require ESP, and nothing else"),
    }
}

pub fn templates(local: IpAddr, peer: IpAddr) -> Result<Templates> {
    let replies = dump(XfrmMessage::GetPolicy(DelGetMessage::default()))?;
    // The kernel lists sockets' policies too, which have directions of their own in the index.
    let policies: Vec<_> = replies
        .into_iter()
        .filter_map(|reply| match reply {
            XfrmMessage::AddPolicy(it) if it.user_policy_info.index & 7 < 3 => Some(it),
            _ => None,
        })
        .collect();
    Ok(Templates {
        outbound: template(&policies, XFRM_POLICY_OUT, local, peer)?,
        inbound: template(&policies, XFRM_POLICY_IN, peer, local)?,
    })
}

fn ip_header_bytes(address: IpAddr) -> u16 {
    if address.is_ipv4() { 20 } else { 40 }
}

fn judge(state: &State, outer: IpAddr, inner: IpAddr) -> Result<Framing> {
    let name = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned();
    let (mut cipher, mut check_bits, mut wrapper_bytes) = (String::new(), 0, 0);
    for attribute in &state.nlas {
        match attribute {
            XfrmAttrs::EncryptionAlgAead(it) => {
                (cipher, check_bits) = (name(&it.alg_name), it.alg_icv_len);
            }
            XfrmAttrs::EncryptionAlg(it) => cipher = name(&it.alg_name),
            XfrmAttrs::AuthenticationAlgTrunc(it) => check_bits = it.alg_trunc_len,
            XfrmAttrs::EncapsulationTemplate(_) => wrapper_bytes = UDP_BYTES,
            _ => {}
        }
    }
    let which = format!("the ESP state {:#010x}", state.user_sa_info.id.spi);
    let Some((_, iv_bytes, block_bytes)) = CIPHERS.into_iter().find(|it| it.0 == cipher) else {
        bail!("{which} does not encrypt with a cipher that is trusted ({cipher:?}); use AES-GCM");
    };
    ensure!(check_bits >= 64, "{which} does not authenticate; use AES-GCM");
    let is_tunnel = state.user_sa_info.mode == XFRM_MODE_TUNNEL;
    let header_bytes = ip_header_bytes(outer) + wrapper_bytes + ESP_HEADER_BYTES + iv_bytes;
    Ok(Framing {
        clear_bytes: header_bytes + u16::try_from(check_bits / 8)?,
        block_bytes,
        inner_bytes: UDP_BYTES + if is_tunnel { ip_header_bytes(inner) } else { 0 },
    })
}

/// Judges every state that the kernel could choose, and gives the framing of the newest.
fn framing_of(
    states: &[State],
    template: &UserTemplate,
    (from, to): (IpAddr, IpAddr),
) -> Result<Framing> {
    let is_tunnel = template.mode == XFRM_MODE_TUNNEL;
    let end = |address, inner| ip(address, template.family).filter(|_| is_tunnel).unwrap_or(inner);
    let (source, outer) = (end(template.saddr, from), end(template.id.daddr, to));
    let is_source = |it: IpAddr| it == source || it.is_unspecified() || source.is_unspecified();
    let fits = |state: &&State| {
        let info = &state.user_sa_info;
        // One that is still being negotiated has no algorithm.
        let has_keys = state.nlas.iter().any(|attribute| {
            use XfrmAttrs::{AuthenticationAlg, EncryptionAlg, EncryptionAlgAead};
            matches!(attribute, EncryptionAlg(_) | EncryptionAlgAead(_) | AuthenticationAlg(_))
        });
        (info.id.proto, info.mode, info.reqid) == (template.id.proto, template.mode, template.reqid)
            && ip(info.id.daddr, info.family) == Some(outer)
            && ip(info.saddr, info.family).is_some_and(is_source)
            && is_plain(&state.nlas)
            && has_keys
    };
    let mut fitting: Vec<_> = states.iter().filter(fits).collect();
    fitting.sort_by_key(|state| state.user_sa_info.lifetime_cur.add_time);
    let judged = fitting.into_iter().map(|state| judge(state, outer, to));
    let newest = judged.collect::<Result<Vec<_>>>()?.pop();
    newest.with_context(|| format!("no ESP state leads to {outer}; start strongSwan, or add one"))
}

/// That of the outbound ESP, if both ways are sound.
pub fn framing(templates: &Templates, local: IpAddr, peer: IpAddr) -> Result<Framing> {
    let states: Vec<_> = dump(XfrmMessage::GetDumpSa(GetDumpMessage::default()))?
        .into_iter()
        .filter_map(|reply| match reply {
            XfrmMessage::AddSa(state) => Some(state),
            _ => None,
        })
        .collect();
    let outbound = framing_of(&states, &templates.outbound, (local, peer))?;
    framing_of(&states, &templates.inbound, (peer, local)).and(Ok(outbound))
}
