//! The route that finds who sent a flow.

use anyhow::Result;
use axum::extract::Query as Parameters;
use axum::response::Response;
use utoipa_axum::routes;
use xfilter_agent::Agent;
use xfilter_model::{Refusal, Selection};
use xfilter_records::journal::{
    Endpoint, LookedUp, Period, Query, endpoint, matching_incidents, proto,
};
use xfilter_rules::VmRef;

use crate::Routes;
use crate::call::Call;
use crate::shapes::{self, all};

const DEFAULT_LIMIT: usize = 20;
const MAX_LIMIT: usize = 100_000;
const MAX_SENDERS: usize = 1000;
const MAX_GAPS: usize = 100;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(lookup))
}

/// Searches the journal of flow starts.
#[utoipa::path(
    get, path = "/v1/flows",
    params(shapes::Lookup),
    responses((status = 200, description = "What was found.", body = shapes::LookedUp))
)]
async fn lookup(call: Call, Parameters(mut request): Parameters<shapes::Lookup>) -> Response {
    call.json(move |agent| {
        request.vm = request.vm.map(|it| agent.vms.on_record(&it)).transpose()?;
        look_up(agent, &request)
    })
    .await
}

fn look_up(agent: &Agent, request: &shapes::Lookup) -> Result<shapes::LookedUp> {
    let (recorder, query) = (&agent.recorder, query(request).map_err(Refusal::Invalid)?);
    let shapes::Lookup { since, until, around, .. } = *request;
    let selection = Selection { vm: request.vm.clone(), since, until };
    let LookedUp { status, since, until, found, nearest } = recorder.journal.look_up(
        &query,
        Period { since, until, around },
        recorder.collect_flows(),
    )?;
    Ok(shapes::LookedUp {
        status: status.into(),
        since,
        until,
        recording: agent.config.get().journal.enabled.0,
        matches: found.matches,
        senders: found.groups.into_iter().take(MAX_SENDERS).map(Into::into).collect(),
        flows: all(found.hits),
        nearest: nearest.map(Into::into),
        incidents: all(recorder.read_history(|db| matching_incidents(db, &selection, &query))?),
        gaps: found.gaps.into_iter().take(MAX_GAPS).map(Into::into).collect(),
        vms: found.vms.into_iter().collect(),
    })
}

fn query(request: &shapes::Lookup) -> Result<Query, String> {
    let end = |text: &Option<String>| text.as_deref().map(endpoint).transpose();
    let port = request.port.map(|port| Endpoint { net: None, port: Some(port) });
    let vm = |name: &String| VmRef::parse(name).ok_or("vm must be a VM's name, UUID or number");
    Ok(Query {
        source: end(&request.source)?.unwrap_or_default(),
        victim: end(&request.victim)?.unwrap_or_default(),
        either: end(&request.address)?.into_iter().chain(port).collect(),
        proto: request.proto.as_deref().map(proto).transpose()?,
        vm: request.vm.as_ref().map(vm).transpose()?,
        limit: Some(request.limit.unwrap_or(DEFAULT_LIMIT))
            .filter(|limit| *limit <= MAX_LIMIT)
            .ok_or_else(|| format!("the limit may be at most {MAX_LIMIT}"))?,
        ..Query::default()
    })
}
