//! `xfilter pause` and `resume`

use std::time::Duration;

use anyhow::Result;
use xfilter_api::shapes::{Pause, Paused, Resume};

use crate::client;
use crate::output::{Output, warn};

pub fn pause(vm: Option<String>, time: Duration, fleet: bool, output: Output) -> Result<()> {
    show(&client::post("/v1/pause", &Pause { vm, for_secs: time.as_secs(), fleet })?, fleet, output)
}

pub fn resume(vm: Option<String>, fleet: bool, output: Output) -> Result<()> {
    show(&client::post("/v1/resume", &Resume { vm, fleet })?, fleet, output)
}

fn show(paused: &Paused, fleet: bool, output: Output) -> Result<()> {
    warn(&paused.warnings);
    output.show(paused, |Paused { vm, until, .. }| {
        let subject = vm.as_deref().unwrap_or(if fleet { "the fleet" } else { "the host" });
        match until {
            Some(until) => format!(
                "{subject} is paused until {until:.0}: attacks are reported, and nothing is blocked"
            ),
            None => format!("{subject} is not paused"),
        }
    })
}
