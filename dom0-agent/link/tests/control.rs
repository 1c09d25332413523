//! The controller, its budget, the queue and the path MTU.

use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rand::SeedableRng;
use rand::rngs::StdRng;
use xfilter_link::{
    Budget, Controller, Demand, Framing, Greeting, MTU_HOLD, Mode, Modes, Outbound, Path, PathMtu,
    QueueSize, SLOT, queue,
};

const TOP: Mode = Mode { bits_per_sec: 100_000_000, cell_bytes: 1500 };
const PATH: Path = Path { framing: Framing::USUAL, mtu: 1500 };
const GAP: Duration = Duration::from_millis(1);

fn controller(bits_per_sec: f64, size: u32) -> Controller {
    let modes = Modes::ladder(TOP, TOP.bits_per_sec / 1000, GAP);
    let budget = Budget::new(bits_per_sec, modes.all().len(), size);
    Controller::new(modes, budget, GAP)
}

fn demand(bytes_per_sec: f64, packet_bytes: f64) -> Demand {
    Demand { bytes_per_sec, packets_per_sec: bytes_per_sec / packet_bytes, backlog_bytes: 0.0 }
}

/// The modes that it goes through, for senders that go by the present one.
fn changes(controller: &mut Controller, slots: u32, offer: impl Fn(Mode) -> Demand) -> Vec<Mode> {
    let mut modes = vec![controller.mode()];
    modes.extend((0..slots).map(|_| controller.step(offer(controller.mode()), PATH)));
    modes.dedup();
    modes.split_off(1)
}

/// It sends what gets through, and keeps a queue standing.
fn bulk(mode: Mode) -> Demand {
    Demand { backlog_bytes: PATH.capacity(mode) / 30.0, ..demand(PATH.capacity(mode), 1500.0) }
}

fn idle(_: Mode) -> Demand {
    Demand::default()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_demand_gets_more_changes_than_the_bucket_allows_or_is_left_without_a_token(
        phases in vec((0.0..8.0f64, 60.0..1500.0f64, 1..40usize), 1..60),
        leak in 0.1..20.0f64,
        size in 3..12u32,
    ) {
        let mut controller = controller(leak, size);
        let per_token = controller.budget().time_per_token();
        let (mut now, mut times) = (Duration::ZERO, Vec::new());
        for (exponent, packet_bytes, slots) in phases {
            for _ in 0..slots {
                let before = controller.mode();
                let mode = controller.step(demand(10f64.powf(exponent), packet_bytes), PATH);
                now += SLOT;
                times.extend((mode != before).then_some(now));
                prop_assert!(controller.budget().tokens() > 0 || mode == TOP);
            }
        }
        for (index, first) in times.iter().enumerate() {
            for (count, last) in (1u32..).zip(&times[index..]) {
                prop_assert!(per_token * count.saturating_sub(size) <= *last - *first);
            }
        }
    }

    #[test]
    fn the_bound_is_within_the_budget_and_near_it(leak in 0.001..2.0f64, modes in 2..200usize) {
        let bound = Budget::new(leak, modes, 8).bits_per_sec();
        prop_assert!(bound <= leak && bound > 0.9 * leak);
    }

    #[test]
    fn the_path_mtu_always_fits_and_changes_at_most_three_times_in_a_hold(
        steps in vec((552..1600u16, 1..100u64), 1..100),
    ) {
        let (mut mtu, mut now, mut seen) = (PathMtu::new(1500, false), Duration::ZERO, Vec::new());
        for (real, secs) in steps {
            now += Duration::from_secs(secs);
            let chosen = mtu.follow(|it| it <= real, now);
            prop_assert!(chosen <= real);
            prop_assert!([1500, 1492, 1460, 1400, 1280, 1004, 552].contains(&chosen));
            seen.push((chosen, now));
        }
        seen.dedup_by_key(|(chosen, _)| *chosen);
        prop_assert!(seen[1..].windows(4).all(|it| it[3].1 - it[0].1 >= MTU_HOLD));
    }
}

/// Counts every history that a bucket allows, by the credit that it leaves.
#[test]
fn the_bound_holds_for_the_number_of_histories_and_the_moment_of_a_change_counts() {
    let (modes, size, slots) = (60, 4, 20_000u32);
    let budget = Budget::new(0.6, modes, size);
    let token = usize::try_from(budget.time_per_token().as_millis() / SLOT.as_millis()).unwrap();
    let full = token * size as usize;
    let (mut histories, mut bits) = (vec![0.0; full + 1], 0.0);
    histories[full] = 1.0;
    for slot in 1..=slots {
        let mut next = vec![0.0; full + 1];
        for (credit, count) in histories.iter().enumerate() {
            let credit = full.min(credit + 1);
            next[credit] += count;
            if credit >= token {
                next[credit - token] += count * (modes - 1) as f64;
            }
        }
        let total: f64 = next.iter().sum();
        bits += total.log2();
        histories = next.iter().map(|count| count / total).collect();
        let secs = (SLOT * slot).as_secs_f64();
        assert!(bits <= budget.bits_per_sec() * secs + budget.reserve_bits(), "{slot}");
    }
    let secs = (SLOT * slots).as_secs_f64();
    assert!(bits > 0.9 * 0.6 * secs);
    assert!(bits > 2.0 * (modes as f64).log2() * secs / budget.time_per_token().as_secs_f64());
}

#[test]
fn one_mode_tells_nothing_and_never_changes() {
    let budget = Budget::new(0.0, 1, 8);
    assert_eq!((budget.bits_per_sec(), budget.reserve_bits()), (0.0, 0.0));
    let mut controller = Controller::new(Modes::only(TOP), budget, GAP);
    assert_eq!(changes(&mut controller, 100, idle), []);
    assert_eq!(changes(&mut controller, 100, bulk), []);
}

#[test]
fn a_transfer_reaches_the_top_within_a_second_and_its_end_costs_one_token() {
    let mut controller = controller(0.6, 8);
    let least = controller.mode();
    let rises = changes(&mut controller, 5, bulk);
    assert!(rises.len() <= 3 && rises.last() == Some(&TOP), "{rises:?}");
    assert_eq!(changes(&mut controller, 100, bulk), []);
    assert_eq!(changes(&mut controller, 9, idle), []);
    assert_eq!(changes(&mut controller, 1000, idle), [least]);
}

#[test]
fn a_steady_load_settles_on_a_mode_with_little_to_spare() {
    for bytes_per_sec in [3e5, 1e6, 3e6, 6e6] {
        let (mut controller, steady) = (controller(0.6, 8), |_| demand(bytes_per_sec, 1400.0));
        changes(&mut controller, 3000, steady);
        assert_eq!(changes(&mut controller, 3000, steady), []);
        let used = bytes_per_sec / PATH.capacity(controller.mode());
        assert!((0.55..0.9).contains(&used), "{used} of {:?}", controller.mode());
    }
}

#[test]
fn questions_and_answers_get_many_small_cells() {
    // An answer that just misses a cell makes the next question miss one too.
    for cells_a_turn in [1.0, 2.0] {
        let mut controller = controller(0.6, 8);
        let turns = |mode: Mode| mode.cells_per_sec().min(1000.0) / cells_a_turn;
        changes(&mut controller, 300, |mode| demand(70.0 * turns(mode), 70.0));
        let mode = controller.mode();
        assert!(mode.cell_bytes == 256 && mode.cells_per_sec() >= 800.0, "{mode:?}");
    }
}

#[test]
fn it_does_not_fall_until_it_could_rise_again() {
    let mut controller = controller(0.1, 3);
    changes(&mut controller, 5, bulk);
    assert_eq!(changes(&mut controller, 500, idle), []);
    assert_eq!(changes(&mut controller, 3000, idle).len(), 1);
    assert_eq!(changes(&mut controller, 2, bulk).last(), Some(&TOP));
}

const QUEUE: QueueSize =
    QueueSize { delay: Duration::from_millis(100), top_bits_per_sec: TOP.bits_per_sec };

#[test]
fn the_queue_is_sized_to_the_rate() {
    for (bits_per_sec, packets) in [(100_000_000, 1247), (20_000_000, 249), (100_000, 65)] {
        let (mut inlet, _outlet) = queue(QUEUE);
        let mut random = StdRng::seed_from_u64(1);
        let mut offer = || inlet.offer(&[0; 1000], bits_per_sec, Duration::ZERO, &mut random);
        assert_eq!((0..2000).filter(|_| offer()).count(), packets);
    }
}

#[test]
fn a_slight_overload_loses_single_packets_long_before_the_queue_is_full() {
    let (mut inlet, outlet) = queue(QUEUE);
    let (mut outbound, mut random) = (Outbound::new(outlet, 1), StdRng::seed_from_u64(1));
    let (rate, mut dropped) = (8_000_000, Vec::new());
    for millis in 0..20_000 {
        let now = Duration::from_millis(millis);
        if !inlet.offer(&[0; 1030], rate, now, &mut random) {
            dropped.push(millis);
        }
        outbound.fill(&mut [0; 1028], Greeting::default());
        assert!(outbound.outlet.backlog_bytes() < QUEUE.bytes_at(rate) * 2 / 3);
    }
    assert!(dropped.len() > 400 && dropped[0] > 700, "{dropped:?}");
    let pairs = dropped.windows(2).filter(|it| it[1] == it[0] + 1).count();
    assert!(pairs < dropped.len() / 10);
}

#[test]
fn a_path_mtu_comes_back_after_the_hold_and_never_goes_below_ipv6s() {
    let (mut mtu, at) = (PathMtu::new(1500, true), Duration::from_secs);
    let real = [(1450, 0), (1500, 119), (1500, 120), (1450, 121), (1399, 122), (600, 300)];
    let chosen = real.map(|(real, secs)| mtu.follow(|it| it <= real, at(secs)));
    assert_eq!(chosen, [1400, 1400, 1500, 1400, 1280, 1280]);
}

#[test]
fn acknowledgements_get_a_small_share_of_a_slow_link() {
    let modes = Modes::ladder(Mode { bits_per_sec: 10_000_000, ..TOP }, 100_000, GAP);
    let budget = Budget::new(0.6, modes.all().len(), 8);
    let mut controller = Controller::new(modes, budget, GAP);
    changes(&mut controller, 25, |_| demand(400.0 * 66.0, 66.0));
    assert!(controller.mode().bits_per_sec < 600_000, "{:?}", controller.mode());
}
