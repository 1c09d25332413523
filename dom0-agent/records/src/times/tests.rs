use jiff::Timestamp;
use proptest::prelude::*;
use proptest::test_runner::{Config as Runs, RngSeed};

use super::parse::{Error, parse};

fn now() -> Timestamp {
    "2026-12-25T15:00:00Z".parse().unwrap()
}

fn read(text: &str, zone: Option<&str>) -> Vec<String> {
    let readings = parse(text, zone, now()).unwrap_or_else(|error| panic!("{text}: {error}"));
    readings.iter().map(|reading| format!("{:.0}", reading.time)).collect()
}

#[test]
fn a_time_is_read_however_a_ticket_spells_it() {
    for text in [
        "2026-12-24T13:50:00Z",
        "2026-12-24t14:50:00.000123+01:00",
        "2026-12-24 08:50:00,123-0500",
        "2026-12-24T14:50:00+01:00[Europe/Berlin]",
        "2026/12/24 19:20 UTC+5:30",
        "2026-12-24 21:50 GMT+8",
        "2026-12-24 10:50 \u{2212}03",
        "20261224T135000Z",
        "20261224135000 utc",
        "Thu, 24 Dec 2026 14:50:00 +0100 (CET)",
        "Thu, 24 Dec 2026 13:50:00 -0000",
        "[24/Dec/2026:05:50:00 -0800]",
        "24-Dec-2026 13:50:00.412 UTC",
        "Thu Dec 24 14:50:00 CET 2026",
        "Thu Dec 24 2026 08:50:00 GMT-0500",
        "Dec 24 13:50:00 UTC",
        "Thursday, December 24th, 2026 at 8:50\u{202f}AM EST",
        "12/24/2026 1:50:00 p.m. GMT",
        "24/12/2026 22:50 JST",
        "Thu 13:50 UTC",
        "24.12.2026, 14:50 Uhr MEZ",
        "12/24-13:50:00.123456 UTC",
        "24 December 2026 5:50am america/los_angeles",
        "yesterday 13:50 UTC",
        "\u{feff} 1798120200\r\n",
        "@1798120200.25",
        "1798120200000",
        "1798120200000000",
        "25h 10m ago",
    ] {
        assert_eq!(read(text, None), ["2026-12-24T13:50:00Z"], "{text}");
    }
}

#[test]
fn what_is_left_out_is_the_latest_that_has_passed() {
    assert_eq!(read("Dec 31 23:00:00 UTC", None), ["2025-12-31T23:00:00Z"]);
    assert_eq!(read("Feb 29 12 AM UTC", None), ["2024-02-29T00:00:00Z"]);
    assert_eq!(read("Dec 25 18:00 UTC", None), ["2026-12-25T18:00:00Z"]);
    assert_eq!(read("18:00 UTC", None), ["2026-12-24T18:00:00Z"]);
    assert!(parse("2026-12-24 UTC", None, now()).unwrap()[0].is_day);
}

#[test]
fn every_reading_of_an_ambiguous_time_is_offered() {
    assert_eq!(parse("2026-12-24 13:50:00", None, now()), Err(Error::NoZone));
    let hours =
        |text| read(text, None).iter().map(|time| time[5..13].to_owned()).collect::<Vec<_>>();
    assert_eq!(hours("2026-12-20 12:00 CST"), ["12-20T18", "12-20T04", "12-20T17"]);
    assert_eq!(hours("2026-07-01 12:00 EST"), ["07-01T17", "07-01T16"]);
    assert_eq!(hours("2026-10-25 02:30 Europe/Berlin"), ["10-25T00", "10-25T01"]);
    assert_eq!(hours("03/04/2026 12:00 UTC"), ["04-03T12", "03-04T12"]);
    assert_eq!(hours("26-12-20 12:00 UTC"), ["12-26T12", "12-20T12"]);
    assert_eq!(hours("03.04.2026 12:00 UTC"), ["04-03T12"]);
}

#[test]
fn a_given_zone_settles_doubt_and_overrules_nothing() {
    for text in ["2026-12-20 12:00", "2026-12-20 12:00 CST", "2026-12-20 04:00Z"] {
        for zone in ["Asia/Shanghai", "+08:00", "UTC+8", "hkt"] {
            assert_eq!(read(text, Some(zone)), ["2026-12-20T04:00:00Z"], "{text} in {zone}");
        }
    }
}

#[test]
fn nonsense_is_refused_with_its_cause() {
    for (text, cause) in [
        ("", "neither a date"),
        ("2026-02-30 12:00 UTC", "no such date"),
        ("2026-12-24 25:00 UTC", "no such time"),
        ("2026-12-24 13:50 PM UTC", "no such time"),
        ("2026-12-24 13:50 +2500", "no zone has"),
        ("2026-12-24 13:50 XYZT", "\"xyzt\" is not understood"),
        ("2026-12-24 13:50 Mars/Olympus", "no time zone"),
        ("2026-12-24 13:50 14:10 UTC", "make no date"),
        ("2026-12-20 09:00-10:00 UTC", "it is a range"),
        ("2026-12-20 14:05-14:10 UTC", "no zone has"),
        ("Tue, 24 Dec 2026 13:50 UTC", "not on that weekday"),
        ("yesterday 10.05 UTC", "two dates"),
        ("Dec 20 14h UTC", "not understood"),
        ("443", "make no date"),
    ] {
        let error = parse(text, None, now()).unwrap_err().to_string();
        assert!(error.contains(cause), "{text}: {error}");
    }
}

proptest! {
    #![proptest_config(Runs {
        cases: 5000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn any_text_is_read_or_refused(
        text in r"([0-9]{1,4}|[0-9]{8,19}|[-+:/., T]|Dec|CST|utc|pm|ago|9999|Europe/Berlin|\PC){0,14}"
    ) {
        prop_assert!(parse(&text, Some("UTC"), now()) != Ok(Vec::new()));
    }

    #[test]
    fn common_formats_give_back_the_moment(secs in 1_000_000_000..1_798_000_000i64, quarters in -48..=56) {
        let (time, offset) = (Timestamp::from_second(secs)?, jiff::tz::Offset::from_seconds(quarters * 900)?);
        for format in ["%FT%T%:z", "%a, %-d %b %Y %T %z", "%d/%b/%Y:%T %z", "%b %e %T %z %Y", "%B %-d, %Y %-I:%M:%S %p UTC%:z"] {
            let text = time.to_zoned_datetime(offset.to_time_zone()).strftime(format).to_string();
            prop_assert_eq!(read(&text, None), [time.to_string()], "{}", text);
        }
    }
}
