//! `xfilter config`

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;
use serde_json::{Map, json};
use xfilter_jail::Unsupported;

use super::client;
use super::output::{Output, warn};
use crate::agent::plain;
use crate::api::model::Host;
use crate::config::{Config, DEFAULT_PATH};

#[derive(Subcommand)]
pub enum Command {
    /// Check a file, without an agent
    Check {
        #[arg(env = "XFILTER_CONFIG", default_value = DEFAULT_PATH)]
        file: PathBuf,
    },
    /// Have the agent read its file again; if it is bad, the running configuration stays
    Reload,
}

impl Command {
    pub fn run(self, output: Output) -> Result<()> {
        match self {
            Self::Check { file } => {
                let config = Config::read(&file)?;
                config.check_durations()?;
                for jail in &config.jails {
                    let name = |it: &Unsupported| {
                        format!("jail.{}: {}", jail.name, plain(&it.to_string()))
                    };
                    warn(&jail.filter.unsupported.iter().map(name).collect::<Vec<_>>());
                }
                let links: Map<_, _> =
                    config.links.iter().map(|it| (it.name.clone(), it.describe())).collect();
                let all = json!({"policy": config.host_policy().describe(), "links": links});
                output.show(&all, |_| "the configuration is valid".into())
            }
            Self::Reload => {
                let host: Host = client::post("/v1/config/reload", &())?;
                warn(&host.warnings);
                output.show(&host, |Host { config, warnings, .. }| match warnings.len() {
                    0 => format!("{config:?} is in force"),
                    count => {
                        format!("{config:?} is loaded, but {count} of its settings do not apply")
                    }
                })
            }
        }
    }
}
