//! Compiles a guest's rules into the sorted lists that `bpf/classify.h` searches.
//!
//! The first list maps an address to the most specific network that a rule names. That network has a
//! list keyed by situation, protocol and port, which leads on to the list of the network around it.
//! The table so grows with the number of rules, not with the product of addresses and ports.

mod lists;
mod senders;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use ipnet::IpNet;
use xfilter_rules::{Action, Proto, Rule, RuleId, Situation, Target};

use self::lists::{List, append, cell};
use crate::flows::{address_number, situation_number};
use crate::shared::{
    XF_ALLOW, XF_ALLOW_BY_SENDER, XF_DENY, XF_DENY_BY_SENDER, XF_IGNORED, XF_LISTED,
    XF_MAX_NESTING, XF_RULE_SHIFT, XF_SENDERS_CELL, xf_cell,
};

/// A rule, or a destination that the detectors ignore or that is listed.
#[derive(Clone, Copy)]
struct Item<'a> {
    id: RuleId,
    flag: u32,
    target: &'a Target,
    rule: Option<&'a Rule>,
}

type Rules<'a> = Vec<Item<'a>>;

/// A network whose end the sweep over the addresses has not reached.
#[derive(Clone, Default)]
struct Scope<'a> {
    last_address: u128,
    list: List,
    /// How many lists a search from `list` visits.
    depth: u32,
    outer: List,
    rules: Rules<'a>,
}

pub(crate) fn compile(
    rules: &[(RuleId, Rule)],
    ignored: &[Target],
    listed: &[Target],
) -> Vec<xf_cell> {
    let by_headers = rules.iter().map(|(id, rule)| {
        let flag = match (rule.action, rule.names_sender()) {
            (Action::Allow, false) => XF_ALLOW,
            (Action::Deny, false) => XF_DENY,
            (Action::Allow, true) => XF_ALLOW_BY_SENDER,
            (Action::Deny, true) => XF_DENY_BY_SENDER,
        };
        Item { id: *id, flag, target: &rule.target, rule: Some(rule) }
    });
    let marked =
        [(XF_IGNORED, ignored), (XF_LISTED, listed)].into_iter().flat_map(|(flag, all)| {
            (0..).zip(all).map(move |(id, target)| Item { id, flag, target, rule: None })
        });
    let mut cells = vec![xf_cell::default(); XF_SENDERS_CELL as usize + 1];
    cells[0] = cell(0, 0, addresses(&mut cells, by_headers.chain(marked)));
    cells[XF_SENDERS_CELL as usize] = senders::compile(&mut cells, rules);
    cells
}

/// Appends the items' lists, and returns the first.
fn addresses<'a>(cells: &mut Vec<xf_cell>, items: impl IntoIterator<Item = Item<'a>>) -> List {
    let mut by_network: BTreeMap<Option<IpNet>, Rules<'_>> = BTreeMap::new();
    for item in items {
        by_network.entry(item.target.ip).or_default().push(item);
    }
    let everywhere = by_network.remove(&None).unwrap_or_default();
    let root = Scope { last_address: u128::MAX, ..enter(cells, &Scope::default(), everywhere, 1) };

    // IPv4 lies inside IPv6's numbers, where IPv6 rules must not reach it, so it always has a scope.
    let all_ipv4 = IpNet::V4(Default::default());
    by_network.entry(Some(all_ipv4)).or_default();
    let mut networks: Vec<_> =
        by_network.into_iter().filter_map(|(net, rules)| Some((net?, rules))).collect();
    networks
        .sort_by_key(|(net, _)| (address_number(net.network()), !address_number(net.broadcast())));

    let mut addresses = BTreeMap::from([(0, root.list)]);
    let mut open = vec![root];
    let starts: Vec<_> = networks.iter().map(|(net, _)| address_number(net.network())).collect();
    for (index, (net, rules)) in networks.into_iter().enumerate() {
        let first_address = address_number(net.network());
        leave_before(first_address, &mut open, &mut addresses);
        let outer = if net == all_ipv4 { &open[0] } else { &open[open.len() - 1] };
        let last_address = address_number(net.broadcast());
        let within = starts[index..].partition_point(|start| *start <= last_address);
        let scope = Scope { last_address, ..enter(cells, outer, rules, deepest_for(within)) };
        addresses.insert(first_address, scope.list);
        open.push(scope);
    }
    leave_before(u128::MAX, &mut open, &mut addresses);

    append(cells, addresses.into_iter().map(|(start, next)| cell(start, 0, next)))
}

/// Where networks nest deeper than a search goes, an inner one repeats its neighbour's rules. One with
/// many networks within it leaves levels free for them, so that only a few of those ever have to.
fn deepest_for(within: usize) -> u32 {
    let levels = (within - 1).checked_ilog(8).map_or(0, |levels| levels + 1);
    XF_MAX_NESTING.saturating_sub(levels).max(1)
}

fn leave_before(address: u128, open: &mut Vec<Scope<'_>>, addresses: &mut BTreeMap<u128, List>) {
    while let Some(left) = open.pop_if(|scope| scope.last_address < address) {
        addresses.insert(left.last_address + 1, open[open.len() - 1].list);
    }
}

fn enter<'a>(
    cells: &mut Vec<xf_cell>,
    outer: &Scope<'a>,
    mut rules: Rules<'a>,
    deepest: u32,
) -> Scope<'a> {
    if rules.is_empty() {
        return outer.clone();
    }

    let (next, depth) = if outer.depth < deepest {
        (outer.list, outer.depth + 1)
    } else {
        rules.extend(&outer.rules);
        (outer.outer, outer.depth)
    };
    let list =
        append(cells, services(&rules).map(|(start, outcome)| cell(start.into(), outcome, next)));
    Scope { last_address: 0, list, depth, outer: next, rules }
}

/// Where the outcome changes along the key of situation, protocol and port.
fn services(rules: &Rules<'_>) -> impl Iterator<Item = (u32, u64)> {
    let mut edges: BTreeMap<u32, Vec<(bool, u32, RuleId)>> = BTreeMap::from([(0, Vec::new())]);
    for item @ &Item { id, flag, .. } in rules {
        for range in service_ranges(item) {
            edges.entry(*range.start()).or_default().push((true, flag, id));
            edges.entry(range.end() + 1).or_default().push((false, flag, id));
        }
    }
    let mut active: BTreeMap<u32, BTreeSet<RuleId>> = BTreeMap::new();
    let mut previous = None;
    edges.into_iter().filter_map(move |(start, mut changes)| {
        // Ends first: one range of a rule may start where another of its ranges ends.
        changes.sort_unstable();
        for (starts, flag, id) in changes {
            let ids = active.entry(flag).or_default();
            let _ = if starts { ids.insert(id) } else { ids.remove(&id) };
        }
        let oldest = |flag| active.get(&flag).and_then(BTreeSet::first).copied();
        let flags: u32 = active.keys().filter(|flag| oldest(**flag).is_some()).sum();
        let (id, flags) = match oldest(XF_ALLOW) {
            Some(id) => (id, XF_ALLOW),
            None => (oldest(XF_DENY).unwrap_or(0), flags),
        };
        let outcome = id << XF_RULE_SHIFT | u64::from(flags);
        (previous.replace(outcome) != Some(outcome)).then_some((start, outcome))
    })
}

fn service_ranges(Item { target, rule, .. }: &Item<'_>) -> Vec<RangeInclusive<u32>> {
    let ports = target.port.map_or(0..=0xffff, |range| range.first.into()..=range.last.into());
    let of = |proto: Proto| {
        let base = u32::from(proto.number()) << 16;
        base + ports.start()..=base + ports.end()
    };
    let within = match (target.proto, target.port) {
        (Some(proto), _) => vec![of(proto)],
        (None, Some(_)) => vec![of(Proto::TCP), of(Proto::UDP)],
        (None, None) => vec![0..=0xff_ffff],
    };
    [Situation::Initiated, Situation::Accepted, Situation::Essential]
        .into_iter()
        .filter(|situation| rule.is_none_or(|rule| rule.applies_in(*situation)))
        .map(|situation| situation_number(Some(situation)) << 24)
        .flat_map(|base| within.iter().map(move |range| base + range.start()..=base + range.end()))
        .collect()
}
