//! The agent's flags.

use std::time::Duration;

use clap::{Args, ValueEnum};
use xfilter_datapath::Hook;
use xfilter_rules::{Generation, Width};

use crate::cli::duration;

#[derive(Debug, Args)]
pub struct Settings {
    /// How long a generated rule lasts without a hit
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = duration)]
    rule_idle: Duration,
    /// How long a generated rule lasts in any case
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = duration)]
    rule_lifetime: Duration,
    /// The most that one generated rule may stop
    #[arg(long, value_enum, default_value_t = Widest::Vm)]
    widest_rule: Widest,
    /// How senders are found in guest memory
    #[arg(long, value_enum, default_value_t = Lookup::Tables)]
    pub lookup: Lookup,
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

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Widest {
    Process,
    User,
    Vm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Lookup {
    /// Through the guest's own hash tables
    Tables,
    /// By visiting the sockets of its processes
    Traversal,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Attach {
    Tcx,
    Clsact,
}

impl Settings {
    pub fn generation(&self) -> Generation {
        Generation {
            widest: match self.widest_rule {
                Widest::Process => Width::Process,
                Widest::User => Width::User,
                Widest::Vm => Width::Vm,
            },
            idle_secs: self.rule_idle.as_secs().try_into().unwrap_or(u32::MAX),
            lifetime: self.rule_lifetime,
        }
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
