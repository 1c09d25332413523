//! Calls the agent's API.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use reqwest::blocking::Client;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use xfilter_api::shapes::Problem;
use xfilter_config::paths;

const PATIENCE: Duration = Duration::from_secs(90);

pub fn get<T: DeserializeOwned>(path: &str) -> Result<T> {
    decode(&request(Method::GET, path, None)?)
}

/// For callers that have something to say about an agent that hangs.
pub fn get_within<T: DeserializeOwned>(path: &str, patience: Duration) -> Result<T> {
    decode(&request_within(Method::GET, path, None, patience)?)
}

pub fn get_bytes(path: &str) -> Result<Vec<u8>> {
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

fn connect() -> io::Result<UnixStream> {
    paths::with_address_of(&paths::socket(), |address| UnixStream::connect(address))
}

fn unreachable(cause: io::Error) -> anyhow::Error {
    let advice = match cause.kind() {
        ErrorKind::PermissionDenied => "run this as root",
        _ => "start it with xfilter agent",
    };
    anyhow!("cannot reach the agent at {:?} ({cause}); {advice}", paths::socket())
}

fn explain(error: reqwest::Error, patience: Duration) -> anyhow::Error {
    if error.is_timeout() {
        return anyhow!("the agent has not answered in {} seconds", patience.as_secs());
    }
    let (is_connect, error) = (error.is_connect(), anyhow::Error::from(error));
    match error.root_cause().downcast_ref().and_then(io::Error::raw_os_error) {
        Some(code) if is_connect => unreachable(io::Error::from_raw_os_error(code)),
        _ => anyhow!("the agent went away: {}", error.root_cause()),
    }
}

fn request(method: Method, path: &str, body: Option<(&str, Vec<u8>)>) -> Result<Vec<u8>> {
    request_within(method, path, body, PATIENCE)
}

fn request_within(
    method: Method,
    path: &str,
    body: Option<(&str, Vec<u8>)>,
    patience: Duration,
) -> Result<Vec<u8>> {
    let (content_type, body) = body.unwrap_or(("text/plain", Vec::new()));
    let exchange = |socket: &Path| {
        let client = Client::builder().unix_socket(socket).build()?;
        let request = client.request(method.clone(), format!("http://localhost{path}"));
        let reply =
            request.header(CONTENT_TYPE, content_type).body(body).timeout(patience).send()?;
        let head = (reply.status(), reply.headers().get(CONTENT_TYPE).cloned());
        reply.bytes().map(|body| (head, Vec::from(body)))
    };
    let exchanged = paths::with_address_of(&paths::socket(), |socket| Ok(exchange(socket)));
    let ((status, content_type), body) =
        exchanged.map_err(unreachable)?.map_err(|error| explain(error, patience))?;
    if let Some(file) = std::env::var_os("XFILTER_TRACE").filter(|file| !file.is_empty()) {
        let content_type = content_type.as_ref().and_then(|value| value.to_str().ok());
        trace(file.as_ref(), (&method, path), (status, content_type), &body)
            .unwrap_or_else(|error| eprintln!("xfilter: cannot write {file:?}: {error}"));
    }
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
    (status, content_type): (StatusCode, Option<&str>),
    body: &[u8],
) -> io::Result<()> {
    let line = serde_json::json!({
        "method": method.as_str(),
        "path": path,
        "status": status.as_u16(),
        "type": content_type,
        "body": String::from_utf8_lossy(body),
    });
    let mut file = File::options().append(true).create(true).mode(0o600).open(file)?;
    file.write_all(format!("{line}\n").as_bytes())
}
