//! What the hooks for libvirt and Xen run.

use std::io::{Read, stdin};
use std::time::{Duration, Instant};

use anyhow::Result;
use xfilter_api::MAX_XML_BYTES;
use xfilter_api::shapes::StartingVif;
use xfilter_config::paths;

use crate::client;

/// Long enough for systemd to restart the agent.
const PATIENCE: Duration = Duration::from_secs(3);

pub fn domain_starts() -> Result<()> {
    let mut xml = Vec::new();
    stdin().take(MAX_XML_BYTES as u64 + 1).read_to_end(&mut xml)?;
    await_agent();
    client::post_text::<bool>("/v1/libvirt/starting", xml).map(drop)
}

pub fn vif_starts(domain: u16) -> Result<()> {
    await_agent();
    client::post::<bool>("/v1/xen/starting", &StartingVif { domain }).map(drop)
}

fn await_agent() {
    let deadline = Instant::now() + PATIENCE;
    // Where no agent has run since the boot, none is about to come back.
    while !client::is_listening() && paths::run_lock().exists() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(50));
    }
}
