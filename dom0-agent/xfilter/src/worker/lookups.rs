//! Finds the senders of held packets.

use std::time::Duration;

use serde_json::Value;
use xfilter_datapath::{Lifetime, now};
use xfilter_guest::Guest;
use xfilter_inspector::{Doubt, Filter, Found, Method, Query, Task, Who};
use xfilter_rules::{Flow, Sender};

use super::port_reuse::{PortReuse, Trust};
use super::senders::{self, Attribution, Blindness};
use super::sight::Sight;
use crate::agent::{Lookup, Vm};

#[derive(Default)]
pub struct Lookups {
    port_reuse: PortReuse,
    /// The raw-socket holders behind the latest packet that had any.
    pub candidates: Vec<Task>,
    pub made: u64,
    pub in_hypervisor: u64,
    pub in_helper: u64,
    pub unknown: u64,
    has_lost_helper: bool,
}

impl Lookups {
    pub fn note_held(&mut self, since: Option<Duration>) {
        self.port_reuse.note_held(since);
    }

    pub fn note_drained(&mut self) {
        self.port_reuse.note_drained();
    }

    /// For the first flows, at least one. `filter` serves the traversal alone.
    pub fn find(
        &mut self,
        vm: &Vm,
        sight: &mut Sight,
        (flows, queries): (&[Flow], &[Query]),
        filter: Option<&Filter>,
    ) -> Vec<Attribution> {
        let method = match vm.shared.settings.lookup {
            Lookup::Tables => Method::Tables,
            Lookup::Traversal => Method::Traversal(filter),
        };
        let attributions = match self.search(vm, sight, method, queries) {
            Ok((found, guest)) => {
                let is_torn = found.iter().any(|found| found.who == Who::Unknown(Doubt::Torn));
                let attribute = |(flow, found)| self.attribute(guest, flow, found);
                let attributions = flows.iter().zip(found).map(attribute).collect();
                if is_torn {
                    sight.doubt();
                }
                attributions
            }
            Err(blindness) => vec![Attribution::blind(blindness); flows.len()],
        };
        for (flow, attribution) in flows.iter().zip(&attributions) {
            tracing::debug!("{}: {flow}: {}", vm.id.name, attribution.describe());
            self.made += 1;
            self.unknown += u64::from(attribution.sender == Sender::Unknown);
            if !attribution.candidates.is_empty() {
                self.candidates.clone_from(&attribution.candidates);
            }
        }
        attributions
    }

    fn attribute(&mut self, guest: &mut Guest, flow: &Flow, mut found: Found) -> Attribution {
        let (listed, rebindable) = (std::mem::take(&mut found.suspects), found.rebindable);
        let mut attribution = Attribution::new(found, flow.proto, guest.kernel.boot);
        let suspects = listed.iter().map(|task| describe(guest, task, &attribution.sender));
        attribution.suspects = suspects.collect();
        if !flow.proto.is_udp() {
            return attribution;
        }
        let port = (flow.src_port, &attribution.sender);
        let suspects = match self.port_reuse.review(port, rebindable, now()) {
            Trust::Whole => return attribution,
            Trust::SameUser if attribution.suspects.is_empty() => vec![attribution.sender],
            Trust::SameUser => attribution.suspects,
            Trust::None => Vec::new(),
        };
        let doubted = Attribution::unknown("its port may have changed hands", Lifetime::Packet);
        Attribution { suspects, ..doubted }
    }

    /// For a flow whose packet left at `sent` or later, and is gone. `None` if it has no socket.
    pub fn find_past(
        &mut self,
        vm: &Vm,
        sight: &mut Sight,
        (flow, query): (&Flow, Query),
        sent: Duration,
    ) -> Option<Attribution> {
        let held_since = self.port_reuse.replace_held(Some(sent));
        let found = self.find(vm, sight, (&[*flow], &[query]), None).pop();
        self.port_reuse.replace_held(held_since);
        found.filter(|it| it.doubt != Some(Doubt::NoSocket.to_string()))
    }

    fn search<'a>(
        &mut self,
        vm: &Vm,
        sight: &'a mut Sight,
        method: Method<'_>,
        queries: &[Query],
    ) -> Result<(Vec<Found>, &'a mut Guest), Blindness> {
        let uses_helper = sight.uses_helper();
        let guest = sight.current()?;
        let start = now();
        let found = if uses_helper {
            self.ask_helper(vm, guest, method, queries).ok_or(Blindness::Helperless)?
        } else {
            let (found, in_hypervisor) = guest.senders(method, queries);
            self.in_hypervisor += in_hypervisor as u64;
            found
        };
        let secs = (now() - start).as_secs_f64();
        found.iter().for_each(|_| vm.metrics.lookup_seconds.observe(secs));
        Ok((found, guest))
    }

    fn ask_helper(
        &mut self,
        vm: &Vm,
        guest: &Guest,
        method: Method<'_>,
        queries: &[Query],
    ) -> Option<Vec<Found>> {
        let found = vm.shared.helper.senders(guest, method, queries);
        match (&found, std::mem::replace(&mut self.has_lost_helper, found.is_err())) {
            (Err(error), false) => {
                vm.emit("helper-lost", format!("{error:#}; on-failure applies"), Value::Null);
            }
            (Ok(_), true) => vm.emit("helper-back", "it answers".into(), Value::Null),
            _ => {}
        }
        found.inspect(|found| self.in_helper += found.len() as u64).ok()
    }
}

/// One that has gone meanwhile is known by its user, like a socket that no process holds.
fn describe(guest: &mut Guest, task: &Task, shared: &Sender) -> Sender {
    match (task.pid != 0).then(|| senders::process(guest, task.pid).ok()?).flatten() {
        Some(it) if it.start_ns == task.start_ns => Sender::Process(it),
        _ => Sender::User { uid: task.uid, cgroup: shared.cgroup().map(Into::into) },
    }
}
