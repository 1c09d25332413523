//! How one VM is treated, and the settings from which that is put together.

use std::fmt;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;
use xfilter_datapath::Scrub;
use xfilter_detectors::Settings;
use xfilter_guest::Reader;
use xfilter_rules::{Generation, Target, Width};

use super::detection;
use super::values::{Choices, Destination, Span, Switch, Within};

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
    pub detection: Settings,
    pub scrub: Vec<Scrub>,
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
            detection: Settings::default(),
            scrub: Vec::new(),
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
        let mut all = json!({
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
            "scrub": self.scrub.iter().map(Scrub::to_string).collect::<Vec<_>>(),
        });
        detection::describe(&self.detection)
            .into_iter()
            .for_each(|(name, table)| all[name] = table);
        all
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
    scrub: Option<Choices<Scrub>>,
    #[serde(skip)]
    pub(super) detection: Settings,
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
        set(&mut policy.scrub, self.scrub.clone().map(|fields| fields.0));
        policy.detection.override_with(&self.detection);
        // A packet in a routing loop would never die.
        if policy.preset == Preset::Router {
            policy.scrub.retain(|field| *field != Scrub::Ttl);
        }
    }

    /// The key and the cause, if this table contradicts itself.
    pub fn contradiction(&self) -> Option<(&'static str, &'static str)> {
        let reads = self.introspection.is_some_and(|switch| switch.0);
        (self.preset == Some(Preset::Router) && reads)
            .then_some(("introspection", "the router preset reads no memory"))
    }
}
