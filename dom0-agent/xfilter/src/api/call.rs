//! What every route starts from: the host, and who is calling.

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

use super::model::Caller;
use super::refusals;
use crate::agent::{Host, Subject};

#[derive(Clone)]
pub struct Peer(Option<UCred>);

impl Connected<IncomingStream<'_, UnixListener>> for Peer {
    fn connect_info(stream: IncomingStream<'_, UnixListener>) -> Self {
        Self(stream.io().peer_cred().ok())
    }
}

pub struct Call {
    pub host: Arc<Host>,
    peer: UCred,
}

impl FromRequestParts<Arc<Host>> for Call {
    type Rejection = (StatusCode, &'static str);

    async fn from_request_parts(
        parts: &mut Parts,
        host: &Arc<Host>,
    ) -> Result<Self, Self::Rejection> {
        let peer = parts.extensions.get::<ConnectInfo<Peer>>().and_then(|peer| peer.0.0);
        let peer = peer.ok_or((StatusCode::FORBIDDEN, "the kernel does not say who is calling"))?;
        Ok(Self { host: Arc::clone(host), peer })
    }
}

impl Call {
    pub async fn json<T: Serialize>(
        self,
        work: impl FnOnce(&Host) -> Result<T> + Send + 'static,
    ) -> Response {
        self.run(|host| work(host).map(Json)).await
    }

    pub async fn file<T>(
        self,
        content_type: &'static str,
        work: impl FnOnce(&Host) -> Result<T> + Send + 'static,
    ) -> Response
    where
        T: IntoResponse,
    {
        self.run(move |host| Ok(([(header::CONTENT_TYPE, content_type)], work(host)?))).await
    }

    /// For a change, or a read of guest memory.
    pub async fn audited<T: Serialize>(
        self,
        action: &'static str,
        vm: Option<String>,
        work: impl FnOnce(&Host, &mut Subject) -> Result<T> + Send + 'static,
    ) -> Response {
        let pid = self.peer.pid().and_then(|pid| pid.try_into().ok()).filter(|pid| *pid != 0);
        let (uid, subject) = (self.peer.uid(), Subject { vm, ..Subject::default() });
        self.json(move |host| host.audited(action, Some(Caller::identify(uid, pid)), subject, work))
            .await
    }

    /// The work runs to its end even if the client hangs up, so nothing is left half applied.
    async fn run<T: IntoResponse>(
        self,
        work: impl FnOnce(&Host) -> Result<T> + Send + 'static,
    ) -> Response {
        let reply = move || work(&self.host).map(IntoResponse::into_response);
        match tokio::task::spawn_blocking(reply).await {
            Ok(Ok(reply)) => reply,
            Ok(Err(error)) => refusals::of(&error),
            Err(panic) => refusals::of(&panic.into()),
        }
    }
}
