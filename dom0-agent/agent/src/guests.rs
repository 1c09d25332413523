//! An operator's looks into a guest. They run on the caller's thread, so that they delay no verdict.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use xfilter_detectors::Needs;
use xfilter_engine::FieldCounts;
use xfilter_guest::{Guest, Trial};
use xfilter_model::{Field, Refusal};
use xfilter_rules::VmId;

use crate::Vms;
use crate::worker::{Handle, INTROSPECTION_OFF, sources_for};

impl Vms {
    fn readable(&self, name: &str) -> Result<Arc<Handle>> {
        let handle = self.find(name)?;
        if !handle.vm.policy().reads_memory() {
            bail!(Refusal::Conflict(format!("{}: {INTROSPECTION_OFF}", handle.vm.id.name)));
        }
        Ok(handle)
    }

    pub fn read_guest<T>(
        &self,
        name: &str,
        read: impl FnOnce(&mut Guest) -> Result<T, xfilter_inspector::Error>,
    ) -> Result<T> {
        let handle = self.readable(name)?;
        let list = || {
            let mut guest = handle.call(|worker| Ok(worker.view()))?()?;
            anyhow::Ok(read(&mut guest)?)
        };
        list().with_context(|| handle.vm.id.name.clone())
    }

    pub fn verify_profiles(&self, name: &str) -> Result<Vec<Trial>> {
        let vm = &self.readable(name)?.vm;
        let verify = || {
            let sources = sources_for(vm, vm.policy().backend);
            anyhow::Ok(xfilter_guest::verify(&mut *vm.reach().hardware?, &sources)?)
        };
        verify().with_context(|| vm.id.name.clone())
    }

    /// With what the VM's detectors ask of the datapath.
    pub fn histogram(&self, name: &str, field: Field) -> Result<(VmId, FieldCounts, Needs)> {
        let handle = self.find(name)?;
        let (counts, needs) = handle.call(move |worker| worker.histogram(field))?;
        Ok((handle.vm.id.clone(), counts, needs))
    }
}
