//! What the agent does about once a second.

use jiff::{SignedDuration, Timestamp, Unit};
use xfilter_model::Event;
use xfilter_state::clock::{self, Step};

use crate::Agent;

impl Agent {
    /// Ends what is due and stores the agent's own changes.
    pub(crate) fn keep_house(&self, second: u64) {
        let in_force = &self.stores.in_force;
        self.follow_clock();
        self.vms.report_stuck_threads();
        in_force.expire_rules(clock::now());
        in_force.expire_pauses();
        let released = self.brake.lock().release(clock::now());
        released.into_iter().for_each(|event| self.events.of_host(event));
        self.jails.keep(second);
        if second.is_multiple_of(60) {
            in_force.prune_observed(self.clock.ageing_time(), self.config.get().history.max_age.0);
            // Without it, only a step that comes while the agent is away is misjudged.
            let _ = self.clock.save();
        }
        in_force.save_rules();
    }

    pub(crate) fn follow_clock(&self) {
        let store = self.stores.current();
        let shift = |by, wrong_time: Option<Timestamp>| {
            self.events.report(None, store.shift_deadlines(by).and(self.db.shift_bans(by)));
            wrong_time.into_iter().for_each(|time| self.redate_records(time, by));
        };
        let (by, is_followed) = match self.clock.review(store.has_other_hosts(), shift) {
            None => return,
            Some(Step::Noticed(by)) => (by, false),
            Some(Step::Followed(by)) => {
                let _ = self.clock.save();
                (by, true)
            }
        };
        let by = by.round(Unit::Second).unwrap_or(by);
        self.events.of_host(Event::ClockStepped { by, is_followed });
    }

    /// Those that a clock which was far behind has dated would be erased as old.
    fn redate_records(&self, wrong_time: Timestamp, by: SignedDuration) {
        if by.unsigned_abs() > self.config.get().history.max_age.0 {
            let history = &self.recorder.history;
            history.settle(true);
            self.events.report(None, history.with_db(|db| db.redate(wrong_time, by)));
        }
    }
}
