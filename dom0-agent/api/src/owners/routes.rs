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
use xfilter_agent::{Agent, Audited};
use xfilter_model::{Owner, Selection};
use xfilter_rules::{BookError, RuleId};
use xfilter_rulestore::Bearer;

use super::rate_limiter::RateLimiter;
use super::views;
use crate::refusals::problem;
use crate::shapes;

const REQUESTS_A_MINUTE: usize = 120;
/// After each, an attack that goes on gets a few packets out.
const LIFTS_AN_HOUR: usize = 20;
const MAX_INCIDENTS: usize = 100;
const MAX_THREADS: usize = 8;

pub struct OwnerApi {
    agent: Arc<Agent>,
    requests: RateLimiter,
    lifts: RateLimiter,
    threads: Arc<Semaphore>,
}

fn too_many(what: &str, wait: Duration) -> Response {
    let secs = wait.as_secs() + 1;
    let text = format!("too many {what}; try again in {secs} seconds");
    ([(header::RETRY_AFTER, secs)], problem(StatusCode::TOO_MANY_REQUESTS, &text)).into_response()
}

impl OwnerApi {
    pub fn new(agent: Arc<Agent>) -> Self {
        Self {
            agent,
            requests: RateLimiter::new(REQUESTS_A_MINUTE, Duration::from_secs(60)),
            lifts: RateLimiter::new(LIFTS_AN_HOUR, Duration::from_secs(3600)),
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
        let Some(bearer) =
            self.agent.stores.current().bearer(secret.map_or("", |(_, secret)| secret.trim()))?
        else {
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
                let rules = self
                    .agent
                    .stores
                    .current()
                    .generated_for(bearer.uuid)?
                    .into_iter()
                    .map(shapes::Rule::from);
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
        let (history, fleet) = (&self.agent.recorder.history, &self.agent.stores.fleet);
        let its = Selection { vm: Some(vm.to_string()), ..Selection::default() };
        history.settle(false);
        let mut all = history.with_db(|db| db.incidents(&its, MAX_INCIDENTS))?;
        all.extend(fleet.incidents_of(Some(vm), &its, MAX_INCIDENTS).unwrap_or_default());
        all.retain(|incident| incident.uuid == Some(vm));
        all.sort_by_key(|incident| incident.time);
        all.dedup_by_key(|incident| incident.time);
        let latest = all.drain(all.len().saturating_sub(MAX_INCIDENTS)..);
        Ok(latest.map(|incident| shapes::Incident::from(incident).into()).collect())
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
        if self.agent.stores.current().generated_for(uuid)?.iter().all(|entry| entry.id != id) {
            return Ok(absent());
        }
        if let Err(wait) = self.lifts.take(uuid, Instant::now()) {
            return Ok(too_many("rules lifted", wait));
        }
        let owner = Some(Owner { token, label, address });
        let subject = Audited { vm: Some(uuid.to_string()), owner, ..Audited::default() };
        let lifted = self.agent.audited("rule lift", None, subject, |agent, subject| {
            agent.stores.current().lift_for_owner(id, uuid).inspect(|rule| subject.concerns(rule))
        });
        match lifted {
            Err(error) if error.is::<BookError>() => Ok(absent()),
            rule => Ok(Json(views::Rule::from(shapes::Rule::from(rule?))).into_response()),
        }
    }
}
