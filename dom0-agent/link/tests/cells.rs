//! Packets into cells, over a hostile wire, and out again.

use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rand::SeedableRng;
use rand::rngs::StdRng;
use xfilter_link::{
    HEADER_BYTES, Inbound, Inlet, MAX_PACKET_BYTES, MAX_WAITING_CELLS, Outbound, QueueSize, queue,
};

const RATE: u64 = 1_000_000_000;
const PATIENCE: Duration = Duration::from_millis(20);

struct Sender {
    inlet: Inlet,
    outbound: Outbound,
}

impl Sender {
    fn new(session: u32, window: u64) -> Self {
        let size = QueueSize { delay: Duration::from_millis(20), top_bits_per_sec: RATE };
        let (inlet, outlet) = queue(size);
        let mut outbound = Outbound::new(outlet, session);
        outbound.set_window(window);
        Self { inlet, outbound }
    }

    fn offer(&mut self, packet: &[u8]) {
        assert!(self.inlet.offer(packet, RATE, Duration::ZERO, &mut StdRng::seed_from_u64(0)));
    }

    /// As it would be once this end has heard the receiver.
    fn cell(&mut self, bytes: usize, receiver: &Receiver) -> Vec<u8> {
        let mut greeting = receiver.inbound.greeting();
        greeting.echo = greeting.challenge;
        let mut cell = vec![0xff; bytes];
        self.outbound.fill(&mut cell, greeting);
        cell
    }

    fn cell_of(&mut self, packet: &[u8], receiver: &Receiver) -> Vec<u8> {
        self.offer(packet);
        self.cell(100, receiver)
    }

    /// All that is queued, and dummies up to the end of a window.
    fn drain(&mut self, sizes: &[usize], receiver: &Receiver) -> Vec<Vec<u8>> {
        let (mut cells, mut dummies) = (Vec::new(), 0);
        while dummies < 64 {
            dummies += usize::from(self.outbound.outlet.backlog_bytes() == 0);
            cells.push(self.cell(sizes[cells.len() % sizes.len()], receiver));
        }
        cells
    }
}

struct Receiver {
    inbound: Inbound<StdRng>,
    now: Duration,
    packets: Vec<Vec<u8>>,
}

impl Receiver {
    fn new(seed: u64) -> Self {
        let inbound = Inbound::new(PATIENCE, StdRng::seed_from_u64(seed));
        Self { inbound, now: Duration::ZERO, packets: Vec::new() }
    }

    fn take(&mut self, cell: &[u8]) {
        self.inbound.receive(cell, self.now, |packet| self.packets.push(packet.into()));
    }

    fn wait(&mut self, time: Duration) {
        self.now += time;
        self.inbound.advance(self.now, |packet| self.packets.push(packet.into()));
    }
}

/// They have met, and the next cell starts a window.
fn pair(window: u64) -> (Sender, Receiver) {
    let (mut sender, mut receiver) = (Sender::new(1, window), Receiver::new(1));
    for _ in 0..window {
        let cell = sender.cell(100, &receiver);
        receiver.take(&cell);
    }
    assert!(receiver.inbound.greeting().hears);
    (sender, receiver)
}

fn packets() -> impl Strategy<Value = Vec<Vec<u8>>> {
    let length = prop_oneof![1..100usize, 1..1600usize, Just(MAX_PACKET_BYTES)];
    let numbered = |(index, length): (usize, usize)| {
        (0..length).map(|at| (index + at * 251).to_le_bytes()[0]).collect()
    };
    vec(length, 1..60).prop_map(move |all| all.into_iter().enumerate().map(numbered).collect())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn packets_come_out_whole_once_and_in_order_however_cells_are_shuffled_and_repeated(
        packets in packets(),
        sizes in vec(100..1500usize, 1..4),
        window in 1..=64u64,
        delays in vec(0..40usize, 50),
    ) {
        let (mut sender, mut receiver) = pair(window);
        packets.iter().for_each(|packet| sender.offer(packet));
        let cells = sender.drain(&sizes, &receiver);
        let mut wire: Vec<_> = cells.iter().chain(&cells).enumerate().collect();
        wire.sort_by_key(|(index, _)| index % cells.len() + delays[index % delays.len()]);
        wire.iter().for_each(|(_, cell)| receiver.take(cell));
        prop_assert_eq!(receiver.packets, packets);
        prop_assert_eq!(receiver.inbound.counts.stale_cells, cells.len() as u64);
    }

    #[test]
    fn which_cells_of_a_window_are_lost_makes_no_difference_and_spoils_no_packet(
        packets in packets(),
        window in 1..=16usize,
        losses in vec(prop_oneof![9 => Just(false), 1 => Just(true)], 97),
    ) {
        let is_lost = |index: usize| losses[index % losses.len()];
        let delivered = |is_lost: &dyn Fn(usize) -> bool| {
            let (mut sender, mut receiver) = pair(window as u64);
            packets.iter().for_each(|packet| sender.offer(packet));
            for (index, cell) in sender.drain(&[700], &receiver).iter().enumerate() {
                if !is_lost(index) {
                    receiver.take(cell);
                }
            }
            receiver.wait(PATIENCE);
            receiver.packets
        };
        let some = delivered(&is_lost);
        let all = delivered(&|index| (0..window).any(|at| is_lost(index / window * window + at)));
        prop_assert_eq!(&some, &all);
        let mut sent = packets.iter();
        prop_assert!(some.iter().all(|packet| sent.any(|it| it == packet)));
    }

    #[test]
    fn after_any_damage_to_cells_the_link_recovers(
        damage in vec((0..40usize, any::<u8>(), 0..120usize), 1..30),
    ) {
        let (mut sender, mut receiver) = pair(1);
        for (at, byte, length) in damage {
            let mut cell = sender.cell_of(b"damaged", &receiver);
            cell[at] = byte;
            cell.truncate(length);
            receiver.take(&cell);
        }
        receiver.wait(Duration::from_secs(1));
        let cell = sender.cell_of(b"whole", &receiver);
        receiver.take(&cell);
        prop_assert_eq!(receiver.packets.last().unwrap(), b"whole");
    }
}

#[test]
fn a_cell_has_this_form() {
    let (mut sender, receiver) = (Sender::new(0x0a0b_0c0d, 2), Receiver::new(1));
    sender.offer(b"ab");
    sender.offer(b"cdefgh");
    let cells = [sender.cell(33, &receiver), sender.cell(33, &receiver)];
    let challenge = receiver.inbound.greeting().challenge.to_be_bytes();
    let header =
        |n: u8| [&[1, n, 0, n, 10, 11, 12, 13][..], &challenge, &challenge, &[0; 7], &[n]].concat();
    assert_eq!(cells[0], [&header(0)[..], b"\xc0\x02ab\x80\x03cde"].concat());
    assert_eq!(cells[1], [&header(1)[..], b"\x40\x03fgh\0\0\0\0"].concat());
}

#[test]
fn a_loss_costs_its_window_and_no_other() {
    let (mut sender, mut receiver) = pair(4);
    for number in 0..12 {
        let cell = sender.cell_of(&[number], &receiver);
        if number != 6 {
            receiver.take(&cell);
        }
    }
    receiver.wait(PATIENCE / 2);
    assert_eq!(receiver.packets.concat(), [0, 1, 2, 3]);
    receiver.wait(PATIENCE / 2);
    assert_eq!(receiver.packets.concat(), [0, 1, 2, 3, 8, 9, 10, 11]);
    let counts = receiver.inbound.counts;
    assert_eq!((counts.lost_cells, counts.blurred_cells), (1, 3));
}

#[test]
fn each_gap_has_its_own_patience_and_a_cell_that_was_given_up_stays_out() {
    let (mut sender, mut receiver) = pair(1);
    let cells: Vec<_> = (0..4).map(|number| sender.cell_of(&[number], &receiver)).collect();
    receiver.take(&cells[1]);
    receiver.wait(PATIENCE / 2);
    receiver.take(&cells[3]);
    receiver.wait(PATIENCE / 2);
    receiver.take(&cells[0]);
    receiver.take(&cells[2]);
    assert_eq!(receiver.packets.concat(), [1, 2, 3]);
}

#[test]
fn no_more_than_the_limit_wait_behind_a_gap() {
    let (mut sender, mut receiver) = pair(1);
    sender.cell(100, &receiver);
    for count in 0..=MAX_WAITING_CELLS {
        assert!(receiver.packets.is_empty(), "{count}");
        let cell = sender.cell_of(b"x", &receiver);
        receiver.take(&cell);
    }
    assert_eq!(receiver.packets.len(), MAX_WAITING_CELLS + 1);
}

#[test]
fn a_packet_that_never_ends_is_given_up() {
    let (mut sender, mut receiver) = pair(1);
    for tag in [0x83].into_iter().chain([0x03; 20]).chain([0x43]) {
        let mut cell = sender.cell(HEADER_BYTES + 2 + 0x300, &receiver);
        cell[HEADER_BYTES] = tag;
        receiver.take(&cell);
    }
    assert_eq!((receiver.packets.len(), receiver.inbound.counts.bad_cells), (0, 0));
}

#[test]
fn a_peer_that_restarts_is_taken_up_and_its_former_self_is_not() {
    let (mut old, mut receiver) = pair(1);
    let recorded = [old.cell_of(b"a", &receiver), old.cell_of(b"withheld", &receiver)];
    receiver.take(&recorded[0]);
    let mut new = Sender::new(2, 1);
    for packet in [b"b", b"c"] {
        let cell = new.cell_of(packet, &receiver);
        receiver.take(&cell);
        recorded.iter().for_each(|cell| receiver.take(cell));
    }
    assert_eq!(receiver.packets.concat(), b"abc");
}

#[test]
fn a_recording_is_refused_after_a_silence_and_after_a_restart() {
    let (mut sender, mut receiver) = pair(1);
    let recorded = sender.cell_of(b"a", &receiver);
    receiver.take(&recorded);
    receiver.wait(Duration::from_secs(1));
    receiver.packets.clear();
    for mut receiver in [receiver, Receiver::new(2)] {
        receiver.take(&recorded);
        assert!(!receiver.inbound.greeting().hears);
        let cell = sender.cell_of(b"b", &receiver);
        receiver.take(&cell);
        assert_eq!(receiver.packets.concat(), b"b");
    }
}

#[test]
fn a_window_that_is_shortened_closes_at_once() {
    let (mut sender, mut receiver) = pair(60);
    for (packet, window) in [(b"a", 60), (b"b", 1)] {
        assert!(receiver.packets.is_empty());
        sender.outbound.set_window(window);
        let cell = sender.cell_of(packet, &receiver);
        receiver.take(&cell);
    }
    assert_eq!(receiver.packets.concat(), b"ab");
}

#[test]
fn a_wire_that_is_cut_one_way_is_known_at_both_ends() {
    let mut ends = [1, 2].map(|seed| (Sender::new(seed, 1), Receiver::new(seed.into())));
    let mut mutual_after = |ways: &[usize]| {
        for _ in 0..30 {
            for from in ways {
                let ((sender, own), mut cell) = (&mut ends[*from], [0; 100]);
                sender.outbound.fill(&mut cell, own.inbound.greeting());
                ends[1 - from].1.take(&cell);
            }
            ends.iter_mut().for_each(|end| end.1.wait(Duration::from_millis(50)));
        }
        ends.each_ref().map(|end| end.1.inbound.is_mutual())
    };
    let ways: [&[usize]; 4] = [&[0, 1], &[0], &[1], &[0, 1]];
    assert_eq!(ways.map(&mut mutual_after), [[true; 2], [false; 2], [false; 2], [true; 2]]);
}
