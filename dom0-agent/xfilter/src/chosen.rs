//! The VMs that a command's name or pattern stands for.

use anyhow::{Result, ensure};
use serde::Serialize;
use uuid::Uuid;
use xfilter_api::shapes::{Domain, HostDomain, Vm};
use xfilter_config::{Names, Selector};
use xfilter_model::Machine;

use crate::client;
use crate::output::Output;

pub enum Chosen {
    One(String),
    /// Each with what the agent is to call it, and what the operator does.
    Many(Vec<(String, String)>),
}

fn pattern(text: &str) -> Option<Selector> {
    Some(text.to_owned().into()).filter(|it| matches!(it, Selector::Pattern(_)))
}

fn names<'a>(toolstack: &str, domain: &'a Domain, uuid: Option<Uuid>) -> Names<'a> {
    let number = domain.number.filter(|_| toolstack == Machine::Proxmox.as_ref());
    Names { name: &domain.name, uuid, number }
}

impl Chosen {
    pub fn among_domains(text: String) -> Result<Self> {
        let Some(pattern) = pattern(&text) else { return Ok(Self::One(text)) };
        let mut all: Vec<HostDomain> = client::get("/v1/domains")?;
        all.retain(|it| pattern.matches(names(&it.toolstack, &it.domain, Some(it.uuid))));
        for HostDomain { domain, .. } in all.extract_if(.., |it| it.excepted) {
            eprintln!(
                "xfilter: {} is left out, as the configuration lists it under except",
                domain.name
            );
        }
        ensure!(!all.is_empty(), "no domain of this host fits {text:?}");
        Ok(Self::Many(all.into_iter().map(|it| (it.uuid.to_string(), it.domain.name)).collect()))
    }

    pub fn among_protected(text: String) -> Result<Self> {
        let Some(pattern) = pattern(&text) else { return Ok(Self::One(text)) };
        let mut all: Vec<Vm> = client::get("/v1/vms")?;
        all.retain(|Vm { name, uuid, toolstack, domain, .. }| {
            pattern.matches(
                domain.as_ref().map_or(name.as_str().into(), |it| names(toolstack, it, *uuid)),
            )
        });
        ensure!(!all.is_empty(), "no protected VM fits {text:?}; see xfilter vm list");
        Ok(Self::Many(all.into_iter().map(|it| (it.name.clone(), it.name)).collect()))
    }

    /// A VM for which `act` fails keeps no other from its turn.
    pub fn each<T: Serialize>(
        self,
        output: Output,
        act: impl Fn(&str) -> Result<T>,
        readable: impl Fn(&T) -> String,
    ) -> Result<()> {
        let all = match self {
            Self::One(name) => return output.show(&act(&name)?, readable),
            Self::Many(all) => all,
        };
        let mut done = Vec::new();
        for (reference, name) in &all {
            match act(reference) {
                Ok(outcome) => {
                    if !output.json {
                        output.show(&outcome, &readable)?;
                    }
                    done.push(outcome);
                }
                Err(error) => eprintln!("xfilter: {name}: {error:#}"),
            }
        }
        output.show(&done, |_| String::new())?;
        ensure!(
            done.len() == all.len(),
            "that failed for {} of {} VMs",
            all.len() - done.len(),
            all.len()
        );
        Ok(())
    }
}
