//! Replicas against a model of etcd, over a network that loses requests and answers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use xfilter_model::Scope;

use super::records::Allowance;
use crate::keys::{Folder, STATE, SharedRule};
use crate::replica::{Batch, Edit, Replica, Update};

#[derive(Default)]
struct Model {
    keys: BTreeMap<String, Update>,
    log: Vec<Update>,
    revision: i64,
    /// Rules that were there, and were deleted.
    dead: BTreeSet<String>,
}

impl Model {
    fn take(&mut self, Batch { id, edits, conditions }: Batch) {
        let revision_of = |key| self.keys.get(key).map_or(0, |news: &Update| news.revision);
        if conditions.iter().any(|(key, revision)| revision_of(key) != *revision) {
            return;
        }
        self.revision += 1;
        for Edit { key, value, .. } in
            [Edit::put(conditions[0].0.clone(), id)].into_iter().chain(edits)
        {
            let news = Update { key: key.clone(), value, revision: self.revision };
            if news.value.is_some() {
                assert!(!self.dead.contains(&key), "{key} has come back");
                self.keys.insert(key, news.clone());
            } else if self.keys.remove(&key).is_some() {
                self.dead.insert(key);
            } else {
                continue;
            }
            self.log.push(news);
        }
    }

    fn tell(&self, replica: &Replica) {
        let known = replica.membership().unwrap().unwrap().revision;
        let news: Vec<_> = self.log.iter().filter(|news| news.revision > known).cloned().collect();
        replica.receive(&news, self.revision).unwrap();
    }
}

#[derive(Clone, Debug)]
enum Step {
    Add,
    Delete(prop::sample::Index),
    Hit(prop::sample::Index),
    /// The request is on its way, and may arrive at any later time, or twice.
    Send,
    Arrive(prop::sample::Index),
    SendAtOnce,
    Watch,
    CopyAll,
}

fn steps() -> impl Strategy<Value = Vec<(usize, Step)>> {
    let index = any::<prop::sample::Index>;
    let step = prop_oneof![
        2 => Just(Step::Add),
        2 => index().prop_map(Step::Delete),
        1 => index().prop_map(Step::Hit),
        1 => Just(Step::Send),
        1 => index().prop_map(Step::Arrive),
        3 => Just(Step::SendAtOnce),
        2 => Just(Step::Watch),
        1 => Just(Step::CopyAll),
    ];
    prop::collection::vec((0..3usize, step), 0..120)
}

fn rules(replica: &Replica) -> Vec<String> {
    replica.find(&format!("{STATE}*/rules/*")).unwrap().into_iter().map(|(key, _)| key).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 150, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn hosts_end_with_every_rule_that_was_added_and_not_deleted(steps in steps()) {
        let hosts = ["a", "b", "c"].map(|name| {
            let replica = Replica::in_memory().unwrap();
            replica.join(name, name, &[]).map(|()| replica).unwrap()
        });
        let (mut etcd, mut expected, mut under_way) = (Model::default(), BTreeSet::new(), Vec::new());
        let mut ids = (0u64..).map(|id| id.to_string());
        let mut batch =
            |replica: &Replica| replica.batch(&ids.next().unwrap(), |_| String::new()).unwrap();
        for (number, (host, step)) in (0..).zip(steps) {
            let (replica, known) = (&hosts[host], rules(&hosts[host]));
            match step {
                Step::Add => {
                    let key = Scope::Host(["a", "b", "c"][host].into()).rule_key(number);
                    replica.edit(&[Edit::put(key.clone(), "new".into())]).unwrap();
                    expected.insert(key);
                }
                Step::Delete(which) if !known.is_empty() => {
                    replica.edit(&[Edit::delete(which.get(&known).clone())]).unwrap();
                    expected.remove(which.get(&known));
                }
                Step::Hit(which) if !known.is_empty() => {
                    let put = Edit::put(which.get(&known).clone(), "hit".into());
                    replica.edit(&[Edit { is_update: true, ..put }]).unwrap();
                }
                Step::Send => under_way.extend(batch(replica)),
                Step::Arrive(which) if !under_way.is_empty() => etcd.take(which.get(&under_way).clone()),
                Step::SendAtOnce => batch(replica).into_iter().for_each(|it| etcd.take(it)),
                Step::Watch => etcd.tell(replica),
                Step::CopyAll => {
                    let all = etcd.keys.values().cloned().collect();
                    replica.replace(all, etcd.revision, |_| true).unwrap();
                }
                _ => {}
            }
        }
        for replica in &hosts {
            etcd.tell(replica);
            while let Some(batch) = batch(replica) {
                etcd.take(batch);
                etcd.tell(replica);
            }
        }
        under_way.into_iter().for_each(|batch| etcd.take(batch));
        for replica in &hosts {
            etcd.tell(replica);
            prop_assert_eq!(&BTreeSet::from_iter(rules(replica)), &expected);
            prop_assert!(replica.unsent().unwrap().is_empty());
        }
    }

    #[test]
    fn a_key_that_is_read_is_one_that_would_be_written(
        key in "/xfilter/1/state/(all|hosts/[a*/]{1,2}|vms/0{8}-?0{4}-?0{4}-?0{4}-?0{11}[aA])/rules/[+0]?[1-9][0-9]{12,14}",
        rule in "(deny|allow)( vm 0{31}[ab])?( port [0-9]{1,6})?\\PC{0,2}",
    ) {
        let value = serde_json::json!({"rule": rule, "created": "2026-01-01T00:00:00Z", "by": ""});
        if let Ok(read) = SharedRule::read(&key, &value.to_string()) {
            prop_assert_eq!(&read.key(), &key);
            prop_assert_eq!(SharedRule::read(&key, &read.value()).unwrap(), read);
        }
    }
}

#[test]
fn records_are_bounded_in_what_is_kept_and_in_what_is_written() {
    const QUOTA: usize = 1000;
    let (mut allowance, start) = (Allowance::default(), Instant::now());
    let (mut present, mut written) = (BTreeMap::new(), 0);
    for minute in 0..600 {
        let wanted = (0..=minute).rev().map(|n| (format!("{n:04}"), "x".repeat(96)));
        let now = start + Duration::from_secs(60 * minute);
        for Edit { key, value, .. } in allowance.plan(wanted, present.clone(), (QUOTA, now)) {
            written += usize::from(value.is_some()) * 100;
            if value.is_some() {
                present.insert(key, 100)
            } else {
                present.remove(&key)
            };
        }
        assert!(present.values().sum::<usize>() <= QUOTA);
    }
    assert!((10 * QUOTA..=11 * QUOTA).contains(&written), "{written} bytes in ten hours");
    assert!(present.len() == 10 && present.keys().any(|key| key.as_str() > "0590"), "{present:?}");
}
