//! `xfilter summary` and `audit`, and the flags that choose from the history.

use anyhow::Result;
use clap::Args;
use serde::de::DeserializeOwned;
use xfilter_agent::{act, identify};
use xfilter_api::shapes::{Act, Selection, SummaryRow};
use xfilter_config::paths;
use xfilter_records::history::HistoryDb;

use crate::output::{Output, or_dash, titled};
use crate::{client, time};

#[derive(Args)]
pub struct Period {
    /// Only this VM, by name or UUID
    #[arg(long)]
    vm: Option<String>,
    /// How long ago, such as 7d; or a time, in UTC unless it says otherwise
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// The same, for the end
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
}

impl Period {
    fn get<T: DeserializeOwned>(
        self,
        route: &str,
        limit: Option<usize>,
        fleet: bool,
    ) -> Result<Vec<T>> {
        let (since, until) = time::span(self.since.as_deref(), self.until.as_deref(), Some("UTC"))?;
        client::get(&client::with_query(
            route,
            &Selection { vm: self.vm, since, until, limit, fleet },
        )?)
    }
}

#[derive(Args)]
pub struct Latest {
    #[command(flatten)]
    period: Period,
    /// The latest this many, up to 10000
    #[arg(long, default_value_t = 100)]
    limit: usize,
    /// The latest that every host has put into etcd
    #[arg(long)]
    fleet: bool,
}

impl Latest {
    pub fn get<T: DeserializeOwned>(self, route: &str) -> Result<Vec<T>> {
        let rows = self.period.get(route, Some(self.limit), self.fleet)?;
        if rows.len() == self.limit {
            eprintln!("xfilter: these are the latest {}; see --limit and --until", self.limit);
        }
        Ok(rows)
    }
}

pub fn summary(period: Period, output: Output) -> Result<()> {
    output.show(&period.get("/v1/summary", None, false)?, |rows: &Vec<SummaryRow>| {
        let row = |row: &SummaryRow| {
            [
                row.vm.clone(),
                row.detector.clone(),
                row.blocked.to_string(),
                row.limited.to_string(),
                row.would_block.to_string(),
                row.would_limit.to_string(),
                row.withheld.to_string(),
                row.unconfirmed.to_string(),
                row.dropped.to_string(),
                row.would_drop.to_string(),
                format!("{:.0}", row.last),
            ]
        };
        #[rustfmt::skip]
        let header = [
            "VM", "DETECTOR", "BLOCKED", "LIMITED", "WOULD-BLOCK", "WOULD-LIMIT", "WITHHELD",
            "UNCONFIRMED", "DROPPED", "WOULD-DROP", "LAST",
        ];
        titled(header, rows.iter().map(row))
    })
}

pub fn audit(latest: Latest, output: Output) -> Result<()> {
    output.show(&latest.get("/v1/audit")?, |acts: &Vec<Act>| {
        let row = |act: &Act| {
            let act: xfilter_model::Act = act.clone().into();
            [format!("{:.0}", act.time), act.who(), or_dash(act.vm.as_ref()), act.what()]
        };
        titled(["TIME", "WHO", "VM", "WHAT"], acts.iter().map(row))
    })
}

/// For a change that is made without the agent. Where none has ever run, there is no log to add to.
pub fn audit_own(action: &str, detail: &str) {
    let by = identify(nix::unistd::geteuid().as_raw(), Some(std::process::id()));
    let add = |db: HistoryDb| db.add_act(&act(action, Some(by), Some(detail)));
    if paths::history().exists()
        && let Err(error) = HistoryDb::open(&paths::history()).and_then(add)
    {
        eprintln!("xfilter: this is not in the audit log: {error:#}");
    }
}
