//! Passes a VM's flow starts to the journal.

use jiff::Timestamp;
use xfilter_datapath::{Datapath, now};
use xfilter_engine::table_of;
use xfilter_model::{FlowStart, RuleTable};
use xfilter_records::journal::{FlowLog, Loss, Micros, Sender};

/// A tenth of what the ring holds. With more in a tick, it is emptied more often.
const BUSY_AT: usize = 400;

pub fn push(log: &FlowLog, start: &FlowStart, time: Micros, sender: Sender<&[u8]>) {
    let rule = start.verdict.denied_by().and_then(table_of);
    let in_force = rule.filter(|(table, _)| *table == RuleTable::InForce).map(|(_, id)| id);
    log.push(start, time, in_force, sender);
}

#[derive(Default)]
pub struct FlowStarts {
    /// The datapath's count, which outlives the agent, at the last look.
    lost: Option<u64>,
    /// How many were taken since the last tick, and in the tick before.
    taken: [usize; 2],
}

impl FlowStarts {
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
            push(log, &start, boot.checked_add(start.time)?.as_microsecond(), Sender::Unknown);
            self.taken[0] += 1;
        }
        let lost = datapath.counters()?.lost_flows;
        log.lose(Loss::Flows(lost.saturating_sub(self.lost.replace(lost).unwrap_or(lost))));
        Ok(())
    }
}
