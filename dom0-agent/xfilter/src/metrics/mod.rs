//! The Prometheus metrics. They are put together for each scrape, from counts that are kept anyway.

mod links;
mod listener;

use std::collections::BTreeMap;

use anyhow::Result;
use prometheus::core::Collector;
use prometheus::{
    GaugeVec, Histogram, HistogramOpts, IntCounterVec, Opts, Registry, TextEncoder,
    exponential_buckets,
};

pub use self::listener::listen;
use crate::agent::{BRIEFLY, Host};
use crate::api::model::{Counters, Jail, Outcome, Vm};
use crate::link;
use crate::worker::Worker;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// What a VM's own thread measures.
pub struct VmMetrics {
    pub lookup_seconds: Histogram,
    incidents: IntCounterVec,
}

impl VmMetrics {
    pub fn new(vm: &str) -> Self {
        let opts = |name, help| Opts::new(name, help).const_label("vm", vm);
        let make = || {
            let time =
                opts("lookup_duration_seconds", "Time to find a packet's sender in guest memory.");
            let buckets = exponential_buckets(1e-6, 10.0, 7)?;
            let incidents = opts("incidents_total", "Incidents since the agent started.");
            prometheus::Result::Ok(Self {
                lookup_seconds: Histogram::with_opts(HistogramOpts::from(time).buckets(buckets))?,
                incidents: IntCounterVec::new(incidents, &["detector", "outcome"])?,
            })
        };
        let metrics = make().expect("these names are valid");
        // An alert on an increase needs the zero before it.
        for detector in xfilter_detectors::ALL {
            Outcome::ALL.into_iter().for_each(|it| metrics.count_incidents(detector.name, it, 0));
        }
        metrics
    }

    pub fn count_incidents(&self, detector: &str, outcome: Outcome, count: u64) {
        self.incidents.with_label_values(&[detector, &outcome.to_string()]).inc_by(count);
    }
}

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
        let counters: [(&str, &str, Count); 11] = [
            ("packets_total", "Packets from the guest.", |c| c.packets),
            ("would_drop_packets_total", "Packets that passed only because nothing is enforced.", |c| c.would_drop),
            ("held_packets_total", "Packets that waited for the agent.", |c| c.held),
            ("shed_packets_total", "Packets, or copies of them, that the agent had no room for.", |c| c.shed + c.overflowed),
            ("unattended_packets_total", "Packets that needed the agent while it was away.", |c| c.unattended),
            ("cache_hits_total", "Packets decided by the cache.", |c| c.cache_hits),
            ("lookups_total", "Sender lookups.", |c| c.lookups),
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
        let gauges: [(&str, &str, Test); 4] = [
            ("vm_paused", "Whether enforcement is paused.", |vm| vm.paused_until.is_some()),
            ("vm_inspecting", "Whether the inspection phase is on.", |vm| vm.phase == "inspection"),
            ("vm_unfiltered", "Whether any port has no filter.", |vm| vm.ports.iter().any(|port| port.hook.is_none())),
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

impl Host {
    pub fn metrics(&self) -> Result<String> {
        let (shared, status) = (&self.shared, self.status());
        let scrape = Scrape::new()?;
        let vms = self.ask_all(|handle| handle.ask(Worker::status), BRIEFLY).0;
        scrape.vms(&vms.into_iter().filter_map(|(_, vm)| vm.ok()).collect::<Vec<_>>())?;
        scrape.jails(&self.jails())?;
        scrape.links(&link::status::all()?)?;
        for handle in self.handles() {
            scrape.add(handle.vm.metrics.lookup_seconds.clone())?;
            scrape.add(handle.vm.metrics.incidents.clone())?;
        }
        let mut rules = BTreeMap::from([(["auto"], 0), (["manual"], 0)]);
        shared.rules.read(|book| {
            for entry in book.entries() {
                let origin = if entry.rule.generated.is_some() { "auto" } else { "manual" };
                *rules.entry([origin]).or_default() += 1;
            }
        });
        scrape.gauge(("rules", "Rules in force.", ["origin"]), rules)?;
        scrape.counter(
            ("events_total", "Events since the agent started.", ["kind"]),
            shared.events.counts().into_iter().map(|(kind, count)| ([kind], count)),
        )?;
        scrape.counter(
            (
                "lost_events_total",
                "Lines, alerts and records that never reached an output.",
                ["output"],
            ),
            shared.outputs().map(|(output, health)| ([output], health.lost())),
        )?;
        scrape.gauge(
            ("output_failing", "Whether the latest use of an output failed.", ["output"]),
            shared.outputs().map(|(output, health)| ([output], health.problem().is_some().into())),
        )?;
        let is_lost = status.libvirt.is_some_and(|libvirt| libvirt.problem.is_some());
        scrape.single(
            "libvirt_lost",
            "Whether libvirt is needed and cannot be reached.",
            is_lost,
        )?;
        scrape.single(
            "brake_engaged",
            "Whether many VMs see an outage at once.",
            status.braked_until.is_some(),
        )?;
        if status.fleet.is_some() {
            scrape.single(
                "fleet_connected",
                "Whether etcd is reached.",
                shared.fleet.is_connected(),
            )?;
            let help = "This host's changes that etcd has not taken.";
            scrape.single("fleet_unsent_changes", help, shared.fleet.unsent()?)?;
        }
        scrape
            .gauge(("build_info", "The agent's version.", ["version"]), [([status.version], 1)])?;
        scrape.text()
    }
}

pub fn of_links() -> Result<String> {
    let scrape = Scrape::new()?;
    scrape.links(&link::status::all()?)?;
    scrape.text()
}
