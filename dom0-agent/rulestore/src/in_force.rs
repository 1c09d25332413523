//! What holds on this host, wherever it is stored, and the VMs that it holds for.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use xfilter_model::{Act, Events, Incident, Mode, RuleEnd, Selection, VmSettings};
use xfilter_rules::{Entry, RuleId, VmId, VmRef};

use crate::{Pauses, Replica, RuleTables};

#[derive(Clone)]
pub struct LocalVm {
    pub id: VmId,
    /// What `vm protect --mode` said.
    pub own_mode: Option<Mode>,
    pub by_pattern: bool,
    /// Its guest is on this host, and is neither stopped nor on its way.
    pub runs: bool,
}

/// The VMs that this host protects.
pub trait LocalVms: Send + Sync {
    fn ids(&self) -> Vec<VmId>;

    fn id_of(&self, named: &VmRef) -> Option<VmId>;

    fn describe(&self) -> Vec<LocalVm>;

    /// The one in force, wherever that is set.
    fn mode_of(&self, vm: &VmId) -> Option<Mode>;

    /// Returns when every change so far is in force on every port.
    fn enforce(&self) -> Result<()>;

    /// For a change that the clock has made. It waits briefly, and a VM's thread reports a failure.
    fn enforce_soon(&self);

    /// Takes rules' hits from the kernel. Returns the VMs whose hits could not be had.
    fn collect_hits(&self) -> Vec<VmId>;

    fn give_settings(&self, vm: &VmId, settings: VmSettings);

    fn drop_own_mode(&self, vm: &VmId) -> Result<()>;
}

/// The incidents that generated rules belong to, and the audit log.
pub trait RuleHistory: Send + Sync {
    fn rules_ended(&self, entries: &[Entry], end: RuleEnd);

    /// Keeps incidents with their rules, which `renumber` gives these new ids.
    fn renumber_rules(&self, ids: &HashMap<RuleId, RuleId>, renumber: &mut dyn FnMut());

    /// Changes whenever anything is written. `None` while the history cannot be read.
    fn version(&self) -> Option<u64>;

    /// Of each, oldest first.
    fn latest(&self, selection: &Selection, limit: usize) -> Result<(Vec<Incident>, Vec<Act>)>;
}

pub struct InForce {
    pub rules: Arc<RuleTables>,
    pub pauses: Arc<Pauses>,
    /// It has the settings and tokens.
    pub replica: Replica,
    pub(crate) vms: Arc<dyn LocalVms>,
    pub(crate) history: Arc<dyn RuleHistory>,
    pub(crate) events: Events,
    /// Held from reading VMs' settings until they have them, so that the last to do so has the latest.
    pub(crate) giving_settings: Mutex<()>,
}

impl InForce {
    pub fn new(
        (rules, pauses, replica): (Arc<RuleTables>, Arc<Pauses>, Replica),
        vms: Arc<dyn LocalVms>,
        history: Arc<dyn RuleHistory>,
        events: Events,
    ) -> Self {
        Self { rules, pauses, replica, vms, history, events, giving_settings: Mutex::default() }
    }

    /// For a change to the rules that has been stored.
    pub(crate) fn enforce(&self, removed: &[Entry], end: RuleEnd) -> Result<()> {
        self.history.rules_ended(removed, end);
        self.vms.enforce().context("the change is stored, but not yet in force")
    }
}
