//! The routes for jails and their bans.

use std::net::IpAddr;

use axum::extract::{Path, Query};
use axum::response::Response;
use utoipa_axum::routes;

use super::call::Call;
use super::{Routes, model};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_jails)).routes(routes!(list_bans)).routes(routes!(unban))
}

/// The jails, with what they have read and done.
#[utoipa::path(
    get, path = "/v1/jails",
    responses((status = 200, description = "As the configuration orders them.", body = Vec<model::Jail>))
)]
async fn list_jails(call: Call) -> Response {
    call.json(|host| Ok(host.jails())).await
}

/// The bans in force.
#[utoipa::path(
    get, path = "/v1/bans",
    params(model::BanChoice),
    responses((status = 200, description = "Those that end last come first.", body = Vec<model::Ban>))
)]
async fn list_bans(call: Call, Query(choice): Query<model::BanChoice>) -> Response {
    call.json(move |host| host.bans(&choice)).await
}

/// Lifts an address's bans, on every interface.
#[utoipa::path(
    delete, path = "/v1/bans/{address}",
    params(("address" = String, Path)),
    responses((status = 200, description = "As they last were.", body = Vec<model::Ban>))
)]
async fn unban(call: Call, Path(address): Path<IpAddr>) -> Response {
    call.audited("jail unban", None, move |host, subject| {
        subject.detail = Some(address.to_string());
        host.unban(address)
    })
    .await
}
