//! The Prometheus metrics. They are put together for each scrape, from counts that are kept anyway.

mod links;
mod listener;

use std::collections::BTreeMap;

use anyhow::Result;
use prometheus::core::Collector;
use prometheus::{GaugeVec, IntCounterVec, Opts, Registry, TextEncoder};
use xfilter_agent::{Agent, BRIEFLY};
use xfilter_link::process as link;

pub(crate) use self::listener::listen;
use crate::routes::{jails_of, status_of};
use crate::shapes::{Counters, Jail, Vm};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

struct Scrape(Registry);

impl Scrape {
    fn new() -> Result<Self> {
        Ok(Self(Registry::new_custom(Some("xfilter".into()), None)?))
    }

    fn text(&self) -> Result<String> {
        Ok(TextEncoder::new().encode_to_string(&self.0.gather())?)
    }

    fn add(&self, metric: impl Collector + 'static) -> Result<()> {
        Ok(self.0.register(Box::new(metric))?)
    }

    fn counter<const N: usize>(
        &self,
        (name, help, labels): (&str, &str, [&str; N]),
        rows: impl IntoIterator<Item = ([impl AsRef<str>; N], u64)>,
    ) -> Result<()> {
        let family = IntCounterVec::new(Opts::new(name, help), &labels)?;
        for (values, count) in rows {
            family.with_label_values(&values.each_ref().map(AsRef::as_ref)).inc_by(count);
        }
        self.add(family)
    }

    fn gauge<const N: usize>(
        &self,
        family: (&str, &str, [&str; N]),
        rows: impl IntoIterator<Item = ([impl AsRef<str>; N], u64)>,
    ) -> Result<()> {
        self.measure(family, rows.into_iter().map(|(values, value)| (values, value as f64)))
    }

    fn measure<const N: usize>(
        &self,
        (name, help, labels): (&str, &str, [&str; N]),
        rows: impl IntoIterator<Item = ([impl AsRef<str>; N], f64)>,
    ) -> Result<()> {
        let family = GaugeVec::new(Opts::new(name, help), &labels)?;
        for (values, value) in rows {
            family.with_label_values(&values.each_ref().map(AsRef::as_ref)).set(value);
        }
        self.add(family)
    }

    fn single(&self, name: &str, help: &str, value: impl Into<u64>) -> Result<()> {
        self.gauge((name, help, []), [([""; 0], value.into())])
    }

    fn vms(&self, vms: &[Vm]) -> Result<()> {
        type Count = fn(&Counters) -> u64;
        #[rustfmt::skip]
        let counters: [(&str, &str, Count); 14] = [
            ("packets_total", "Packets from the guest.", |c| c.packets),
            ("limited_packets_total", "Packets that were over a limit.", |c| c.limited),
            ("would_drop_packets_total", "Packets that passed only because nothing is enforced.", |c| c.would_drop),
            ("held_packets_total", "Packets that waited for the agent.", |c| c.held),
            ("shed_packets_total", "Packets, or copies of them, that the agent had no room for.", |c| c.shed + c.overflowed),
            ("unattended_packets_total", "Packets that needed the agent while it was away.", |c| c.unattended),
            ("cache_hits_total", "Packets decided by the cache.", |c| c.cache_hits),
            ("probe_verdicts_total", "Packets that the probe decided by their sender.", |c| c.probe_verdicts),
            ("lookups_total", "Sender lookups.", |c| c.lookups),
            ("probed_lookups_total", "Sender lookups that started from the probe's socket.", |c| c.probed_lookups),
            ("hypervisor_lookups_total", "Sender lookups that ran in Xen.", |c| c.hypervisor_lookups),
            ("unknown_senders_total", "Sender lookups that named nobody.", |c| c.unknown_senders),
            ("lost_observations_total", "Attempts and answers that the detector missed.", |c| c.lost_observations),
            ("lost_flows_total", "Flows that came too fast for the journal.", |c| c.lost_flows),
        ];
        for (name, help, count) in counters {
            self.counter(
                (name, help, ["vm"]),
                vms.iter().map(|vm| ([&vm.name], count(&vm.counters))),
            )?;
        }
        self.counter(
            ("verdicts_total", "Packets from the guest, by verdict.", ["vm", "verdict"]),
            vms.iter().flat_map(|Vm { name, counters, .. }| {
                [([name, "pass"], counters.passed), ([name, "drop"], counters.dropped)]
            }),
        )?;
        type Test = fn(&Vm) -> bool;
        #[rustfmt::skip]
        let gauges: [(&str, &str, Test); 5] = [
            ("vm_paused", "Whether enforcement is paused.", |vm| vm.paused_until.is_some()),
            ("vm_inspecting", "Whether the inspection phase is on.", |vm| vm.phase == "inspection"),
            ("vm_unfiltered", "Whether any port has no filter.", |vm| vm.ports.iter().any(|port| port.hook.is_none())),
            ("vm_probed", "Whether the probe finds its senders.", Vm::is_probed),
            ("vm_unreadable", "Whether a guest that runs and should be read cannot be.", Vm::is_unreadable),
        ];
        for (name, help, test) in gauges {
            self.gauge((name, help, ["vm"]), vms.iter().map(|vm| ([&vm.name], test(vm).into())))?;
        }
        let about = |vm: &Vm| {
            let uuid = vm.uuid.map(|uuid| uuid.to_string());
            let project = vm.openstack.as_ref().and_then(|openstack| openstack.project.clone());
            let values = [
                Some(vm.name.clone()),
                uuid,
                Some(vm.mode.to_string()),
                vm.kernel.clone(),
                project,
            ];
            (values.map(Option::unwrap_or_default), 1)
        };
        let labels = ["vm", "uuid", "mode", "kernel", "project"];
        self.gauge(("vm_info", "A protected VM.", labels), vms.iter().map(about))
    }

    fn jails(&self, jails: &[Jail]) -> Result<()> {
        type Count = fn(&Jail) -> u64;
        #[rustfmt::skip]
        let counters: [(&str, &str, Count); 3] = [
            ("jail_lines_total", "Lines that a jail has read.", |jail| jail.lines),
            ("jail_failures_total", "Lines that told of a failure.", |jail| jail.failures),
            ("jail_bans_total", "Bans that a jail has made.", |jail| jail.bans),
        ];
        for (name, help, count) in counters {
            self.counter((name, help, ["jail"]), jails.iter().map(|it| ([&it.name], count(it))))?;
        }
        let banned = jails.iter().map(|jail| ([&jail.name], jail.banned as u64));
        self.gauge(("jail_banned", "Bans in force.", ["jail"]), banned)?;
        let interfaces = jails.iter().flat_map(|jail| &jail.interface);
        self.counter(
            ("banned_packets_total", "Packets dropped for a ban.", ["interface"]),
            interfaces.map(|it| ([&it.name], it.dropped)).collect::<BTreeMap<_, _>>(),
        )
    }
}

pub(crate) fn scrape(agent: &Agent) -> Result<String> {
    let (fleet, status) = (&agent.stores.fleet, status_of(agent));
    let scrape = Scrape::new()?;
    let mut vms = Vec::new();
    for (vm, status) in agent.vms.statuses(BRIEFLY) {
        scrape.add(vm.metrics.lookup_seconds.clone())?;
        scrape.add(vm.metrics.incidents.clone())?;
        vms.extend(status.ok().map(Vm::from));
    }
    scrape.vms(&vms)?;
    scrape.jails(&jails_of(agent))?;
    scrape.links(&link::status::all()?)?;

    let mut rules = BTreeMap::from([(["auto"], 0), (["manual"], 0)]);
    agent.stores.in_force.rules.in_force.read(|book| {
        for entry in book.entries() {
            let origin = if entry.rule.generated.is_some() { "auto" } else { "manual" };
            *rules.entry([origin]).or_default() += 1;
        }
    });
    scrape.gauge(("rules", "Rules in force.", ["origin"]), rules)?;
    scrape.counter(
        ("events_total", "Events since the agent started.", ["kind"]),
        agent.recorder.events.counts().into_iter().map(|(kind, count)| ([kind.name()], count)),
    )?;
    scrape.counter(
        (
            "lost_events_total",
            "Lines, alerts and records that never reached an output.",
            ["output"],
        ),
        agent.outputs().map(|(output, health)| ([output], health.lost())),
    )?;
    scrape.gauge(
        ("output_failing", "Whether the latest use of an output failed.", ["output"]),
        agent.outputs().map(|(output, health)| ([output], health.problem().is_some().into())),
    )?;
    let is_lost = status.libvirt.is_some_and(|libvirt| libvirt.problem.is_some());
    scrape.single("libvirt_lost", "Whether libvirt is needed and cannot be reached.", is_lost)?;
    scrape.single(
        "brake_engaged",
        "Whether many VMs see an outage at once.",
        status.braked_until.is_some(),
    )?;
    if status.fleet.is_some() {
        scrape.single("fleet_connected", "Whether etcd is reached.", fleet.is_connected())?;
        let help = "This host's changes that etcd has not taken.";
        scrape.single("fleet_unsent_changes", help, fleet.unsent()?)?;
    }
    scrape.gauge(("build_info", "The agent's version.", ["version"]), [([status.version], 1)])?;
    scrape.text()
}

pub fn of_links() -> Result<String> {
    let scrape = Scrape::new()?;
    scrape.links(&link::status::all()?)?;
    scrape.text()
}
