//! The metrics of the links that run on this host.

use anyhow::Result;
use prometheus::{CounterVec, Opts};
use xfilter_link::process::status::{Counters, Running, State, Status};

use super::Scrape;

impl Scrape {
    pub(super) fn links(&self, all: &[Status]) -> Result<()> {
        self.gauge(
            ("link_up", "Whether a link has ESP and hears its peer.", ["link"]),
            all.iter().map(|it| ([&it.name], (it.state == State::Up).into())),
        )?;
        let links = || all.iter().filter_map(|it| Some((it.name.as_str(), it.running.as_ref()?)));
        type Measure = fn(&Running) -> Option<f64>;
        #[rustfmt::skip]
        let gauges: [(&str, &str, Measure); 8] = [
            ("link_rate_bytes_per_second", "The mode's rate on the wire.", |it| Some(it.mode.bits_per_sec as f64 / 8.0)),
            ("link_cell_bytes", "The mode's cell size on the wire.", |it| Some(it.mode.cell_bytes.into())),
            ("link_path_mtu_bytes", "The largest cell that is sent.", |it| Some(it.path_mtu.into())),
            ("link_overhead_ratio", "The share of the last ten seconds' bytes that were not the VMs'.", |it| it.overhead),
            ("link_queued_bytes", "What waits for a cell.", |it| Some(it.queued_bytes as f64)),
            ("link_leak_bound_per_second", "The most bits that mode changes can tell, in the long run.", |it| Some(it.leak.bits_per_sec)),
            ("link_leak_reserve", "The bits that a full bucket of mode changes can tell besides.", |it| Some(it.leak.reserve_bits)),
            ("link_saved_changes", "Mode changes in the bucket.", |it| it.leak.saved_changes.map(f64::from)),
        ];
        for (name, help, measure) in gauges {
            let rows = links().filter_map(|(link, it)| Some(([link], measure(it)?)));
            self.measure((name, help, ["link"]), rows)?;
        }
        type Count = fn(&Counters) -> u64;
        #[rustfmt::skip]
        let counters: [(&str, &str, Count); 8] = [
            ("link_mode_changes_total", "Mode changes.", |c| c.mode_changes),
            ("link_sessions_total", "Times that the peer was taken up.", |c| c.sessions),
            ("link_wire_bytes_total", "Bytes sent, with padding and ESP.", |c| c.wire_bytes),
            ("link_carried_bytes_total", "Bytes sent that were the VMs'.", |c| c.carried_bytes),
            ("link_delivered_bytes_total", "Bytes written to the device.", |c| c.delivered_bytes),
            ("link_offered_packets_total", "Packets offered to the queue.", |c| c.offered_packets),
            ("link_dropped_packets_total", "Packets that the queue dropped.", |c| c.dropped_packets),
            ("link_refused_packets_total", "Packets of no fit size, or while the link or its device was down.", |c| c.refused_packets),
        ];
        for (name, help, count) in counters {
            let rows = links().map(|(link, it)| ([link], count(&it.counters)));
            self.counter((name, help, ["link"]), rows)?;
        }
        let cells = links().flat_map(|(link, Running { counters: c, .. })| {
            [
                ("sent", c.sent_cells),
                ("dummy", c.dummy_cells),
                ("missed", c.missed_cells),
                ("failed", c.failed_cells),
                ("received", c.received_cells),
                ("bad", c.bad_cells),
                ("stale", c.stale_cells),
                ("reordered", c.reordered_cells),
                ("lost", c.lost_cells),
                ("blurred", c.blurred_cells),
            ]
            .map(|(kind, count)| ([link, kind], count))
        });
        let help = "Cells; a dummy counts as sent too, and all that came as received.";
        self.counter(("link_cells_total", help, ["link", "kind"]), cells)?;

        let labels = ["link", "traffic"];
        let errors = || {
            links().flat_map(|(link, Running { timing_error: it, .. })| {
                [([link, "idle"], it.idle), ([link, "loaded"], it.loaded)]
            })
        };
        let bursts = errors().map(|(labels, it)| (labels, it.bursts));
        self.counter(("link_bursts_total", "Bursts of cells.", labels), bursts)?;
        let help = "The sum of the times by which bursts were late.";
        let sums = CounterVec::new(Opts::new("link_timing_error_seconds_total", help), &labels)?;
        for (labels, it) in errors() {
            sums.with_label_values(&labels).inc_by(it.mean_secs * it.bursts as f64);
        }
        self.add(sums)
    }
}
