//! The `[jail.NAME]` tables.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ipnet::IpNet;
use serde::Deserialize;
use toml::{Table, Value};
use xfilter_config::document::{fold_keys, section};
use xfilter_config::values::{Destination, Span, Switch, Within};
use xfilter_config::{Config, FilePath, paths};
use xfilter_rules::Target;

use crate::{Definition, Filter};

const MAX_JAILS: usize = 64;
const MAX_NAME_BYTES: usize = 48;
const MAX_IGNORED: usize = 10_000;
const TEN_MINUTES: Duration = Duration::from_secs(600);
const FOREVER: Duration = Duration::from_secs(100 * 365 * 86_400);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Ring(PathBuf),
    File(PathBuf),
    Syslog(PathBuf),
}

impl Source {
    pub fn parts(&self) -> (&'static str, &Path) {
        match self {
            Self::Ring(path) => ("ring", path),
            Self::File(path) => ("file", path),
            Self::Syslog(path) => ("syslog", path),
        }
    }
}

pub enum Action {
    Ban {
        interface: String,
        bantime: Duration,
        may_be_native: bool,
    },
    /// `destination` stands for what a line does not say.
    Inspect {
        destination: Target,
    },
}

pub struct Jail {
    pub name: Arc<str>,
    pub source: Source,
    pub filter: Filter,
    pub maxretry: usize,
    pub findtime: Duration,
    pub action: Action,
    /// Sorted, and none overlaps another.
    ignoreip: Vec<IpNet>,
}

impl Jail {
    pub fn all_in(config: &Config) -> Result<Vec<Self>> {
        config.tables("jail", parse)
    }

    pub fn ignores(&self, address: IpAddr) -> bool {
        let after = self.ignoreip.partition_point(|net| net.network() <= address);
        self.ignoreip[..after].last().is_some_and(|net| net.contains(&address))
    }

    pub fn interface(&self) -> Option<&str> {
        if let Action::Ban { interface, .. } = &self.action { Some(interface) } else { None }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case", expecting = "a table")]
struct Written {
    enabled: Option<Switch>,
    ring: Option<FilePath>,
    #[serde(alias = "logpath")]
    file: Option<FilePath>,
    syslog: Option<FilePath>,
    filter: Option<String>,
    prefregex: Option<String>,
    failregex: Lines,
    ignoreregex: Lines,
    datepattern: Lines,
    maxretry: Option<Within<1, 10_000>>,
    findtime: Option<Span>,
    bantime: Option<BanTime>,
    ignoreip: Lines,
    action: Option<String>,
    interface: Option<String>,
    native_xdp: Option<Switch>,
    destination: Option<String>,
}

/// A list, or one string with an item on each line.
#[derive(Default, Deserialize)]
#[serde(try_from = "Value")]
struct Lines(Vec<String>);

impl TryFrom<Value> for Lines {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let texts: Option<Vec<_>> = match &value {
            Value::Array(items) => items.iter().map(Value::as_str).collect(),
            _ => value.as_str().map(|text| match text.contains('\n') {
                true => text.lines().map(str::trim).collect(),
                false => vec![text],
            }),
        };
        let texts = texts.ok_or("expected a string, or a list of strings")?.into_iter();
        Ok(Self(texts.filter(|text| !text.trim().is_empty()).map(Into::into).collect()))
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct BanTime(Duration);

impl TryFrom<Value> for BanTime {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        if value.as_integer() == Some(-1) || value.as_str().is_some_and(|it| it.trim() == "-1") {
            return Ok(Self(FOREVER));
        }
        // fail2ban's month and year, which have no fixed length elsewhere.
        let text = value.as_str().unwrap_or_default().trim().to_lowercase();
        let long = [("mo", 2_629_800), ("y", 31_557_600)].into_iter().find_map(|(unit, secs)| {
            Some(secs * i64::from(text.strip_suffix(unit)?.trim().parse::<u16>().ok()?))
        });
        Span::try_from(long.map_or(value, Value::Integer)).map(|span| Self(span.0))
    }
}

fn parse(tables: Table) -> Result<Vec<Jail>> {
    ensure!(tables.len() <= MAX_JAILS, "jail: there may be {MAX_JAILS} jails");
    let mut jails = Vec::new();
    for (name, value) in tables {
        let is_fit = name.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_.".contains(&it));
        ensure!(
            is_fit && (1..=MAX_NAME_BYTES).contains(&name.len()),
            "jail.{name:?}: a name has up to {MAX_NAME_BYTES} letters, digits, dots, dashes and underscores"
        );
        let key = format!("jail.{name}");
        let Value::Table(table) = value else { bail!("{key}: expected a table") };
        let written: Written = section(&key, fold_keys(table, &format!("{key}."))?.into())?;
        if written.enabled.is_none_or(|switch| switch.0) {
            jails.push(written.jail(&name).map_err(|cause| anyhow!("{key}: {cause:#}"))?);
        }
    }
    Ok(jails)
}

impl Written {
    fn jail(self, name: &str) -> Result<Jail> {
        let source = match (&self.ring, &self.file, &self.syslog) {
            (Some(path), None, None) => Source::Ring(path.0.clone()),
            (None, Some(path), None) => Source::File(path.0.clone()),
            (None, None, Some(path)) => Source::Syslog(path.0.clone()),
            _ => bail!("give it one source: ring, file or syslog"),
        };
        let (kind, path) = source.parts();
        ensure!(!path.to_string_lossy().contains('*'), "{kind}: name one file, and no pattern");
        let (action, filter) = (self.action()?, self.filter()?);
        ensure!(
            filter.names_addresses || matches!(action, Action::Inspect { .. }),
            "a ban needs an address, and no pattern has <HOST> or <ADDR>"
        );
        Ok(Jail {
            name: name.into(),
            maxretry: self.maxretry.map_or(5, |count| count.0 as usize),
            findtime: self.findtime.map_or(TEN_MINUTES, |span| span.0),
            ignoreip: networks(&self.ignoreip.0).context("ignoreip")?,
            source,
            filter,
            action,
        })
    }

    fn action(&self) -> Result<Action> {
        match self.action.as_deref().unwrap_or("ban").trim().to_lowercase().as_str() {
            "ban" => {
                ensure!(self.destination.is_none(), "destination is for action = \"inspect\"");
                let interface = self.interface.as_deref().map(str::trim);
                let interface = interface.context("name the interface that its bans hold on")?;
                let is_fit =
                    interface.bytes().all(|it| it.is_ascii_graphic() && !b"/:".contains(&it));
                ensure!(
                    is_fit && (1..16).contains(&interface.len()),
                    "interface: none can have that name"
                );
                Ok(Action::Ban {
                    interface: interface.into(),
                    bantime: self.bantime.as_ref().map_or(TEN_MINUTES, |time| time.0),
                    may_be_native: self.native_xdp.is_none_or(|switch| switch.0),
                })
            }
            "inspect" => {
                ensure!(
                    self.interface.is_none() && self.bantime.is_none() && self.native_xdp.is_none(),
                    "interface, bantime and native-xdp are for action = \"ban\""
                );
                let parse = |text: &String| Destination::try_from(text.to_lowercase());
                let destination = self.destination.as_ref().map(parse).transpose();
                let destination = destination.map_err(|cause| anyhow!("destination: {cause}"))?;
                let targets = destination.map(|it| it.0).unwrap_or_default();
                ensure!(
                    targets.pairs() == 1,
                    "destination: expected no lists; use a jail for each"
                );
                Ok(Action::Inspect { destination: targets.each().next().unwrap_or_default() })
            }
            _ => bail!("action: expected \"ban\" or \"inspect\""),
        }
    }

    fn filter(&self) -> Result<Filter> {
        ensure!(
            self.filter.is_some() || !self.failregex.0.is_empty(),
            "give it a filter or a failregex"
        );
        let read = |filter: &String| Definition::read(filter.trim(), &paths::filters());
        let definition = self.filter.as_ref().map(read).transpose()?.unwrap_or_default();
        let Self { failregex, ignoreregex, prefregex, datepattern, .. } = self;
        let definition =
            definition.with(&failregex.0, &ignoreregex.0, prefregex.as_deref(), &datepattern.0)?;
        Ok(Filter::new(&definition)?)
    }
}

fn networks(lines: &[String]) -> Result<Vec<IpNet>> {
    let words =
        lines.iter().flat_map(|line| line.split([' ', '\t', ','])).filter(|it| !it.is_empty());
    let network = |word: &str| {
        network(word)
            .with_context(|| format!("{word:?} is no address or network; names are never resolved"))
    };
    let networks = words.take(MAX_IGNORED + 1).map(network).collect::<Result<Vec<_>>>()?;
    ensure!(networks.len() <= MAX_IGNORED, "it may have {MAX_IGNORED} entries");
    Ok(IpNet::aggregate(&networks))
}

fn network(word: &str) -> Option<IpNet> {
    let (written, mask) = word.split_once('/').map_or((word, None), |(it, mask)| (it, Some(mask)));
    let written: IpAddr = written.parse().ok()?;
    let net = match mask.map(|mask| (mask.parse(), mask.parse())) {
        None => written.into(),
        Some((Ok(length), _)) => IpNet::new(written, length).ok()?,
        Some((_, mask)) => IpNet::with_netmask(written, mask.ok()?).ok()?,
    };
    // A log's ::ffff:a.b.c.d is taken for IPv4.
    match written.to_canonical() {
        v4 if v4 != written => IpNet::new(v4, net.prefix_len().checked_sub(96)?).ok(),
        _ => Some(net),
    }
}
