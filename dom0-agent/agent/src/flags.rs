//! The agent's flags.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clap::{Args, ValueEnum};
use xfilter_config::values::duration;
use xfilter_config::{DEFAULT_PATH, Endpoint, FilePath, HostName, Overrides};
use xfilter_datapath::Hook;
use xfilter_rules::Width;

use crate::Configuration;

#[derive(Debug, Args)]
pub struct Flags {
    /// The configuration [default: /etc/xfilter/xfilter.toml, if it exists]
    #[arg(long, value_name = "FILE", env = "XFILTER_CONFIG")]
    config: Option<PathBuf>,
    /// Join the fleet of this etcd; give each of its members, with commas or by repeating this
    #[arg(long, value_name = "URL", value_delimiter = ',')]
    etcd: Vec<Endpoint>,
    /// The authority of etcd's certificates [default: the system's]
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    etcd_ca: Option<FilePath>,
    /// This host's certificate for etcd
    #[arg(long, visible_alias = "etcd-cert", value_name = "FILE", value_parser = absolute)]
    etcd_certificate: Option<FilePath>,
    /// That certificate's key
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    etcd_key: Option<FilePath>,
    /// What the fleet calls this host [default: the machine's name]
    #[arg(long, value_name = "NAME")]
    host_name: Option<HostName>,
    /// How long a generated rule lasts without a hit [default: 30m]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    rule_idle: Option<Duration>,
    /// How long a generated rule lasts in any case [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    rule_lifetime: Option<Duration>,
    /// The most that one generated rule may stop [default: vm]
    #[arg(long, value_enum)]
    widest_rule: Option<Widest>,
    /// How senders are found in guest memory
    #[arg(long, value_enum, default_value_t = Lookup::Probe)]
    pub lookup: Lookup,
    /// Switch an optimization off, to measure what it gains
    #[arg(long, value_enum, value_name = "OPTIMIZATION")]
    without: Vec<Optimization>,
    /// Use stored profiles only, never a guest's own kallsyms and BTF
    #[arg(long)]
    pub no_discovery: bool,
    /// How programs are attached to a port [default: tcx if the host has it]
    #[arg(long, value_enum)]
    attach: Option<Attach>,
    /// Record an attacker's command line, which may hold a tenant's secrets
    #[arg(long)]
    pub command_lines: bool,
    /// Log the result of every sender lookup
    #[arg(long)]
    log_senders: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Lookup {
    /// From the packet's own socket, in the host's kernel, and else as with tables
    Probe,
    /// Through the guest's own hash tables
    Tables,
    /// By visiting the sockets of its processes
    Traversal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Optimization {
    /// Without it, the sender of every packet is looked up
    DecisionCache,
    /// Without it, a traversal visits processes that no rule names too
    OptimizedTraversal,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Attach {
    Tcx,
    Clsact,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Widest {
    Process,
    User,
    Vm,
}

fn absolute(path: &str) -> std::io::Result<FilePath> {
    std::path::absolute(path).map(FilePath)
}

impl Flags {
    pub fn config_path(&self) -> &Path {
        self.config.as_deref().unwrap_or(Path::new(DEFAULT_PATH))
    }

    pub(crate) fn over(&self, mut file: Configuration) -> Result<Configuration> {
        let fleet = &mut file.config.fleet;
        if !self.etcd.is_empty() {
            fleet.etcd.0.clone_from(&self.etcd);
        }
        fleet.ca = self.etcd_ca.clone().or(fleet.ca.take());
        fleet.certificate = self.etcd_certificate.clone().or(fleet.certificate.take());
        fleet.key = self.etcd_key.clone().or(fleet.key.take());
        fleet.host_name = self.host_name.clone().or(fleet.host_name.take());
        fleet.check()?;
        let widest = self.widest_rule.map(|widest| match widest {
            Widest::Process => Width::Process,
            Widest::User => Width::User,
            Widest::Vm => Width::Vm,
        });
        let flags = Overrides::from_flags(widest, self.rule_idle, self.rule_lifetime);
        Ok(Configuration { config: file.config.with_flags(flags), ..file })
    }

    /// The agent needs no file, unless it was given one.
    pub(crate) fn first_configuration(&self) -> Result<Configuration> {
        self.over(Configuration::complete(xfilter_config::Config::find(self.config.as_deref())?)?)
    }

    pub fn uses(&self, optimization: Optimization) -> bool {
        !self.without.contains(&optimization)
    }

    /// Whether no verdict by sender may be left to the probe.
    pub(crate) fn wants_every_sender(&self) -> bool {
        self.log_senders || !self.uses(Optimization::DecisionCache)
    }

    pub fn hook(&self) -> Hook {
        match self.attach {
            Some(Attach::Tcx) => Hook::Tcx,
            Some(Attach::Clsact) => Hook::Clsact,
            None => Hook::best(),
        }
    }

    pub fn log_level(&self) -> tracing::Level {
        if self.log_senders { tracing::Level::DEBUG } else { tracing::Level::INFO }
    }
}
