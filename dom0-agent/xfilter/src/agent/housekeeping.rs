//! What the agent does about once a second, and whether it and the VMs' threads still do.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use xfilter_datapath::now;

use super::{Host, SHARED_PAUSE, Vm};
use crate::clock::Step;

/// A VM's thread that has not come round for this long is stuck.
const STUCK_AFTER: Duration = Duration::from_secs(30);

fn is_stuck(vm: &Vm) -> bool {
    now() > vm.last_turn() + STUCK_AFTER
}

impl Host {
    /// Ends what is due and stores the agent's own changes.
    pub(super) fn keep_house(&self, second: u64) {
        self.follow_clock();
        self.report_stuck_threads();
        self.expire_rules();
        self.expire_pauses();
        self.keep_jails(second);
        if second.is_multiple_of(60) {
            self.forget_observed();
            // Without it, only a step that comes while the agent is away is misjudged.
            let _ = self.shared.clock.save();
        }
        self.save_rules();
    }

    /// Whether every VM gets its verdicts. If not, only a restart can help.
    pub(super) fn is_at_work(&self) -> bool {
        !self.handles().iter().any(|handle| is_stuck(&handle.vm))
    }

    fn report_stuck_threads(&self) {
        for vm in self.handles().iter().map(|handle| &handle.vm) {
            let is_stuck = is_stuck(vm);
            if !vm.is_reported_stuck.swap(is_stuck, Relaxed) && is_stuck {
                let message = "its thread is stuck, so on-failure applies; restart the agent";
                vm.emit("unattended", message.into(), Value::Null);
            }
        }
    }

    pub(super) fn follow_clock(&self) {
        let shared = &self.shared;
        let is_in_fleet = shared.fleet.host().is_some();
        let shift = |by, wrong_time: Option<Timestamp>| {
            self.shift_deadlines(by);
            wrong_time.into_iter().for_each(|time| self.redate_records(time, by));
        };
        let (by, consequence) = match shared.clock.review(is_in_fleet, shift) {
            None => return,
            Some(Step::Noticed(by)) => (by, "rules and pauses ignore that for ten minutes"),
            Some(Step::Followed(by)) => {
                let _ = shared.clock.save();
                (by, "this host's rules, pauses and bans keep the time that they had left")
            }
        };
        let secs = by.round(jiff::Unit::Second).unwrap_or(by);
        let way = if by.is_negative() { "back" } else { "ahead" };
        let message = format!("the host's clock was set {way} by {:#}; {consequence}", secs.abs());
        shared.events.emit("clock-stepped", None, message, json!({"seconds": secs.as_secs()}));
    }

    /// Those that a clock which was far behind has dated would be erased as old.
    fn redate_records(&self, wrong_time: Timestamp, by: SignedDuration) {
        let (shared, max_age) = (&self.shared, self.shared.config().history.max_age.0);
        if by.unsigned_abs() > max_age {
            self.settle_history(true);
            shared.events.failed(None, shared.history.with_store(|it| it.redate(wrong_time, by)));
        }
    }

    /// A fleet's go by the other hosts' clocks, and stay.
    fn shift_deadlines(&self, by: SignedDuration) {
        let shared = &self.shared;
        let own = [&shared.rules, &shared.observed].into_iter().filter(|rules| !rules.is_shared());
        let mut stored = Vec::new();
        for rules in own {
            let Ok(_) = rules.impose(|book| Ok::<_, Infallible>(book.shift(by)));
            stored.push(rules.save());
        }
        shared.brakes.change_pauses(|pauses| {
            let own = pauses.iter_mut().filter(|(key, _)| !key.starts_with(SHARED_PAUSE));
            own.for_each(|(_, until)| *until = until.saturating_add(by).unwrap_or(Timestamp::MAX));
        });
        stored.extend([self.store_pauses(), shared.store.shift_bans(by)]);
        shared.events.failed(None, stored.into_iter().collect());
    }
}
