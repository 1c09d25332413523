//! Takes jails' lines to the detectors, and answers what they ask about the guest.

use std::net::SocketAddr;
use std::time::Duration;

use serde_json::json;
use xfilter_datapath::{Datapath, now};
use xfilter_detectors::{GuestView, LogLine};
use xfilter_inspector::{Origin, Query};
use xfilter_rules::{Flow, Question, Sender, Situation, Target, Verdict, decide_among};

use super::{Judge, SLICE};
use crate::agent::Vm;
use crate::worker::lookups::Lookups;
use crate::worker::ruleset::Ruleset;
use crate::worker::sight::Sight;

impl Judge {
    pub fn take_tips(&mut self, tips: &[LogLine], sight: &mut Sight) {
        let deadline = now() + SLICE;
        for tip in tips {
            if self.ruleset.exempts_all_of(&tip.target) {
                continue;
            }
            let may_look_up = now() < deadline;
            let Self { vm, datapath, ruleset, lookups, detectors, .. } = self;
            let cases = detectors.suspicions().count();
            detectors.take_log_line(
                tip,
                now(),
                &mut Guest { vm, datapath, ruleset, lookups, sight, may_look_up },
            );
            if detectors.has_findings() {
                if detectors.suspicions().count() > cases {
                    let message = format!("jail {}: its lines name the VM", tip.jail);
                    vm.emit("jail-inspects", message, json!({"jail": &*tip.jail}));
                }
                self.catch_up(sight);
            }
        }
    }

    /// A flow that outlives an agent shows the next no attempt.
    pub(super) fn recall_addresses(&mut self) {
        if !self.has_recalled_addresses && !self.vm.shared.config().jails.is_empty() {
            self.has_recalled_addresses = true;
            for (flow, is_answered) in self.datapath.flows.opened_by_guest() {
                self.vm.addresses.note(flow.src, is_answered);
            }
        }
    }
}

struct Guest<'a> {
    vm: &'a Vm,
    datapath: &'a Datapath,
    ruleset: &'a Ruleset,
    lookups: &'a mut Lookups,
    sight: &'a mut Sight,
    /// Held packets must not wait long for a guest that is slow to read.
    may_look_up: bool,
}

impl GuestView for Guest<'_> {
    fn flows(&mut self, target: &Target) -> Vec<Flow> {
        let flows = self.datapath.flows.opened_by_guest().map(|(flow, _)| flow);
        flows.filter(|flow| target.matches(flow) && !self.ruleset.exempts(flow)).collect()
    }

    fn sender(&mut self, flow: &Flow, held_for: Duration) -> Option<Sender> {
        if !self.may_look_up && !held_for.is_zero() {
            return Some(Sender::Unknown);
        }
        let (src, dst) =
            (SocketAddr::new(flow.src, flow.src_port), SocketAddr::new(flow.dst, flow.dst_port));
        let query =
            Query { proto: flow.proto.number(), src, dst, syn: None, origin: Origin::NotRaw };
        let found = self.lookups.find_past(
            self.vm,
            self.sight,
            (flow, query),
            now().saturating_sub(held_for),
        )?;
        let question = Question {
            flow: *flow,
            situation: Situation::Initiated,
            opens: false,
            distrusts_unknown: false,
        };
        let verdict = decide_among(self.ruleset.rules(), &question, &found.sender, &found.suspects);
        if found.accepted || verdict != Verdict::Pass {
            return Some(Sender::Kernel);
        }
        Some(found.sender)
    }

    fn is_partly_exempt(&self, target: &Target) -> bool {
        self.ruleset.exempts_some_of(target)
    }
}
