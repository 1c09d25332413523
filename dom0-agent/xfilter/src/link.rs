//! `xfilter link`

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;
use xfilter_api::metrics;
use xfilter_config::DEFAULT_PATH;
use xfilter_link::process::status::{self, Lateness, Running, Status};
use xfilter_link::{Link, process};

use crate::output::{Output, or_dash, table, titled};

#[derive(Subcommand)]
pub enum Command {
    /// Run one end of a link in the foreground, as its [link.NAME] table says
    Run {
        name: String,
        #[arg(long, value_name = "FILE", env = "XFILTER_CONFIG", default_value = DEFAULT_PATH)]
        config: PathBuf,
    },
    /// Show each link's state, mode, overhead and bound, or all about one
    Status { name: Option<String> },
    /// Print the links' Prometheus metrics, without an agent
    Metrics,
}

impl Command {
    pub fn run(self, output: Output) -> Result<()> {
        match self {
            Self::Run { name, config } => process::run(Link::read(&config, &name)?),
            Self::Status { name: None } => output.show(&status::all()?, |all| list(all)),
            Self::Status { name: Some(name) } => output.show(&status::one(&name)?, details),
            Self::Metrics => Ok(stdout().write_all(metrics::of_links()?.as_bytes())?),
        }
    }
}

fn mode(link: &Running) -> String {
    let (rate, bytes) = (link.mode.bits_per_sec as f64, link.mode.cell_bytes);
    let (scale, prefix) = if rate < 1e6 { (1e3, "k") } else { (1e6, "M") };
    format!("{:.1} {prefix}bit/s in cells of {bytes} B", rate / scale)
}

fn overhead(link: &Running) -> String {
    or_dash(link.overhead.map(|share| format!("{:.1}%", 100.0 * share)))
}

fn bound(link: &Running) -> String {
    match link.leak.secs_per_change {
        None => "0 bit/s".into(),
        Some(_) => {
            format!(
                "{:.3} bit/s + {:.0} bits",
                link.leak.bits_per_sec,
                link.leak.reserve_bits.ceil()
            )
        }
    }
}

fn list(all: &[Status]) -> String {
    let row = |status: &Status| {
        let of = |show: fn(&Running) -> String| or_dash(status.running.as_ref().map(show));
        [
            status.name.clone(),
            status.state.to_string(),
            of(|link| link.peer.to_string()),
            of(|link| link.policy.clone()),
            of(mode),
            of(overhead),
            of(bound),
        ]
    };
    let header = ["NAME", "STATE", "PEER", "POLICY", "MODE", "OVERHEAD", "BOUND"];
    let reason = |it: &Status| Some(format!("\n{}: {}", it.name, it.reason.as_ref()?));
    titled(header, all.iter().map(row)) + &all.iter().filter_map(reason).collect::<String>()
}

fn lateness(it: Lateness) -> String {
    let [mean, deviation, worst] =
        [it.mean_secs, it.deviation_secs, it.worst_secs].map(|s| s * 1e6);
    or_dash(
        (it.bursts > 0).then(|| {
            format!("mean {mean:.0} us, deviation {deviation:.0} us, worst {worst:.0} us")
        }),
    )
}

fn details(status: &Status) -> String {
    let reason = status.reason.as_ref().map(|it| format!(": {it}")).unwrap_or_default();
    let mut rows =
        vec![("name", status.name.clone()), ("state", format!("{}{reason}", status.state))];
    if let Some(link) = &status.running {
        let (leak, counts) = (&link.leak, &link.counters);
        let saved = leak.saved_changes.zip(leak.secs_per_change).map(|(saved, secs)| {
            format!("{} made, {saved} saved, one more every {secs} s", counts.mode_changes)
        });
        let priority = if link.real_time { "real-time" } else { "normal" };
        rows.extend([
            ("ends", format!("{} to {}, path MTU {}", link.local, link.peer, link.path_mtu)),
            ("policy", link.policy.clone()),
            ("mode", mode(link)),
            ("mode changes", or_dash(saved)),
            ("overhead", overhead(link)),
            ("bound", bound(link)),
            ("timing", format!("{}, at {priority} priority", link.timing)),
            ("error, idle", lateness(link.timing_error.idle)),
            ("error, loaded", lateness(link.timing_error.loaded)),
        ]);
        let counted = |counts: &[(u64, &str)]| {
            counts
                .iter()
                .map(|(count, what)| format!("{count} {what}"))
                .collect::<Vec<_>>()
                .join(", ")
        };
        #[rustfmt::skip]
        rows.extend([
            ("packets", counted(&[(counts.offered_packets, "offered"), (counts.dropped_packets, "dropped"), (counts.refused_packets, "refused"), (counts.delivered_packets, "delivered")])),
            ("cells out", counted(&[(counts.sent_cells, "sent"), (counts.dummy_cells, "dummies"), (counts.missed_cells, "missed"), (counts.failed_cells, "failed")])),
            ("cells in", counted(&[(counts.received_cells, "received"), (counts.reordered_cells, "reordered"), (counts.lost_cells, "lost"), (counts.blurred_cells, "blurred"), (counts.stale_cells, "stale"), (counts.bad_cells, "bad")])),
        ]);
    }
    table(rows.into_iter().map(|(name, value)| [name.into(), value]))
}
