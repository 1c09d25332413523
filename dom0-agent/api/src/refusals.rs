//! Every failure is answered with a status and `{"error": TEXT}`.

use axum::Json;
use axum::body::to_bytes;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use xfilter_model::{Refusal, plain};
use xfilter_rules::{BookError, MAX_FILE_BYTES, ParseError};

use super::{MAX_JSON_BYTES, MAX_XML_BYTES};
use crate::shapes::Problem;

pub fn problem(status: StatusCode, text: &str) -> Response {
    (status, Json(Problem { error: plain(text) })).into_response()
}

pub fn of(error: &anyhow::Error) -> Response {
    let status = match (error.downcast_ref(), error.downcast_ref()) {
        (Some(Refusal::NotFound(_)), _) | (_, Some(BookError::NoSuchRule(_))) => {
            StatusCode::NOT_FOUND
        }
        (Some(Refusal::Conflict(_)), _) | (_, Some(BookError::Full)) => StatusCode::CONFLICT,
        (Some(Refusal::Invalid(_)), _) => StatusCode::BAD_REQUEST,
        (Some(Refusal::Forbidden(_)), _) => StatusCode::FORBIDDEN,
        (Some(Refusal::Unavailable(_)), _) => StatusCode::SERVICE_UNAVAILABLE,
        _ if error.is::<ParseError>() => StatusCode::BAD_REQUEST,
        _ if error.is::<xfilter_guest::Error>() => StatusCode::BAD_GATEWAY,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    problem(status, &format!("{error:#}"))
}

/// For what is refused before it reaches a route.
pub async fn explain(request: Request, next: Next) -> Response {
    let method = request.method().clone();
    let reply = next.run(request).await;
    let is_json =
        reply.headers().get(header::CONTENT_TYPE).is_some_and(|is| is == "application/json");
    if reply.status().is_success() || is_json {
        return reply;
    }
    let (head, body) = reply.into_parts();
    let text = match head.status {
        StatusCode::NOT_FOUND => "there is no such route; see /v1/openapi.json".into(),
        StatusCode::METHOD_NOT_ALLOWED => {
            format!("this route takes no {method}; see /v1/openapi.json")
        }
        StatusCode::PAYLOAD_TOO_LARGE => format!(
            "the request is too large: JSON may have {} MiB, a rule file {} MiB, and a domain's XML {} MiB",
            MAX_JSON_BYTES >> 20,
            MAX_FILE_BYTES >> 20,
            MAX_XML_BYTES >> 20
        ),
        _ => String::from_utf8_lossy(&to_bytes(body, usize::MAX).await.unwrap_or_default()).into(),
    };
    problem(head.status, &text)
}
