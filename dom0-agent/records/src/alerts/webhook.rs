//! Posts alerts, in order, and tries again while the receiver is away.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use http::StatusCode;
use jiff::Timestamp;
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};
use xfilter_config::{Current, Webhook};
use xfilter_model::Health;

use super::Alert;

const TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const GIVE_UP_AFTER: Duration = Duration::from_secs(3600);

pub(super) fn client() -> Agent {
    let tls = TlsConfig::builder().provider(TlsProvider::NativeTls);
    Agent::config_builder()
        .tls_config(tls.root_certs(RootCerts::PlatformVerifier).build())
        .timeout_global(Some(TIMEOUT))
        .http_status_as_error(false)
        // An alert names a tenant's processes, and goes only where the operator said.
        .max_redirects(0)
        .max_idle_connections(0)
        .user_agent(concat!("xfilter/", env!("CARGO_PKG_VERSION")))
        .build()
        .into()
}

/// Returns whether the alert is no longer owed to anyone.
pub(super) fn deliver(client: &Agent, config: &Current, alert: &Alert, health: &Health) -> bool {
    let mut pause = FIRST_PAUSE;
    loop {
        // Read each time, so that correcting the address saves the alerts that wait.
        let alerts = &config.get().alerts;
        let Some(webhook) = &alerts.webhook else { return health.note(Ok(())) };
        let posted = post(client, webhook, alerts.authorization_file.0.as_deref(), alert);
        // Any other refusal is about the address or the credentials, and may be put right.
        let is_hopeless = matches!(posted.as_ref().map(StatusCode::as_u16), Ok(400 | 413 | 422));
        let outcome = posted.and_then(|status| {
            status.is_success().then_some(()).ok_or_else(|| anyhow!("it answered {status}"))
        });
        let host = webhook.0.host().unwrap_or_default();
        if health.note(outcome.with_context(|| format!("cannot post alerts to {host}"))) {
            return true;
        }
        if is_hopeless || Timestamp::now() > alert.time + GIVE_UP_AFTER {
            return false;
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

fn post(
    client: &Agent,
    Webhook(uri): &Webhook,
    authorization: Option<&Path>,
    alert: &Alert,
) -> Result<StatusCode> {
    let mut request =
        client.post(uri).content_type("application/json").header("Idempotency-Key", &alert.id);
    if let Some(path) = authorization {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(16 << 10).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {path:?}"))?;
        let text = xfilter_rules::decode(&bytes);
        request = request.header("Authorization", text.trim());
    }
    // The error may quote the address, which is often the only secret.
    let hide = |error: ureq::Error| anyhow!(error.to_string().replace(&uri.to_string(), "it"));
    Ok(request.send(&alert.json).map_err(hide)?.status())
}
