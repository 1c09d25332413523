//! How one VM is treated, and the settings from which that is put together.

use std::fmt;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;
use xfilter_detectors::{Threshold, Thresholds};
use xfilter_guest::Reader;
use xfilter_rules::{Generation, Target, Width};

use super::values::{Destination, Span, Switch, Within};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum, ToSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// Drop and hold nothing, and record the rules that would be made
    Observe,
    /// Carry out the rules, and make new ones
    #[default]
    Enforce,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, Debug, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Widest {
    Process,
    User,
    Vm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnFailure {
    Open,
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum UnknownSenders {
    Pass,
    Deny,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Preset {
    None,
    /// What it sends is other hosts' traffic: it has no sender, and looks like an attack when it is not.
    Router,
}

/// Where a guest's senders are found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Backend {
    /// In a patched Xen, and otherwise in the agent.
    Auto,
    Agent,
    Libvmi,
    Helper,
}

impl Backend {
    pub fn reader(self) -> Reader {
        match self {
            // Xen makes a helper's copies too.
            Self::Auto | Self::Helper => Reader::Fastest,
            Self::Agent => Reader::Own,
            Self::Libvmi => Reader::LibVmi,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    pub mode: Mode,
    pub preset: Preset,
    introspection: bool,
    pub backend: Backend,
    pub generation: Generation,
    pub thresholds: Thresholds,
    pub unknown_senders: UnknownSenders,
    pub on_failure: OnFailure,
    pub ignore: Vec<Target>,
    pub never_block: Vec<Target>,
    pub cpu_percent: u32,
    pub journal: bool,
}

impl Policy {
    pub fn new(mode: Mode) -> Self {
        Self {
            mode,
            preset: Preset::None,
            introspection: true,
            backend: Backend::Auto,
            generation: Generation::default(),
            thresholds: Thresholds::default(),
            unknown_senders: UnknownSenders::Pass,
            on_failure: OnFailure::Open,
            ignore: Vec::new(),
            never_block: Vec::new(),
            cpu_percent: 50,
            journal: false,
        }
    }

    pub fn reads_memory(&self) -> bool {
        self.introspection && self.preset != Preset::Router
    }

    /// Under the names that the file uses.
    pub fn describe(&self) -> Value {
        let targets = |list: &[Target]| list.iter().map(Target::to_string).collect::<Vec<_>>();
        let threshold =
            |Threshold { suspect, confirm, .. }| json!({"suspect": suspect, "confirm": confirm});
        json!({
            "mode": self.mode,
            "preset": self.preset,
            "introspection": if self.reads_memory() { "on" } else { "off" },
            "backend": self.backend,
            "widest-rule": format!("{:?}", self.generation.widest).to_lowercase(),
            "rule-idle": format!("{}s", self.generation.idle_secs),
            "rule-lifetime": format!("{}s", self.generation.lifetime.as_secs()),
            "unknown-senders": self.unknown_senders,
            "on-failure": self.on_failure,
            "ignore": targets(&self.ignore),
            "never-block": targets(&self.never_block),
            "cpu-percent": self.cpu_percent,
            "portscan": {
                "ports-on-a-host": threshold(self.thresholds.ports_on_a_host),
                "hosts-on-a-port": threshold(self.thresholds.hosts_on_a_port),
                "anywhere": threshold(self.thresholds.anywhere),
            },
        })
    }
}

/// One table of the file, or the agent's flags.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case", expecting = "a table of settings")]
pub struct Overrides {
    mode: Option<Mode>,
    preset: Option<Preset>,
    introspection: Option<Switch>,
    pub(super) backend: Option<Backend>,
    widest_rule: Option<Widest>,
    rule_idle: Option<Span>,
    rule_lifetime: Option<Span>,
    unknown_senders: Option<UnknownSenders>,
    on_failure: Option<OnFailure>,
    ignore: Vec<Destination>,
    never_block: Vec<Destination>,
    cpu_percent: Option<Within<5, 100>>,
    portscan: PortScan,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(
    default,
    deny_unknown_fields,
    rename_all = "kebab-case",
    expecting = "a table of thresholds"
)]
struct PortScan {
    ports_on_a_host: Counts,
    hosts_on_a_port: Counts,
    anywhere: Counts,
}

/// The upper bounds follow from what the detector remembers.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { suspect = 20, confirm = 10 }")]
struct Counts {
    suspect: Option<Within<5, 1500>>,
    confirm: Option<Within<3, 150>>,
}

impl Counts {
    fn apply(&self, threshold: &mut Threshold) {
        set(&mut threshold.suspect, self.suspect.map(|count| count.0 as usize));
        set(&mut threshold.confirm, self.confirm.map(|count| count.0 as usize));
    }
}

fn set<T>(setting: &mut T, value: Option<T>) {
    if let Some(value) = value {
        *setting = value;
    }
}

impl Overrides {
    pub fn from_flags(
        widest_rule: Option<Widest>,
        idle: Option<Duration>,
        lifetime: Option<Duration>,
    ) -> Self {
        Self {
            widest_rule,
            rule_idle: idle.map(Span),
            rule_lifetime: lifetime.map(Span),
            ..Self::default()
        }
    }

    /// Lists add up, so that an override cannot drop the host's resolvers by accident.
    pub fn apply(&self, policy: &mut Policy) {
        let width = |widest| match widest {
            Widest::Process => Width::Process,
            Widest::User => Width::User,
            Widest::Vm => Width::Vm,
        };
        let secs = |Span(span): Span| span.as_secs().try_into().unwrap_or(u32::MAX);
        set(&mut policy.mode, self.mode);
        set(&mut policy.preset, self.preset);
        set(&mut policy.introspection, self.introspection.map(|switch| switch.0));
        set(&mut policy.backend, self.backend);
        set(&mut policy.generation.widest, self.widest_rule.map(width));
        set(&mut policy.generation.idle_secs, self.rule_idle.map(secs));
        set(&mut policy.generation.lifetime, self.rule_lifetime.map(|span| span.0));
        set(&mut policy.unknown_senders, self.unknown_senders);
        set(&mut policy.on_failure, self.on_failure);
        set(&mut policy.cpu_percent, self.cpu_percent.map(|percent| percent.0));
        policy.ignore.extend(self.ignore.iter().map(|destination| destination.0));
        policy.never_block.extend(self.never_block.iter().map(|destination| destination.0));
        self.portscan.ports_on_a_host.apply(&mut policy.thresholds.ports_on_a_host);
        self.portscan.hosts_on_a_port.apply(&mut policy.thresholds.hosts_on_a_port);
        self.portscan.anywhere.apply(&mut policy.thresholds.anywhere);
    }

    /// The key and the cause, if this table contradicts itself.
    pub fn contradiction(&self) -> Option<(String, &'static str)> {
        if self.preset == Some(Preset::Router) && self.introspection.is_some_and(|switch| switch.0)
        {
            return Some(("introspection".into(), "the router preset reads no memory"));
        }
        let PortScan { ports_on_a_host, hosts_on_a_port, anywhere } = &self.portscan;
        let all = [
            ("ports-on-a-host", ports_on_a_host),
            ("hosts-on-a-port", hosts_on_a_port),
            ("anywhere", anywhere),
        ];
        let is_reversed =
            |counts: &Counts| counts.suspect.zip(counts.confirm).is_some_and(|(s, c)| c.0 > s.0);
        let (name, _) = all.into_iter().find(|(_, counts)| is_reversed(counts))?;
        Some((format!("portscan.{name}.confirm"), "it must not be above suspect"))
    }
}
