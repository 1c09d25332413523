//! Finds the senders of held packets.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use xfilter_datapath::now;
use xfilter_engine::{Attribution, Blindness, Doubt, PortReuse};
use xfilter_guest::Guest;
use xfilter_helper::{Helper, Inspected};
use xfilter_inspector::{
    self as inspector, Block, Filter, Found, GuestVirt, Method, Origin, ProbeFinding, Query, Task,
    Who,
};
use xfilter_model::Event;
use xfilter_profiles::{Names, Profile};
use xfilter_rules::{Flow, Process, Proto, Sender};

use super::guest_kernel::KernelTracker;
use crate::Vm;
use crate::flags::Lookup;

pub struct Lookups {
    vm: Arc<Vm>,
    helper: Arc<Helper>,
    pub way: Lookup,
    pub port_reuse: PortReuse,
    pub made: u64,
    /// Those that started from the probe's socket.
    pub probed: u64,
    pub in_hypervisor: u64,
    pub in_helper: u64,
    pub unknown: u64,
    has_lost_helper: bool,
}

impl Lookups {
    pub fn new(vm: Arc<Vm>, helper: Arc<Helper>, way: Lookup) -> Self {
        Self {
            vm,
            helper,
            way,
            port_reuse: PortReuse::default(),
            made: 0,
            probed: 0,
            in_hypervisor: 0,
            in_helper: 0,
            unknown: 0,
            has_lost_helper: false,
        }
    }

    /// For the first flows, at least one. `filter` serves the traversal alone.
    pub fn find(
        &mut self,
        kernel: &mut KernelTracker,
        (flows, queries): (&[Flow], &[Query]),
        filter: Option<&Filter>,
    ) -> Vec<Attribution> {
        let method = match self.way {
            Lookup::Probe | Lookup::Tables => Method::Tables,
            Lookup::Traversal => Method::Traversal(filter),
        };
        let attributions = match self.search(kernel, method, queries) {
            Ok((found, guest)) => {
                let is_torn = found.iter().any(|it| it.who == Who::Unknown(inspector::Doubt::Torn));
                let attribute = |(flow, found): (_, Found)| {
                    let rebindable = found.rebindable;
                    self.port_reuse.check(flow, attribute(guest, flow, found), rebindable, now())
                };
                let attributions = flows.iter().zip(found).map(attribute).collect();
                if is_torn {
                    kernel.doubt();
                }
                attributions
            }
            Err(blindness) => vec![Attribution::blind(blindness); flows.len()],
        };
        flows
            .iter()
            .zip(&attributions)
            .for_each(|(flow, attribution)| self.note(flow, attribution));
        attributions
    }

    /// For a packet whose socket the probe has found. `None` if the guest cannot be read.
    pub fn find_probed(
        &mut self,
        kernel: &mut KernelTracker,
        (flow, query): (&Flow, &Query),
        finding: &ProbeFinding,
    ) -> Option<Attribution> {
        let (guest, start) = (kernel.current().ok()?, now());
        let found = guest.probed_sender(query, finding)?;
        self.vm.metrics.lookup_seconds.observe((now() - start).as_secs_f64());
        let attribution = attribute(guest, flow, found);
        self.probed += 1;
        self.note(flow, &attribution);
        Some(attribution)
    }

    fn note(&mut self, flow: &Flow, attribution: &Attribution) {
        tracing::debug!("{}: {flow}: {}", self.vm.id.name, attribution.describe());
        self.made += 1;
        self.unknown += u64::from(attribution.sender == Sender::Unknown);
    }

    /// For a flow whose packet left at `sent` or later, and is gone. `None` if it has no socket.
    pub fn find_past(
        &mut self,
        kernel: &mut KernelTracker,
        flow: &Flow,
        sent: Duration,
    ) -> Option<Attribution> {
        let (src, dst) =
            (SocketAddr::new(flow.src, flow.src_port), SocketAddr::new(flow.dst, flow.dst_port));
        let query =
            Query { proto: flow.proto.number(), src, dst, syn: None, origin: Origin::NotRaw };
        let held_since = self.port_reuse.replace_held(Some(sent));
        let found = self.find(kernel, (&[*flow], &[query]), None).pop();
        self.port_reuse.replace_held(held_since);
        found.filter(|it| it.doubt != Some(Doubt::Inspector(inspector::Doubt::NoSocket)))
    }

    fn search<'a>(
        &mut self,
        kernel: &'a mut KernelTracker,
        method: Method<'_>,
        queries: &[Query],
    ) -> Result<(Vec<Found>, &'a mut Guest), Blindness> {
        let uses_helper = kernel.uses_helper();
        let guest = kernel.current()?;
        let start = now();
        let found = if uses_helper {
            self.ask_helper(guest, method, queries).ok_or(Blindness::Helperless)?
        } else {
            let (found, in_hypervisor) = guest.senders(method, queries);
            self.in_hypervisor += in_hypervisor as u64;
            found
        };
        let secs = (now() - start).as_secs_f64();
        found.iter().for_each(|_| self.vm.metrics.lookup_seconds.observe(secs));
        Ok((found, guest))
    }

    fn ask_helper(
        &mut self,
        guest: &Guest,
        method: Method<'_>,
        queries: &[Query],
    ) -> Option<Vec<Found>> {
        let found = self.helper.senders(&ForHelper(guest), method, queries);
        match (&found, std::mem::replace(&mut self.has_lost_helper, found.is_err())) {
            (Err(error), false) => self.vm.emit(Event::HelperLost { cause: format!("{error:#}") }),
            (Ok(_), true) => self.vm.emit(Event::HelperBack),
            _ => {}
        }
        found.inspect(|found| self.in_helper += found.len() as u64).ok()
    }
}

fn attribute(guest: &mut Guest, flow: &Flow, mut found: Found) -> Attribution {
    let listed = std::mem::take(&mut found.suspects);
    let mut attribution = Attribution::new(found, flow.proto, guest.kernel.boot);
    let suspects = listed.iter().map(|task| describe(guest, task, &attribution.sender));
    attribution.suspects = suspects.collect();
    attribution
}

struct ForHelper<'a>(&'a Guest);

impl Inspected for ForHelper<'_> {
    fn profile_tag(&self) -> u64 {
        self.0.profile_tag()
    }

    fn profile_with(&self, names: Names) -> anyhow::Result<(Profile, GuestVirt)> {
        Ok(self.0.profile_with(names)?)
    }

    fn copy(&self, addresses: &[GuestVirt]) -> Vec<Option<Block>> {
        self.0.copy(addresses)
    }
}

pub fn process_of(guest: &mut Guest, pid: u32) -> Result<Option<Process>, inspector::Error> {
    let found = guest.process(pid)?.map(|it| Attribution::new(it, Proto::TCP, guest.kernel.boot));
    Ok(found.and_then(|found| found.sender.process().cloned()))
}

/// One that has gone meanwhile is known by its user, like a socket that no process holds.
fn describe(guest: &mut Guest, task: &Task, common: &Sender) -> Sender {
    match (task.pid != 0).then(|| process_of(guest, task.pid).ok()?).flatten() {
        Some(it) if it.start_ns == task.start_ns => Sender::Process(it),
        _ => Sender::User { uid: task.uid, cgroup: common.cgroup().map(Into::into) },
    }
}
