//! The routes about the fleet.

use axum::extract::Path;
use axum::response::Response;
use utoipa_axum::routes;

use crate::call::Call;
use crate::{Routes, shapes};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(fleet_status)).routes(routes!(leave)).routes(routes!(remove_host))
}

/// Calls every host for a report, and waits up to two seconds for them.
#[utoipa::path(
    get, path = "/v1/fleet",
    responses((status = 200, description = "The hosts, by name.", body = shapes::Fleet))
)]
async fn fleet_status(call: Call) -> Response {
    call.json(|agent| agent.stores.fleet.status().map(shapes::Fleet::from)).await
}

/// Makes this a host on its own again, with the rules that are in force here.
#[utoipa::path(
    post, path = "/v1/fleet/leave",
    responses((status = 200, description = "What it was called.", body = shapes::Left))
)]
async fn leave(call: Call) -> Response {
    call.audited("fleet leave", None, |agent, _| {
        agent.stores.fleet.leave().map(|(host, unsent)| shapes::Left { host, unsent })
    })
    .await
}

/// Erases a host that has gone for good, with its own rules and its records.
#[utoipa::path(
    delete, path = "/v1/fleet/hosts/{name}",
    params(("name" = String, Path)),
    responses((status = 200, description = "What was erased.", body = shapes::Removed))
)]
async fn remove_host(call: Call, Path(name): Path<String>) -> Response {
    call.audited("fleet remove", None, move |agent, subject| {
        subject.detail = Some(name.clone());
        let keys = agent.stores.fleet.remove_host(&name)?;
        Ok(shapes::Removed { host: name, keys })
    })
    .await
}
