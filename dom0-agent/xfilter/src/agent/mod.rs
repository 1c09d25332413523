//! The agent: its start and end, and what its parts share.

mod events;
mod host;
mod rule_requests;
mod rules;
mod settings;
mod store;

use std::fs::{self, File};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};
use tokio::signal::unix::{SignalKind, signal};
use xfilter_datapath::{Hook, Pins};

pub use self::events::Events;
pub use self::host::{Host, Refusal};
pub use self::rule_requests::shown;
pub use self::rules::Rules;
pub use self::settings::{Lookup, Settings};
pub use self::store::{Store, StoredVm};
use crate::{api, paths};

pub struct Shared {
    pub settings: Settings,
    pub hook: Hook,
    pub pins: Pins,
    pub store: Arc<Store>,
    pub rules: Rules,
    pub events: Events,
}

/// One VM's thread failing must not stop the others, so a poisoned lock is taken all the same.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn run(settings: Settings) -> Result<()> {
    if !nix::unistd::geteuid().is_root() {
        bail!("the agent loads BPF programs and reads guest memory; run it as root");
    }
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .with_max_level(settings.log_level())
        .init();
    // The socket and the store are root's alone.
    umask(Mode::from_bits_truncate(0o077));
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;

    let _claims =
        [claim(&paths::run_dir(), "run.lock")?, claim(&paths::state_dir(), "state.lock")?];
    let store = Arc::new(Store::open(&paths::state_dir().join("xfilter.db"))?);
    let shared = Shared {
        hook: settings.hook(),
        settings,
        rules: Rules::load(Arc::clone(&store))?,
        pins: Pins::mount(paths::run_dir().join("bpf"))?,
        store,
        events: Events::default(),
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let host = Arc::new(Host::restore(Arc::new(shared))?);
    let served = runtime.block_on(serve(Arc::clone(&host)));
    // This waits for the requests under way.
    drop(runtime);
    let _ = fs::remove_file(paths::socket());
    host.shut_down();
    served
}

fn claim(folder: &Path, name: &str) -> Result<File> {
    let file = fs::create_dir_all(folder)
        .and_then(|()| File::create(folder.join(name)))
        .with_context(|| format!("cannot write in {folder:?}"))?;
    if file.try_lock().is_err() {
        bail!(
            "another agent uses {folder:?}; set XFILTER_RUN_DIR and XFILTER_STATE_DIR to run a second one"
        );
    }
    Ok(file)
}

async fn serve(host: Arc<Host>) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // A killed agent leaves its socket behind.
    let _ = fs::remove_file(paths::socket());
    let listener = paths::with_socket_address(|address| UnixListener::bind(address))
        .with_context(|| format!("cannot listen on {:?}", paths::socket()))?;
    listener.set_nonblocking(true)?;
    let server =
        axum::serve(tokio::net::UnixListener::from_std(listener)?, api::router(Arc::clone(&host)));
    tracing::info!("listening on {:?}", paths::socket());

    let housekeeping = async {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let host = Arc::clone(&host);
            let _ = tokio::task::spawn_blocking(move || host.keep_house()).await;
        }
    };
    tokio::select! {
        served = server => served.context("the API stopped"),
        () = housekeeping => Ok(()),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}
