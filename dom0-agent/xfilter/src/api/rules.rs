//! The routes about rules.

use axum::Json;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path};
use axum::response::Response;
use utoipa_axum::router::UtoipaMethodRouterExt;
use utoipa_axum::routes;
use xfilter_rules::{MAX_FILE_BYTES, decode};

use super::call::Call;
use super::{Routes, model};
use crate::agent::{Host, Subject};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_rules, add_rule))
        .routes(routes!(delete_rule))
        .routes(routes!(import_rules).layer(DefaultBodyLimit::max(MAX_FILE_BYTES)))
        .routes(routes!(export_rules))
        .routes(routes!(observed_rules))
}

/// The rules in force.
#[utoipa::path(
    get, path = "/v1/rules",
    responses((status = 200, description = "Oldest first.", body = Vec<model::Rule>))
)]
async fn list_rules(call: Call) -> Response {
    call.json(Host::rules).await
}

/// Adds a rule.
#[utoipa::path(
    post, path = "/v1/rules",
    request_body = model::AddRule,
    responses((status = 200, description = "It is stored and in force.", body = model::Added))
)]
async fn add_rule(call: Call, Json(request): Json<model::AddRule>) -> Response {
    call.audited("rule add", None, move |host, subject| {
        subject.detail = Some(request.rule.clone());
        let added = host.add_rule(&request)?;
        added.rules.iter().for_each(|rule| *subject = about(rule));
        Ok(added)
    })
    .await
}

/// Deletes a rule.
#[utoipa::path(
    delete, path = "/v1/rules/{id}",
    params(("id" = u64, Path)),
    responses((status = 200, description = "As it last was.", body = model::Rule))
)]
async fn delete_rule(call: Call, Path(id): Path<u64>) -> Response {
    call.audited("rule del", None, move |host, subject| {
        host.delete_rule(id).inspect(|rule| *subject = about(rule))
    })
    .await
}

/// Adds all of a file's rules, or none.
#[utoipa::path(
    post, path = "/v1/rules/import",
    request_body(content = String, content_type = "text/plain"),
    responses((status = 200, description = "They are stored and in force.", body = model::Added))
)]
async fn import_rules(call: Call, file: Bytes) -> Response {
    call.audited("rule import", None, move |host, subject| {
        let added = host.import_rules(&decode(&file))?;
        let ids = || added.rules.iter().map(|rule| rule.id);
        let range =
            ids().min().zip(ids().max()).map(|(first, last)| format!(", {first} to {last}"));
        subject.detail = Some(format!("{} rules{}", added.rules.len(), range.unwrap_or_default()));
        Ok(added)
    })
    .await
}

/// The rules in force, as a file.
#[utoipa::path(
    get, path = "/v1/rules/export",
    responses((status = 200, description = "What import reads.", body = String, content_type = "text/plain"))
)]
async fn export_rules(call: Call) -> Response {
    call.file("text/plain; charset=utf-8", |host| Ok(host.export_rules())).await
}

/// The rules that would have been made.
#[utoipa::path(
    get, path = "/v1/rules/observed",
    responses((status = 200, description = "Oldest first.", body = Vec<model::Rule>))
)]
async fn observed_rules(call: Call) -> Response {
    call.json(Host::observed_rules).await
}

fn about(rule: &model::Rule) -> Subject {
    Subject { vm: rule.vm.clone(), detail: Some(format!("rule {}: {}", rule.id, rule.text)) }
}
