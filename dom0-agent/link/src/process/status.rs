//! What a link says of itself, to whoever connects to its socket.

use std::fs;
use std::io::{ErrorKind, Read};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};
use serde::{Deserialize, Serialize};
use xfilter_config::paths;

use crate::{Received, is_link_name};

const PATIENCE: Duration = Duration::from_secs(2);
const MAX_BYTES: u64 = 64 << 10;

/// How late bursts left, since the link started.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Lateness {
    pub bursts: u64,
    pub mean_secs: f64,
    pub deviation_secs: f64,
    pub worst_secs: f64,
}

impl Lateness {
    /// Welford's update.
    pub fn note(&mut self, error: Duration) {
        let (secs, before) = (error.as_secs_f64(), self.mean_secs);
        let squares = self.deviation_secs.powi(2) * self.bursts as f64;
        self.bursts += 1;
        self.mean_secs += (secs - before) / self.bursts as f64;
        let squares = squares + (secs - before) * (secs - self.mean_secs);
        self.deviation_secs = (squares / self.bursts as f64).sqrt();
        self.worst_secs = self.worst_secs.max(secs);
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct TimingError {
    /// Of bursts of dummies.
    pub idle: Lateness,
    pub loaded: Lateness,
}

/// The pacer's part.
#[derive(Clone, Copy, Default)]
pub struct Sent {
    pub bits_per_sec: u64,
    pub cell_bytes: u16,
    pub saved_changes: u32,
    pub queued_bytes: u64,
    pub is_real_time: bool,
    pub timing_error: TimingError,
    pub mode_changes: u64,
    pub cells: u64,
    pub dummy_cells: u64,
    pub missed_cells: u64,
    pub failed_cells: u64,
    pub failure: Option<Errno>,
    pub wire_bytes: u64,
    pub carried_bytes: u64,
}

/// The receiving thread's part.
#[derive(Clone, Copy, Default)]
pub struct Inward {
    pub cells: Received,
    pub packets: u64,
    pub bytes: u64,
    pub refused_packets: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Up,
    NoEsp,
    NoPeer,
    /// Its process was killed, or does not answer.
    Dead,
}

impl std::fmt::Display for State {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(formatter)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub name: String,
    pub state: State,
    pub reason: Option<String>,
    #[serde(flatten)]
    pub running: Option<Running>,
}

#[derive(Serialize, Deserialize)]
pub struct Running {
    pub local: IpAddr,
    pub peer: IpAddr,
    pub policy: String,
    pub timing: String,
    pub real_time: bool,
    pub mode: Mode,
    pub path_mtu: u16,
    /// The share of the bytes sent in the last ten seconds that were not the VMs'.
    pub overhead: Option<f64>,
    pub queued_bytes: u64,
    pub leak: Leak,
    pub timing_error: TimingError,
    pub counters: Counters,
}

#[derive(Serialize, Deserialize)]
pub struct Mode {
    pub bits_per_sec: u64,
    pub cell_bytes: u16,
}

/// In t seconds the modes tell at most `bits_per_sec` times t, plus `reserve_bits`.
#[derive(Serialize, Deserialize)]
pub struct Leak {
    pub bits_per_sec: f64,
    pub reserve_bits: f64,
    pub modes: usize,
    /// Null if there is only one mode.
    pub secs_per_change: Option<f64>,
    pub saved_changes: Option<u32>,
}

/// A newer program reads the status of a link that was started before an upgrade.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    pub mode_changes: u64,
    pub offered_packets: u64,
    pub dropped_packets: u64,
    pub refused_packets: u64,
    pub sent_cells: u64,
    pub dummy_cells: u64,
    pub missed_cells: u64,
    pub failed_cells: u64,
    pub wire_bytes: u64,
    pub carried_bytes: u64,
    pub received_cells: u64,
    pub bad_cells: u64,
    pub stale_cells: u64,
    pub reordered_cells: u64,
    pub lost_cells: u64,
    pub blurred_cells: u64,
    pub sessions: u64,
    pub delivered_packets: u64,
    pub delivered_bytes: u64,
}

/// The links that run on this host, or did until they were killed.
pub fn all() -> Result<Vec<Status>> {
    let folder = paths::links();
    let entries = match fs::read_dir(&folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        listed => listed.with_context(|| format!("cannot read {folder:?}; run this as root"))?,
    };
    let name =
        |entry: fs::DirEntry| Some(entry.file_name().to_str()?.strip_suffix(".sock")?.into());
    let mut names: Vec<String> = entries.flatten().filter_map(name).collect();
    names.retain(|name| is_link_name(name));
    names.sort();
    Ok(names.into_iter().map(status_of).collect())
}

pub fn one(name: &str) -> Result<Status> {
    let folder = paths::links();
    let is_there = is_link_name(name)
        && paths::link_socket(name)
            .try_exists()
            .with_context(|| format!("cannot read {folder:?}; run this as root"))?;
    ensure!(is_there, "no link {name:?} runs here; start it with xfilter link run");
    Ok(status_of(name.into()))
}

fn status_of(name: String) -> Status {
    ask(&name).unwrap_or_else(|error| Status {
        name,
        state: State::Dead,
        reason: Some(format!("its process does not answer ({error})")),
        running: None,
    })
}

fn ask(name: &str) -> Result<Status> {
    // The timeout comes first, as a stopped process's backlog fills up and then holds a caller.
    let flags = SockFlag::SOCK_CLOEXEC;
    let stream =
        UnixStream::from(socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?);
    stream.set_write_timeout(Some(PATIENCE))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    paths::with_address_of(&paths::link_socket(name), |address| {
        Ok(socket::connect(stream.as_raw_fd(), &UnixAddr::new(address)?)?)
    })?;
    let mut text = Vec::new();
    stream.take(MAX_BYTES).read_to_end(&mut text)?;
    Ok(serde_json::from_slice(&text)?)
}
