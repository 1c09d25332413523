//! What libvirt's hook runs.

use std::io::{Read, stdin};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::client;
use crate::api::MAX_XML_BYTES;
use crate::paths;

/// Long enough for systemd to restart the agent.
const PATIENCE: Duration = Duration::from_secs(3);

pub fn domain_starts() -> Result<()> {
    let mut xml = Vec::new();
    stdin().take(MAX_XML_BYTES as u64 + 1).read_to_end(&mut xml)?;
    let deadline = Instant::now() + PATIENCE;
    // Where no agent has run since the boot, none is about to come back.
    while !client::is_listening() && paths::run_lock().exists() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(50));
    }
    client::post_text::<bool>("/v1/libvirt/starting", xml).map(drop)
}
