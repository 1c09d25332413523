//! `xfilter histogram`

use std::fmt::Write as _;
use std::path::{Path, PathBuf};

use anyhow::Result;
use xfilter_api::shapes::{Bin, Histogram};
use xfilter_model::Field;

use crate::output::{Output, save, titled};
use crate::{client, vm};

const BAR_CELLS: u128 = 40;
const PARTS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];

#[derive(clap::Args)]
pub struct Command {
    vm: String,
    /// Such as ipv4-ttl, ipv6-flow-label or tcp-reserved
    field: Field,
    /// Export every bin as CSV instead, to a file or to standard output
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    csv: Option<PathBuf>,
    /// Join neighbouring bins until the drawing has at most this many rows
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..))]
    rows: u16,
}

impl Command {
    pub fn run(self, output: Output) -> Result<()> {
        let route = format!("{}/histograms/{}", vm::route(&self.vm)?, self.field);
        let histogram: Histogram = client::get(&route)?;
        let Some(path) = &self.csv else {
            return output.show(&histogram, |it| draw(it, self.rows.into()));
        };
        let mut text = String::from("first,last,packets,baseline\n");
        for Bin { first, last, packets, baseline } in &histogram.bins {
            writeln!(text, "{first},{last},{packets},{baseline}")?;
        }
        save(path, text.as_bytes())?;
        if path == Path::new("-") {
            Ok(())
        } else {
            output.show(&histogram, |_| format!("wrote {path:?}"))
        }
    }
}

/// Empty bins are left out.
fn rows(bins: &[Bin], most: usize) -> Vec<Bin> {
    let join = |all: Bin, next: Bin| Bin {
        last: next.last,
        packets: all.packets + next.packets,
        baseline: all.baseline + next.baseline,
        ..all
    };
    let mut size = 1;
    loop {
        let joined = bins.chunks(size).filter_map(|chunk| chunk.iter().copied().reduce(join));
        let rows: Vec<_> = joined.filter(|bin| bin.packets + bin.baseline > 0).collect();
        if rows.len() <= most {
            return rows;
        }
        size *= 2;
    }
}

/// No bin that has a packet is drawn empty.
fn bar(packets: u64, most: u64) -> String {
    let eighths = (u128::from(packets) * BAR_CELLS * 8).div_ceil(most.max(1).into());
    let eighths = usize::try_from(eighths).unwrap_or(0);
    "█".repeat(eighths / 8) + PARTS[eighths % 8]
}

fn draw(histogram: &Histogram, most_rows: usize) -> String {
    let Histogram { vm, field, since, packets, changes, baseline, bins } = histogram;
    let share = |part: u64, whole: u64| match part {
        0 => "-".into(),
        _ => format!("{:.2}%", 100.0 * part as f64 / whole as f64),
    };
    let rows = rows(bins, most_rows);
    let most = rows.iter().map(|bin| bin.packets).max().unwrap_or(0);
    let cells = |bin: &Bin| {
        let Bin { first, last, .. } = bin;
        [
            if first == last { first.to_string() } else { format!("{first}-{last}") },
            bin.packets.to_string(),
            share(bin.packets, *packets),
            share(bin.baseline, baseline.packets),
            bar(bin.packets, most),
        ]
    };
    format!(
        "{vm}: {field} of {packets} packets since {since:.0}, with {changes} changes\n\
         baseline: {} packets in {} s, with {} changes{}\n\n{}",
        baseline.packets,
        baseline.secs,
        baseline.changes,
        if baseline.is_learnt { "" } else { "; still learning" },
        titled(["VALUE", "PACKETS", "SHARE", "BASELINE", ""], rows.iter().map(cells))
    )
}
