//! The command line.

mod client;
mod events;
mod output;
mod profile;
mod rule;
mod vm;

use std::time::Duration;

use anyhow::Result;
use clap::{Parser, Subcommand};

use self::output::Output;
use crate::agent;

/// Finds the process behind an attack that leaves a VM, and blocks just that sender
#[derive(Parser)]
#[command(
    name = "xfilter",
    version,
    after_help = "XFILTER_RUN_DIR and XFILTER_STATE_DIR override /run/xfilter and /var/lib/xfilter."
)]
pub struct Cli {
    /// Print JSON instead of tables
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the agent in the foreground
    Agent(agent::Settings),
    /// Protect and list VMs
    #[command(subcommand)]
    Vm(vm::Command),
    /// List a guest's processes
    Ps { name: String },
    /// List the network sockets of a guest's processes
    Sockets { name: String },
    /// List and change rules
    #[command(subcommand)]
    Rule(rule::Command),
    /// Build and check kernel profiles
    #[command(subcommand)]
    Profile(profile::Command),
    /// Show what has happened since the agent started
    Events {
        /// Keep printing events as they come
        #[arg(long, short)]
        follow: bool,
    },
}

impl Cli {
    pub fn run(self) -> Result<()> {
        let output = Output { json: self.json };
        match self.command {
            Command::Agent(settings) => agent::run(settings),
            Command::Vm(command) => command.run(output),
            Command::Ps { name } => vm::processes(&name, output),
            Command::Sockets { name } => vm::sockets(&name, output),
            Command::Rule(command) => command.run(output),
            Command::Profile(command) => command.run(output),
            Command::Events { follow } => events::show(follow, output),
        }
    }
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    xfilter_rules::parse_duration(text)
        .ok_or("expected a duration of at least a second, such as 90s, 30m or 2h")
}
