//! `fleet status` and `fleet remove`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::time::{Instant, sleep};

use super::etcd::{Etcd, Refused};
use super::keys::{
    ALIVE, CLAIM, Claim, PRESENCE, RECEIPT, RECORDS, REPORT, ROLL_CALL, Report, STATE, Scope,
    decode, is_host_name, origin_of,
};
use super::random_hex;
use crate::agent::{Host, Refusal};
use crate::api::model;

/// How long the hosts that are alive have to answer.
const ROLL_CALL_PATIENCE: Duration = Duration::from_secs(2);

/// Whether each host is alive, and the revision at which it last reported.
async fn presence(etcd: &Etcd) -> Result<BTreeMap<String, (bool, i64)>> {
    let mut hosts = BTreeMap::<_, (bool, i64)>::new();
    for news in etcd.list(PRESENCE, false).await?.0 {
        match Scope::of(PRESENCE, &news.key) {
            Some((Scope::Host(name), ALIVE)) => hosts.entry(name).or_default().0 = true,
            Some((Scope::Host(name), REPORT)) => hosts.entry(name).or_default().1 = news.revision,
            _ => {}
        }
    }
    Ok(hosts)
}

impl Host {
    pub(super) fn fleet_vms(&self) -> Vec<model::FleetVm> {
        let describe = |vm: &crate::agent::Vm| model::FleetVm {
            name: vm.id.name.clone(),
            uuid: vm.id.uuid,
            mode: vm.policy().mode,
            runs: vm.runs_here.load(Relaxed),
        };
        self.handles().iter().map(|handle| describe(&handle.vm)).collect()
    }

    /// A host that is cut off still tells of itself.
    pub fn fleet_status(&self) -> Result<model::Fleet> {
        let (fleet, own) = (&self.shared.fleet, self.shared.fleet.require_host()?);
        let (hosts, problem) = match fleet.ask(async |etcd| self.call_roll(etcd, &own).await) {
            Ok(hosts) => (hosts, fleet.link.problem().or(fleet.refusals.problem())),
            Err(error) => {
                let alone = model::FleetHost {
                    name: own.clone(),
                    state: "cut-off".into(),
                    version: Some(env!("CARGO_PKG_VERSION").into()),
                    unsent: fleet.unsent()?,
                    vms: self.fleet_vms(),
                    ..Default::default()
                };
                (vec![alone], Some(format!("{error:#}")))
            }
        };
        Ok(model::Fleet {
            host: own,
            problem,
            paused_until: self.shared_pause(&Scope::Fleet)?,
            hosts,
        })
    }

    async fn call_roll(&self, etcd: &Etcd, own: &str) -> Result<Vec<model::FleetHost>> {
        let (fleet, deadline) = (&self.shared.fleet, Instant::now() + ROLL_CALL_PATIENCE);
        let called =
            match etcd.put(&Scope::Host(own.into()).key(ROLL_CALL), random_hex::<8>()).await {
                // An etcd that is full can still be read.
                Err(error) if error.is::<Refused>() => i64::MAX,
                called => called?,
            };
        let (mut hosts, mut pause) = (presence(etcd).await?, Duration::from_millis(10));
        while hosts.values().any(|(is_alive, at)| *is_alive && *at < called)
            && Instant::now() < deadline
        {
            sleep(pause).await;
            (hosts, pause) = (presence(etcd).await?, (2 * pause).min(ROLL_CALL_PATIENCE / 8));
        }
        let key = |name: &String| Scope::Host(name.clone()).under(PRESENCE, REPORT);
        let reports = etcd.get_each(&hosts.keys().map(key).collect::<Vec<_>>()).await?;
        let mut reports: BTreeMap<_, _> =
            reports.into_iter().map(|it| (it.key, it.value)).collect();
        let describe = |(name, (is_alive, at)): (String, (bool, i64))| {
            let state = match is_alive {
                true if at > called => "up",
                true => "silent",
                false => "away",
            };
            let report = reports.remove(&key(&name)).flatten().and_then(|it| decode(&it).ok());
            let host = model::FleetHost { name, state: state.into(), ..Default::default() };
            let Some(Report { version, time, revision, unsent, vms }) = report else {
                return Ok(host);
            };
            // A host that has heard the call had every change before it.
            let (behind, behind_since) =
                fleet.ledger.since(if revision >= called { i64::MAX } else { revision })?;
            let (version, reported, behind) = (Some(version), Some(time), Some(behind));
            Ok(model::FleetHost { version, reported, behind, behind_since, unsent, vms, ..host })
        };
        hosts.into_iter().map(describe).collect()
    }

    /// Erases what is left of a host that has gone for good. Its VMs' rules stay.
    pub fn remove_host(&self, name: &str) -> Result<model::Removed> {
        let (fleet, scope) = (&self.shared.fleet, Scope::Host(name.into()));
        fleet.require_host()?;
        let claims = fleet.find::<Claim>(&format!("{STATE}vms/*/{CLAIM}"))?.into_iter();
        let claims = claims.filter(|(.., claim)| claim.host == name).map(|(vm, ..)| vm.key(CLAIM));
        let state = fleet.ask(async |etcd| Ok(presence(etcd).await?.remove(name)))?;
        match state.filter(|_| is_host_name(name)) {
            None => bail!(Refusal::NotFound(format!(
                "the fleet has no host {name:?}; see xfilter fleet status"
            ))),
            Some((true, _)) => {
                bail!(Refusal::Conflict(format!("{name} is alive; stop its agent first")))
            }
            Some((false, _)) => {}
        }
        let mut keys: BTreeSet<_> = claims.collect();
        keys.extend(fleet.ledger.find(&scope.key("*"))?.into_iter().map(|(key, _)| key));
        // Should it come back after all, without its receipt it would send its old rules again.
        keys.remove(&scope.key(RECEIPT));
        let keys = fleet.ask(async |etcd| {
            let all = etcd.list(RECORDS, false).await?.0.into_iter().map(|news| news.key);
            let mut keys: Vec<_> = keys
                .into_iter()
                .chain(all.filter(|key| origin_of(key).is_some_and(|(_, host)| host == name)))
                .collect();
            // Last, as it is how a second try finds the host.
            keys.push(scope.under(PRESENCE, REPORT));
            etcd.check_writable(&keys).await?;
            etcd.delete(&keys).await.map(|()| keys.len())
        })?;
        Ok(model::Removed { host: name.into(), keys })
    }
}
