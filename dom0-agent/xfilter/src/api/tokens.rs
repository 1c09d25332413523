//! The routes with which an operator manages owners' tokens.

use axum::Json;
use axum::extract::{Path, Query};
use axum::response::Response;
use utoipa_axum::routes;

use super::call::Call;
use super::{Routes, model};
use crate::agent::Subject;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_tokens, issue_token)).routes(routes!(revoke_token))
}

/// The tokens that have not expired.
#[utoipa::path(
    get, path = "/v1/tokens",
    params(model::TokenChoice),
    responses((status = 200, description = "Oldest first.", body = Vec<model::Token>))
)]
async fn list_tokens(call: Call, Query(choice): Query<model::TokenChoice>) -> Response {
    call.json(move |host| host.tokens(choice.vm.as_deref())).await
}

/// Issues a token for one VM.
#[utoipa::path(
    post, path = "/v1/tokens",
    request_body = model::IssueToken,
    responses((status = 200, description = "With its secret.", body = model::Issued))
)]
async fn issue_token(call: Call, Json(request): Json<model::IssueToken>) -> Response {
    call.audited("token issue", Some(request.vm.clone()), |host, subject| {
        host.issue_token(request, &subject.by).inspect(|issued| note(subject, &issued.token))
    })
    .await
}

/// Revokes a token.
#[utoipa::path(
    delete, path = "/v1/tokens/{id}",
    params(("id" = String, Path)),
    responses((status = 200, description = "As it last was.", body = model::Revoked))
)]
async fn revoke_token(call: Call, Path(id): Path<String>) -> Response {
    call.audited("token revoke", None, move |host, subject| {
        host.revoke_token(&id).inspect(|revoked| note(subject, &revoked.token))
    })
    .await
}

fn note(subject: &mut Subject, model::Token { id, uuid, label, expires, .. }: &model::Token) {
    let label = label.as_ref().map(|label| format!(" for {label}")).unwrap_or_default();
    subject.vm = Some(uuid.to_string());
    subject.detail = Some(format!("token {id}{label}, until {expires:.0}"));
}
