//! Passes a VM's flow starts to the journal.

use jiff::Timestamp;
use xfilter_datapath::{Datapath, FlowStart, now};
use xfilter_journal::{Entry, Loss, Micros, Sender, Verdict};

use super::ruleset::in_force;
use crate::journal::FlowLog;

/// A tenth of what the ring holds. With more in a tick, it is emptied more often.
const BUSY_AT: usize = 400;

pub fn entry<'a>(start: &FlowStart, time: Micros, sender: Sender<&'a [u8]>) -> Entry<&'a [u8]> {
    let verdict = match (start.denied_by, start.is_observed) {
        (None, _) => Verdict::Passed,
        (_, true) => Verdict::WouldDrop,
        (_, false) => Verdict::Dropped,
    };
    Entry { time, flow: start.flow, verdict, rule: start.denied_by.and_then(in_force), sender }
}

#[derive(Default)]
pub struct Flows {
    /// The datapath's count, which outlives the agent, at the last look.
    lost: Option<u64>,
    /// How many were taken since the last tick, and in the tick before.
    taken: [usize; 2],
}

impl Flows {
    pub fn is_busy(&self) -> bool {
        self.taken.iter().sum::<usize>() >= BUSY_AT
    }

    pub fn tick(&mut self) {
        self.taken = [0, self.taken[0]];
    }

    /// Without a log they are thrown away.
    pub fn report(&mut self, datapath: &Datapath, log: Option<&FlowLog>) -> anyhow::Result<()> {
        let starts = datapath.flow_starts.take();
        let Some(log) = log else {
            self.lost = None;
            starts.for_each(drop);
            return Ok(());
        };
        let boot = Timestamp::now().checked_sub(now())?;
        for start in starts {
            log.push(&entry(
                &start,
                boot.checked_add(start.time)?.as_microsecond(),
                Sender::Unknown,
            ));
            self.taken[0] += 1;
        }
        let lost = datapath.counters()?.lost_flows;
        log.lose(Loss::Flows(lost.saturating_sub(self.lost.replace(lost).unwrap_or(lost))));
        Ok(())
    }
}
