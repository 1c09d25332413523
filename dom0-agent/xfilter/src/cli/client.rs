//! Calls the agent's API.

use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper::{Method, Request, header};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::api::model::Problem;
use crate::paths;

const PATIENCE: Duration = Duration::from_secs(90);

pub fn get<T: DeserializeOwned>(path: &str) -> Result<T> {
    decode(&request(Method::GET, path, None)?)
}

/// For callers that have something to say about an agent that hangs.
pub fn get_within<T: DeserializeOwned>(path: &str, patience: Duration) -> Result<T> {
    decode(&request_within(Method::GET, path, None, patience)?)
}

pub fn get_text(path: &str) -> Result<String> {
    Ok(String::from_utf8(request(Method::GET, path, None)?.into())?)
}

pub fn delete<T: DeserializeOwned>(path: &str) -> Result<T> {
    decode(&request(Method::DELETE, path, None)?)
}

pub fn post<T: DeserializeOwned>(path: &str, body: &impl Serialize) -> Result<T> {
    decode(&request(Method::POST, path, Some(("application/json", serde_json::to_vec(body)?)))?)
}

pub fn post_text<T: DeserializeOwned>(path: &str, text: Vec<u8>) -> Result<T> {
    decode(&request(Method::POST, path, Some(("text/plain", text)))?)
}

fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).context("cannot understand the agent's answer")
}

pub fn is_listening() -> bool {
    connect().is_ok()
}

fn connect() -> Result<UnixStream> {
    paths::with_socket_address(|address| UnixStream::connect(address)).map_err(|error| {
        let advice = if error.kind() == ErrorKind::PermissionDenied {
            "run this as root"
        } else {
            "start it with xfilter agent"
        };
        anyhow!("cannot reach the agent at {:?} ({error}); {advice}", paths::socket())
    })
}

fn request(method: Method, path: &str, body: Option<(&str, Vec<u8>)>) -> Result<Bytes> {
    request_within(method, path, body, PATIENCE)
}

fn request_within(
    method: Method,
    path: &str,
    body: Option<(&str, Vec<u8>)>,
    patience: Duration,
) -> Result<Bytes> {
    let stream = connect()?;
    stream.set_nonblocking(true)?;
    let (content_type, body) = body.unwrap_or(("text/plain", Vec::new()));
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header(header::HOST, "localhost")
        .header(header::CONTENT_TYPE, content_type)
        .body(Full::new(Bytes::from(body)))?;
    let exchange = async {
        let stream = TokioIo::new(tokio::net::UnixStream::from_std(stream)?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        tokio::spawn(connection);
        let response = sender.send_request(request).await?;
        anyhow::Ok((response.status(), response.into_body().collect().await?.to_bytes()))
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (status, body) = runtime
        .block_on(async { tokio::time::timeout(patience, exchange).await })
        .map_err(|_| anyhow!("the agent has not answered in {} seconds", patience.as_secs()))?
        .map_err(|error| anyhow!("the agent went away: {error:#}"))?;
    if status.is_success() {
        return Ok(body);
    }
    match serde_json::from_slice::<Problem>(&body) {
        Ok(problem) => bail!(problem.error),
        Err(_) => bail!("the agent answered {status}: {}", String::from_utf8_lossy(&body)),
    }
}
