//! Addresses as tickets spell them.

use std::net::IpAddr;

use ipnet::IpNet;
use xfilter_rules::{Proto, parse_rule};

use super::Endpoint;

/// An address or a network, a port, or both. Tickets often disarm an address, as in `192.0.2[.]7`.
pub fn endpoint(text: &str) -> Result<Endpoint, String> {
    let armed = [("[.]", "."), ("(.)", "."), ("[:]", ":")].iter();
    let plain = armed.fold(text.trim().to_owned(), |text, (from, to)| text.replace(from, to));
    let whole = net(&plain).map(|net| Endpoint { net: Some(net), port: None });
    let with_port = || {
        // BIND's logs have a # before the port, and tcpdump a dot.
        let (address, port) = plain.rsplit_once([':', '#', '.'])?;
        let net = if address.is_empty() { None } else { Some(net(address)?) };
        Some(Endpoint { net, port: Some(port.parse().ok()?) })
    };
    whole.or_else(with_port).ok_or_else(|| {
        let shown: String = text.chars().take(60).collect();
        format!("{shown:?} is not an address, such as 192.0.2.7, 192.0.2.0/24 or [2001:db8::7]:22")
    })
}

fn net(text: &str) -> Option<IpNet> {
    let text = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let address = text.parse::<IpAddr>().map(|address| address.to_canonical().into());
    address.or_else(|_| text.parse()).ok()
}

pub fn proto(text: &str) -> Result<Proto, String> {
    let rule =
        text.chars().all(char::is_alphanumeric).then(|| parse_rule(&format!("deny proto {text}")));
    let proto = rule.and_then(|rule| rule.ok()?.target.proto);
    proto.ok_or_else(|| "the protocol must be tcp, udp, icmp or a number".into())
}

#[test]
fn an_address_is_read_however_a_ticket_spells_it() {
    let v4 = [
        "192.0.2.7:22",
        " 192.0.2[.]7:22 ",
        "192.0.2.7#22",
        "192.0.2.7.22",
        "[::ffff:192.0.2.7]:22",
    ];
    for text in v4 {
        assert_eq!(
            endpoint(text),
            Ok(Endpoint { net: "192.0.2.7/32".parse().ok(), port: Some(22) })
        );
    }
    let bare = Endpoint { net: "2001:db8::7:22/128".parse().ok(), port: None };
    assert_eq!([endpoint("2001:DB8::7:22"), endpoint("[2001:db8::7:22]")], [Ok(bare), Ok(bare)]);
    assert_eq!(endpoint(":22"), Ok(Endpoint { net: None, port: Some(22) }));
    for text in ["", "example.org", "192.0.2", "192.0.2.7:", "192.0.2.7:65536", "192.0.2.7/33"] {
        assert!(endpoint(text).is_err(), "{text}");
    }
}
