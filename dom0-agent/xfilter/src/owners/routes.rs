//! The three things that an owner can do. The token alone says which VM they are about.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use axum::Json;
use axum::response::{IntoResponse, Response};
use hyper::http::request::Parts;
use hyper::{Method, StatusCode, header};
use tokio::sync::Semaphore;
use uuid::Uuid;
use xfilter_rules::{BookError, Entry, RuleId, VmRef};

use super::ration::Ration;
use super::views;
use crate::agent::{Host, Subject};
use crate::api::model::{self, Owner, Selection};
use crate::api::refusals::problem;
use crate::fleet::Bearer;
use crate::fleet::keys::Scope;

const REQUESTS_A_MINUTE: usize = 120;
/// After each, an attack that goes on gets a few packets out.
const LIFTS_AN_HOUR: usize = 20;
const MAX_INCIDENTS: usize = 100;
const MAX_THREADS: usize = 8;

pub struct Desk {
    host: Arc<Host>,
    requests: Ration,
    lifts: Ration,
    threads: Arc<Semaphore>,
}

fn is_liftable(entry: &Entry, vm: Uuid) -> bool {
    entry.rule.generated.is_some() && entry.rule.vm == Some(VmRef::Uuid(vm))
}

fn too_many(what: &str, wait: Duration) -> Response {
    let secs = wait.as_secs() + 1;
    let text = format!("too many {what}; try again in {secs} seconds");
    ([(header::RETRY_AFTER, secs)], problem(StatusCode::TOO_MANY_REQUESTS, &text)).into_response()
}

impl Desk {
    pub fn new(host: Arc<Host>) -> Self {
        Self {
            host,
            requests: Ration::new(REQUESTS_A_MINUTE, Duration::from_secs(60)),
            lifts: Ration::new(LIFTS_AN_HOUR, Duration::from_secs(3600)),
            threads: Arc::new(Semaphore::new(MAX_THREADS)),
        }
    }

    /// The cause of a failure is the operator's business, and may be about other VMs.
    pub async fn answer(self: Arc<Self>, head: Parts, address: IpAddr) -> Response {
        let thread = Arc::clone(&self.threads).acquire_owned().await;
        let routed = tokio::task::spawn_blocking(move || (self.route(&head, address), thread).0);
        let reply =
            routed.await.map_err(Into::into).and_then(|reply| reply).unwrap_or_else(|error| {
                tracing::warn!("host: an owner's request failed: {error:#}");
                problem(
                    StatusCode::SERVICE_UNAVAILABLE,
                    "this host cannot do that now; ask its operator",
                )
            });
        ([(header::CACHE_CONTROL, "no-store")], reply).into_response()
    }

    fn route(&self, head: &Parts, address: IpAddr) -> Result<Response> {
        let words = head
            .headers
            .get(header::AUTHORIZATION)
            .and_then(|it| it.to_str().ok()?.split_once(' '));
        let secret = words.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let Some(bearer) = self.host.bearer(secret.map_or("", |(_, secret)| secret.trim()))? else {
            let text =
                "give a token that has not expired or been revoked, as Authorization: Bearer TOKEN";
            let refusal = problem(StatusCode::UNAUTHORIZED, text);
            return Ok(([(header::WWW_AUTHENTICATE, "Bearer")], refusal).into_response());
        };
        if let Err(wait) = self.requests.take(bearer.uuid, Instant::now()) {
            return Ok(too_many("requests", wait));
        }
        let path = head.uri.path();
        let id = path.strip_prefix("/v1/rules/").and_then(|id| id.parse().ok());
        Ok(match (&head.method, path, id) {
            (&Method::GET, "/v1/incidents", _) => {
                Json(self.incidents(bearer.uuid)?).into_response()
            }
            (&Method::GET, "/v1/rules", _) => {
                let rules = self.rules(bearer.uuid)?.into_iter().map(model::Rule::from);
                Json(rules.map(views::Rule::from).collect::<Vec<_>>()).into_response()
            }
            (&Method::DELETE, _, Some(id)) => self.lift(id, bearer, address)?,
            _ => {
                let text = "there are GET /v1/incidents, GET /v1/rules and DELETE /v1/rules/ID";
                problem(StatusCode::NOT_FOUND, text)
            }
        })
    }

    /// This host's, and those of others if etcd can be reached.
    fn incidents(&self, vm: Uuid) -> Result<Vec<views::Incident>> {
        let (host, its) =
            (&self.host, Selection { vm: Some(vm.to_string()), ..Selection::default() });
        host.settle_history(false);
        let mut all =
            host.shared.history.with_store(|store| store.incidents(&its, MAX_INCIDENTS))?;
        all.extend(host.shared_incidents(Some(vm), &its, MAX_INCIDENTS).unwrap_or_default());
        all.retain(|incident| incident.uuid == Some(vm));
        all.sort_by_key(|incident| incident.time);
        all.dedup_by_key(|incident| incident.time);
        Ok(all.drain(all.len().saturating_sub(MAX_INCIDENTS)..).map(Into::into).collect())
    }

    fn rules(&self, vm: Uuid) -> Result<Vec<Entry>> {
        let (rules, is_its) = (&self.host.shared.rules, |entry: &Entry| is_liftable(entry, vm));
        if !rules.is_shared() {
            return Ok(rules.read(|book| book.entries().filter(|it| is_its(it)).cloned().collect()));
        }
        let shared = self.host.fleet_entries(Some(&[Scope::Vm(vm)]))?;
        Ok(shared.into_iter().map(|rule| rule.entry).filter(is_its).collect())
    }

    /// Others' rules, manual ones and those that do not exist all get one answer.
    fn lift(
        &self,
        id: RuleId,
        Bearer { uuid, token, label }: Bearer,
        address: IpAddr,
    ) -> Result<Response> {
        let absent = || {
            problem(StatusCode::NOT_FOUND, "the VM has no such generated rule; see GET /v1/rules")
        };
        if self.rules(uuid)?.iter().all(|entry| entry.id != id) {
            return Ok(absent());
        }
        if let Err(wait) = self.lifts.take(uuid, Instant::now()) {
            return Ok(too_many("rules lifted", wait));
        }
        let owner = Some(Owner { token, label, address });
        let subject = Subject { vm: Some(uuid.to_string()), owner, ..Subject::default() };
        let lifted = self.host.audited("rule lift", None, subject, |host, subject| {
            let which = (id, Some(Scope::Vm(uuid)));
            let rule =
                host.remove_rule(which, |it| is_liftable(it, uuid), "lifted by the owner")?;
            subject.concerns(&rule);
            host.announce("rule-lifted", &rule);
            Ok(rule)
        });
        match lifted {
            Err(error) if error.is::<BookError>() => Ok(absent()),
            rule => Ok(Json(views::Rule::from(rule?)).into_response()),
        }
    }
}
