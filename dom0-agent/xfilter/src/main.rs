//! The `xfilter` program: the agent, and the command line that talks to it.

mod agent;
mod alerts;
mod api;
mod cli;
mod clock;
mod config;
mod fleet;
mod health;
mod history;
mod jails;
mod journal;
mod link;
mod listener;
mod metrics;
mod owners;
mod paths;
mod state;
mod worker;

use std::io;
use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    let Err(error) = cli::Cli::parse().run() else { return ExitCode::SUCCESS };
    // Whoever reads the output, `head` for one, has seen enough.
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    eprintln!("xfilter: {error:#}");
    ExitCode::FAILURE
}
