//! Xen's domains: their states from libxl, and their names and ports from xenstore.
//!
//! Only keys that the toolstack alone can write are read.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::time::Duration;

use uuid::Uuid;
use xfilter_inspector::printable;
use xfilter_model::{Domain, Interface, State};

use super::Xen;
use super::api::{DomainInfo, NO_SUCH_DOMAIN, SHUTDOWN_TO_SUSPEND};
use super::xenstore::Xenstore;
use crate::Error;

/// What xl adds to a name during a migration.
const PASSING_SUFFIXES: [&str; 2] = [INCOMING, "--migratedaway"];
const INCOMING: &str = "--incoming";
/// Whatever a guest does to its vif, a wait ends.
const MAX_CHANGES: usize = 10_000;

/// A domain that runs, or may run again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Summary {
    pub number: u16,
    pub uuid: Uuid,
    pub state: State,
}

/// No event tells of a pause or its end.
pub struct Watch(Xenstore);

impl Watch {
    /// Returns early for any change. The result tells whose name or devices may have changed.
    pub fn wait(&self, patience: Duration) -> impl Fn(&Summary) -> bool + use<> {
        let subject = |path: String| {
            let is_id = |part: &&str| part.parse::<u16>().is_ok() || Uuid::try_parse(part).is_ok();
            path.split('/').find(is_id).map(str::to_owned)
        };
        let ids: HashSet<_> =
            self.0.changes(patience).take(MAX_CHANGES).filter_map(subject).collect();
        move |it| ids.contains(&it.number.to_string()) || ids.contains(&it.uuid.to_string())
    }
}

fn without_suffix(name: &str) -> &str {
    PASSING_SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(name)
}

impl Xen {
    pub fn watch(&self) -> Result<Watch, Error> {
        let store = Xenstore::open(self.api)?;
        for path in [c"@introduceDomain", c"@releaseDomain", c"/libxl", c"/vm", c"backend/vif"] {
            store.watch(path)?;
        }
        Ok(Watch(store))
    }

    pub(super) fn info(&self, number: u16) -> Result<Option<DomainInfo>, Error> {
        // SAFETY: all zeroes is a valid struct, and it is larger than what is written or disposed of.
        let (status, info) = unsafe {
            let mut info: DomainInfo = std::mem::zeroed();
            let status = (self.api.libxl_domain_info)(self.libxl, &raw mut info, number.into());
            let copy = info;
            (self.api.libxl_dominfo_dispose)(&raw mut info);
            (status, copy)
        };
        match status {
            NO_SUCH_DOMAIN => Ok(None),
            ..0 => Err(Error::Xen(format!("libxl fails with {status} on domain {number}"))),
            _ => Ok(Some(info)),
        }
    }

    pub(super) fn summary(&self, number: u32) -> Result<Option<Summary>, Error> {
        let Ok(number @ 1..) = u16::try_from(number) else { return Ok(None) };
        // After a checkpoint or a failed migration, a suspended domain goes on with its ports.
        let may_run = |info: &DomainInfo| {
            info.dying == 0 && (info.shutdown == 0 || info.shutdown_reason == SHUTDOWN_TO_SUSPEND)
        };
        Ok(self.info(number)?.filter(may_run).map(|info| Summary {
            number,
            uuid: Uuid::from_bytes(info.uuid),
            state: if info.paused | info.shutdown == 0 { State::Running } else { State::Paused },
        }))
    }

    /// The scripts that set up the vifs which there are.
    pub fn vif_scripts(&self) -> Result<BTreeSet<String>, Error> {
        let mut scripts = BTreeSet::new();
        for domain in self.xenstore.numbered("backend/vif")? {
            for device in self.xenstore.numbered(&format!("backend/vif/{domain}"))? {
                scripts
                    .extend(self.xenstore.read(&format!("backend/vif/{domain}/{device}/script"))?);
            }
        }
        Ok(scripts)
    }

    /// All but dom0.
    pub fn summaries(&self) -> Result<Vec<Summary>, Error> {
        let numbers = self.xenstore.numbered("/libxl")?;
        numbers.into_iter().filter_map(|number| self.summary(number).transpose()).collect()
    }

    /// The guest that a domain's ports belong to: itself, or the one whose device model it runs.
    pub fn owner(&self, number: u16) -> Result<u16, Error> {
        Ok(self.xenstore.number(&format!("/local/domain/{number}/target"))?.unwrap_or(number))
    }

    /// By number, UUID or name.
    pub fn find(&self, text: &str, all: &[Summary]) -> Result<Option<Domain>, Error> {
        for summary in all {
            if text.parse() == Ok(summary.number)
                || Uuid::try_parse(text) == Ok(summary.uuid)
                || self.raw_name(summary.number)?.as_deref() == Some(text)
            {
                return self.domain(summary.uuid, all);
            }
        }
        Ok(None)
    }

    /// While a guest migrates to its own host, two domains have its UUID. The one that can send counts.
    pub fn domain(&self, uuid: Uuid, all: &[Summary]) -> Result<Option<Domain>, Error> {
        let twins = all.iter().filter(|summary| summary.uuid == uuid);
        let twins = twins.filter_map(|summary| self.describe(summary, all).transpose());
        Ok(twins.collect::<Result<Vec<_>, _>>()?.into_iter().max_by_key(|domain| {
            (!domain.interfaces.is_empty(), domain.state == State::Running, domain.number)
        }))
    }

    fn describe(&self, summary: &Summary, all: &[Summary]) -> Result<Option<Domain>, Error> {
        let &Summary { number, uuid, state } = summary;
        let Some(name) = self.name(summary, all)? else { return Ok(None) };
        if self.owner(number)? != number {
            return Ok(None);
        }
        let stub =
            self.xenstore.number(&format!("/local/domain/{number}/image/device-model-domid"))?;
        let mut interfaces = Vec::new();
        for domain in [number].into_iter().chain(stub.filter(|stub| *stub != 0)) {
            for device in self.xenstore.numbered(&format!("/libxl/{domain}/device/vif"))? {
                interfaces.extend(self.interfaces(domain, device)?);
            }
        }
        let state = if self.is_arriving(summary)? { State::Migrating } else { state };
        Ok(Some(Domain {
            pid: None,
            name,
            uuid,
            number: Some(number.into()),
            state,
            interfaces,
            openstack: None,
        }))
    }

    fn raw_name(&self, number: u16) -> Result<Option<String>, Error> {
        self.xenstore.read(&format!("/local/domain/{number}/name"))
    }

    /// xl renames such a domain before it lets it run.
    pub(super) fn is_arriving(&self, summary: &Summary) -> Result<bool, Error> {
        Ok(summary.state == State::Paused
            && self.raw_name(summary.number)?.is_some_and(|name| name.ends_with(INCOMING)))
    }

    /// A migration's suffix is left out, unless that would give another guest's name.
    fn name(&self, summary: &Summary, all: &[Summary]) -> Result<Option<String>, Error> {
        let Some(name) = self.raw_name(summary.number)? else { return Ok(None) };
        let stem = without_suffix(&name);
        for other in all.iter().filter(|other| stem != name && other.uuid != summary.uuid) {
            if self.raw_name(other.number)?.is_some_and(|its| without_suffix(&its) == stem) {
                return Ok(Some(name));
            }
        }
        Ok(Some(stem.into()))
    }

    /// A vif, and the tap of the emulated NIC beside it, as far as they exist yet.
    fn interfaces(&self, domain: u16, device: u32) -> Result<Vec<Interface>, Error> {
        let key = |key| self.xenstore.read(&format!("/libxl/{domain}/device/vif/{device}/{key}"));
        let mac = printable(key("mac")?.unwrap_or_default().as_bytes());
        let interface = |tap| Interface { name: mac.clone(), tap };
        if key("backend")?.is_some_and(|backend| !backend.starts_with("/local/domain/0/")) {
            return Ok(vec![interface(Err("its back end is in a driver domain".into()))]);
        }
        // The vif's script may rename it.
        let folder =
            fs::read_dir(format!("/sys/bus/xen-backend/devices/vif-{domain}-{device}/net"));
        let vif =
            folder.ok().and_then(|mut names| names.next()?.ok()?.file_name().into_string().ok());
        let mut tap = None;
        if key("type")?.as_deref() == Some("vif_ioemu") {
            let names = [Some(format!("vif{domain}.{device}")), key("vifname")?];
            let mut names = names.into_iter().flatten().map(|name| name + "-emu");
            tap = names.find(|name| nix::net::if_::if_nametoindex(name.as_str()).is_ok());
        }
        Ok(vif.into_iter().chain(tap).map(|name| interface(Ok(name))).collect())
    }
}
