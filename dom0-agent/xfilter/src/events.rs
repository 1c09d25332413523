//! `xfilter events`

use anyhow::Result;
use xfilter_api::shapes::Event;

use crate::client;
use crate::output::{Output, or_dash};

pub fn show(follow: bool, output: Output) -> Result<()> {
    let (mut after, wait_secs) = (0, if follow { 30 } else { 0 });
    loop {
        let events: Vec<Event> =
            client::get(&format!("/v1/events?after={after}&wait_secs={wait_secs}"))?;
        if let Some(first) = events.first().filter(|first| after != 0 && first.seq > after + 1) {
            eprintln!("xfilter: {} events came too fast to be shown", first.seq - after - 1);
        }
        for event in events {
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
