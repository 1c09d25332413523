//! A lone host's store, on a real disk and with VMs that are only names.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use uuid::Uuid;
use xfilter_config::Current;
use xfilter_model::{Act, Events, Incident, Mode, RuleEnd, Selection, VmSettings};
use xfilter_rules::{Entry, RuleId, VmId, VmRef};
use xfilter_rulestore::{
    Adding, HostDb, InForce, LocalVm, LocalVms, Pauses, Replica, RuleHistory, RuleStore,
    RuleTables, Stores, export,
};
use xfilter_state::clock;

const HOUR: Duration = Duration::from_secs(3600);

fn vms() -> [VmId; 2] {
    [("web", 1), ("mail", 2)]
        .map(|(name, n)| VmId { name: name.into(), uuid: Some(Uuid::from_u128(n)) })
}

struct Idle;

impl LocalVms for Idle {
    fn ids(&self) -> Vec<VmId> {
        vms().into()
    }

    fn id_of(&self, named: &VmRef) -> Option<VmId> {
        vms()
            .into_iter()
            .find(|vm| *named == vm.reference() || *named == VmRef::Name(vm.name.clone()))
    }

    fn describe(&self) -> Vec<LocalVm> {
        vms().map(|id| LocalVm { id, own_mode: None, by_pattern: false, runs: true }).into()
    }

    fn mode_of(&self, _: &VmId) -> Option<Mode> {
        Some(Mode::Enforce)
    }

    fn enforce(&self) -> Result<()> {
        Ok(())
    }

    fn enforce_soon(&self) {}

    fn collect_hits(&self) -> Vec<VmId> {
        Vec::new()
    }

    fn give_settings(&self, _: &VmId, _: VmSettings) {}

    fn drop_own_mode(&self, _: &VmId) -> Result<()> {
        Ok(())
    }
}

impl RuleHistory for Idle {
    fn rules_ended(&self, _: &[Entry], _: RuleEnd) {}

    fn renumber_rules(&self, _: &HashMap<RuleId, RuleId>, renumber: &mut dyn FnMut()) {
        renumber();
    }

    fn version(&self) -> Option<u64> {
        None
    }

    fn latest(&self, _: &Selection, _: usize) -> Result<(Vec<Incident>, Vec<Act>)> {
        Ok(Default::default())
    }
}

fn open(folder: &Path) -> Stores {
    let db = Arc::new(HostDb::open(&folder.join("xfilter.db")).unwrap());
    let (rules, pauses) = (RuleTables::load(&db).unwrap(), Pauses::load(db).unwrap());
    let stored =
        (Arc::new(rules), Arc::new(pauses), Replica::open(&folder.join("fleet.db")).unwrap());
    let in_force = InForce::new(stored, Arc::new(Idle), Arc::new(Idle), Events::new(|_, _| {}));
    Stores::new(in_force, Current::default()).unwrap()
}

fn with_store(test: impl FnOnce(&(dyn RuleStore + 'static))) {
    let folder = tempfile::tempdir().unwrap();
    test(open(folder.path()).current());
}

fn add(store: &(dyn RuleStore + 'static), text: &str) -> RuleId {
    store.add_rule(text, None, Adding::default(), "root").unwrap().rules[0].entry.id
}

fn ids(store: &dyn RuleStore) -> Vec<RuleId> {
    store.own_rules(None).unwrap().iter().map(|entry| entry.id).collect()
}

#[test]
fn a_rule_for_one_vm_is_no_news_to_another() {
    with_store(|store| {
        let versions = || vms().map(|vm| store.in_force().rules.in_force.version_for(&vm));
        let changed = |change: &dyn Fn()| {
            let before = versions();
            change();
            [0, 1].map(|vm| versions()[vm] != before[vm])
        };
        assert_eq!(changed(&|| _ = add(store, "deny vm web port 1")), [true, false]);
        assert_eq!(changed(&|| _ = add(store, "deny port 2")), [true, true]);
        assert_eq!(
            changed(&|| store
                .in_force()
                .rules
                .in_force
                .record_hits([(1, xfilter_rules::Hits { count: 5, renews: true })])),
            [false, false]
        );
        assert_eq!(changed(&|| _ = store.delete_rule(1).unwrap()), [true, false]);
    });
}

#[test]
fn a_rule_against_everything_takes_force_unless_it_is_in_an_export() {
    with_store(|store| {
        let plainly = Adding::default();
        for rule in ["deny", "deny ip 0.0.0.0/0 port * initiated", "deny proto tcp"] {
            let file = format!("deny port 1\n{rule}");
            for refused in [
                store.add_rule(rule, None, plainly, "root"),
                store.import_rules(&file, plainly, "root"),
            ] {
                assert!(refused.unwrap_err().to_string().contains("every VM off the network"));
            }
        }
        let tried =
            store.add_rule("deny", None, Adding { dry_run: true, ..plainly }, "root").unwrap();
        assert!(tried.warnings[0].contains("every VM") && ids(store).is_empty());

        store.add_rule("deny", None, Adding { force: true, ..plainly }, "root").unwrap();
        let exported = export(store.own_rules(None).unwrap(), None);
        store.delete_rule(ids(store)[0]).unwrap();
        store.import_rules(&exported, plainly, "root").unwrap();
        assert_eq!(export(store.own_rules(None).unwrap(), None), exported);
    });
}

#[test]
fn a_rule_with_a_ttl_goes_by_itself() {
    with_store(|store| {
        let lasting = add(store, "deny port 1");
        store.add_rule("deny port 2", Some(HOUR), Adding::default(), "root").unwrap();
        store.in_force().expire_rules(clock::now() + HOUR / 2);
        assert_eq!(ids(store).len(), 2);
        store.in_force().expire_rules(clock::now() + HOUR);
        assert_eq!(ids(store), [lasting]);
    });
}

#[test]
fn an_owner_can_lift_only_the_generated_rules_of_their_vm() {
    with_store(|store| {
        let web = vms()[0].uuid.unwrap();
        let own = add(store, "deny vm web port 1 origin auto");
        let others = ["deny vm web port 2", "deny vm mail port 3 origin auto", "deny port 4"]
            .map(|it| add(store, it));
        assert!(matches!(&store.generated_for(web).unwrap()[..], [only] if only.id == own));
        assert!(others.iter().all(|id| store.lift_for_owner(*id, web).is_err()));
        store.lift_for_owner(own, web).unwrap();
        assert_eq!(ids(store), others);
    });
}

#[test]
fn rules_and_pauses_are_on_disk_when_acknowledged_and_ids_are_not_reused() {
    let (folder, [web, mail]) = (tempfile::tempdir().unwrap(), vms());
    let first = open(folder.path());
    let [kept, deleted] = ["deny port 1", "deny port 2"].map(|it| add(first.current(), it));
    first.current().delete_rule(deleted).unwrap();
    first.current().pause(Some("web"), clock::now() + HOUR, "root").unwrap();
    drop(first);

    let second = open(folder.path());
    assert_eq!(ids(second.current()), [kept]);
    assert!(add(second.current(), "deny port 3") > deleted);
    let pauses = &second.in_force.pauses;
    assert!(pauses.until(Some(&web)).is_some() && pauses.until(Some(&mail)).is_none());
}
