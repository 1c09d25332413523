//! The routes about rules.

use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, Query};
use axum::response::Response;
use utoipa_axum::router::UtoipaMethodRouterExt;
use utoipa_axum::routes;
use xfilter_agent::Agent;
use xfilter_model::RuleTable;
use xfilter_rules::{MAX_FILE_BYTES, decode};
use xfilter_rulestore::{Added, Adding, export};

use crate::Routes;
use crate::call::Call;
use crate::shapes::{self, all};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_rules, add_rule))
        .routes(routes!(delete_rule))
        .routes(routes!(import_rules).layer(DefaultBodyLimit::max(MAX_FILE_BYTES)))
        .routes(routes!(export_rules))
        .routes(routes!(observed_rules))
}

fn checked(agent: &Agent, mut added: Added) -> shapes::Added {
    added.warnings.extend(agent.unfit_rules(added.rules.iter().map(|it| &it.entry), |_| true));
    added.into()
}

/// The rules in force; in a fleet, on any host.
#[utoipa::path(
    get, path = "/v1/rules",
    params(shapes::RuleChoice),
    responses((status = 200, description = "Oldest first.", body = Vec<shapes::Rule>))
)]
async fn list_rules(call: Call, Query(choice): Query<shapes::RuleChoice>) -> Response {
    call.json(move |agent| {
        let store = agent.stores.current();
        store
            .rules(store.find(choice.vm.as_deref())?.as_ref(), choice.here)
            .map(all::<_, shapes::Rule>)
    })
    .await
}

/// Adds a rule.
#[utoipa::path(
    post, path = "/v1/rules",
    request_body = shapes::AddRule,
    responses((status = 200, description = "It is stored and in force.", body = shapes::Added))
)]
async fn add_rule(call: Call, Json(request): Json<shapes::AddRule>) -> Response {
    let shapes::AddRule { rule, ttl_secs, fleet, dry_run, force } = request;
    let (ttl, how) = (ttl_secs.map(Duration::from_secs), Adding { fleet, dry_run, force });
    if dry_run {
        return call
            .json(move |agent| {
                agent.stores.current().add_rule(&rule, ttl, how, "").map(|it| checked(agent, it))
            })
            .await;
    }
    call.audited("rule add", None, move |agent, subject| {
        subject.detail = Some(rule.clone());
        let added = agent.stores.current().add_rule(&rule, ttl, how, &subject.by)?;
        added.rules.iter().for_each(|rule| subject.concerns(rule));
        Ok(checked(agent, added))
    })
    .await
}

/// Deletes a rule.
#[utoipa::path(
    delete, path = "/v1/rules/{id}",
    params(("id" = u64, Path)),
    responses((status = 200, description = "As it last was.", body = shapes::Rule))
)]
async fn delete_rule(call: Call, Path(id): Path<u64>) -> Response {
    call.audited("rule del", None, move |agent, subject| {
        agent
            .stores
            .current()
            .delete_rule(id)
            .inspect(|rule| subject.concerns(rule))
            .map(shapes::Rule::from)
    })
    .await
}

/// Adds all of a file's rules, or none.
#[utoipa::path(
    post, path = "/v1/rules/import",
    params(shapes::Adding),
    request_body(content = String, content_type = "text/plain"),
    responses((status = 200, description = "They are stored and in force.", body = shapes::Added))
)]
async fn import_rules(call: Call, Query(how): Query<shapes::Adding>, file: Bytes) -> Response {
    if how.dry_run {
        return call
            .json(move |agent| {
                agent
                    .stores
                    .current()
                    .import_rules(&decode(&file), how.into(), "")
                    .map(|it| checked(agent, it))
            })
            .await;
    }
    call.audited("rule import", None, move |agent, subject| {
        let added = agent.stores.current().import_rules(&decode(&file), how.into(), &subject.by)?;
        let added = checked(agent, added);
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
    params(shapes::Export),
    responses((status = 200, description = "What import reads.", body = String, content_type = "text/plain"))
)]
async fn export_rules(call: Call, Query(choice): Query<shapes::Export>) -> Response {
    call.file("text/plain; charset=utf-8", move |agent| {
        let store = agent.stores.current();
        let vm = store.find(choice.vm.as_deref())?;
        let entries = match choice.fleet {
            true => agent.stores.fleet.fleet_wide_rules()?,
            false => store.own_rules(vm.as_ref())?,
        };
        Ok(export(entries, vm.as_ref()))
    })
    .await
}

/// The rules that would have been made.
#[utoipa::path(
    get, path = "/v1/rules/observed",
    params(shapes::RuleChoice),
    responses((status = 200, description = "Oldest first.", body = Vec<shapes::Rule>))
)]
async fn observed_rules(call: Call, Query(choice): Query<shapes::RuleChoice>) -> Response {
    call.json(move |agent| {
        let vm = agent.stores.current().find(choice.vm.as_deref())?;
        Ok(all::<_, shapes::Rule>(agent.stores.in_force.list(RuleTable::Observed, vm.as_ref())))
    })
    .await
}
