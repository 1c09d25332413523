//! Serves `/metrics` on the network, and nothing else.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::response::{IntoResponse, Response};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Instant, timeout};
use xfilter_agent::Agent;

use super::CONTENT_TYPE;
use crate::listener::Listener;

const MAX_CLIENTS: usize = 32;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const CLIENT_TIME: Duration = Duration::from_secs(10);
/// A scrape wakes every VM's thread, so however often it is asked for, it is made at most this often.
const FRESH_FOR: Duration = Duration::from_secs(1);

type Latest = Arc<Mutex<Option<(Instant, String)>>>;

/// Follows the configuration, for ever.
pub async fn listen(agent: Arc<Agent>) {
    let (clients, latest) = (Arc::new(Semaphore::new(MAX_CLIENTS)), Latest::default());
    let mut listener = Listener::default();
    loop {
        let wanted = agent.config.get().metrics.listen.map(|listen| listen.0);
        agent.metrics_listener.note(listener.follow(wanted, "metrics").await);
        let Some((stream, _)) = listener.accept().await else { continue };
        let Ok(turn) = Arc::clone(&clients).try_acquire_owned() else { continue };
        let served = timeout(CLIENT_TIME, serve(stream, Arc::clone(&agent), Arc::clone(&latest)));
        tokio::spawn(async { (served.await, turn) });
    }
}

async fn serve(stream: TcpStream, agent: Arc<Agent>, latest: Latest) {
    let service = service_fn(|request: hyper::Request<_>| {
        let is_known = (request.method(), request.uri().path()) == (&Method::GET, "/metrics");
        let (agent, latest) = (Arc::clone(&agent), Arc::clone(&latest));
        async move {
            Ok::<_, Infallible>(match is_known {
                true => scrape(agent, latest).await,
                false => {
                    (StatusCode::NOT_FOUND, "only GET /metrics is served here\n").into_response()
                }
            })
        }
    });
    let mut server = http1::Builder::new();
    server.keep_alive(false).max_buf_size(MAX_REQUEST_BYTES);
    let _ = server.serve_connection(TokioIo::new(stream), service).await;
}

async fn scrape(agent: Arc<Agent>, latest: Latest) -> Response {
    // The lock goes with the work, so a client that hangs up does not start a second scrape.
    let mut latest = latest.lock_owned().await;
    let text = tokio::task::spawn_blocking(move || {
        latest.take_if(|(made, _)| made.elapsed() >= FRESH_FOR);
        if latest.is_none() {
            *latest = super::scrape(&agent).ok().map(|text| (Instant::now(), text));
        }
        latest.as_ref().map(|(_, text)| text.clone())
    });
    match text.await {
        Ok(Some(text)) => ([(header::CONTENT_TYPE, CONTENT_TYPE)], text).into_response(),
        _ => (StatusCode::INTERNAL_SERVER_ERROR, "xfilter metrics tells why\n").into_response(),
    }
}
