//! How much a `limit` lets through.

use std::fmt;
use std::time::Duration;

const MAX_PER_SECOND: f64 = 1e9;
const BITS_PER_SECOND: std::ops::RangeInclusive<f64> = 1e3..=1e12;
const PREFIXES: [(char, u64); 3] = [('G', 1_000_000_000), ('M', 1_000_000), ('k', 1000)];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unit {
    Flows,
    Packets,
    Bits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Period {
    Second,
    Minute,
    Hour,
}

impl Period {
    pub fn length(self) -> Duration {
        Duration::from_secs(match self {
            Self::Second => 1,
            Self::Minute => 60,
            Self::Hour => 3600,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rate {
    /// Never 0.
    pub count: u64,
    pub unit: Unit,
    pub per: Period,
}

impl Rate {
    pub fn per_second(self) -> f64 {
        self.count as f64 / self.per.length().as_secs_f64()
    }

    /// Of two rates in one unit, the tighter has the lower rank. It is never 0.
    #[expect(clippy::cast_possible_truncation, reason = "rates that close may count as equal")]
    pub fn rank(self) -> u32 {
        (self.per_second() as f32).to_bits()
    }

    /// Reads such as `30flows/min` or `1.5Mbit/s`. The error says what was expected.
    pub(crate) fn parse(text: &str) -> Result<Self, &'static str> {
        const EXPECTED: &str = "a rate such as 30 flows/min, 1000 packets/s or 10 Mbit/s";
        if ["Bps", "BPS", "B/"].iter().any(|bytes| text.contains(bytes)) {
            return Err("a rate in bits, such as 10 Mbit/s; a capital B may mean bytes");
        }
        let text = text.to_ascii_lowercase().replace("bps", "bit/s").replace("pps", "packets/s");
        let (amount, per) = text.split_once('/').ok_or(EXPECTED)?;
        let digits = amount.find(|c: char| !c.is_ascii_digit() && c != '.').ok_or(EXPECTED)?;
        let (number, unit) = amount.split_at(digits);
        let prefixed = PREFIXES.iter().find_map(|(prefix, factor)| {
            Some((unit.strip_prefix(prefix.to_ascii_lowercase())?, *factor))
        });
        let (unit, factor) = prefixed.unwrap_or((unit, 1));
        let unit = match unit {
            "flow" | "flows" => Unit::Flows,
            "packet" | "packets" => Unit::Packets,
            "b" | "bit" | "bits" => Unit::Bits,
            _ => return Err(EXPECTED),
        };
        let per = match per {
            "s" | "sec" | "second" => Period::Second,
            "min" | "minute" => Period::Minute,
            "h" | "hour" => Period::Hour,
            _ => return Err("a rate per s, min or h"),
        };
        // Some write a thousand as 1.000.
        if factor == 1 && number.contains('.') {
            return Err("a whole number, with no separators");
        }
        let count = number.parse::<f64>().map_err(|_| EXPECTED)? * factor as f64;
        #[expect(clippy::cast_possible_truncation, reason = "the cast saturates")]
        let rate = Self { count: count.round() as u64, unit, per };
        match unit {
            _ if rate.count == 0 => Err("a rate above 0; to stop everything, use deny"),
            Unit::Bits if !BITS_PER_SECOND.contains(&rate.per_second()) => {
                Err("a rate from 1 kbit/s to 1000 Gbit/s")
            }
            Unit::Flows | Unit::Packets if rate.per_second() > MAX_PER_SECOND => {
                Err("at most 1G a second")
            }
            _ => Ok(rate),
        }
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.count;
        match (self.unit, PREFIXES.iter().find(|(_, factor)| count.is_multiple_of(*factor))) {
            (Unit::Flows, _) => write!(f, "{count} flows"),
            (Unit::Packets, _) => write!(f, "{count} packets"),
            (Unit::Bits, Some((prefix, factor))) => write!(f, "{} {prefix}bit", count / factor),
            (Unit::Bits, None) => write!(f, "{count} bit"),
        }?;
        f.write_str(match self.per {
            Period::Second => "/s",
            Period::Minute => "/min",
            Period::Hour => "/h",
        })
    }
}
