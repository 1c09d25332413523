//! Decides when packets that were shed for lack of time are worth an alert.

use std::time::Duration;

const ALERT_EVERY: Duration = Duration::from_secs(300);
/// A flood fills the queue in the moment after its rule is made, before it is throttled.
const SETTLING: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Overload {
    /// Every tick since has shed some.
    since: Option<Duration>,
    next_alert: Duration,
}

impl Overload {
    /// Call it each tick.
    pub fn is_news(&mut self, has_shed: bool, is_flooded: bool, now: Duration) -> bool {
        self.since = has_shed.then(|| self.since.unwrap_or(now));
        let is_real = self.since.is_some_and(|since| !is_flooded || now >= since + SETTLING);
        let is_news = is_real && now >= self.next_alert;
        if is_news {
            self.next_alert = now + ALERT_EVERY;
        }
        is_news
    }
}

#[test]
fn a_flood_raises_it_only_if_the_shedding_goes_on() {
    let alerts = |is_flooded, ticks: &str| {
        let (mut overload, tick) = (Overload::default(), Duration::from_millis(250));
        let is_news =
            |(at, mark): &(u32, char)| overload.is_news(*mark == 'x', is_flooded, tick * *at);
        (0..).zip(ticks.chars()).filter(is_news).map(|(at, _)| at).collect::<Vec<_>>()
    };
    assert_eq!(alerts(true, ".xx..xxxxxxx"), [9]);
    assert_eq!(alerts(false, ".xx..xxxxxxx"), [1]);
}
