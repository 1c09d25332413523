//! A VM as `vm show` has it.

use anyhow::Result;
use xfilter_datapath::Hook;
use xfilter_guest::State;
use xfilter_inspector::printable;

use super::{Judge, Worker};
use crate::agent::{Machine, Vm};
use crate::api::model;

pub fn state_name(state: State) -> &'static str {
    match state {
        State::Stopped => "stopped",
        State::Starting => "starting",
        State::Running => "running",
        State::Paused | State::Migrating => "paused",
    }
}

impl Worker {
    pub fn status(&mut self) -> Result<model::Vm> {
        let (Vm { id, machine, shared, .. }, record) = (&*self.vm, self.vm.record());
        let guest = self.sight.guest();
        let phase = match &self.judge {
            _ if self.ports.is_empty() => "stopped",
            _ if self.ports.refusal().is_some() => "unfiltered",
            Some(judge) if judge.is_inspecting() => "inspection",
            _ => "detection",
        };
        let ports = self.ports.describe(self.judge.as_ref().map(|judge| &judge.datapath));
        let (qmp, tap) = match machine.clone() {
            Machine::Qemu { qmp, tap } => (qmp, tap),
            Machine::Libvirt | Machine::Xen => (
                Default::default(),
                ports.first().map(|port| port.name.clone()).unwrap_or_default(),
            ),
        };
        let (inspector, inspector_note) = match guest {
            None => (None, None),
            Some(_) if self.sight.uses_helper() => (Some("helper"), shared.helper.problem()),
            Some(guest) if guest.is_inspected_in_xen() => (Some("hypervisor"), None),
            Some(guest) => (Some("agent"), guest.why_not_in_xen().map(Into::into)),
        };
        Ok(model::Vm {
            name: id.name.clone(),
            uuid: id.uuid,
            qmp,
            tap,
            phase: phase.into(),
            mode: self.policy.mode,
            paused_until: shared.brakes.paused_until(Some(id)),
            by_pattern: record.by_pattern,
            domain: record.domain.map(|name| model::Domain {
                name: printable(name.as_bytes()),
                number: self.run.and_then(|(_, number)| number),
                state: self.run.map_or("unknown", |(state, _)| state_name(state)).into(),
            }),
            openstack: record.openstack,
            ports,
            policy: self.policy.describe(),
            settings: self.vm.settings().as_ref().clone(),
            kernel: guest.map(|guest| guest.kernel.profile.build.release.clone()),
            profile: guest.map(|guest| model::profile_name(&guest.kernel.source)),
            reason: guest.is_none().then(|| self.sight.reason().into()),
            memory: guest.map(|guest| guest.access().into()),
            inspector: inspector.map(Into::into),
            inspector_note,
            hook: if shared.hook == Hook::Tcx { "tcx" } else { "clsact" }.into(),
            counters: self.judge.as_ref().map(Judge::counters).transpose()?.unwrap_or_default(),
        })
    }
}
