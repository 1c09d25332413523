//! The route that says what would happen to a flow.

use std::slice;

use anyhow::{Result, bail};
use axum::extract::{Path, Query};
use axum::response::Response;
use utoipa_axum::routes;
use xfilter_agent::Agent;
use xfilter_engine::{PartialSender, table_of};
use xfilter_inspector::printable;
use xfilter_model::{Refusal, RuleTable, with_vm_name};
use xfilter_records::journal::proto;
use xfilter_rules::{Flow, Process, Proto, RuleId, Sender, Situation};

use crate::Routes;
use crate::call::Call;
use crate::shapes::{self, Explain};

const MAX_LISTED: usize = 20;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(explain))
}

/// What would happen to a flow.
#[utoipa::path(
    get, path = "/v1/vms/{name}/explain",
    params(("name" = String, Path), shapes::Explain),
    responses((status = 200, description = "The verdict.", body = shapes::Explanation))
)]
async fn explain(
    call: Call,
    Path(name): Path<String>,
    Query(flow): Query<shapes::Explain>,
) -> Response {
    let given = [
        flow.pid.map(|pid| format!("pid {pid}")),
        flow.uid.map(|uid| format!("uid {uid}")),
        flow.comm.as_ref().map(|comm| format!("comm {comm}")),
        flow.cgroup.as_ref().map(|cgroup| format!("cgroup {cgroup}")),
        flow.exe.as_ref().map(|exe| format!("exe {exe}")),
    ];
    // With any of them, the guest's processes may be read.
    let Some(sender) = given.into_iter().flatten().next() else {
        return call.json(move |agent| answer(agent, &name, &flow)).await;
    };
    call.audited("explain", Some(name.clone()), move |agent, subject| {
        subject.detail = Some(sender);
        answer(agent, &name, &flow)
    })
    .await
}

fn answer(agent: &Agent, name: &str, request: &Explain) -> Result<shapes::Explanation> {
    let shown = |text: &Option<String>| text.as_ref().map(|text| printable(text.as_bytes()));
    let Explain { pid, uid, ref comm, ref cgroup, ref exe, .. } = *request;
    let given =
        PartialSender { pid, uid, comm: shown(comm), cgroup: shown(cgroup), exe: shown(exe) };
    let is_unknown = request.unknown_sender.unwrap_or(false);
    if is_unknown && !given.is_empty() {
        bail!(Refusal::Invalid("an unknown sender has no pid, uid, comm, cgroup or exe".into()))
    }
    let (vm, found) = agent.explain(name, flow(request)?, Some(&given).filter(|_| !is_unknown))?;
    let show = |id| {
        let (table, id) = table_of(id)?;
        let entry = agent.stores.in_force.rules.get(table).get(id)?;
        Some(with_vm_name(entry, slice::from_ref(&vm)).into())
    };
    // An observed rule's number may be that of another in force.
    let is_in_force = |id: &RuleId| matches!(table_of(*id), Some((RuleTable::InForce, _)));
    let list = |ids: Vec<RuleId>| {
        ids.into_iter().filter(is_in_force).filter_map(show).take(MAX_LISTED).collect()
    };
    Ok(shapes::Explanation {
        vm: vm.name.clone(),
        sender: describe(&found.sender, request),
        verdict: found.fate.to_string(),
        reason: found.reason,
        rule: found.rule.and_then(show),
        observed: matches!(found.rule.and_then(table_of), Some((RuleTable::Observed, _))),
        also_denied_by: list(found.also_denied_by),
        for_other_senders: list(found.for_other_senders),
        notes: found.notes,
    })
}

fn flow(request: &Explain) -> Result<(Flow, Situation), Refusal> {
    let proto = request.proto.as_deref().map_or(Ok(Proto::TCP), proto).map_err(Refusal::Invalid)?;
    if proto.has_ports() != request.port.is_some()
        && (proto.is_tcp_or_udp() || request.port.is_some())
    {
        return Err(Refusal::Invalid(
            "give a port for tcp and udp, and none for a protocol that has no ports".into(),
        ));
    }
    let (dst, dst_port) = (request.ip.to_canonical(), request.port.unwrap_or(0));
    let situation = match request.accepted {
        _ if proto == Proto::UDP && dst_port == if dst.is_ipv6() { 547 } else { 67 } => {
            Situation::Essential
        }
        Some(true) => Situation::Accepted,
        _ => Situation::Initiated,
    };
    // No rule looks at the source.
    Ok((Flow { proto, src: dst, dst, src_port: 0, dst_port }, situation))
}

fn describe(sender: &Sender, request: &Explain) -> String {
    let Sender::Process(Process { uid, comm, cgroup, exe, .. }) = sender else {
        return "unknown".into();
    };
    let parts = [
        (!comm.is_empty()).then(|| format!("\"{comm}\"")),
        request.pid.map(|pid| format!("pid {pid}")),
        (*uid != u32::MAX).then(|| format!("uid {uid}")),
        cgroup.as_ref().map(|cgroup| format!("cgroup \"{cgroup}\"")),
        exe.as_ref().map(|exe| format!("exe \"{exe}\"")),
    ];
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    if parts.is_empty() { "any".into() } else { parts.join(", ") }
}
