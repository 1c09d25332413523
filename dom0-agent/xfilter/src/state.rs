//! `xfilter state`

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;
use nix::sys::stat::{Mode, umask};
use serde_json::json;
use xfilter_agent::recovery;
use xfilter_model::plain;

use crate::history::audit_own;
use crate::output::Output;

#[derive(Subcommand)]
pub enum Command {
    /// Copy rules, VMs, settings, records and profiles into a new folder; the agent may be running
    Backup { folder: PathBuf },
    /// Put a backup in place of the present state, with the agent stopped
    Restore { folder: PathBuf },
    /// Go on with what a damaged store has left, with the agent stopped
    AcceptLoss,
}

impl Command {
    pub fn run(self, output: Output) -> Result<()> {
        // What these write is about tenants, and root's alone.
        umask(Mode::from_bits_truncate(0o077));
        match self {
            Self::Backup { folder } => {
                recovery::back_up(&folder)?;
                audit_own("state backup", &format!("{folder:?}"));
                output.show(&json!({"folder": folder}), |_| format!("backed up to {folder:?}"))
            }
            Self::Restore { folder } => {
                let replaced = recovery::restore(&folder)?;
                audit_own("state restore", &format!("{folder:?}"));
                output.show(&json!({"replaced": replaced}), |_| {
                    let kept = replaced.as_ref().map(|old| {
                        format!("\nthe files that it replaced are in {old:?}; delete them when all is well")
                    });
                    format!("restored; start the agent{}", kept.unwrap_or_default())
                })
            }
            Self::AcceptLoss => {
                let done: Vec<_> = recovery::accept_loss()?.iter().map(|it| plain(it)).collect();
                audit_own("state accept-loss", &format!("{} findings", done.len()));
                output.show(&done, |done| match done.is_empty() {
                    true => "nothing is lost or damaged".into(),
                    false => done.join("\n") + "\nstart the agent; it takes the filters off VMs that the store no longer has",
                })
            }
        }
    }
}
