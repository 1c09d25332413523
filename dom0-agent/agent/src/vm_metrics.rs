//! What a VM's own thread measures.

use prometheus::{Histogram, HistogramOpts, IntCounterVec, Opts, exponential_buckets};
use strum::VariantArray;
use xfilter_model::Outcome;

pub struct VmMetrics {
    pub lookup_seconds: Histogram,
    pub incidents: IntCounterVec,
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
            Outcome::VARIANTS
                .iter()
                .copied()
                .for_each(|it| metrics.count_incidents(detector.name, it, 0));
        }
        metrics
    }

    pub fn count_incidents(&self, detector: &str, outcome: Outcome, count: u64) {
        self.incidents.with_label_values(&[detector, &outcome.to_string()]).inc_by(count);
    }
}
