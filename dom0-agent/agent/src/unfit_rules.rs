//! Says which of an operator's rules cannot apply in a guest, and why.

use std::collections::BTreeMap;

use itertools::Itertools;
use xfilter_inspector::Cgroups;
use xfilter_rules::{Entry, Rule};

use crate::worker::Worker;
use crate::{Agent, BRIEFLY, Vm};

const MOUNT_POINT: &str = "/sys/fs/cgroup";
const MAX_NAMED: usize = 5;
const MAX_NOTES: usize = 10;

/// What cannot be told of a guest's senders.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Gap {
    /// With the reason.
    Everything(String),
    Cgroups,
    CgroupsByProfile,
    SocketsCgroups,
}

impl Gap {
    pub fn of(cgroups: Cgroups) -> Option<Self> {
        match cgroups {
            Cgroups::None => Some(Self::Cgroups),
            Cgroups::Version1 => Some(Self::SocketsCgroups),
            Cgroups::Version2 => None,
            Cgroups::Unknown => Some(Self::CgroupsByProfile),
        }
    }

    fn concerns(&self, rule: &Rule) -> bool {
        matches!(self, Self::Everything(_)) || names_cgroup(rule)
    }

    fn explain(&self, rules: &str, vms: &str) -> String {
        match self {
            Self::Everything(reason) => {
                format!("{rules} cannot apply in {vms}, where no sender can be named: {reason}")
            }
            Self::Cgroups => format!(
                "{rules} cannot apply in {vms}, where there are no cgroups at present, of version 2 or in systemd's hierarchy; name a uid or an exe"
            ),
            Self::CgroupsByProfile => format!(
                "{rules} cannot apply in {vms} if it has cgroups of version 1, which its stored profile does not describe; build that again"
            ),
            Self::SocketsCgroups => format!(
                "in {vms}, a socket that is closed at once escapes {rules}: with cgroups of version 1, it is known only by its uid"
            ),
        }
    }
}

fn names_cgroup(rule: &Rule) -> bool {
    rule.sender.cgroup.as_ref().is_some_and(|path| path != "/")
}

fn some_of(all: impl ExactSizeIterator<Item = impl std::fmt::Display>) -> String {
    let more = all.len().saturating_sub(MAX_NAMED);
    all.take(MAX_NAMED).join(", ")
        + &if more > 0 { format!(" and {more} more") } else { String::new() }
}

impl Agent {
    /// In those of this host's VMs that are `chosen`. A guest is read only if a rule for it names a cgroup.
    pub fn unfit_rules<'a>(
        &self,
        entries: impl Iterator<Item = &'a Entry>,
        chosen: impl Fn(&Vm) -> bool,
    ) -> Vec<String> {
        let entries: Vec<_> =
            entries.filter(|it| it.rule.generated.is_none() && it.rule.names_sender()).collect();
        let asked =
            self.vms.handles().into_iter().filter(|it| chosen(&it.vm)).filter_map(|handle| {
                let own: Vec<_> =
                    entries.iter().filter(|it| it.rule.applies_to(&handle.vm.id)).collect();
                let with_cgroups = own.iter().any(|it| names_cgroup(&it.rule));
                let ask = || handle.ask(move |worker: &mut Worker| Ok(worker.gap(with_cgroups)));
                (!own.is_empty()).then(|| (handle.vm.id.name.clone(), ask(), own))
            });
        let mut found = BTreeMap::<_, Vec<_>>::new();
        for (name, reply, own) in asked.collect_vec() {
            let Some(Ok(Some(gap))) = reply.wait(BRIEFLY) else { continue };
            let ids = own.iter().filter(|it| gap.concerns(&it.rule)).map(|it| it.id).collect_vec();
            let rules = match ids[..] {
                [] => continue,
                [id] => format!("rule {id}"),
                _ => format!("rules {}", some_of(ids.iter())),
            };
            found.entry((gap, rules)).or_default().push(name);
        }
        let notes =
            found.iter().map(|((gap, rules), vms)| gap.explain(rules, &some_of(vms.iter())));
        let has_mount_point = |it: &&&Entry| {
            it.rule.sender.cgroup.as_ref().is_some_and(|it| it.starts_with(MOUNT_POINT))
        };
        let slips = entries.iter().filter(has_mount_point).map(|it| {
            format!(
                "rule {}: a cgroup's path is as /proc/PID/cgroup has it, without {MOUNT_POINT}",
                it.id
            )
        });
        slips.chain(notes).take(MAX_NOTES).collect()
    }
}
