//! `vm set` and `vm unset`: settings that belong to one VM, on whichever host it runs.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use uuid::Uuid;
use xfilter_rules::VmId;

use super::Fleet;
use super::keys::{SETTINGS, Scope, Setting, encode};
use super::ledger::Edit;
use crate::agent::{Host, Refusal, Vm};
use crate::api::model;
use crate::config::{Overrides, is_ambiguous};

const MAX_VALUE_BYTES: usize = 64 << 10;
const MAX_CHANGES: usize = 100;

/// In the form in which it is stored.
fn canonical(name: &str) -> Result<String, Refusal> {
    let name = name.trim().to_lowercase().replace('_', "-");
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c)) {
        return Err(Refusal::Invalid(format!("{name:?} is no setting")));
    }
    Ok(name)
}

fn check(name: &str, value: &str) -> Result<(), Refusal> {
    let refuse = |cause: &str| Err(Refusal::Invalid(format!("{name}: {cause}")));
    if name == "backend" {
        return refuse("it depends on the host, so it belongs in the configuration file");
    }
    if value.len() > MAX_VALUE_BYTES || value.contains(char::is_control) {
        return refuse(&format!(
            "its value must be one line of at most {} KiB",
            MAX_VALUE_BYTES >> 10
        ));
    }
    let invalid =
        |cause: anyhow::Error| Refusal::Invalid(cause.to_string().replacen("policy.", "", 1));
    Overrides::from_assignment(&format!("{name}={value}")).map(drop).map_err(invalid)
}

impl Fleet {
    /// Those that this release does not understand are left out.
    pub fn settings_of(&self, vm: &VmId) -> Result<BTreeMap<String, String>> {
        let Some(uuid) = vm.uuid else { return Ok(BTreeMap::new()) };
        let usable = |(_, leaf, Setting { value, .. }): (Scope, String, Setting)| {
            let name = canonical(leaf.strip_prefix(SETTINGS)?).ok()?;
            check(&name, &value).is_ok().then_some((name, value))
        };
        Ok(self.find(&key(uuid, "*"))?.into_iter().filter_map(usable).collect())
    }
}

fn key(uuid: Uuid, name: &str) -> String {
    Scope::Vm(uuid).key(&format!("{SETTINGS}{name}"))
}

impl Host {
    /// Each setting has a key of its own, so changes to different ones never undo each other.
    pub fn change_settings(
        &self,
        name: &str,
        changes: BTreeMap<String, Option<String>>,
        by: &str,
    ) -> Result<model::VmSettings> {
        let (fleet, (vm, uuid)) =
            (&self.shared.fleet, self.directory()?.find_with_uuid(self, name)?);
        if changes.len() > MAX_CHANGES {
            bail!(Refusal::Invalid(format!("at most {MAX_CHANGES} settings can change at once")));
        }
        let (known, mut edits) = (fleet.settings_of(&vm)?, Vec::new());
        let local = self.handle_where(|other| other.id == vm);
        let has_mode = local.as_ref().is_some_and(|handle| handle.vm.record().mode.is_some());
        for (name, value) in changes {
            let name = canonical(&name)?;
            edits.push(match value.map(|value| value.trim().replace('\t', " ")) {
                Some(value) => {
                    check(&name, &value)?;
                    if is_ambiguous(&name, &value) {
                        bail!(Refusal::Invalid(format!(
                            "{name}: {}",
                            crate::cli::AMBIGUOUS_DURATION
                        )));
                    }
                    Edit::put(
                        key(uuid, &name),
                        encode(&Setting { value, by_protect: false, by: fleet.sign(by) }),
                    )
                }
                None if known.contains_key(&name) || (name == "mode" && has_mode) => {
                    Edit::delete(key(uuid, &name))
                }
                None => bail!(Refusal::NotFound(format!(
                    "{} has no setting {name} of its own",
                    vm.name
                ))),
            });
        }
        fleet.check_allowed(edits.first().map(|_| Scope::Vm(uuid)))?;
        fleet.edit(&edits)?;
        self.catch_up()?;
        if let Some(handle) = local.filter(|_| edits.iter().any(|it| it.key == key(uuid, "mode"))) {
            self.drop_own_mode(&handle.vm)?;
            handle.sync()?;
        }
        let warnings = fleet.await_sent(&edits)?.into_iter().collect();
        Ok(model::VmSettings { settings: fleet.settings_of(&vm)?, vm: vm.name, warnings })
    }

    /// In a fleet, what `vm protect --mode` says is one of the VM's settings.
    pub fn share_mode(&self, vm: &Vm, by: &str) -> Result<()> {
        let fleet = &self.shared.fleet;
        let (Some(_), Some(uuid), Some(mode)) = (fleet.host(), vm.id.uuid, vm.record().mode) else {
            return Ok(());
        };
        let setting = Setting { value: mode.to_string(), by_protect: true, by: fleet.sign(by) };
        let _turn = fleet.turn();
        fleet.edit(&[Edit::put(key(uuid, "mode"), encode(&setting))])?;
        vm.set_settings(fleet.settings_of(&vm.id)?);
        self.drop_own_mode(vm)
    }

    /// For `vm protect` without `--mode`. A VM that is on its way from another host keeps its mode.
    pub fn forget_mode(&self, vm: &Vm) -> Result<()> {
        let (fleet, _turn) = (&self.shared.fleet, self.shared.fleet.turn());
        let Some(uuid) = vm.id.uuid.filter(|uuid| !fleet.is_elsewhere(*uuid)) else {
            return Ok(());
        };
        if fleet.get(&key(uuid, "mode"))?.is_some_and(|setting: Setting| setting.by_protect) {
            fleet.edit(&[Edit::delete(key(uuid, "mode"))])?;
            vm.set_settings(fleet.settings_of(&vm.id)?);
        }
        Ok(())
    }

    fn drop_own_mode(&self, vm: &Vm) -> Result<()> {
        vm.change_record(|record| record.mode = None);
        self.store_vm(vm, |_| {})
    }
}
