//! Turns what the detector finds into events and rules.

use jiff::Timestamp;
use serde_json::{Value, json};
use xfilter_detectors::{Aim, Finding, Outcome, Symptom};
use xfilter_inspector::{Details, Task};
use xfilter_rules::Culprit;

use super::Scene;
use super::sight::Sight;
use crate::agent::shown;
use crate::api::model;

/// `candidates` hold raw sockets that could have sent the latest packets.
pub(super) fn act_on(
    scene: &Scene,
    Finding { symptom, outcome }: &Finding,
    candidates: &[Task],
    sight: &mut Sight,
) {
    let (ip, port) = match symptom.aim {
        Aim::Host(ip) => (Some(ip), None),
        Aim::Port(port) => (None, Some(port)),
        Aim::Anywhere => (None, None),
    };
    let mut details =
        json!({"detector": "portscan", "proto": symptom.proto.to_string(), "ip": ip, "port": port});
    match outcome {
        Outcome::Suspected { silent } => {
            details["count"] = json!(silent);
            scene.emit(
                "attack-suspected",
                format!("{symptom}: {silent} refused or unanswered; inspecting senders"),
                details,
            );
        }
        Outcome::Cleared => {
            scene.emit("attack-cleared", format!("{symptom}: they answered after all"), details)
        }
        Outcome::Unconfirmed => scene.emit(
            "attack-unconfirmed",
            format!("{symptom}: no one sender went on, or the network is down; no rule"),
            details,
        ),
        Outcome::Confirmed { culprit, failed } => {
            let more = match culprit {
                Culprit::Process(process) => sight.current().and_then(|guest| {
                    guest
                        .details(process.pid, process.start_ns, scene.shared.settings.command_lines)
                        .ok()
                }),
                _ => None,
            };
            let (who, sender) = describe(culprit, more.as_ref());
            details["count"] = json!(failed);
            details["sender"] = sender;
            details["candidates"] =
                json!(candidates.iter().cloned().map(model::Process::from).collect::<Vec<_>>());
            scene.emit(
                "attack-confirmed",
                format!("{symptom}: {failed} more failed, sent by {who}"),
                details,
            );
            // If the guest cannot say, no child is covered: better that than an older, innocent one.
            make_rule(
                scene,
                symptom,
                culprit,
                more.map_or(u64::MAX, |more| more.youngest_start_ns),
            );
        }
    }
}

fn describe(culprit: &Culprit, more: Option<&Details>) -> (String, Value) {
    match culprit {
        Culprit::Process(process) => {
            let parents: Vec<_> = process
                .parents
                .iter()
                .map(|parent| json!({"pid": parent.pid, "comm": parent.comm}))
                .collect();
            let sender = json!({
                "pid": process.pid,
                "uid": process.uid,
                "comm": process.comm,
                "cgroup": process.cgroup,
                "parents": parents,
                "executable": more.and_then(|more| more.executable.as_ref()),
                "command_line": more.and_then(|more| more.command_line.as_ref()),
            });
            (format!("\"{}\" (pid {}, uid {})", process.comm, process.pid, process.uid), sender)
        }
        Culprit::User { uid, cgroup } => {
            let within =
                cgroup.as_ref().map(|cgroup| format!(" in \"{cgroup}\"")).unwrap_or_default();
            (
                format!("processes of uid {uid}{within}"),
                json!({"pid": null, "uid": uid, "cgroup": cgroup}),
            )
        }
        Culprit::Unattributed => ("no sender that can be named".into(), Value::Null),
    }
}

fn make_rule(scene: &Scene, symptom: &Symptom, culprit: &Culprit, youngest_ns: u64) {
    let Scene { vm, shared } = scene;
    let settings = shared.settings.generation();
    match shared.rules.impose(|book| {
        book.generate(&vm.id, (culprit, youngest_ns), symptom.target(), &settings, Timestamp::now())
    }) {
        Ok(change) => {
            let merged: Vec<_> = change.removed.iter().map(|entry| entry.id).collect();
            let merging =
                if merged.is_empty() { String::new() } else { format!(", in place of {merged:?}") };
            for rule in
                change.added.into_iter().map(|entry| shown(entry, std::slice::from_ref(&vm.id)))
            {
                scene.emit(
                    "rule-generated",
                    format!("rule {}: {}{merging}", rule.id, rule.text),
                    json!({"rule": rule, "merged": merged}),
                );
            }
        }
        Err(reason) => scene.emit("rule-withheld", format!("{symptom}: {reason}"), Value::Null),
    }
}
