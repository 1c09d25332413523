//! The HTTP API on the agent's Unix socket.

mod call;
mod fleet;
mod host;
mod jails;
pub mod model;
mod parameters;
mod records;
pub mod refusals;
mod rules;
mod tokens;
mod vms;

use std::sync::Arc;

use axum::extract::DefaultBodyLimit;
use axum::extract::connect_info::IntoMakeServiceWithConnectInfo;
use axum::{Router, middleware};
use utoipa::OpenApi;
use utoipa::openapi::{ContentBuilder, Ref, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;

use self::call::Peer;
use crate::agent::Host;

const MAX_JSON_BYTES: usize = 2 << 20;
pub const MAX_XML_BYTES: usize = 10 << 20;

type Routes = OpenApiRouter<Arc<Host>>;

#[derive(OpenApi)]
#[openapi(
    info(
        title = "xFilter",
        description = "Served on agent.sock in the run folder, which only root can open. Fields may be added to any reply."
    ),
    components(schemas(model::Problem))
)]
struct Document;

fn routes() -> Routes {
    let all = [
        vms::routes(),
        rules::routes(),
        records::routes(),
        host::routes(),
        fleet::routes(),
        tokens::routes(),
        jails::routes(),
    ];
    all.into_iter().fold(Routes::with_openapi(Document::openapi()), Routes::merge)
}

pub fn document() -> utoipa::openapi::OpenApi {
    let mut document = routes().into_openapi();
    let problem = ContentBuilder::new().schema(Some(Ref::from_schema_name("Problem"))).build();
    let refusal = ResponseBuilder::new().description("A refusal or a failure, with its cause.");
    let refusal = refusal.content("application/json", problem).build();
    for path in document.paths.paths.values_mut() {
        for operation in [&mut path.get, &mut path.post, &mut path.delete].into_iter().flatten() {
            operation.responses.responses.insert("default".into(), refusal.clone().into());
        }
    }
    document
}

pub fn service(host: Arc<Host>) -> IntoMakeServiceWithConnectInfo<Router, Peer> {
    Router::from(routes())
        .route_layer(middleware::from_fn(parameters::check))
        .layer(DefaultBodyLimit::max(MAX_JSON_BYTES))
        .layer(middleware::from_fn(refusals::explain))
        .with_state(host)
        .into_make_service_with_connect_info()
}

#[test]
fn the_openapi_file_is_current() {
    let file: serde_json::Value =
        serde_json::from_str(include_str!("../../../../docs/openapi.json")).unwrap();
    assert!(file == serde_json::to_value(document()).unwrap(), "run make openapi");
}
