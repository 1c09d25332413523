//! `xfilter fleet`

use anyhow::{Result, ensure};
use clap::Subcommand;
use xfilter_api::shapes::{Fleet, FleetHost, FleetVm, Left, Removed};
use xfilter_config::is_host_name;

use crate::client;
use crate::output::{Output, or_dash, titled, warn};

#[derive(Subcommand)]
pub enum Command {
    /// Show each host, its VMs and how far behind it is
    Status,
    /// Make this a host on its own again, with the rules that are in force here
    Leave,
    /// Erase a host that has gone for good, with its own rules and its records
    Remove { host: String },
}

impl Command {
    pub fn run(self, output: Output) -> Result<()> {
        match self {
            Self::Status => {
                let fleet: Fleet = client::get("/v1/fleet")?;
                warn(fleet.problem.as_slice());
                output.show(&fleet, describe)
            }
            Self::Leave => output.show(&client::post("/v1/fleet/leave", &())?, |left: &Left| {
                let Left { host, unsent } = left;
                format!("this host is on its own (changes never sent: {unsent}); on another, run xfilter fleet remove {host}")
            }),
            Self::Remove { host } => {
                ensure!(is_host_name(&host), "{host:?} is not a host's name; see xfilter fleet status");
                let removed = client::delete(&format!("/v1/fleet/hosts/{host}"))?;
                output.show(&removed, |Removed { host, keys }: &Removed| format!("{host} is removed (keys: {keys})"))
            }
        }
    }
}

fn describe(fleet: &Fleet) -> String {
    let vm = |FleetVm { name, runs, .. }: &FleetVm| {
        if *runs { name.clone() } else { format!("({name})") }
    };
    let row = |host: &FleetHost| {
        let since = host.behind_since.map(|time| format!(" since {time:.0}")).unwrap_or_default();
        [
            host.name.clone(),
            host.state.clone(),
            or_dash(host.version.as_ref()),
            or_dash(host.behind) + &since,
            host.unsent.to_string(),
            host.vms.iter().map(vm).collect::<Vec<_>>().join(" "),
        ]
    };
    let hosts = titled(
        ["HOST", "STATE", "VERSION", "BEHIND", "UNSENT", "VMS"],
        fleet.hosts.iter().map(row),
    );
    let pause = fleet.paused_until.map(|until| format!("\nthe fleet is paused until {until:.0}"));
    hosts + &pause.unwrap_or_default()
}
