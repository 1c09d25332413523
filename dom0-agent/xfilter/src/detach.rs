//! `xfilter detach`

use std::fs::File;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde::de::IgnoredAny;
use serde_json::json;
use xfilter_config::paths;
use xfilter_datapath::{BanPins, GuestPins, Pins};

use crate::output::Output;
use crate::{client, history};

pub fn run(output: Output) -> Result<()> {
    ensure!(nix::unistd::geteuid().is_root(), "only root can take the filters off");
    // Held to the end, so that no agent starts halfway through.
    let lock = File::open(paths::run_lock());
    let has_agent = lock.as_ref().is_ok_and(|lock| lock.try_lock().is_err());
    if has_agent {
        if client::get_within::<IgnoredAny>("/v1/events", Duration::from_secs(3)).is_ok() {
            bail!(
                "the agent is running, and would put the filters back; stop it first, or use xfilter pause"
            );
        }
        eprintln!(
            "xfilter: the agent does not answer; end it, or it will put the filters back when it recovers"
        );
    }
    let pins = Pins::find(paths::pins());
    let guests = pins.as_ref().map(Pins::guests).unwrap_or_default();
    let ban_filters = pins.as_ref().map(Pins::ban_filters).unwrap_or_default();
    let ports = guests.iter().map(|guest| guest.ports().len()).sum::<usize>() + ban_filters.len();
    // One that fails does not keep the others filtered.
    let results: Vec<_> = guests
        .iter()
        .map(GuestPins::remove)
        .chain(ban_filters.iter().map(BanPins::remove))
        .collect();
    results.into_iter().collect::<Result<(), _>>()?;
    if !has_agent {
        pins.iter().for_each(Pins::unmount_if_empty);
    }
    if ports > 0 {
        history::audit_own("detach", &format!("{ports} ports"));
    }
    output.show(&json!({"ports": ports}), |_| {
        format!("ports detached: {ports}; rules and VMs stay in the store")
    })
}
