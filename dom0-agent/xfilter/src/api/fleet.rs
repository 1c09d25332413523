//! The routes about the fleet.

use axum::extract::Path;
use axum::response::Response;
use utoipa_axum::routes;

use super::call::Call;
use super::{Routes, model};
use crate::agent::Host;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(fleet_status)).routes(routes!(leave)).routes(routes!(remove_host))
}

/// Calls every host for a report, and waits up to two seconds for them.
#[utoipa::path(
    get, path = "/v1/fleet",
    responses((status = 200, description = "The hosts, by name.", body = model::Fleet))
)]
async fn fleet_status(call: Call) -> Response {
    call.json(Host::fleet_status).await
}

/// Makes this a host on its own again, with the rules that are in force here.
#[utoipa::path(
    post, path = "/v1/fleet/leave",
    responses((status = 200, description = "What it was called.", body = model::Left))
)]
async fn leave(call: Call) -> Response {
    call.audited("fleet leave", None, |host, _| host.leave_fleet()).await
}

/// Erases a host that has gone for good, with its own rules and its records.
#[utoipa::path(
    delete, path = "/v1/fleet/hosts/{name}",
    params(("name" = String, Path)),
    responses((status = 200, description = "What was erased.", body = model::Removed))
)]
async fn remove_host(call: Call, Path(name): Path<String>) -> Response {
    call.audited("fleet remove", None, move |host, subject| {
        subject.detail = Some(name.clone());
        host.remove_host(&name)
    })
    .await
}
