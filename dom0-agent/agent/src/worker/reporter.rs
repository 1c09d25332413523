//! Passes on what the engines conclude.

use std::sync::Arc;

use parking_lot::Mutex;
use xfilter_engine::{Brake, Output};
use xfilter_model::Events;
use xfilter_records::history::{History, Note};
use xfilter_state::clock;

use crate::Vm;

pub struct Reporter {
    pub history: Arc<History>,
    pub brake: Arc<Mutex<Brake>>,
    pub events: Events,
}

impl Reporter {
    pub fn pass_on(&self, vm: &Vm, output: Output) {
        match output {
            Output::Event(event) => vm.emit(*event),
            Output::Incident(incident, packets) => {
                vm.metrics.count_incidents(&incident.detector, incident.outcome, 1);
                self.history.note(Note::Incident(incident, packets));
            }
            Output::Stopped { incident, packet } => {
                self.history.note(Note::Packet(incident, packet))
            }
            Output::RuleEnded { table, entry, how } => {
                self.history.note(Note::RuleEnded(table, entry, how));
            }
            Output::Outage => {
                let (name, settings) = (&vm.id.name, vm.config().brake.settings());
                let project = vm.protection().openstack.and_then(|openstack| openstack.project_id);
                let owner = project.as_ref().unwrap_or(name);
                let engaged = self.brake.lock().note_outage((name, owner), settings, clock::now());
                engaged.into_iter().for_each(|event| self.events.of_host(event));
            }
        }
    }
}
