//! The routes about rules.

use axum::Json;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, Query};
use axum::response::Response;
use utoipa_axum::router::UtoipaMethodRouterExt;
use utoipa_axum::routes;
use xfilter_rules::{MAX_FILE_BYTES, decode};

use super::call::Call;
use super::{Routes, model};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_rules, add_rule))
        .routes(routes!(delete_rule))
        .routes(routes!(import_rules).layer(DefaultBodyLimit::max(MAX_FILE_BYTES)))
        .routes(routes!(export_rules))
        .routes(routes!(observed_rules))
}

/// The rules in force; in a fleet, on any host.
#[utoipa::path(
    get, path = "/v1/rules",
    params(model::RuleChoice),
    responses((status = 200, description = "Oldest first.", body = Vec<model::Rule>))
)]
async fn list_rules(call: Call, Query(choice): Query<model::RuleChoice>) -> Response {
    call.json(move |host| host.rules(&choice)).await
}

/// Adds a rule.
#[utoipa::path(
    post, path = "/v1/rules",
    request_body = model::AddRule,
    responses((status = 200, description = "It is stored and in force.", body = model::Added))
)]
async fn add_rule(call: Call, Json(request): Json<model::AddRule>) -> Response {
    if request.dry_run {
        return call.json(move |host| host.add_rule(&request, "")).await;
    }
    call.audited("rule add", None, move |host, subject| {
        subject.detail = Some(request.rule.clone());
        let added = host.add_rule(&request, &subject.by)?;
        added.rules.iter().for_each(|rule| subject.concerns(rule));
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
        host.delete_rule(id).inspect(|rule| subject.concerns(rule))
    })
    .await
}

/// Adds all of a file's rules, or none.
#[utoipa::path(
    post, path = "/v1/rules/import",
    params(model::Adding),
    request_body(content = String, content_type = "text/plain"),
    responses((status = 200, description = "They are stored and in force.", body = model::Added))
)]
async fn import_rules(call: Call, Query(how): Query<model::Adding>, file: Bytes) -> Response {
    if how.dry_run {
        return call.json(move |host| host.import_rules(&decode(&file), how, "")).await;
    }
    call.audited("rule import", None, move |host, subject| {
        let added = host.import_rules(&decode(&file), how, &subject.by)?;
        let ids = || added.rules.iter().map(|rule| rule.id);
        let range =
            ids().min().zip(ids().max()).map(|(first, last)| format!(", {first} to {last}"));
        let (count, range) = (added.rules.len(), range.unwrap_or_default());
        subject.detail =
            Some(format!("{count} rules{range}{}", if how.fleet { ", for the fleet" } else { "" }));
        Ok(added)
    })
    .await
}

/// The rules in force, as a file.
#[utoipa::path(
    get, path = "/v1/rules/export",
    params(model::Export),
    responses((status = 200, description = "What import reads.", body = String, content_type = "text/plain"))
)]
async fn export_rules(call: Call, Query(choice): Query<model::Export>) -> Response {
    call.file("text/plain; charset=utf-8", move |host| host.export_rules(&choice)).await
}

/// The rules that would have been made.
#[utoipa::path(
    get, path = "/v1/rules/observed",
    params(model::RuleChoice),
    responses((status = 200, description = "Oldest first.", body = Vec<model::Rule>))
)]
async fn observed_rules(call: Call, Query(choice): Query<model::RuleChoice>) -> Response {
    call.json(move |host| host.observed_rules(&choice)).await
}
