//! The time by which pauses and rules end, and by which records are erased.
//!
//! The host's clock can be set at any moment, to anything. The agent's own runs by the time since
//! boot. It follows a step of the host's only together with every deadline, so none gains or loses time.

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use xfilter_datapath::since_boot;

/// A smaller difference is followed without a word.
const LEAST_STEP: SignedDuration = SignedDuration::from_secs(2);
/// A fleet's deadlines go by the other hosts' clocks and cannot be moved, so there a step is followed
/// only once it has lasted for this long.
const PATIENCE_IN_FLEET: Duration = Duration::from_secs(600);
/// However far the host's clock jumps, records age at most this many times faster than time passes.
const FASTEST_AGEING: u32 = 2;

/// When the host booted by the agent's clock, in microseconds. `i64::MIN` in any other process.
static BOOTED: AtomicI64 = AtomicI64::new(i64::MIN);

/// Every deadline is set and judged by this.
pub fn now() -> Timestamp {
    let booted = Timestamp::from_microsecond(BOOTED.load(Relaxed));
    booted.and_then(|booted| booted.checked_add(since_boot())).unwrap_or_else(|_| Timestamp::now())
}

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// The host's clock is off the agent's by this much, and is not followed yet.
    Noticed(SignedDuration),
    /// Every deadline must be moved by this much.
    Followed(SignedDuration),
}

#[derive(Clone, Serialize, Deserialize)]
struct State {
    boot_id: String,
    booted: Timestamp,
    uptime: Duration,
    /// Records' ages are counted up to this, unless the host's clock is behind it.
    aged_until: Timestamp,
    /// The uptime at which the host's clock was first seen to be off.
    #[serde(skip)]
    off_since: Option<Duration>,
}

impl State {
    fn resume(last: Option<Self>, boot_id: String, wall: Timestamp, uptime: Duration) -> Self {
        let fresh =
            Self { boot_id, booted: wall - uptime, uptime, aged_until: wall, off_since: None };
        let Some(last) = last else { return fresh };
        if last.boot_id == fresh.boot_id {
            return last;
        }
        // The host may have been off for any time, but not for less than none.
        let booted = fresh.booted.max(last.booted.saturating_add(last.uptime).unwrap_or(wall));
        Self { booted, uptime: Duration::ZERO, aged_until: last.aged_until, ..fresh }
    }

    fn review(&mut self, wall: Timestamp, uptime: Duration, patience: Duration) -> Option<Step> {
        let passed = uptime.saturating_sub(std::mem::replace(&mut self.uptime, uptime));
        let furthest = self.aged_until.saturating_add(FASTEST_AGEING * passed).unwrap_or(wall);
        self.aged_until = self.aged_until.max(wall.min(furthest));

        let step = (wall - uptime).duration_since(self.booted);
        let is_news = self.off_since.is_none();
        if step.abs() >= LEAST_STEP && uptime < *self.off_since.get_or_insert(uptime) + patience {
            return is_news.then_some(Step::Noticed(step));
        }
        (self.booted, self.off_since) = (wall - uptime, None);
        (step.abs() >= LEAST_STEP).then_some(Step::Followed(step))
    }
}

pub struct Clock {
    state: Mutex<State>,
    /// So that a step is known for one even if the agent was away, or the host was off.
    file: PathBuf,
}

impl Clock {
    pub fn start(file: PathBuf) -> Self {
        let last = fs::read(&file).ok().and_then(|json| serde_json::from_slice(&json).ok());
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let state = State::resume(last, boot_id.trim().into(), Timestamp::now(), since_boot());
        BOOTED.store(state.booted.as_microsecond(), Relaxed);
        Self { state: Mutex::new(state), file }
    }

    /// Compares the clocks, about once a second. `shift` moves every deadline. If the step makes up for
    /// one that had set the clock back, it is also given the time that the wrong clock had reached.
    pub fn review(
        &self,
        is_in_fleet: bool,
        shift: impl FnOnce(SignedDuration, Option<Timestamp>),
    ) -> Option<Step> {
        let mut state = self.state.lock();
        let patience = if is_in_fleet { PATIENCE_IN_FLEET } else { Duration::ZERO };
        let wrong_time =
            Some(now()).filter(|time| state.aged_until.duration_since(*time) > LEAST_STEP);
        let step = state.review(Timestamp::now(), since_boot(), patience);
        let set = || BOOTED.store(state.booted.as_microsecond(), Relaxed);
        // In between, other threads must see deadlines as too late rather than too early.
        if let Some(Step::Followed(by)) = step {
            if by.is_negative() {
                set();
            }
            shift(by, wrong_time.filter(|_| by.is_positive()));
        }
        set();
        step
    }

    /// The time up to which records' ages are counted.
    pub fn ageing_time(&self) -> Timestamp {
        self.state.lock().aged_until.min(Timestamp::now())
    }

    pub fn save(&self) -> Result<()> {
        let (state, new) = (self.state.lock(), self.file.with_extension("new"));
        let saved = fs::write(&new, serde_json::to_vec(&*state)?);
        saved.and_then(|()| fs::rename(new, &self.file)).context("cannot store the clock")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAYS_100: i64 = 100 * 86_400;
    const START: i64 = 1_800_000_000;

    fn wall(secs: i64) -> Timestamp {
        Timestamp::from_second(START + secs).unwrap()
    }

    fn started() -> State {
        State::resume(None, "one".into(), wall(0), Duration::ZERO)
    }

    /// The steps in these seconds of uptime, while the host's clock is off by `error`.
    fn run(state: &mut State, secs: std::ops::Range<u32>, error: i64, wait: Duration) -> Vec<Step> {
        let review = |at: u32| {
            state.review(wall(i64::from(at) + error), Duration::from_secs(at.into()), wait)
        };
        secs.filter_map(review).collect()
    }

    #[test]
    fn a_clock_that_is_ahead_for_a_moment_ages_records_by_a_moment() {
        let (state, by) = (&mut started(), SignedDuration::from_secs(DAYS_100));
        assert_eq!(run(state, 1..15, DAYS_100, Duration::ZERO), [Step::Followed(by)]);
        assert_eq!(state.aged_until, wall(28));
        assert_eq!(run(state, 15..60, 0, Duration::ZERO), [Step::Followed(-by)]);
        assert_eq!(state.aged_until, wall(59));
    }

    #[test]
    fn a_fleets_host_follows_only_a_step_that_lasts() {
        let (state, by) = (&mut started(), SignedDuration::from_secs(-DAYS_100));
        assert_eq!(run(state, 1..15, -DAYS_100, PATIENCE_IN_FLEET), [Step::Noticed(by)]);
        assert_eq!(run(state, 15..60, 0, PATIENCE_IN_FLEET), []);
        assert_eq!(state.booted, wall(0));
        let steps = run(state, 60..700, -DAYS_100, PATIENCE_IN_FLEET);
        assert_eq!(steps, [Step::Noticed(by), Step::Followed(by)]);
    }

    #[test]
    fn a_boot_with_a_wrong_clock_neither_ages_records_nor_prolongs_deadlines() {
        let mut last = started();
        run(&mut last, 1..101, 0, Duration::ZERO);
        let reboot =
            |error| State::resume(Some(last.clone()), "two".into(), wall(error), Duration::ZERO);

        let mut ahead = reboot(DAYS_100);
        assert_eq!(run(&mut ahead, 1..11, DAYS_100, Duration::ZERO), []);
        assert_eq!(ahead.aged_until, wall(120));
        let back = SignedDuration::from_secs(-DAYS_100 - 100);
        assert_eq!(
            run(&mut reboot(-DAYS_100), 1..11, -DAYS_100, Duration::ZERO),
            [Step::Followed(back)]
        );
    }
}
