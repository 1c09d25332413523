//! Rates, from two readings of the agent's counters.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;
use xfilter_api::shapes::{Counters, Event, Host, Rule, Vm};

use crate::client;

const ALERTS_KEPT: usize = 200;

#[derive(Serialize)]
pub struct Sample {
    pub time: Timestamp,
    pub host: Host,
    /// Those that drop the most come first, and then the busiest.
    pub vms: Vec<VmRates>,
    /// Those that are hit the most come first, and then the newest.
    pub rules: Vec<RuleRate>,
    #[serde(skip)]
    pub alerts: Vec<Event>,
}

#[derive(Serialize)]
pub struct VmRates {
    pub name: String,
    pub mode: String,
    pub phase: String,
    pub kernel: Option<String>,
    pub is_unreadable: bool,
    pub packets_per_sec: u64,
    /// With those that only would have been.
    pub dropped_per_sec: u64,
    pub held_per_sec: u64,
    pub lookups_per_sec: u64,
    pub cache_hits_per_sec: u64,
    pub rules: usize,
}

#[derive(Serialize)]
pub struct RuleRate {
    #[serde(flatten)]
    pub rule: Rule,
    pub observed: bool,
    pub hits_per_sec: u64,
}

#[derive(Default)]
pub struct Sampler {
    taken: Option<Instant>,
    counters: HashMap<String, Counters>,
    hits: HashMap<(bool, u64), u64>,
    alerts: Vec<Event>,
    last_seq: u64,
}

impl Sampler {
    pub fn take(&mut self) -> Result<Sample> {
        self.read().inspect_err(|_| *self = Self::default())
    }

    fn read(&mut self) -> Result<Sample> {
        let (host, vms, time) =
            (client::get("/v1/host")?, client::get::<Vec<Vm>>("/v1/vms")?, Timestamp::now());
        let elapsed = self.taken.replace(Instant::now()).map(|before| before.elapsed().as_millis());
        let rate = |now: u64, before: u64| {
            let per_sec = |millis| (u128::from(now.saturating_sub(before)) * 1000).div_ceil(millis);
            elapsed.map_or(0, |millis| per_sec(millis.max(1)).try_into().unwrap_or(u64::MAX))
        };
        let mut rules = Vec::new();
        for (observed, route) in [(false, "/v1/rules?here=true"), (true, "/v1/rules/observed")] {
            let is_live = |rule: &Rule| rule.expires.is_none_or(|expires| expires > time);
            for rule in client::get::<Vec<Rule>>(route)?.into_iter().filter(is_live) {
                let before = self.hits.get(&(observed, rule.id)).copied().unwrap_or(0);
                rules.push(RuleRate { hits_per_sec: rate(rule.hits, before), rule, observed });
            }
        }
        self.hits = rules.iter().map(|one| ((one.observed, one.rule.id), one.rule.hits)).collect();
        rules.sort_by_key(|one| std::cmp::Reverse((one.hits_per_sec, one.rule.created)));
        let mut counts = HashMap::<_, usize>::new();
        rules.iter().for_each(|one| *counts.entry(one.rule.vm.as_ref()).or_default() += 1);

        let rates = |vm: &Vm| {
            let (now, before) = (&vm.counters, self.counters.get(&vm.name).unwrap_or(&vm.counters));
            let rate = |count: fn(&Counters) -> u64| rate(count(now), count(before));
            VmRates {
                name: vm.name.clone(),
                mode: vm.paused_until.map_or(vm.mode.to_string(), |_| "paused".into()),
                phase: vm.phase.clone(),
                kernel: vm.kernel.clone(),
                is_unreadable: vm.is_unreadable(),
                packets_per_sec: rate(|c| c.packets),
                dropped_per_sec: rate(|c| c.dropped + c.would_drop),
                held_per_sec: rate(|c| c.held),
                lookups_per_sec: rate(|c| c.lookups),
                cache_hits_per_sec: rate(|c| c.cache_hits),
                rules: [Some(&vm.name), None].iter().filter_map(|vm| counts.get(vm)).sum(),
            }
        };
        let mut rated: Vec<_> = vms.iter().map(rates).collect();
        rated.sort_by_key(|vm| std::cmp::Reverse((vm.dropped_per_sec, vm.packets_per_sec)));
        self.counters = vms.into_iter().map(|vm| (vm.name, vm.counters)).collect();

        let events: Vec<Event> = client::get(&format!("/v1/events?after={}", self.last_seq))?;
        self.last_seq = events.last().map_or(self.last_seq, |last| last.seq);
        self.alerts.extend(events.into_iter().filter(|event| event.alert));
        self.alerts.drain(..self.alerts.len().saturating_sub(ALERTS_KEPT));
        Ok(Sample { time, host, vms: rated, rules, alerts: self.alerts.clone() })
    }
}
