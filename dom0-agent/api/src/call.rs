//! What every route starts from: the agent, and who is calling.

use std::sync::Arc;

use anyhow::Result;
use axum::Json;
use axum::extract::FromRequestParts;
use axum::extract::connect_info::{ConnectInfo, Connected};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::serve::IncomingStream;
use serde::Serialize;
use tokio::net::UnixListener;
use tokio::net::unix::UCred;
use xfilter_agent::{Agent, Audited, identify};

use super::refusals;

#[derive(Clone)]
pub struct Peer(Option<UCred>);

impl Connected<IncomingStream<'_, UnixListener>> for Peer {
    fn connect_info(stream: IncomingStream<'_, UnixListener>) -> Self {
        Self(stream.io().peer_cred().ok())
    }
}

pub struct Call {
    pub agent: Arc<Agent>,
    peer: UCred,
}

impl FromRequestParts<Arc<Agent>> for Call {
    type Rejection = (StatusCode, &'static str);

    async fn from_request_parts(
        parts: &mut Parts,
        agent: &Arc<Agent>,
    ) -> Result<Self, Self::Rejection> {
        let peer = parts.extensions.get::<ConnectInfo<Peer>>().and_then(|peer| peer.0.0);
        let peer = peer.ok_or((StatusCode::FORBIDDEN, "the kernel does not say who is calling"))?;
        Ok(Self { agent: Arc::clone(agent), peer })
    }
}

impl Call {
    pub async fn json<T: Serialize>(
        self,
        work: impl FnOnce(&Agent) -> Result<T> + Send + 'static,
    ) -> Response {
        self.run(|agent| work(agent).map(Json)).await
    }

    pub async fn file<T>(
        self,
        content_type: &'static str,
        work: impl FnOnce(&Agent) -> Result<T> + Send + 'static,
    ) -> Response
    where
        T: IntoResponse,
    {
        self.run(move |agent| Ok(([(header::CONTENT_TYPE, content_type)], work(agent)?))).await
    }

    /// For a change, or a read of guest memory.
    pub async fn audited<T: Serialize>(
        self,
        action: &'static str,
        vm: Option<String>,
        work: impl FnOnce(&Agent, &mut Audited) -> Result<T> + Send + 'static,
    ) -> Response {
        let pid = self.peer.pid().and_then(|pid| pid.try_into().ok()).filter(|pid| *pid != 0);
        let (uid, subject) = (self.peer.uid(), Audited { vm, ..Audited::default() });
        self.json(move |agent| agent.audited(action, Some(identify(uid, pid)), subject, work)).await
    }

    /// The work runs to its end even if the client hangs up, so nothing is left half applied.
    async fn run<T: IntoResponse>(
        self,
        work: impl FnOnce(&Agent) -> Result<T> + Send + 'static,
    ) -> Response {
        let reply = move || work(&self.agent).map(IntoResponse::into_response);
        match tokio::task::spawn_blocking(reply).await {
            Ok(Ok(reply)) => reply,
            Ok(Err(error)) => refusals::of(&error),
            Err(panic) => refusals::of(&panic.into()),
        }
    }
}
