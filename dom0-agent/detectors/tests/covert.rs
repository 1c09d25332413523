mod guest;

use std::time::Duration;

use guest::*;
use xfilter_detectors::{Happening, Histogram, Outcome};
use xfilter_model::Field;
use xfilter_model::detection::{Settings, Value};
use xfilter_rules::Sender;

const FIELD: Field = Field::Ipv4Tos;

fn watched() -> Guest {
    let mut settings = Settings::default();
    settings.set("covert.fields", Value::Fields(vec![FIELD]));
    settings.set("covert.learn", Value::Span(Duration::from_secs(60)));
    Guest::with(&settings)
}

/// Plays the datapath for some seconds. Each second has these packets: a sender, a host and a value.
fn run(guest: &mut Guest, secs: u32, packets: &[(&Sender, u32, u8)]) {
    let mut last = [None; 4];
    for _ in 0..secs {
        let (mut counts, marks) = (Histogram::new(256), guest.detectors.watch().marks);
        let is_marked = |value: u8| marks.iter().any(|(_, marks)| marks[usize::from(value)]);
        for &(sender, host, value) in packets {
            counts.bins[usize::from(value)] += 1;
            let Some(old) = last[host as usize].replace(value).filter(|old| *old != value) else {
                continue;
            };
            counts.changes += 1;
            if is_marked(old) || is_marked(value) {
                let change =
                    Happening::Change { field: FIELD, value: value.into(), in_flow: false };
                guest.see(flow(host, 53), change, Some(sender));
            }
        }
        guest.detectors.review(&[(FIELD, counts)], guest.now);
        guest.wait(1000);
    }
}

#[test]
fn a_channel_is_reported_now_and_then_and_never_learnt() {
    let (mut guest, sender) = (watched(), process(7, 501));
    run(&mut guest, 100, &[(&sender, 1, 0)]);
    run(&mut guest, 1000, &[(&sender, 1, 4), (&sender, 1, 8)]);
    let reports = guest.outcomes.iter().filter(|it| matches!(it, Outcome::Confirmed { .. }));
    assert!(guest.blames(7) && (3..=4).contains(&reports.count()));
    assert_eq!(guest.detectors.baselines().unwrap()[&FIELD].counts.changes, 0);
}

#[test]
fn a_new_value_and_two_programs_that_take_turns_are_no_channel() {
    let (mut guest, [one, other]) = (watched(), [process(7, 501), process(8, 501)]);
    run(&mut guest, 100, &[(&one, 1, 0)]);
    run(&mut guest, 100, &[(&one, 1, 0), (&other, 2, 184)]);
    assert_eq!(guest.outcomes, []);
    run(&mut guest, 3000, &[(&one, 1, 0), (&other, 1, 184)]);
    assert!(matches!(guest.outcomes[..], [Outcome::Suspected { .. }, Outcome::Cleared(_)]));
}

#[test]
fn switching_that_has_been_learnt_is_not_blamed_and_hides_no_new_values() {
    let (mut guest, [call, spy]) = (watched(), [process(8, 501), process(7, 501)]);
    let usual = [(&call, 1, 136), (&call, 1, 184)].repeat(20);
    run(&mut guest, 1000, &usual);
    assert_eq!(guest.outcomes, []);
    run(&mut guest, 100, &[usual, vec![(&spy, 2, 4), (&spy, 2, 8)]].concat());
    assert!(guest.blames(7));
}
