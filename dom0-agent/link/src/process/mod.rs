//! A shaped link: a process of its own, which needs no agent.

mod device;
mod esp;
mod link_state;
mod pacer;
pub mod status;
mod supervisor;
mod wire;

use std::convert::Infallible;
use std::fs::{self, DirBuilder, File};
use std::io::{Write, stderr};
use std::os::fd::AsFd;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixListener;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow, ensure};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::SignalFd;
use sd_notify::NotifyState;
use xfilter_config::paths;

use self::link_state::LinkState;
use self::pacer::Pacer;
use self::supervisor::Supervisor;
use self::wire::Wire;
use crate::{Framing, Link, Path};

const REVIEW_EVERY_MILLIS: u8 = 100;

type Worker = JoinHandle<Result<Infallible>>;

pub fn run(link: Link) -> Result<()> {
    let link: &Link = Box::leak(Box::new(link));
    start(link).with_context(|| format!("link {}", link.name))
}

fn start(link: &'static Link) -> Result<()> {
    ensure!(nix::unistd::geteuid().is_root(), "it makes a device and reads IPsec; run it as root");
    // A core dump would hold tenants' packets, and the keys that the kernel lists with its states.
    nix::sys::prctl::set_dumpable(false)?;
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_block()?;
    let signals = SignalFd::new(&signals)?;

    let _claim = claim(&link.name)?;
    esp::load()?;
    let path = Path { framing: Framing::USUAL, mtu: link.modes.top().cell_bytes };
    let live: &LinkState =
        Box::leak(Box::new(LinkState::new(Wire::open(link.local, link.peer)?, path)));
    let device = xfilter_datapath::lasting_tap(&link.name)
        .context("cannot open its device; the name must be free, or an unused tap's")?;
    let device: &File = Box::leak(Box::new(device));

    let socket = paths::link_socket(&link.name);
    let listener =
        paths::listen(&socket).with_context(|| format!("cannot listen at {socket:?}"))?;
    listener.set_nonblocking(true)?;

    let mut supervisor = Supervisor::new(link, live);
    supervisor.review();
    let (inlet, outlet) = crate::queue(link.queue);
    let workers = vec![
        spawn("deliver", move || device::deliver_packets(device, live, link.reorder_wait))?,
        spawn("take", move || device::take_packets(device, live, inlet))?,
        spawn("pace", move || Pacer::new(link, live, outlet).run())?,
    ];
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    serve(&link.name, supervisor, &listener, &signals, workers)?;
    Ok(fs::remove_file(socket)?)
}

fn claim(name: &str) -> Result<File> {
    let folder = paths::links();
    let file = fs::create_dir_all(paths::run_dir())
        .and_then(|()| DirBuilder::new().recursive(true).mode(0o700).create(&folder))
        .and_then(|()| File::create(folder.join(format!("{name}.lock"))))
        .with_context(|| format!("cannot write in {folder:?}"))?;
    ensure!(file.try_lock().is_ok(), "it is running already");
    Ok(file)
}

fn spawn(name: &str, work: impl FnOnce() -> Result<Infallible> + Send + 'static) -> Result<Worker> {
    Ok(thread::Builder::new().name(name.into()).spawn(work)?)
}

/// Until a signal comes, or a thread fails.
fn serve(
    name: &str,
    mut supervisor: Supervisor<'_>,
    listener: &UnixListener,
    signals: &SignalFd,
    mut workers: Vec<Worker>,
) -> Result<()> {
    let mut told = None;
    loop {
        let mut waits =
            [signals.as_fd(), listener.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let _ = poll(&mut waits, REVIEW_EVERY_MILLIS);
        if waits[0].any() == Some(true) {
            return Ok(());
        }
        if let Some(index) = workers.iter().position(JoinHandle::is_finished) {
            let Err(error) =
                workers.remove(index).join().map_err(|_| anyhow!("a thread failed"))?;
            return Err(error);
        }
        supervisor.review();
        let state = supervisor.state();
        if told.as_ref() != Some(&state) {
            let reason = state.1.as_ref().map(|it| format!(": {it}")).unwrap_or_default();
            let _ = writeln!(stderr(), "link {name}: {}{reason}", state.0);
            told = Some(state);
        }
        if let Ok((mut client, _)) = listener.accept() {
            // It fits the socket's buffer, so no client can hold this thread.
            let _ = client.write_all(&serde_json::to_vec(&supervisor.status())?);
        }
    }
}
