//! The HTTP API on the agent's Unix socket.

pub mod model;

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use xfilter_rules::{BookError, MAX_FILE_BYTES, ParseError, RuleId, decode};

use crate::agent::{Host, Refusal};

const MAX_WAIT_SECS: u64 = 60;
pub const MAX_XML_BYTES: usize = 10 << 20;

type Agent = State<Arc<Host>>;

pub fn router(host: Arc<Host>) -> Router {
    Router::new()
        .route("/v1/vms", get(|host: Agent| answer(host, Host::vms)).post(protect))
        .route("/v1/vms/{name}", get(vm).delete(unprotect))
        .route("/v1/vms/{name}/processes", get(processes))
        .route("/v1/vms/{name}/sockets", get(sockets))
        .route("/v1/vms/{name}/profiles", get(profiles))
        .route("/v1/rules", get(|host: Agent| answer(host, Host::rules)).post(add_rule))
        .route("/v1/rules/{id}", delete(delete_rule))
        .route("/v1/rules/import", post(import_rules).layer(DefaultBodyLimit::max(MAX_FILE_BYTES)))
        .route("/v1/rules/export", get(export_rules))
        .route("/v1/rules/observed", get(|host: Agent| answer(host, Host::observed_rules)))
        .route("/v1/host", get(|host: Agent| answer(host, |host| Ok(host.status()))))
        .route("/v1/config/reload", post(|host: Agent| answer(host, Host::reload)))
        .route("/v1/pause", post(pause))
        .route("/v1/resume", post(resume))
        .route(
            "/v1/libvirt/starting",
            post(domain_starts).layer(DefaultBodyLimit::max(MAX_XML_BYTES)),
        )
        .route("/v1/events", get(events))
        .with_state(host)
}

async fn protect(host: Agent, Json(request): Json<model::Protect>) -> Response {
    answer(host, |host| host.protect(request)).await
}

async fn vm(host: Agent, Path(name): Path<String>) -> Response {
    answer(host, move |host| host.vm(&name)).await
}

async fn unprotect(host: Agent, Path(name): Path<String>) -> Response {
    answer(host, move |host| host.unprotect(&name)).await
}

async fn processes(host: Agent, Path(name): Path<String>) -> Response {
    answer(host, move |host| host.processes(&name)).await
}

async fn sockets(host: Agent, Path(name): Path<String>) -> Response {
    answer(host, move |host| host.sockets(&name)).await
}

async fn profiles(host: Agent, Path(name): Path<String>) -> Response {
    answer(host, move |host| host.verify_profiles(&name)).await
}

async fn add_rule(host: Agent, Json(request): Json<model::AddRule>) -> Response {
    answer(host, move |host| host.add_rule(&request)).await
}

async fn delete_rule(host: Agent, Path(id): Path<RuleId>) -> Response {
    answer(host, move |host| host.delete_rule(id)).await
}

async fn import_rules(host: Agent, file: Bytes) -> Response {
    answer(host, move |host| host.import_rules(&decode(&file))).await
}

async fn pause(host: Agent, Json(request): Json<model::Pause>) -> Response {
    answer(host, |host| host.pause(request)).await
}

async fn resume(host: Agent, Json(request): Json<model::Resume>) -> Response {
    answer(host, |host| host.resume(request)).await
}

async fn domain_starts(host: Agent, xml: Bytes) -> Response {
    answer(host, move |host| host.domain_starts(&String::from_utf8_lossy(&xml))).await
}

async fn export_rules(State(host): Agent) -> Response {
    blocking(move || Ok(host.export_rules())).await
}

#[derive(Deserialize)]
struct Since {
    #[serde(default)]
    after: u64,
    #[serde(default)]
    wait_secs: u64,
}

async fn events(State(host): Agent, Query(since): Query<Since>) -> Json<Vec<model::Event>> {
    Json(
        host.shared
            .events
            .after(since.after, Duration::from_secs(since.wait_secs.min(MAX_WAIT_SECS)))
            .await,
    )
}

async fn answer<T: Serialize + Send + 'static>(
    State(host): Agent,
    work: impl FnOnce(&Host) -> anyhow::Result<T> + Send + 'static,
) -> Response {
    blocking(move || work(&host).map(Json)).await
}

/// The work runs to its end even if the client hangs up, so nothing is left half applied.
async fn blocking<T: IntoResponse + Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> Response {
    let error = match tokio::task::spawn_blocking(work).await {
        Ok(Ok(reply)) => return reply.into_response(),
        Ok(Err(error)) => error,
        Err(panic) => panic.into(),
    };
    (status_of(&error), Json(model::Problem { error: format!("{error:#}") })).into_response()
}

fn status_of(error: &anyhow::Error) -> StatusCode {
    match (error.downcast_ref(), error.downcast_ref()) {
        (Some(Refusal::NotFound(_)), _) | (_, Some(BookError::NoSuchRule(_))) => {
            StatusCode::NOT_FOUND
        }
        (Some(Refusal::Conflict(_)), _) | (_, Some(BookError::Full)) => StatusCode::CONFLICT,
        (Some(Refusal::Invalid(_)), _) => StatusCode::BAD_REQUEST,
        _ if error.is::<ParseError>() => StatusCode::BAD_REQUEST,
        _ if error.is::<xfilter_guest::Error>() => StatusCode::BAD_GATEWAY,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}
