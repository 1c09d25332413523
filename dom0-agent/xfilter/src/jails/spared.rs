//! Addresses that are never banned, whatever a log says.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use nix::ifaddrs::getifaddrs;

use crate::agent::Host;

const LIST_EVERY: Duration = Duration::from_secs(1);
/// A router's table may have a million routes, and takes seconds to print.
const MAX_ROUTES: usize = 256;

/// The host's own, its gateways', and its VMs'.
#[derive(Default)]
pub struct Spared {
    addresses: HashSet<IpAddr>,
    listed: Duration,
}

impl Spared {
    pub fn refresh(&mut self, host: &Host, now: Duration) {
        if now < self.listed + LIST_EVERY {
            return;
        }
        let Ok(interfaces) = getifaddrs() else { return };
        let own = interfaces.filter_map(|interface| {
            let address = interface.address?;
            let v4 = address.as_sockaddr_in().map(|it| it.ip().into());
            v4.or_else(|| address.as_sockaddr_in6().map(|it| it.ip().into()))
        });
        let v4 = gateways("/proc/net/route", 2, |hex| {
            Some(Ipv4Addr::from(u32::from_str_radix(hex, 16).ok()?.to_ne_bytes()).into())
        });
        let v6 = gateways("/proc/net/ipv6_route", 4, |hex| {
            Some(Ipv6Addr::from(u128::from_str_radix(hex, 16).ok()?).into())
        });
        let handles = host.handles();
        let of_vms = handles.iter().flat_map(|it| it.vm.addresses.answered());
        *self = Self { addresses: own.chain(v4).chain(v6).chain(of_vms).collect(), listed: now };
    }

    /// Also those that stand for no one client, or that a link needs in order to work.
    pub fn contains(&self, address: IpAddr) -> bool {
        let is_link_local = match address {
            IpAddr::V4(v4) => v4.is_link_local() || v4.is_broadcast(),
            IpAddr::V6(v6) => v6.is_unicast_link_local(),
        };
        is_link_local
            || address.is_loopback()
            || address.is_unspecified()
            || address.is_multicast()
            || self.addresses.contains(&address)
    }
}

fn gateways(table: &str, column: usize, parse: fn(&str) -> Option<IpAddr>) -> Vec<IpAddr> {
    let Ok(table) = File::open(table) else { return Vec::new() };
    let routes = BufReader::new(table).lines().map_while(Result::ok).take(MAX_ROUTES);
    routes.filter_map(|route| parse(route.split_whitespace().nth(column)?)).collect()
}
