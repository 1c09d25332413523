//! The configuration file.

mod detection;
mod fleet;
mod jails;
mod links;
mod policy;
mod records;
mod values;

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::{Table, Value};
use uuid::Uuid;
use wildmatch::WildMatch;
use xfilter_inspector::printable;

pub use self::fleet::{Endpoint, FilePath, Fleet, HostName, Owners, unusable};
pub use self::jails::{Action, Jail, Source};
pub use self::links::{Link, is_link_name};
pub use self::policy::{
    Backend, Mode, OnFailure, Overrides, Policy, Preset, UnknownSenders, Widest,
};
pub use self::records::{Alerts, History, Journal, Metrics, Webhook};
pub use self::values::is_ambiguous;
use self::values::{Span, Within};

pub const DEFAULT_PATH: &str = "/etc/xfilter/xfilter.toml";
const FORMAT: i64 = 1;
const MAX_BYTES: u64 = 4 << 20;

#[derive(Default)]
pub struct Config {
    pub libvirt: Libvirt,
    pub xen: Xen,
    pub brake: Brake,
    pub history: History,
    pub journal: Journal,
    pub alerts: Alerts,
    pub metrics: Metrics,
    pub fleet: Fleet,
    pub owners: Owners,
    pub jails: Vec<Jail>,
    /// The agent does not run them.
    pub links: Vec<Link>,
    /// The keys whose durations could be minutes or months. They are taken as minutes.
    ambiguous: Vec<String>,
    /// The host's policy, and then the agent's flags.
    host: Vec<Overrides>,
    /// In the order in which they apply: patterns as the file has them, then names, then UUIDs.
    vms: Vec<(Selector, Overrides)>,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Libvirt {
    pub uri: String,
    protect: Vec<Selector>,
    except: Vec<Selector>,
}

impl Default for Libvirt {
    fn default() -> Self {
        Self { uri: "qemu:///system".into(), protect: Vec::new(), except: Vec::new() }
    }
}

impl Libvirt {
    pub fn has_patterns(&self) -> bool {
        !self.protect.is_empty()
    }

    pub fn chooses(&self, name: &str, uuid: Uuid) -> bool {
        is_chosen(&self.protect, &self.except, name, uuid)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Xen {
    protect: Vec<Selector>,
    except: Vec<Selector>,
}

impl Xen {
    pub fn has_patterns(&self) -> bool {
        !self.protect.is_empty()
    }

    pub fn chooses(&self, name: &str, uuid: Uuid) -> bool {
        is_chosen(&self.protect, &self.except, name, uuid)
    }
}

fn is_chosen(protect: &[Selector], except: &[Selector], name: &str, uuid: Uuid) -> bool {
    let any = |selectors: &[Selector]| selectors.iter().any(|one| one.matches(name, Some(uuid)));
    any(protect) && !any(except)
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Brake {
    vms: Within<0, 100_000>,
    within: Span,
    hold: Span,
}

impl Default for Brake {
    fn default() -> Self {
        Self {
            vms: Within(5),
            within: Span(Duration::from_secs(60)),
            hold: Span(Duration::from_secs(600)),
        }
    }
}

impl Brake {
    /// How many VMs engage it, unless it is switched off.
    pub fn vms(&self) -> Option<usize> {
        Some(self.vms.0 as usize).filter(|vms| *vms != 0)
    }

    pub fn within(&self) -> Duration {
        self.within.0
    }

    pub fn hold(&self) -> Duration {
        self.hold.0
    }
}

#[derive(Deserialize)]
#[serde(from = "String")]
enum Selector {
    Pattern(WildMatch),
    Name(String),
    Uuid(Uuid),
}

impl From<String> for Selector {
    fn from(text: String) -> Self {
        match Uuid::try_parse(&text) {
            Ok(uuid) => Self::Uuid(uuid),
            Err(_) if text.contains(['*', '?']) => Self::Pattern(WildMatch::new(&text)),
            Err(_) => Self::Name(text),
        }
    }
}

impl Selector {
    fn matches(&self, name: &str, uuid: Option<Uuid>) -> bool {
        match self {
            Self::Pattern(pattern) => pattern.matches(name),
            Self::Name(own) => own == name,
            Self::Uuid(own) => Some(*own) == uuid,
        }
    }
}

fn read<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {path:?}"))?;
    ensure!(
        bytes.len() as u64 <= MAX_BYTES,
        "{path:?}: it may have at most {} MiB",
        MAX_BYTES >> 20
    );
    parse(&xfilter_rules::decode(&bytes)).map_err(|error| {
        // Keys and values are echoed, and may hold anything.
        let cause = printable(error.to_string().as_bytes()).replace("\\x22", "\"");
        anyhow!("{path:?}: {}", cause.chars().take(600).collect::<String>())
    })
}

/// Its sections, by their names in lower case.
fn document(text: &str) -> Result<Table> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let file: Table = text.parse().map_err(|error: toml::de::Error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start.min(text.len()))];
        let index = before.iter().filter(|byte| **byte == b'\n').count();
        let line: String =
            text.lines().nth(index).unwrap_or_default().trim().chars().take(80).collect();
        // A webhook's address is often its only secret.
        let line =
            line.split_once("://").map_or(line.clone(), |(start, _)| format!("{start}://..."));
        anyhow!("line {}, `{line}`: {}", index + 1, error.message())
    })?;
    let mut file = fold_keys(file, "")?;
    match file.remove("format") {
        None | Some(Value::Integer(FORMAT)) => {}
        Some(_) => bail!("format: this xFilter reads format {FORMAT}"),
    }
    Ok(file)
}

impl Link {
    /// Reads its own table alone, so that no other mistake in the file keeps it down.
    pub fn read(path: &Path, name: &str) -> Result<Self> {
        read(path, |text| {
            let table = document(text)?.remove("link").and_then(|it| it.get(name).cloned());
            let table = table.with_context(|| format!("there is no [link.{name}]"))?;
            links::parse_one(name.into(), table)
        })
    }
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        read(path, Self::parse)
    }

    fn parse(text: &str) -> Result<Self> {
        let document = document(text)?;
        let mut config = Self { ambiguous: values::ambiguous_keys(&document), ..Self::default() };
        for (key, value) in document {
            match (key.as_str(), value) {
                ("libvirt", Value::Table(table)) => {
                    config.libvirt = section(&key, fold_keys(table, "libvirt.")?.into())?;
                }
                ("xen", Value::Table(table)) => {
                    config.xen = section(&key, fold_keys(table, "xen.")?.into())?;
                }
                ("brake", value) => config.brake = section(&key, fold(value, &key)?)?,
                ("history", value) => config.history = section(&key, fold(value, &key)?)?,
                ("journal", value) => config.journal = section(&key, fold(value, &key)?)?,
                ("metrics", value) => config.metrics = section(&key, fold(value, &key)?)?,
                ("alerts", Value::Table(table)) => {
                    config.alerts = section(&key, fold_keys(table, "alerts.")?.into())?;
                }
                ("fleet", Value::Table(table)) => {
                    config.fleet = section(&key, fold_keys(table, "fleet.")?.into())?;
                }
                ("owners", Value::Table(table)) => {
                    config.owners = section(&key, fold_keys(table, "owners.")?.into())?;
                }
                ("jail", Value::Table(tables)) => config.jails = jails::parse(tables)?,
                ("link", Value::Table(tables)) => config.links = links::parse(tables)?,
                ("policy", value) => config.host.push(overrides(&key, value)?),
                ("vm", Value::Table(vms)) => {
                    for (name, value) in vms {
                        let overrides = overrides(&format!("vm.{name:?}"), value)?;
                        config.vms.push((name.into(), overrides));
                    }
                }
                ("libvirt" | "xen" | "alerts" | "fleet" | "owners" | "jail" | "link" | "vm", _) => {
                    bail!("{key}: expected a table")
                }
                _ => bail!(
                    "{key}: unknown key; settings belong under [libvirt], [xen], [policy], [vm.NAME], [brake], [history], [journal], [alerts], [metrics], [fleet], [owners], [jail.NAME] or [link.NAME]"
                ),
            }
        }
        ensure!(
            config.brake.vms() != Some(1),
            "brake.vms: 1 VM says nothing of the network; 0 turns the brake off"
        );
        ensure!(!config.libvirt.uri.trim().is_empty(), "libvirt.uri: it is empty");
        config.fleet.check().and(config.owners.check())?;
        config.vms.sort_by_key(|(selector, _)| match selector {
            Selector::Pattern(_) => 0,
            Selector::Name(_) => 1,
            Selector::Uuid(_) => 2,
        });
        Ok(config)
    }

    /// An agent starts all the same, as its file may be one that an earlier release took.
    pub fn check_durations(&self) -> Result<()> {
        let keys = printable(self.ambiguous.join(", ").as_bytes());
        ensure!(keys.is_empty(), "{keys}: {}", crate::cli::AMBIGUOUS_DURATION);
        Ok(())
    }

    /// The file at `path`, or else the usual one if there is such a file.
    pub fn find(path: Option<&Path>) -> Result<Self> {
        let usual = Path::new(DEFAULT_PATH);
        match path {
            None if !usual.is_symlink() && !usual.exists() => Ok(Self::default()),
            _ => Self::read(path.unwrap_or(usual)),
        }
    }

    pub fn with_flags(mut self, flags: Overrides) -> Self {
        self.host.push(flags);
        self
    }

    pub fn uses_helper(&self) -> bool {
        let mut tables = self.host.iter().chain(self.vms.iter().map(|(_, overrides)| overrides));
        tables.any(|table| table.backend == Some(Backend::Helper))
    }

    /// What a VM that is protected by command gets, if no table names it.
    pub fn host_policy(&self) -> Policy {
        self.layered([], Mode::Enforce)
    }

    /// `mode` holds unless the file sets one.
    pub fn policy(&self, name: &str, uuid: Option<Uuid>, mode: Mode) -> Policy {
        let own = self.vms.iter().filter(|(selector, _)| selector.matches(name, uuid));
        self.layered(own.map(|(_, overrides)| overrides), mode)
    }

    fn layered<'a>(&'a self, own: impl IntoIterator<Item = &'a Overrides>, mode: Mode) -> Policy {
        let mut policy = Policy::new(mode);
        policy.journal = self.journal.enabled.0;
        self.host.iter().chain(own).for_each(|overrides| overrides.apply(&mut policy));
        policy
    }
}

fn section<T: DeserializeOwned>(key: &str, value: Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let path = format!("{key}.{}", error.path()).replace(".[", "[");
        anyhow!("{}: {}", path.trim_end_matches('.'), error.inner().message())
    })
}

fn overrides(key: &str, value: Value) -> Result<Overrides> {
    let mut value = fold(value, key)?;
    let detection = value.as_table_mut().map(|table| detection::extract(key, table)).transpose()?;
    let mut overrides: Overrides = section(key, value)?;
    overrides.detection = detection.unwrap_or_default();
    match overrides.contradiction() {
        Some((inner, cause)) => bail!("{key}.{inner}: {cause}"),
        None => Ok(overrides),
    }
}

impl Overrides {
    /// From `KEY=VALUE`, as a line of a policy would have it. A lone word needs no quotes.
    pub fn from_assignment(text: &str) -> Result<Self> {
        let (key, value) = text.split_once('=').context("expected KEY=VALUE")?;
        let quoted = format!("{key} = {:?}", value.trim());
        let table = text.parse::<Table>().or_else(|_| quoted.parse());
        overrides("policy", table.map_err(|error| anyhow!("{}", error.message()))?.into())
    }
}

/// Keys may be in any case, with `_` for `-`.
fn fold_keys(table: Table, prefix: &str) -> Result<Table> {
    let mut folded = Table::new();
    for (key, value) in table {
        let key = key.to_lowercase().replace('_', "-");
        ensure!(folded.insert(key.clone(), value).is_none(), "{prefix}{key}: it is given twice");
    }
    Ok(folded)
}

/// So may the values of a section that holds no names.
fn fold(value: Value, key: &str) -> Result<Value> {
    Ok(match value {
        Value::String(text) => text.trim().to_lowercase().into(),
        Value::Array(items) => {
            Value::Array(items.into_iter().map(|item| fold(item, key)).collect::<Result<_>>()?)
        }
        Value::Table(table) => {
            let entry = |(name, value): (String, Value)| {
                Ok((name.clone(), fold(value, &format!("{key}.{name}"))?))
            };
            Value::Table(
                fold_keys(table, &format!("{key}."))?
                    .into_iter()
                    .map(entry)
                    .collect::<Result<_>>()?,
            )
        }
        other => other,
    })
}

#[cfg(test)]
mod tests;
