//! The routes about what has happened.

use std::time::Duration;

use axum::Json;
use axum::extract::{Path, Query};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::call::Call;
use super::{Routes, model};
use crate::history;

const MAX_WAIT_SECS: u64 = 60;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(incidents))
        .routes(routes!(incident))
        .routes(routes!(capture))
        .routes(routes!(report))
        .routes(routes!(summary))
        .routes(routes!(lookup))
        .routes(routes!(audit))
        .routes(routes!(events))
}

/// The latest incidents.
#[utoipa::path(
    get, path = "/v1/incidents",
    params(model::Selection),
    responses((status = 200, description = "Oldest first.", body = Vec<model::Incident>))
)]
async fn incidents(call: Call, Query(selection): Query<model::Selection>) -> Response {
    call.json(move |host| host.incidents(&selection)).await
}

/// One incident, with its timeline.
#[utoipa::path(
    get, path = "/v1/incidents/{id}",
    params(("id" = u64, Path)),
    responses((status = 200, description = "The incident.", body = model::Incident))
)]
async fn incident(call: Call, Path(id): Path<u64>) -> Response {
    call.json(move |host| Ok(host.incident(id)?.0)).await
}

/// The headers of an incident's packets.
#[utoipa::path(
    get, path = "/v1/incidents/{id}/pcapng",
    params(("id" = u64, Path)),
    responses((status = 200, description = "A pcapng file.", body = String, content_type = "application/x-pcapng"))
)]
async fn capture(call: Call, Path(id): Path<u64>) -> Response {
    call.file("application/x-pcapng", move |host| Ok(host.incident(id)?.1)).await
}

/// A page for the VM's owner.
#[utoipa::path(
    get, path = "/v1/incidents/{id}/report",
    params(("id" = u64, Path)),
    responses((status = 200, description = "It is self-contained.", body = String, content_type = "text/html"))
)]
async fn report(call: Call, Path(id): Path<u64>) -> Response {
    call.file("text/html; charset=utf-8", move |host| {
        host.incident(id).map(|(incident, capture)| history::report(&incident, &capture))
    })
    .await
}

/// Incidents, counted by VM and detector.
#[utoipa::path(
    get, path = "/v1/summary",
    params(model::Selection),
    responses((status = 200, description = "The most blocked first.", body = Vec<model::SummaryRow>))
)]
async fn summary(call: Call, Query(selection): Query<model::Selection>) -> Response {
    call.json(move |host| host.summary(&selection)).await
}

/// Searches the journal of flow starts.
#[utoipa::path(
    get, path = "/v1/flows",
    params(model::Lookup),
    responses((status = 200, description = "What was found.", body = model::LookedUp))
)]
async fn lookup(call: Call, Query(request): Query<model::Lookup>) -> Response {
    call.json(move |host| host.lookup(&request)).await
}

/// Who changed what, and who looked into a guest.
#[utoipa::path(
    get, path = "/v1/audit",
    params(model::Selection),
    responses((status = 200, description = "Oldest first.", body = Vec<model::Act>))
)]
async fn audit(call: Call, Query(selection): Query<model::Selection>) -> Response {
    call.json(move |host| host.audit_log(&selection)).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Since {
    /// The last `seq` that has been seen.
    #[serde(default)]
    after: u64,
    /// How long to wait for news, up to 60.
    #[serde(default)]
    wait_secs: u64,
}

/// The latest events since the agent started.
#[utoipa::path(
    get, path = "/v1/events",
    params(Since),
    responses((status = 200, description = "Oldest first.", body = Vec<model::Event>))
)]
async fn events(call: Call, Query(since): Query<Since>) -> Response {
    let patience = Duration::from_secs(since.wait_secs.min(MAX_WAIT_SECS));
    Json(call.host.shared.events.after(since.after, patience).await).into_response()
}
