//! Compiles the rules that name a sender into the groups that `bpf/by_sender.h` applies.

use std::collections::BTreeMap;

use bytemuck::cast;
use xfilter_inspector::is_verbatim;
use xfilter_rules::{Action, Rule, RuleId, Selector};

use super::lists::{List, append, cell};
use super::{Item, addresses, flag_of};
use crate::shared::*;

/// Longer paths are cut in the guest's reader.
const MAX_CGROUP_BYTES: usize = 500;

/// A sender, as the programs can tell it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Group<'a> {
    traits: u32,
    fields: u32,
    pid: Option<u32>,
    uid: Option<u32>,
    /// As [`xf_identity`] has it.
    identity: [u64; 4],
    comm: Option<&'a str>,
    cgroup: Option<&'a str>,
}

fn flag_if(is_set: bool, flag: u32) -> u32 {
    if is_set { flag } else { 0 }
}

impl<'a> Group<'a> {
    /// All that is known of a sender that is no process.
    fn by_user(Selector { uid, cgroup, .. }: &'a Selector) -> Self {
        let known = cgroup.as_deref().filter(|it| is_verbatim(it) && it.len() <= MAX_CGROUP_BYTES);
        let fields = flag_if(uid.is_some(), XF_WITH_UID)
            | flag_if(known.is_some(), XF_WITH_CGROUP)
            | flag_if(known != cgroup.as_deref(), XF_WITH_MORE);
        Self { fields, uid: *uid, cgroup: known, ..Self::default() }
    }

    fn by_process(rule: &'a Rule) -> Self {
        let Selector { pid, ancestor, comm, exe, .. } = &rule.sender;
        let (user, identity) = (Self::by_user(&rule.sender), pid.and(rule.identity()));
        let known = comm.as_deref().filter(|it| is_verbatim(it) && it.len() < 16);
        let has_more = known != comm.as_deref() || pid.zip(*ancestor).is_some() || exe.is_some();
        let fields = user.fields
            | flag_if(pid.or(*ancestor).is_some(), XF_WITH_PID)
            | flag_if(
                identity.is_some() || (pid.is_none() && ancestor.is_some()),
                XF_WITH_CHILDREN,
            )
            | flag_if(identity.is_some(), XF_WITH_IDENTITY)
            | flag_if(known.is_some(), XF_WITH_COMM)
            | flag_if(has_more, XF_WITH_MORE);
        let identity = identity.map(|it| {
            [
                it.boot,
                it.start_ns,
                it.children_after_ns,
                it.image.map_or(0, |image| image.get().into()),
            ]
        });
        Self {
            traits: XF_IS_PROCESS,
            fields,
            pid: pid.or(*ancestor),
            identity: identity.unwrap_or_default(),
            comm: known,
            ..user
        }
    }

    /// A rule against a process is in further groups, for the sockets that it may have closed and for
    /// forks that have left its lineage.
    fn all_of(rule: &'a Rule) -> impl Iterator<Item = Self> {
        let user = Self::by_user(&rule.sender);
        if !rule.sender.names_process() {
            return [Some(user), None, None].into_iter().flatten();
        }
        let traits = if rule.stops_unknown_senders() { XF_IS_CLOSED } else { XF_IS_DISTRUSTED };
        let closed = (rule.action != Action::Allow).then_some(Self { traits, ..user });
        let process = Self::by_process(rule);
        let forks = Self { fields: process.fields | XF_WITH_IMAGE, pid: None, ..process };
        [Some(process), closed, rule.identity().and_then(|it| it.image).and(Some(forks))]
            .into_iter()
            .flatten()
    }

    fn key(&self) -> u128 {
        let (kind, value) = match (self.pid, self.uid) {
            (Some(pid), _) => (XF_KEY_PID, pid),
            (_, Some(uid)) => (XF_KEY_UID, uid),
            _ => (XF_KEY_NONE, 0),
        };
        u128::from(kind) << 64 | u128::from(value)
    }

    /// Appends its lists and its other fields, and returns the cell that leads to them.
    fn lay_out(&self, cells: &mut Vec<xf_cell>, rules: Vec<Item<'_>>) -> xf_cell {
        let list = addresses(cells, rules);
        let root = cells.len();
        let comm = self.comm.map(|comm| format!("{comm}\0")).unwrap_or_default();
        let path = self.cgroup.map(|top| format!("{}/", top.trim_end_matches('/')));
        cells.extend([cell(0, 0, list), cast(self.identity), text(comm.as_bytes())]);
        cells.extend(path.unwrap_or_default().as_bytes().chunks(16).map(text));
        let number =
            |value: usize| u32::try_from(value).expect("the limit on rules bounds a table");
        cast(xf_group {
            traits: self.traits,
            fields: self.fields,
            uid: self.uid.unwrap_or(0),
            root: number(root),
            cgroup_cells: number(cells.len() - root) - XF_GROUP_CGROUP,
            ..Default::default()
        })
    }
}

/// It fits any text that begins with these bytes.
fn text(bytes: &[u8]) -> xf_cell {
    let (mut padded, mut mask) = ([0_u8; 16], [0_u8; 16]);
    padded[..bytes.len()].copy_from_slice(bytes);
    mask[..bytes.len()].fill(0xff);
    cast(xf_text { bytes: cast(padded), mask: cast(mask) })
}

/// Returns the cell that belongs at `XF_SENDERS_CELL`.
pub(super) fn compile(cells: &mut Vec<xf_cell>, rules: &[(RuleId, Rule)]) -> xf_cell {
    let mut groups: BTreeMap<Group<'_>, Vec<Item<'_>>> = BTreeMap::new();
    // The probe's senders are never unknown.
    for (id, rule) in rules.iter().filter(|(_, it)| it.names_sender() && !it.is_unattributed()) {
        for group in Group::all_of(rule) {
            let is_for_agent = group.fields & XF_WITH_MORE != 0;
            let flag = if is_for_agent { XF_DENY_BY_SENDER } else { flag_of(rule.action) };
            groups.entry(group).or_default().extend(Item::all_of(*id, rule, flag));
        }
    }
    let fields = groups.keys().fold(0, |all, group| all | group.fields);
    let mut by_key: BTreeMap<u128, Vec<xf_cell>> = BTreeMap::new();
    for (group, rules) in groups {
        by_key.entry(group.key()).or_default().push(group.lay_out(cells, rules));
    }
    let point_at = |(key, groups): (u128, Vec<xf_cell>)| {
        let first = cells.len();
        cells.extend(groups);
        cell(key, 0, List::from(first..cells.len()))
    };
    let keys: Vec<_> = by_key.into_iter().map(point_at).collect();
    cell(0, fields.into(), append(cells, keys.into_iter()))
}
