//! What an operator asks of the jails.

use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, bail};
use serde_json::json;
use xfilter_datapath::MAX_BANS;

use crate::agent::{Host, Refusal, plain};
use crate::api::model;
use crate::config::Jail;

const DEFAULT_LIMIT: usize = 1000;

impl Host {
    pub fn jails(&self) -> Vec<model::Jail> {
        self.shared.config().jails.iter().map(|jail| self.jail(jail)).collect()
    }

    fn jail(&self, jail: &Jail) -> model::Jail {
        let jails = &self.shared.jails;
        let (counts, (source, path)) = (jails.counts(&jail.name), jail.source.parts());
        let health = jails.sources.lock().get(&jail.source).cloned().unwrap_or_default();
        let (interface, banned) =
            jail.interface().map(|it| jails.bans.interface(it, &jail.name)).unzip();
        model::Jail {
            name: jail.name.to_string(),
            source: source.into(),
            path: plain(&path.to_string_lossy()),
            action: if interface.is_some() { "ban" } else { "inspect" }.into(),
            problem: health.problem(),
            unsupported: jail.filter.unsupported.iter().map(Into::into).collect(),
            lines: counts.lines.load(Relaxed),
            lost_lines: health.lost(),
            failures: counts.failures.load(Relaxed),
            ignored: counts.ignored.load(Relaxed),
            undelivered: counts.undelivered.load(Relaxed),
            bans: counts.bans.load(Relaxed),
            banned: banned.unwrap_or_default(),
            interface,
        }
    }

    pub fn bans(
        &self,
        model::BanChoice { jail, limit }: &model::BanChoice,
    ) -> Result<Vec<model::Ban>> {
        let (config, limit) = (self.shared.config(), limit.unwrap_or(DEFAULT_LIMIT));
        if let Some(name) =
            jail.as_ref().filter(|name| config.jails.iter().all(|it| *it.name != **name))
        {
            bail!(Refusal::NotFound(format!("no jail is called {name:?}; see xfilter jail list")));
        }
        if limit > MAX_BANS {
            bail!(Refusal::Invalid(format!("the limit may be at most {MAX_BANS}")));
        }
        Ok(self.shared.jails.bans.list(jail.as_deref(), limit))
    }

    pub fn unban(&self, address: IpAddr) -> Result<Vec<model::Ban>> {
        let address = address.to_canonical();
        let lifted = self.shared.jails.bans.unban(&self.shared, address)?;
        if lifted.is_empty() {
            bail!(Refusal::NotFound(format!("{address} is not banned; see xfilter jail bans")));
        }
        self.shared.events.emit(
            "unbanned",
            None,
            address.to_string(),
            json!({"addresses": [address]}),
        );
        Ok(lifted)
    }
}
