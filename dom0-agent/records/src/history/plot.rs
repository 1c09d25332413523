//! The report's timeline, as SVG.

use jiff::Timestamp;
use maud::{Markup, html};
use xfilter_model::{Incident, Point};

const WIDTH: f64 = 760.0;
const HEIGHT: f64 = 280.0;
const LEFT: f64 = 64.0;
const RIGHT: f64 = WIDTH - 24.0;
const TOP: f64 = 30.0;
const BOTTOM: f64 = HEIGHT - 46.0;

/// From 0 to at least `most`, in about five round steps.
fn ticks(most: f64) -> Vec<f64> {
    let power = 10f64.powf((most / 5.0).log10().floor());
    let steps = [1.0, 2.0, 5.0, 10.0].map(|factor| factor * power);
    let step = steps.into_iter().find(|step| step * 5.0 >= most).unwrap_or(most).max(1.0);
    (0..=5).map(|n| f64::from(n) * step).take_while(|tick| tick - step < most).collect()
}

fn short(count: f64) -> String {
    match count {
        1e9.. => format!("{}G", count / 1e9),
        1e6.. => format!("{}M", count / 1e6),
        1e4.. => format!("{}k", count / 1e3),
        _ => count.to_string(),
    }
}

pub(super) fn plot(incident: &Incident, decision: &str) -> Markup {
    let timeline = incident.timeline.clone().unwrap_or_default();
    let secs = |time: Timestamp| time.duration_since(incident.started).as_secs_f64().max(0.0);
    let total = |points: &[Point]| points.last().map_or(0, |point| point.total);
    let span = secs(incident.last_hit.unwrap_or(incident.time)).max(secs(incident.time)) * 1.02;
    let (unit, unit_secs) = match span {
        ..3.0 => ("milliseconds", 0.001),
        ..180.0 => ("seconds", 1.0),
        ..10_800.0 => ("minutes", 60.0),
        _ => ("hours", 3600.0),
    };
    let (attempts, hits) = (total(&timeline.attempts), total(&timeline.hits));
    let (across, up) =
        (ticks((span / unit_secs).max(1.0)), ticks(attempts.max(hits).max(1) as f64));
    let last = |ticks: &[f64]| ticks.last().copied().unwrap_or(1.0);
    let x = |units: f64| ((LEFT + (RIGHT - LEFT) * units / last(&across)) * 10.0).round() / 10.0;
    let y = |count: f64| ((BOTTOM - (BOTTOM - TOP) * count / last(&up)) * 10.0).round() / 10.0;
    let at = |time| x(secs(time) / unit_secs);
    let line = |from: Timestamp, points: &[Point]| {
        let corners =
            points.iter().map(|point| format!(" L{} {}", at(point.time), y(point.total as f64)));
        format!("M{} {BOTTOM}{}", at(from), corners.collect::<String>())
    };
    let decided = at(incident.time);
    let (anchor, aside) = if decided > WIDTH / 2.0 { ("end", -6.0) } else { ("start", 6.0) };
    html! {
        svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img"
            aria-label={ (attempts) " attempts before the decision, and " (hits) " packets after it" } {
            @for tick in &up {
                line.grid x1=(LEFT) x2=(RIGHT) y1=(y(*tick)) y2=(y(*tick)) {}
                text x=(LEFT - 8.0) y=(y(*tick) + 4.0) text-anchor="end" { (short(*tick)) }
            }
            @for tick in &across {
                text x=(x(*tick)) y=(BOTTOM + 18.0) text-anchor="middle" { (tick) }
            }
            text x=((LEFT + RIGHT) / 2.0) y=(HEIGHT - 6.0) text-anchor="middle" {
                (unit) " since the first attempt"
            }
            text x=(LEFT - 8.0) y=(TOP - 16.0) text-anchor="end" { "packets" }
            line.decision x1=(decided) x2=(decided) y1=(TOP - 20.0) y2=(BOTTOM) {}
            text.strong x=(decided + aside) y=(TOP - 10.0) text-anchor=(anchor) { (decision) }
            // The attempts' total stays where it was, so that the two can be compared.
            path.attempts d={ (line(incident.started, &timeline.attempts)) " H" (x(span / unit_secs)) } {}
            @if hits > 0 { path.hits d=(line(incident.time, &timeline.hits)) {} }
        }
    }
}

#[test]
fn ticks_are_round_and_reach_the_largest_value() {
    assert_eq!(ticks(1.0), [0.0, 1.0]);
    assert_eq!(ticks(35.0), [0.0, 10.0, 20.0, 30.0, 40.0]);
    assert_eq!(ticks(1000.0), [0.0, 200.0, 400.0, 600.0, 800.0, 1000.0]);
}
