//! The grid of bursts, and the random timing around it.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use xfilter_link::{MAX_LAG, Mode, Schedule, Timing};

const GAP: Duration = Duration::from_millis(1);

fn schedule(cells_per_sec: u64, timing: Timing) -> Schedule {
    let mode = Mode { bits_per_sec: cells_per_sec * 12_000, cell_bytes: 1500 };
    Schedule::new(mode, timing, GAP, Duration::ZERO)
}

#[test]
fn the_rate_is_exact_and_high_rates_go_in_bursts() {
    for (cells_per_sec, in_burst) in [(20, 1), (1000, 1), (1001, 2), (83_333, 84)] {
        for timing in [Timing::Fixed, Timing::Random] {
            let (mut schedule, mut random) =
                (schedule(cells_per_sec, timing), StdRng::seed_from_u64(1));
            let (mut cells, mut last) = (0, Duration::ZERO);
            while schedule.end_of_next() <= Duration::from_secs(100) {
                let burst = schedule.next(&mut random);
                assert!(burst.cells == in_burst && burst.due + Duration::from_nanos(2) >= last);
                (cells, last) = (cells + burst.cells, burst.due);
            }
            assert!(100 * cells_per_sec - cells < in_burst);
        }
    }
}

#[test]
fn a_late_sender_catches_up_and_one_that_is_far_behind_skips_on_the_same_grid() {
    let (mut schedule, mut random) = (schedule(100, Timing::Fixed), StdRng::seed_from_u64(1));
    assert_eq!(schedule.skip_if_behind(MAX_LAG), 0);
    assert_eq!(schedule.next(&mut random).due, Duration::ZERO);
    assert_eq!(schedule.skip_if_behind(Duration::from_millis(1003)), 101);
    assert_eq!(schedule.next(&mut random).due, Duration::from_millis(1020));
}

/// The mean and deviation of the departures within their periods of 10 ms, in microseconds.
fn departures(most_error_micros: u64, is_measured: bool) -> (f64, f64) {
    let (mut schedule, mut random) = (schedule(100, Timing::Random), StdRng::seed_from_u64(1));
    let offsets: Vec<_> = (0..50_000)
        .map(|index| {
            let error = Duration::from_micros(random.random_range(0..=most_error_micros));
            let left = schedule.next(&mut random).due + error;
            if is_measured {
                schedule.note_error(error);
            }
            (left - Duration::from_millis(10 * index)).as_secs_f64() * 1e6
        })
        .collect();
    let mean = offsets.iter().sum::<f64>() / offsets.len() as f64;
    let squares: f64 = offsets.iter().map(|it| (it - mean).powi(2)).sum();
    (mean, (squares / offsets.len() as f64).sqrt())
}

#[test]
fn random_timing_has_the_same_mean_and_spread_whatever_the_hosts_error() {
    let is_like_idle = |(mean, deviation): (f64, f64)| {
        (mean - 5000.0).abs() < 60.0 && (deviation - 1667.0).abs() < 40.0
    };
    for error in [0, 500, 3000] {
        assert!(is_like_idle(departures(error, true)), "{error}: {:?}", departures(error, true));
    }
    let (mean, deviation) = departures(3000, false);
    assert!(mean > 6400.0 && deviation > 1850.0);
}
