//! Pausing and resuming, by the operator or by the clock. Both work on a full disk too.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::brakes::{Pauses, pause_key};
use super::{Host, Refusal};
use crate::api::model;
use crate::worker::Worker;

impl Host {
    pub fn pause(&self, model::Pause { vm, for_secs }: model::Pause) -> Result<model::Paused> {
        let vm = vm.map(|name| self.find(&name)).transpose()?.map(|handle| handle.vm.id.clone());
        let until = Timestamp::now().checked_add(Duration::from_secs(for_secs));
        let until = until.map_err(|_| Refusal::Invalid("the pause is too long".into()))?;
        self.shared.brakes.change_pauses(|pauses| pauses.insert(pause_key(vm.as_ref()), until));
        let name = vm.as_ref().map(|vm| vm.name.as_str());
        self.shared.events.emit(
            "paused",
            name,
            format!("nothing is blocked until {until:.0}"),
            json!({"until": until}),
        );
        self.apply_pauses(vm.as_ref())
    }

    /// Without a VM, this ends every pause and releases the brake.
    pub fn resume(&self, model::Resume { vm }: model::Resume) -> Result<model::Paused> {
        let vm = vm.map(|name| self.find(&name)).transpose()?.map(|handle| handle.vm.id.clone());
        self.end_pauses(|key, _| vm.is_none() || key == pause_key(vm.as_ref()));
        if vm.is_none() {
            self.release_brake(Timestamp::MAX);
        }
        self.apply_pauses(vm.as_ref())
    }

    pub(super) fn expire_pauses(&self) -> Result<()> {
        let now = Timestamp::now();
        // The store is left alone: a pause that is over does no harm there.
        if self.end_pauses(|_, until| until <= now) | self.release_brake(now) {
            self.on_all(Worker::sync)?;
        }
        Ok(())
    }

    fn end_pauses(&self, ends: impl Fn(&str, Timestamp) -> bool) -> bool {
        let ended: Vec<_> = self.shared.brakes.change_pauses(|pauses| {
            let ended: Pauses;
            (ended, *pauses) =
                std::mem::take(pauses).into_iter().partition(|(key, until)| ends(key, *until));
            ended.into_keys().collect()
        });
        for key in &ended {
            let vm = self.ids().into_iter().find(|vm| pause_key(Some(vm)) == *key);
            let name = vm.map_or_else(|| key.clone(), |vm| vm.name);
            let name = Some(name.as_str()).filter(|_| *key != pause_key(None));
            self.shared.events.emit("resumed", name, "the pause is over".into(), Value::Null);
        }
        !ended.is_empty()
    }

    fn release_brake(&self, time: Timestamp) -> bool {
        let released = self.shared.brakes.release(time);
        if released {
            self.shared.events.emit(
                "brake-released",
                None,
                "rules are generated again".into(),
                Value::Null,
            );
        }
        released
    }

    fn apply_pauses(&self, vm: Option<&xfilter_rules::VmId>) -> Result<model::Paused> {
        let synced = self.on_all(Worker::sync);
        let stored = self
            .shared
            .store
            .set_pauses(|| self.shared.brakes.change_pauses(|pauses| pauses.clone()));
        synced?;
        Ok(model::Paused {
            vm: vm.map(|vm| vm.name.clone()),
            until: self.shared.brakes.paused_until(vm),
            warnings: stored
                .err()
                .map(|error| format!("this is in force, but a restart would undo it: {error:#}"))
                .into_iter()
                .collect(),
        })
    }
}
