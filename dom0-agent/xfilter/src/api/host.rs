//! The routes about the host as a whole.

use axum::Json;
use axum::body::Bytes;
use axum::extract::DefaultBodyLimit;
use axum::response::Response;
use utoipa_axum::router::UtoipaMethodRouterExt;
use utoipa_axum::routes;

use super::call::Call;
use super::{MAX_XML_BYTES, Routes, document, model};
use crate::agent::Host;
use crate::metrics::CONTENT_TYPE;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(status))
        .routes(routes!(reload))
        .routes(routes!(pause))
        .routes(routes!(resume))
        .routes(routes!(domain_starts).layer(DefaultBodyLimit::max(MAX_XML_BYTES)))
        .routes(routes!(vif_starts))
        .routes(routes!(metrics))
        .routes(routes!(openapi))
}

/// The agent's state.
#[utoipa::path(
    get, path = "/v1/host",
    responses((status = 200, description = "The state.", body = model::Host))
)]
async fn status(call: Call) -> Response {
    call.json(|host| Ok(host.status())).await
}

/// Reads the configuration again. If it is bad, the running one stays.
#[utoipa::path(
    post, path = "/v1/config/reload",
    responses((status = 200, description = "It is in force.", body = model::Host))
)]
async fn reload(call: Call) -> Response {
    call.audited("config reload", None, |host, _| host.reload()).await
}

/// Suspends enforcement for a time.
#[utoipa::path(
    post, path = "/v1/pause",
    request_body = model::Pause,
    responses((status = 200, description = "The pause.", body = model::Paused))
)]
async fn pause(call: Call, Json(request): Json<model::Pause>) -> Response {
    call.audited("pause", request.vm.clone(), |host, subject| {
        subject.detail = {
            let whom = if request.fleet { "the fleet, " } else { "" };
            Some(format!("{whom}for {} seconds", request.for_secs))
        };
        host.pause(request, &subject.by)
    })
    .await
}

/// Ends a VM's pause, or the fleet's, or those of the host and its VMs and the brake.
#[utoipa::path(
    post, path = "/v1/resume",
    request_body = model::Resume,
    responses((status = 200, description = "What pause is left.", body = model::Paused))
)]
async fn resume(call: Call, Json(request): Json<model::Resume>) -> Response {
    call.audited("resume", request.vm.clone(), |host, subject| {
        subject.detail = request.fleet.then(|| "the fleet".into());
        host.resume(request, &subject.by)
    })
    .await
}

/// For libvirt's hook: takes the XML of a domain that is about to start.
#[utoipa::path(
    post, path = "/v1/libvirt/starting",
    request_body(content = String, content_type = "text/plain"),
    responses((status = 200, description = "Whether it is protected.", body = bool, content_type = "application/json"))
)]
async fn domain_starts(call: Call, xml: Bytes) -> Response {
    call.json(move |host| host.domain_starts(&String::from_utf8_lossy(&xml))).await
}

/// For the hook in Xen's vif scripts: filters the ports that a domain has by now.
#[utoipa::path(
    post, path = "/v1/xen/starting",
    request_body = model::StartingVif,
    responses((status = 200, description = "Whether it is protected.", body = bool, content_type = "application/json"))
)]
async fn vif_starts(call: Call, Json(vif): Json<model::StartingVif>) -> Response {
    call.json(move |host| host.vif_starts(vif.domain)).await
}

/// The Prometheus metrics.
#[utoipa::path(
    get, path = "/metrics",
    responses((status = 200, description = "In the text format.", body = String, content_type = "text/plain"))
)]
async fn metrics(call: Call) -> Response {
    call.file(CONTENT_TYPE, Host::metrics).await
}

/// This description.
#[utoipa::path(
    get, path = "/v1/openapi.json",
    responses((status = 200, description = "OpenAPI 3.1.", body = Object))
)]
async fn openapi(call: Call) -> Response {
    call.json(|_| Ok(document())).await
}
