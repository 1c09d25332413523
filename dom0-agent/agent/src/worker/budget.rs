//! Bounds the CPU time that one VM's packets get, which is at a high priority.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

/// What a VM that has been quiet may use at once.
const BURST: Duration = Duration::from_millis(500);

pub fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Into::into).unwrap_or_default()
}

#[derive(Default)]
pub struct Budget {
    /// When all the time spent so far will have been earned.
    earned_at: Duration,
    rests_until: Duration,
}

impl Budget {
    pub fn spend(&mut self, cpu_time: Duration, percent: u32, now: Duration) {
        let to_earn = |cpu_time: Duration| cpu_time * 100 / percent;
        self.earned_at = self.earned_at.max(now.saturating_sub(cpu_time)) + to_earn(cpu_time);
        self.rests_until = self.earned_at.saturating_sub(to_earn(BURST));
    }

    pub fn rests_until(&self) -> Duration {
        self.rests_until
    }
}

#[test]
fn endless_work_gets_its_share_and_one_burst() {
    let (mut budget, slice) = (Budget::default(), Duration::from_millis(5));
    let (mut now, mut worked) = (Duration::from_secs(100), Duration::ZERO);
    while now < Duration::from_secs(110) {
        now = now.max(budget.rests_until()) + slice;
        worked += slice;
        budget.spend(slice, 25, now);
    }
    assert!(worked.abs_diff(Duration::from_millis(2500) + BURST) <= 2 * slice, "{worked:?}");
}
