//! Finds the senders of held packets.

use std::time::Duration;

use serde_json::Value;
use xfilter_datapath::{Lifetime, now};
use xfilter_guest::Guest;
use xfilter_inspector::{Doubt, Filter, Found, Method, Query, Task, Who};
use xfilter_rules::{Flow, Proto, Sender};

use super::port_reuse::PortReuse;
use super::senders::{Attribution, Blindness};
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
            Ok((found, boot)) => {
                if found.iter().any(|found| found.who == Who::Unknown(Doubt::Torn)) {
                    sight.doubt();
                }
                let attribute = |(flow, found): (&Flow, Found)| {
                    if flow.proto == Proto::UDP
                        && self.port_reuse.casts_doubt(flow.src_port, found.rebindable, now())
                    {
                        return Attribution::unknown(
                            "its port may have changed hands",
                            Lifetime::Packet,
                        );
                    }
                    Attribution::new(found, flow.proto, boot)
                };
                flows.iter().zip(found).map(attribute).collect()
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

    /// With the guest's boot.
    fn search(
        &mut self,
        vm: &Vm,
        sight: &mut Sight,
        method: Method<'_>,
        queries: &[Query],
    ) -> Result<(Vec<Found>, u64), Blindness> {
        let uses_helper = sight.uses_helper();
        let Some(guest) = sight.current() else { return Err(sight.blindness()) };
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
        Ok((found, guest.kernel.boot))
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
