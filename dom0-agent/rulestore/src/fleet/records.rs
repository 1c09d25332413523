//! The latest incidents and changes of each host, as far as they fit its quota in etcd.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use uuid::Uuid;
use xfilter_model::{Act, Incident, Scope, Selection};
use xfilter_state::stored;

use super::Fleet;
use crate::keys::{Folder, RECORDS, RECORDS_KEPT_FOR, decode, encode, origin_of, record_key};
use crate::{Edit, RuleStore};

const MAX_PER_VM: usize = 20;
const MAX_RECORD_BYTES: usize = 16 << 10;
const CANDIDATES: usize = 2000;
/// Deleted keys count against etcd's quota until it compacts, so writing is limited too.
const QUOTA_RENEWED_IN: Duration = Duration::from_secs(3600);
const REVIEW_EVERY: Duration = Duration::from_secs(60);
/// These change nothing.
const READS: [&str; 4] = ["ps", "sockets", "explain", "profile verify"];

#[derive(Default)]
pub(super) struct Sharing {
    /// Of the history, when it was last looked at.
    version: Option<(u64, Instant)>,
    incidents: Allowance,
    acts: Allowance,
}

#[derive(Default)]
pub(super) struct Allowance {
    spent_bytes: f64,
    at: Option<Instant>,
}

impl Allowance {
    /// `wanted` is newest first. `present` are the keys in etcd, with their sizes.
    pub(super) fn plan(
        &mut self,
        wanted: impl Iterator<Item = (String, String)>,
        mut present: BTreeMap<String, usize>,
        (quota_bytes, now): (usize, Instant),
    ) -> Vec<Edit> {
        let passed = self.at.replace(now).map_or(Duration::ZERO, |at| now - at);
        let renewed = quota_bytes as f64 * passed.div_duration_f64(QUOTA_RENEWED_IN);
        self.spent_bytes = (self.spent_bytes - renewed).max(0.0);
        let (mut puts, mut total) = (Vec::new(), 0);
        for (key, value) in wanted.filter(|(_, value)| value.len() <= MAX_RECORD_BYTES) {
            let bytes = present.get(&key).copied().unwrap_or(key.len() + value.len());
            if total + bytes > quota_bytes {
                break;
            }
            if present.remove(&key).is_none() {
                if self.spent_bytes + bytes as f64 > quota_bytes as f64 {
                    continue;
                }
                self.spent_bytes += bytes as f64;
                puts.push(Edit::put(key, value));
            }
            total += bytes;
        }
        present.into_keys().map(Edit::delete).chain(puts).collect()
    }
}

impl Fleet {
    pub(super) fn share_records(&self, sharing: &mut Sharing) -> Result<()> {
        let history = &self.here.history;
        // The history reports its own failures.
        let (Some(host), Some(version)) = (self.host(), history.version()) else {
            return Ok(());
        };
        if sharing.version.is_some_and(|(seen, at)| seen == version && at.elapsed() < REVIEW_EVERY)
        {
            return Ok(());
        }
        let recent =
            Selection { since: Some(Timestamp::now() - RECORDS_KEPT_FOR), ..Selection::default() };
        let (incidents, acts) = history.latest(&recent, CANDIDATES)?;
        let mut counts = HashMap::<Uuid, usize>::new();
        // An incident is sent when it is made, and again when its rule ends.
        let incidents = incidents.into_iter().rev().filter_map(|incident| {
            let uuid = incident.uuid?;
            let count = *counts.entry(uuid).and_modify(|count| *count += 1).or_insert(1);
            let state = if incident.rule_ended.is_some() { "ended" } else { "new" };
            let key = record_key(&Scope::Vm(uuid), incident.time, state, &host);
            (count <= MAX_PER_VM).then(|| (key, encode(&stored::Incident::from(incident))))
        });
        let own = Scope::Host(host.clone());
        let acts = acts.into_iter().rev().filter(|act| !READS.contains(&act.action.as_str()));
        let acts = acts
            .map(|act| (record_key(&own, act.time, "act", &host), encode(&stored::Act::from(act))));
        let present = |kind: &str| {
            let found = self.here.replica.find(&format!("{RECORDS}{kind}/*"))?.into_iter();
            anyhow::Ok(found.map(|(key, value)| (key.clone(), key.len() + value.len())).collect())
        };
        let (quota, now) = (self.config.get().fleet.records_quota.0, Instant::now());
        let mut edits =
            sharing.incidents.plan(incidents, present("vms")?, (quota - quota / 4, now));
        edits.extend(sharing.acts.plan(acts, present("hosts")?, (quota / 4, now)));
        self.edit(&edits)?;
        sharing.version = Some((version, now));
        Ok(())
    }

    /// The latest in a folder that `fits`, oldest first, each with its host.
    fn read_records<Stored: DeserializeOwned + Into<T>, T>(
        &self,
        folder: &str,
        (Selection { since, until, .. }, limit): (&Selection, usize),
        fits: impl Fn(&str, &T) -> bool,
    ) -> Result<Vec<(String, T)>> {
        self.require_host()?;
        let times = since.unwrap_or(Timestamp::MIN)..=until.unwrap_or(Timestamp::MAX);
        let time_of = |key: &str| origin_of(key).map(|(time, _)| time);
        self.ask(async |etcd| {
            let listed = etcd.list(folder, false).await?.0.into_iter().map(|news| news.key);
            let mut keys: Vec<_> =
                listed.filter(|key| time_of(key).is_some_and(|it| times.contains(&it))).collect();
            keys.sort_by_cached_key(|key| std::cmp::Reverse(time_of(key)));
            let mut found = Vec::new();
            for keys in keys.chunks(100) {
                for news in etcd.get_each(keys).await? {
                    let record =
                        news.value.and_then(|value| decode::<Stored>(&value).ok()).map(Into::into);
                    let host = origin_of(&news.key).map(|(_, host)| host);
                    found.extend(
                        host.map(str::to_owned).zip(record.filter(|it| fits(&news.key, it))),
                    );
                }
                if found.len() >= limit {
                    break;
                }
            }
            Ok(found.into_iter().take(limit).rev().collect())
        })
    }

    fn chosen_vm(&self, selection: &Selection) -> Result<Option<Uuid>> {
        let find = |name: &String| Ok(self.directory()?.find_with_uuid(name)?.1);
        selection.vm.as_ref().map(find).transpose()
    }

    pub fn incidents(&self, selection: &Selection, limit: usize) -> Result<Vec<Incident>> {
        self.incidents_of(self.chosen_vm(selection)?, selection, limit)
    }

    pub fn incidents_of(
        &self,
        vm: Option<Uuid>,
        selection: &Selection,
        limit: usize,
    ) -> Result<Vec<Incident>> {
        let folder =
            vm.map_or_else(|| format!("{RECORDS}vms/"), |vm| Scope::Vm(vm).under(RECORDS, ""));
        let is_its = |key: &str, incident: &Incident| {
            Scope::of(RECORDS, key)
                .is_some_and(|(scope, _)| Some(scope) == incident.uuid.map(Scope::Vm))
        };
        let found =
            self.read_records::<stored::Incident, _>(&folder, (selection, limit), is_its)?;
        Ok(found.into_iter().map(|(host, it)| Incident { host: Some(host), ..it }).collect())
    }

    pub fn acts(&self, selection: &Selection, limit: usize) -> Result<Vec<Act>> {
        let vm = self.chosen_vm(selection)?;
        let fits = |key: &str, act: &Act| {
            let is_own = matches!(Scope::of(RECORDS, key), Some((Scope::Host(it), _)) if origin_of(key).is_some_and(|(_, host)| host == it));
            is_own && vm.is_none_or(|vm| act.uuid == Some(vm))
        };
        let found = self.read_records::<stored::Act, _>(
            &format!("{RECORDS}hosts/"),
            (selection, limit),
            fits,
        )?;
        Ok(found.into_iter().map(|(host, it)| Act { host: Some(host), ..it }).collect())
    }

    /// For `vm forget`, once the history is rid of the VM.
    pub fn erase_records(&self) -> Result<()> {
        let mut nothing_new = Sharing::default();
        for allowance in [&mut nothing_new.incidents, &mut nothing_new.acts] {
            allowance.spent_bytes = f64::INFINITY;
        }
        self.share_records(&mut nothing_new)?;
        let unsent = self.here.replica.unsent_records()?.into_iter().map(Edit::delete);
        self.await_sent(&unsent.collect::<Vec<_>>())?;
        self.here.replica.0.erase_traces()
    }
}
