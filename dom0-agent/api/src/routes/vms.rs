//! The routes about VMs.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail};
use axum::Json;
use axum::extract::Path;
use axum::response::Response;
use utoipa_axum::routes;
use xfilter_agent::Agent;
use xfilter_guest::Guest;
use xfilter_model::{Process, Refusal};
use xfilter_toolstack::{BareQemu, choice_for};

use crate::Routes;
use crate::call::Call;
use crate::shapes::{self, all};

const LISTING_PATIENCE: Duration = Duration::from_secs(20);

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_vms, protect))
        .routes(routes!(show_vm, unprotect))
        .routes(routes!(list_domains))
        .routes(routes!(processes))
        .routes(routes!(sockets))
        .routes(routes!(profiles))
        .routes(routes!(histogram))
        .routes(routes!(change_settings))
        .routes(routes!(forget))
}

/// The protected VMs.
#[utoipa::path(
    get, path = "/v1/vms",
    responses((status = 200, description = "By name.", body = Vec<shapes::Vm>))
)]
async fn list_vms(call: Call) -> Response {
    call.json(|agent| {
        let statuses = agent.vms.statuses(LISTING_PATIENCE).into_iter();
        let shown = statuses
            .map(|(vm, it)| it.map_or_else(|error| shapes::Vm::failed(&vm, &error), Into::into));
        Ok(shown.collect::<Vec<_>>())
    })
    .await
}

/// The domains that this host's toolstacks have, protected or not.
#[utoipa::path(
    get, path = "/v1/domains",
    responses((status = 200, description = "By name.", body = Vec<shapes::HostDomain>))
)]
async fn list_domains(call: Call) -> Response {
    call.json(|agent| {
        let (mut all, config) = (Vec::new(), agent.config.get());
        for toolstack in agent.toolstacks.installed() {
            let choice = choice_for(&config, &toolstack.machine());
            all.extend(toolstack.list()?.into_iter().map(|it| shapes::HostDomain {
                uuid: it.uuid,
                excepted:
                    choice.is_some_and(|own| own.excepts(toolstack.names(&it.name, Some(it.uuid)))),
                toolstack: toolstack.machine().as_ref().into(),
                domain: shapes::Domain::new(&it.name, Some((it.state, it.number))),
            }));
        }
        all.sort_by(|one, other| one.domain.name.cmp(&other.domain.name));
        Ok(all)
    })
    .await
}

/// Protects a VM, or changes its mode.
#[utoipa::path(
    post, path = "/v1/vms",
    request_body = shapes::Protect,
    responses((status = 200, description = "The VM.", body = shapes::Vm))
)]
async fn protect(call: Call, Json(request): Json<shapes::Protect>) -> Response {
    call.audited("vm protect", Some(request.name.clone()), move |agent, subject| {
        let shapes::Protect { name, qmp, tap, mode } = request;
        let qemu = match (qmp, tap) {
            (Some(qmp), Some(tap)) => Some(BareQemu { qmp, tap }),
            (None, None) => None,
            _ => bail!(Refusal::Invalid(
                "give both qmp and tap, or neither for a toolstack's domain".into()
            )),
        };
        let vm = shapes::Vm::from(agent.roster.protect(
            &name,
            qemu,
            mode.map(Into::into),
            &subject.by,
        )?);
        (subject.vm, subject.detail) = (Some(vm.name.clone()), Some(format!("{} mode", vm.mode)));
        Ok(vm)
    })
    .await
}

/// One VM, by name, UUID or number.
#[utoipa::path(
    get, path = "/v1/vms/{name}",
    params(("name" = String, Path)),
    responses((status = 200, description = "The VM.", body = shapes::Vm))
)]
async fn show_vm(call: Call, Path(name): Path<String>) -> Response {
    call.json(move |agent| {
        let status = agent.vms.status(&name)?;
        let rules = agent.stores.in_force.rules.in_force.entries_for(&status.vm.id);
        let unfit_rules = Some(agent.unfit_rules(rules.iter(), |vm| vm.id == status.vm.id));
        Ok(shapes::Vm { unfit_rules, ..status.into() })
    })
    .await
}

/// Stops filtering a VM, and keeps its rules.
#[utoipa::path(
    delete, path = "/v1/vms/{name}",
    params(("name" = String, Path)),
    responses((status = 200, description = "As it last was.", body = shapes::Vm))
)]
async fn unprotect(call: Call, Path(name): Path<String>) -> Response {
    call.audited("vm unprotect", Some(name.clone()), move |agent, _| {
        agent.roster.unprotect(&name).map(shapes::Vm::from)
    })
    .await
}

/// Changes the settings that a VM has of its own, on whichever host it is.
#[utoipa::path(
    post, path = "/v1/vms/{name}/settings",
    params(("name" = String, Path)),
    request_body = shapes::ChangeSettings,
    responses((status = 200, description = "All that it has now.", body = shapes::VmSettings))
)]
async fn change_settings(
    call: Call,
    Path(name): Path<String>,
    Json(shapes::ChangeSettings { settings }): Json<shapes::ChangeSettings>,
) -> Response {
    if settings.is_empty() {
        return call.json(move |agent| set(agent, &name, settings, "")).await;
    }
    call.audited("vm set", Some(name.clone()), move |agent, subject| {
        let told = |(name, value): (_, &Option<String>)| {
            format!("{name} {}", value.as_deref().unwrap_or("unset"))
        };
        subject.detail = Some(settings.iter().map(told).collect::<Vec<_>>().join(", "));
        set(agent, &name, settings, &subject.by)
    })
    .await
}

fn set(
    agent: &Agent,
    name: &str,
    changes: BTreeMap<String, Option<String>>,
    by: &str,
) -> Result<shapes::VmSettings> {
    let (vm, warning) = agent.stores.current().change_settings(name, changes, by)?;
    let settings = agent.stores.in_force.settings_of(&vm)?;
    Ok(shapes::VmSettings { vm: vm.name, settings, warnings: Vec::from_iter(warning) })
}

/// A guest's processes.
#[utoipa::path(
    get, path = "/v1/vms/{name}/processes",
    params(("name" = String, Path)),
    responses((status = 200, description = "By pid.", body = Vec<shapes::Process>))
)]
async fn processes(call: Call, Path(name): Path<String>) -> Response {
    call.audited("ps", Some(name.clone()), move |agent, _| {
        let mut processes: Vec<Process> = all(agent.vms.read_guest(&name, Guest::processes)?);
        processes.sort_by_key(|process| process.pid);
        Ok(all::<_, shapes::Process>(processes))
    })
    .await
}

/// A guest's network sockets.
#[utoipa::path(
    get, path = "/v1/vms/{name}/sockets",
    params(("name" = String, Path)),
    responses((status = 200, description = "Each once.", body = Vec<shapes::Socket>))
)]
async fn sockets(call: Call, Path(name): Path<String>) -> Response {
    call.audited("sockets", Some(name.clone()), move |agent, _| {
        agent.vms.read_guest(&name, Guest::sockets).map(all::<_, shapes::Socket>)
    })
    .await
}

/// Tries the profiles for a guest's kernel.
#[utoipa::path(
    get, path = "/v1/vms/{name}/profiles",
    params(("name" = String, Path)),
    responses((status = 200, description = "One for each profile.", body = Vec<shapes::Trial>))
)]
async fn profiles(call: Call, Path(name): Path<String>) -> Response {
    call.audited("profile verify", Some(name.clone()), move |agent, _| {
        agent.vms.verify_profiles(&name).map(all::<_, shapes::Trial>)
    })
    .await
}

/// The values of a header field in what a guest has sent, and its baseline.
#[utoipa::path(
    get, path = "/v1/vms/{name}/histograms/{field}",
    params(("name" = String, Path), ("field" = String, Path)),
    responses((status = 200, description = "Every bin.", body = shapes::Histogram))
)]
async fn histogram(call: Call, Path((name, field)): Path<(String, String)>) -> Response {
    call.json(move |agent| {
        let invalid = |cause| Refusal::Invalid(format!("{field:?} is no field: {cause}"));
        let field = field.parse().map_err(invalid)?;
        let (vm, counts, needs) = agent.vms.histogram(&name, field)?;
        Ok(shapes::Histogram::new(vm.name, field, counts, needs.learning))
    })
    .await
}

/// Erases what is on record about a VM.
#[utoipa::path(
    post, path = "/v1/vms/{name}/forget",
    params(("name" = String, Path)),
    responses((status = 200, description = "What was erased.", body = shapes::Forgotten))
)]
async fn forget(call: Call, Path(name): Path<String>) -> Response {
    call.audited("vm forget", Some(name.clone()), move |agent, _| {
        agent.forget(&name).map(shapes::Forgotten::from)
    })
    .await
}
