//! The `[link.NAME]` tables.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use jiff::SignedDuration;
use serde::Deserialize;
use serde_json::json;
use toml::{Table, Value};
use xfilter_config::Config;
use xfilter_config::document::{self, fold, section};
use xfilter_config::values::Within;

use crate::{
    Budget, LEAST_CELLS_PER_SEC, MAX_CELL_BYTES, MAX_WINDOW_CELLS, MIN_CELL_BYTES, Mode, Modes,
    QueueSize, Timing,
};

const MAX_LINKS: usize = 256;
const MAX_NAME_BYTES: usize = 15;
const MAX_CELLS_PER_SEC: u64 = 1_000_000;

#[derive(Clone, Debug)]
pub struct Link {
    /// Its device has this name too.
    pub name: String,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub is_on_demand: bool,
    pub modes: Modes,
    pub budget: Budget,
    pub timing: Timing,
    pub burst_gap: Duration,
    pub queue: QueueSize,
    pub reorder_wait: Duration,
    pub blur: Duration,
}

impl Link {
    pub fn all_in(config: &Config) -> Result<Vec<Self>> {
        config.tables("link", parse)
    }

    /// Reads its own table alone, so that no other mistake in the file keeps it down.
    pub fn read(path: &Path, name: &str) -> Result<Self> {
        document::read(path, |mut file| {
            let table = file.remove("link").and_then(|it| it.get(name).cloned());
            parse_one(name.into(), table.with_context(|| format!("there is no [link.{name}]"))?)
        })
    }

    pub fn describe(&self) -> serde_json::Value {
        json!({
            "local": self.local, "peer": self.peer, "modes": self.modes.all().len(),
            "bits_per_sec": self.modes.top().bits_per_sec,
            "leak_bits_per_sec": self.budget.bits_per_sec(),
            "reserve_bits": self.budget.reserve_bits(),
        })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Keys {
    local: Address,
    peer: Address,
    /// While the link is stopped, any user could take a higher one, and read the peer's cells.
    port: Option<Within<1, 1023>>,
    rate: Rate,
    cell_size: Option<Within<{ MIN_CELL_BYTES as u32 }, { MAX_CELL_BYTES as u32 }>>,
    policy: Option<PolicyKey>,
    leak_budget: Option<Leak>,
    min_rate: Option<Rate>,
    saved_changes: Option<Within<3, 64>>,
    timing: Option<TimingKey>,
    burst_gap: Option<Micros<100, 50_000>>,
    queue_delay: Option<Micros<5_000, 2_000_000>>,
    reorder_wait: Option<Micros<0, 500_000>>,
    blur: Option<Micros<0, 500_000>>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum PolicyKey {
    #[serde(alias = "fully-padded")]
    Padded,
    #[serde(alias = "on_demand")]
    OnDemand,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
enum TimingKey {
    Fixed,
    Random,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Address(IpAddr);

impl TryFrom<String> for Address {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_one_host = |address: &IpAddr| match address {
            IpAddr::V4(it) => !(it.is_unspecified() || it.is_multicast() || it.is_broadcast()),
            IpAddr::V6(it) => {
                !(it.is_unspecified() || it.is_multicast() || it.is_unicast_link_local())
            }
        };
        let address = text.parse().ok().map(|it: IpAddr| it.to_canonical()).filter(is_one_host);
        address.map(Self).ok_or("expected the IP address of one host, not a link-local one")
    }
}

/// A number, or a text such as "1.5 Gbit/s". Bytes are no unit of a rate here.
fn bits_per_sec(value: &Value) -> Option<f64> {
    let text = match value {
        Value::Integer(number) => return Some(*number as f64),
        Value::Float(number) => return Some(*number),
        other => other.as_str()?,
    };
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let prefix =
        ["bit/s", "bits/s", "bit", "bits", "bps"].iter().find_map(|it| unit.strip_suffix(it));
    let scale = match prefix.or(unit.is_empty().then_some(""))? {
        "" => 1.0,
        "k" => 1e3,
        "m" => 1e6,
        "g" => 1e9,
        _ => return None,
    };
    Some(number.trim().parse::<f64>().ok()? * scale)
}

#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct Rate(u64);

impl TryFrom<Value> for Rate {
    type Error = &'static str;

    #[expect(clippy::cast_possible_truncation, reason = "the range has been checked")]
    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let rate = bits_per_sec(&value).filter(|rate| (1e4..=1e10).contains(rate));
        rate.map(|rate| Self(rate.round() as u64))
            .ok_or("expected a rate from \"10kbit\" to \"10Gbit\", such as \"100Mbit\"")
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct Leak(f64);

impl TryFrom<Value> for Leak {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let leak = bits_per_sec(&value).filter(|leak| (0.001..=100.0).contains(leak));
        leak.map(Self).ok_or(
            "expected bits a second from 0.001 to 100, such as 0.6; a padded link needs no budget",
        )
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct Micros<const LEAST: u64, const MOST: u64>(Duration);

impl<const LEAST: u64, const MOST: u64> TryFrom<Value> for Micros<LEAST, MOST> {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let time = match (value.as_integer(), value.as_str()) {
            (Some(0), _) | (_, Some("0" | "off")) => Some(Duration::ZERO),
            (_, text) => text.and_then(|it| it.parse::<SignedDuration>().ok()?.try_into().ok()),
        };
        let (least, most) = (Duration::from_micros(LEAST), Duration::from_micros(MOST));
        let refusal = || {
            let range = format!("from {least:?} to {most:?}").replace('µ', "u").replace("0ns", "0");
            format!("expected a time {range}, such as \"10ms\"")
        };
        time.filter(|time| (least..=most).contains(time)).map(Self).ok_or_else(refusal)
    }
}

/// It names a device and a file.
pub fn is_link_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    name.len() <= MAX_NAME_BYTES
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(is_plain)
}

fn parse(tables: Table) -> Result<Vec<Link>> {
    ensure!(tables.len() <= MAX_LINKS, "link: there may be at most {MAX_LINKS}");
    let mut links: Vec<Link> = Vec::new();
    for (name, value) in tables {
        let link = parse_one(name, value)?;
        if let Some(other) = links.iter().find(|it| (it.local, it.peer) == (link.local, link.peer))
        {
            bail!("link.{}: link.{} has the same addresses and port", link.name, other.name);
        }
        links.push(link);
    }
    Ok(links)
}

fn parse_one(name: String, value: Value) -> Result<Link> {
    let key = format!("link.{name}");
    ensure!(value.is_table(), "{key}: expected a table, [link.NAME]");
    ensure!(
        is_link_name(&name),
        "{key}: the name is a device's: up to {MAX_NAME_BYTES} letters, digits, - and _"
    );
    let keys: Keys = section(&key, fold(value, &key)?)?;
    let (Address(local), Address(peer)) = (&keys.local, &keys.peer);
    ensure!(local.is_ipv4() == peer.is_ipv4(), "{key}.peer: one address is IPv4 and one IPv6");
    ensure!(local != peer, "{key}.peer: it is the local address");
    let port = u16::try_from(keys.port.map_or(297, |it| it.0))?;
    let top = Mode {
        bits_per_sec: keys.rate.0,
        cell_bytes: keys.cell_size.map_or(1500, |it| it.0).try_into()?,
    };
    let cells = top.cells_in(Duration::from_secs(1));
    ensure!(
        (LEAST_CELLS_PER_SEC..=MAX_CELLS_PER_SEC).contains(&cells),
        "{key}.rate: it makes {cells} cells a second, and a link sends from {LEAST_CELLS_PER_SEC} \
         to {MAX_CELLS_PER_SEC}; change it or cell-size"
    );
    let millis = Duration::from_millis;
    let burst_gap = keys.burst_gap.as_ref().map_or(millis(1), |it| it.0);
    let blur = keys.blur.as_ref().map_or(millis(2), |it| it.0);
    ensure!(
        top.cells_to_fill(blur) <= MAX_WINDOW_CELLS.into(),
        "{key}.blur: at this rate it is over {MAX_WINDOW_CELLS} cells"
    );
    let (modes, leak) = modes(&key, &keys, top, burst_gap)?;
    Ok(Link {
        name,
        local: (*local, port).into(),
        peer: (*peer, port).into(),
        is_on_demand: keys.leak_budget.is_some(),
        budget: Budget::new(leak, modes.all().len(), keys.saved_changes.map_or(8, |it| it.0)),
        modes,
        timing: match keys.timing {
            Some(TimingKey::Random) | None => Timing::Random,
            Some(TimingKey::Fixed) => Timing::Fixed,
        },
        burst_gap,
        queue: QueueSize {
            delay: keys.queue_delay.map_or(millis(100), |it| it.0),
            top_bits_per_sec: top.bits_per_sec,
        },
        reorder_wait: keys.reorder_wait.map_or(millis(20), |it| it.0),
        blur,
    })
}

/// And the budget in bits a second.
fn modes(key: &str, keys: &Keys, top: Mode, burst_gap: Duration) -> Result<(Modes, f64)> {
    if keys.policy != Some(PolicyKey::OnDemand) {
        let unused = [
            ("leak-budget", keys.leak_budget.is_some()),
            ("min-rate", keys.min_rate.is_some()),
            ("saved-changes", keys.saved_changes.is_some()),
        ];
        if let Some((unused, _)) = unused.into_iter().find(|(_, is_given)| *is_given) {
            bail!("{key}.{unused}: it needs policy = \"on-demand\"");
        }
        return Ok((Modes::only(top), 0.0));
    }
    let Some(Leak(leak)) = keys.leak_budget else {
        bail!("{key}: the on-demand policy needs a leak-budget, in bits a second");
    };
    let least = keys.min_rate.as_ref().map_or(top.bits_per_sec / 100, |it| it.0);
    ensure!(least <= top.bits_per_sec, "{key}.min-rate: it is above rate");
    Ok((Modes::ladder(top, least, burst_gap), leak))
}
