//! `xfilter events`

use anyhow::Result;

use super::client;
use super::output::{Output, or_dash};
use crate::api::model::Event;

pub fn show(follow: bool, output: Output) -> Result<()> {
    let (mut after, wait_secs) = (0, if follow { 30 } else { 0 });
    loop {
        for event in
            client::get::<Vec<Event>>(&format!("/v1/events?after={after}&wait_secs={wait_secs}"))?
        {
            if after != 0 && event.seq > after + 1 {
                eprintln!("xfilter: {} events came too fast to be shown", event.seq - after - 1);
            }
            after = event.seq;
            output.show(&event, |Event { time, vm, kind, message, .. }| {
                format!("{time:.3}  {}  {kind}  {message}", or_dash(vm.as_ref()))
            })?;
        }
        if !follow {
            return Ok(());
        }
    }
}
