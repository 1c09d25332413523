//! Calls the agent's API.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper::http::response::Parts;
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

pub fn get_bytes(path: &str) -> Result<Bytes> {
    request(Method::GET, path, None)
}

pub fn with_query(path: &str, query: &impl Serialize) -> Result<String> {
    Ok(format!("{path}?{}", serde_urlencoded::to_string(query)?).trim_end_matches('?').into())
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
    paths::with_address_of(&paths::socket(), |address| UnixStream::connect(address)).map_err(
        |error| {
            let advice = if error.kind() == ErrorKind::PermissionDenied {
                "run this as root"
            } else {
                "start it with xfilter agent"
            };
            anyhow!("cannot reach the agent at {:?} ({error}); {advice}", paths::socket())
        },
    )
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
        .method(&method)
        .uri(path)
        .header(header::HOST, "localhost")
        .header(header::CONTENT_TYPE, content_type)
        .body(Full::new(Bytes::from(body)))?;
    let exchange = async {
        let stream = TokioIo::new(tokio::net::UnixStream::from_std(stream)?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        tokio::spawn(connection);
        let (head, body) = sender.send_request(request).await?.into_parts();
        anyhow::Ok((head, body.collect().await?.to_bytes()))
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (head, body) = runtime
        .block_on(async { tokio::time::timeout(patience, exchange).await })
        .map_err(|_| anyhow!("the agent has not answered in {} seconds", patience.as_secs()))?
        .map_err(|error| anyhow!("the agent went away: {error:#}"))?;
    if let Some(file) = std::env::var_os("XFILTER_TRACE").filter(|file| !file.is_empty()) {
        trace(file.as_ref(), (&method, path), &head, &body)
            .unwrap_or_else(|error| eprintln!("xfilter: cannot write {file:?}: {error}"));
    }
    let status = head.status;
    if status.is_success() {
        return Ok(body);
    }
    match serde_json::from_slice::<Problem>(&body) {
        Ok(problem) => bail!(problem.error),
        Err(_) => bail!("the agent answered {status}: {}", String::from_utf8_lossy(&body)),
    }
}

fn trace(
    file: &Path,
    (method, path): (&Method, &str),
    head: &Parts,
    body: &[u8],
) -> io::Result<()> {
    let line = serde_json::json!({
        "method": method.as_str(),
        "path": path,
        "status": head.status.as_u16(),
        "type": head.headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()),
        "body": String::from_utf8_lossy(body),
    });
    let mut file = File::options().append(true).create(true).mode(0o600).open(file)?;
    file.write_all(format!("{line}\n").as_bytes())
}
