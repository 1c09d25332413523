//! Refuses a query parameter that the route does not take. Overlooked, a misspelt `dry_run` would
//! make a change for real.

use std::sync::LazyLock;

use axum::extract::{MatchedPath, Request};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use utoipa::openapi::RefOr;
use utoipa::openapi::path::{Parameter, ParameterIn, Paths};

use super::refusals::problem;

static PATHS: LazyLock<Paths> = LazyLock::new(|| super::document().paths);

/// `None` if the route has no such method.
fn taken_by(method: &Method, path: &str) -> Option<Vec<&'static str>> {
    let route = PATHS.paths.get(path)?;
    let operation = match *method {
        Method::POST => &route.post,
        Method::DELETE => &route.delete,
        _ => &route.get,
    };
    let all = operation.as_ref()?.parameters.iter().flatten();
    let name = |parameter: &'static RefOr<Parameter>| match parameter {
        RefOr::T(Parameter { name, parameter_in: ParameterIn::Query, .. }) => Some(name.as_str()),
        _ => None,
    };
    Some(all.filter_map(name).collect())
}

pub async fn check(path: MatchedPath, request: Request, next: Next) -> Response {
    let given: Vec<(String, String)> =
        serde_urlencoded::from_str(request.uri().query().unwrap_or_default()).unwrap_or_default();
    if !given.is_empty()
        && let Some(taken) = taken_by(request.method(), path.as_str())
        && let Some((name, _)) = given.iter().find(|(name, _)| !taken.contains(&name.as_str()))
    {
        let taken = if taken.is_empty() { "none".into() } else { taken.join(", ") };
        let refusal = format!("unknown field `{name:.60}` in the query; this route takes {taken}");
        return problem(StatusCode::BAD_REQUEST, &refusal);
    }
    next.run(request).await
}
