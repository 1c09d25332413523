//! Incus's REST API, on its socket.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use reqwest::blocking::Client;
use serde::Deserialize;
use serde::de::DeserializeOwned;

const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
pub(super) struct Instance {
    pub name: String,
    pub project: String,
    #[serde(rename = "type")]
    pub kind: String,
    /// Its cluster member, or `none`.
    pub location: String,
    pub created_at: String,
    /// It lacks these if its member is offline, or if Incus fails to describe it.
    pub config: Option<HashMap<String, String>>,
    pub expanded_devices: Option<HashMap<String, HashMap<String, String>>>,
}

#[derive(Deserialize)]
struct Reply<T> {
    error: String,
    metadata: Option<T>,
}

pub(super) const SOCKET: &str = "/var/lib/incus/unix.socket";

fn get<T: DeserializeOwned>(path: &str) -> Result<T> {
    let ask = || {
        let client = Client::builder().unix_socket(SOCKET).timeout(PATIENCE).build()?;
        client.get(format!("http://incus/1.0{path}")).send()?.bytes()
    };
    let body = ask().with_context(|| format!("cannot reach Incus at {SOCKET}; is it running?"))?;
    match serde_json::from_slice(&body).context("cannot understand Incus's answer")? {
        Reply { metadata: Some(found), .. } => Ok(found),
        Reply { error, .. } => bail!("Incus: {error:?}"),
    }
}

/// In every project, and on every member of a cluster.
pub(super) fn instances() -> Result<Vec<Instance>> {
    get("/instances?recursion=1&all-projects=true")
}

pub(super) fn instance(project: &str, name: &str) -> Result<Instance> {
    get(&format!("/instances/{name}?project={project}"))
}

pub(super) fn own_location() -> Result<String> {
    let server: serde_json::Value = get("")?;
    Ok(server["environment"]["server_name"].as_str().unwrap_or_default().into())
}
