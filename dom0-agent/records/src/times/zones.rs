//! Time zones, as tickets abbreviate them.

use jiff::civil::DateTime;
use jiff::tz::{Offset, TimeZone};

/// An abbreviation, its minutes east of UTC, and a place that uses it. People write a place's
/// winter abbreviation all year, so where the place is a zone's name, its clock is a reading too.
#[rustfmt::skip]
const ABBREVIATIONS: &[(&str, i16, &str)] = &[
    ("z", 0, "UTC"), ("ut", 0, "UTC"), ("utc", 0, "UTC"), ("gmt", 0, "UTC"), ("zulu", 0, "UTC"),
    ("wet", 0, "Europe/Lisbon"), ("west", 60, "western Europe"),
    ("bst", 60, "Britain"), ("bst", 360, "Bangladesh"),
    ("cet", 60, "Europe/Berlin"), ("mez", 60, "Europe/Berlin"), ("met", 60, "Europe/Berlin"),
    ("cest", 120, "central Europe"), ("mesz", 120, "central Europe"), ("mest", 120, "central Europe"),
    ("eet", 120, "Europe/Athens"), ("eest", 180, "eastern Europe"), ("msk", 180, "Moscow"),
    ("trt", 180, "Turkey"), ("wat", 60, "west Africa"), ("cat", 120, "central Africa"),
    ("sast", 120, "South Africa"), ("eat", 180, "east Africa"),
    ("ist", 330, "India"), ("ist", 60, "Ireland"), ("ist", 120, "Israel"), ("idt", 180, "Israel"),
    ("gst", 240, "the Gulf"), ("pkt", 300, "Pakistan"), ("ict", 420, "Indochina"), ("wib", 420, "Jakarta"),
    ("hkt", 480, "Hong Kong"), ("sgt", 480, "Singapore"), ("myt", 480, "Malaysia"), ("pht", 480, "the Philippines"),
    ("jst", 540, "Japan"), ("kst", 540, "Korea"), ("awst", 480, "western Australia"),
    ("acst", 570, "Australia/Adelaide"), ("acdt", 630, "central Australia"),
    ("aest", 600, "Australia/Sydney"), ("aedt", 660, "eastern Australia"),
    ("nzst", 720, "Pacific/Auckland"), ("nzdt", 780, "New Zealand"),
    ("brt", -180, "Brazil"), ("art", -180, "Argentina"),
    ("nst", -210, "America/St_Johns"), ("ndt", -150, "Newfoundland"),
    ("ast", -240, "America/Halifax"), ("ast", 180, "Arabia"), ("adt", -180, "Atlantic Canada"),
    ("est", -300, "America/New_York"), ("edt", -240, "North America"),
    ("cst", -360, "America/Chicago"), ("cst", 480, "China"), ("cst", -300, "Cuba"), ("cdt", -300, "North America"),
    ("mst", -420, "America/Denver"), ("mdt", -360, "North America"),
    ("pst", -480, "America/Los_Angeles"), ("pdt", -420, "North America"),
    ("akst", -540, "America/Anchorage"), ("akdt", -480, "Alaska"), ("hst", -600, "Hawaii"),
];

const REGIONS: [(&str, &str); 4] = [
    ("et", "America/New_York"),
    ("ct", "America/Chicago"),
    ("mt", "America/Denver"),
    ("pt", "America/Los_Angeles"),
];

/// One thing that a zone's name may mean.
#[derive(Clone, Debug)]
pub struct Zone {
    pub rules: TimeZone,
    pub label: String,
}

impl Zone {
    pub fn fixed(minutes: i32, label: &str) -> Option<Self> {
        let offset = Offset::from_seconds(minutes * 60)
            .ok()
            .filter(|_| (-12 * 60..=14 * 60).contains(&minutes))?;
        Some(Self { rules: TimeZone::fixed(offset), label: label.into() })
    }

    pub fn named(name: &str) -> Option<Self> {
        let rules = TimeZone::get(name).ok()?;
        Some(Self { label: rules.iana_name()?.into(), rules })
    }

    /// Two in the hour when its clocks change.
    pub fn offsets(&self, time: DateTime) -> Vec<Offset> {
        use jiff::tz::AmbiguousOffset::*;
        match self.rules.to_ambiguous_timestamp(time).offset() {
            Unambiguous { offset } => vec![offset],
            Gap { before, after } | Fold { before, after } => vec![before, after],
        }
    }
}

/// `word` is in lower case.
pub fn abbreviated(word: &str) -> Vec<Zone> {
    let meanings = ABBREVIATIONS.iter().filter(|(short, ..)| *short == word);
    let readings = meanings.flat_map(|(_, minutes, place)| {
        let fixed = Zone::fixed((*minutes).into(), &format!("{}, {place}", word.to_uppercase()));
        fixed.into_iter().chain(place.contains('/').then(|| Zone::named(place)).flatten())
    });
    let regions = REGIONS.iter().filter(|(short, _)| *short == word);
    readings.chain(regions.filter_map(|(_, name)| Zone::named(name))).collect()
}
