//! The routes about VMs.

use axum::Json;
use axum::extract::{Path, Query};
use axum::response::Response;
use utoipa_axum::routes;

use super::call::Call;
use super::{Routes, model};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_vms, protect))
        .routes(routes!(show_vm, unprotect))
        .routes(routes!(processes))
        .routes(routes!(sockets))
        .routes(routes!(profiles))
        .routes(routes!(histogram))
        .routes(routes!(explain))
        .routes(routes!(change_settings))
        .routes(routes!(forget))
}

/// The protected VMs.
#[utoipa::path(
    get, path = "/v1/vms",
    responses((status = 200, description = "By name.", body = Vec<model::Vm>))
)]
async fn list_vms(call: Call) -> Response {
    call.json(|host| Ok(host.vms())).await
}

/// Protects a VM, or changes its mode.
#[utoipa::path(
    post, path = "/v1/vms",
    request_body = model::Protect,
    responses((status = 200, description = "The VM.", body = model::Vm))
)]
async fn protect(call: Call, Json(request): Json<model::Protect>) -> Response {
    call.audited("vm protect", Some(request.name.clone()), |host, subject| {
        let vm = host.protect(request, &subject.by)?;
        (subject.vm, subject.detail) = (Some(vm.name.clone()), Some(format!("{} mode", vm.mode)));
        Ok(vm)
    })
    .await
}

/// One VM, by name, UUID or number.
#[utoipa::path(
    get, path = "/v1/vms/{name}",
    params(("name" = String, Path)),
    responses((status = 200, description = "The VM.", body = model::Vm))
)]
async fn show_vm(call: Call, Path(name): Path<String>) -> Response {
    call.json(move |host| host.vm(&name)).await
}

/// Stops filtering a VM, and keeps its rules.
#[utoipa::path(
    delete, path = "/v1/vms/{name}",
    params(("name" = String, Path)),
    responses((status = 200, description = "As it last was.", body = model::Vm))
)]
async fn unprotect(call: Call, Path(name): Path<String>) -> Response {
    call.audited("vm unprotect", Some(name.clone()), move |host, _| host.unprotect(&name)).await
}

/// Changes the settings that a VM has of its own, on whichever host it is.
#[utoipa::path(
    post, path = "/v1/vms/{name}/settings",
    params(("name" = String, Path)),
    request_body = model::ChangeSettings,
    responses((status = 200, description = "All that it has now.", body = model::VmSettings))
)]
async fn change_settings(
    call: Call,
    Path(name): Path<String>,
    Json(model::ChangeSettings { settings }): Json<model::ChangeSettings>,
) -> Response {
    if settings.is_empty() {
        return call.json(move |host| host.change_settings(&name, settings, "")).await;
    }
    call.audited("vm set", Some(name.clone()), move |host, subject| {
        let told = |(name, value): (_, &Option<String>)| {
            format!("{name} {}", value.as_deref().unwrap_or("unset"))
        };
        subject.detail = Some(settings.iter().map(told).collect::<Vec<_>>().join(", "));
        host.change_settings(&name, settings, &subject.by)
    })
    .await
}

/// A guest's processes.
#[utoipa::path(
    get, path = "/v1/vms/{name}/processes",
    params(("name" = String, Path)),
    responses((status = 200, description = "By pid.", body = Vec<model::Process>))
)]
async fn processes(call: Call, Path(name): Path<String>) -> Response {
    call.audited("ps", Some(name.clone()), move |host, _| host.processes(&name)).await
}

/// A guest's network sockets.
#[utoipa::path(
    get, path = "/v1/vms/{name}/sockets",
    params(("name" = String, Path)),
    responses((status = 200, description = "Each once.", body = Vec<model::Socket>))
)]
async fn sockets(call: Call, Path(name): Path<String>) -> Response {
    call.audited("sockets", Some(name.clone()), move |host, _| host.sockets(&name)).await
}

/// Tries the profiles for a guest's kernel.
#[utoipa::path(
    get, path = "/v1/vms/{name}/profiles",
    params(("name" = String, Path)),
    responses((status = 200, description = "One for each profile.", body = Vec<model::Trial>))
)]
async fn profiles(call: Call, Path(name): Path<String>) -> Response {
    call.audited("profile verify", Some(name.clone()), move |host, _| host.verify_profiles(&name))
        .await
}

/// The values of a header field in what a guest has sent, and its baseline.
#[utoipa::path(
    get, path = "/v1/vms/{name}/histograms/{field}",
    params(("name" = String, Path), ("field" = String, Path)),
    responses((status = 200, description = "Every bin.", body = model::Histogram))
)]
async fn histogram(call: Call, Path((name, field)): Path<(String, String)>) -> Response {
    call.json(move |host| host.histogram(&name, &field)).await
}

/// What would happen to a flow.
#[utoipa::path(
    get, path = "/v1/vms/{name}/explain",
    params(("name" = String, Path), model::Explain),
    responses((status = 200, description = "The verdict.", body = model::Explanation))
)]
async fn explain(
    call: Call,
    Path(name): Path<String>,
    Query(flow): Query<model::Explain>,
) -> Response {
    let given = [
        flow.pid.map(|pid| format!("pid {pid}")),
        flow.uid.map(|uid| format!("uid {uid}")),
        flow.comm.as_ref().map(|comm| format!("comm {comm}")),
        flow.cgroup.as_ref().map(|cgroup| format!("cgroup {cgroup}")),
    ];
    // With any of them, the guest's processes may be read.
    let Some(sender) = given.into_iter().flatten().next() else {
        return call.json(move |host| host.explain(&name, &flow)).await;
    };
    call.audited("explain", Some(name.clone()), move |host, subject| {
        subject.detail = Some(sender);
        host.explain(&name, &flow)
    })
    .await
}

/// Erases what is on record about a VM.
#[utoipa::path(
    post, path = "/v1/vms/{name}/forget",
    params(("name" = String, Path)),
    responses((status = 200, description = "What was erased.", body = model::Forgotten))
)]
async fn forget(call: Call, Path(name): Path<String>) -> Response {
    call.audited("vm forget", Some(name.clone()), move |host, _| host.forget(&name)).await
}
