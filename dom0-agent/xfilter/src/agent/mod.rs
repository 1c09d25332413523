//! The agent: its start and end, and what its parts share.

mod audit;
mod baselines;
mod brakes;
mod domains;
mod events;
mod follower;
mod forget;
mod helper;
mod host;
mod housekeeping;
mod libvirt;
mod open_vswitch;
mod overridden;
mod pause_requests;
mod protection;
mod records;
mod rule_requests;
mod rules;
mod settings;
mod store;
mod threads;
mod vm;
mod xen;

use std::cell::Cell;
use std::fs;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};
use parking_lot::Mutex;
use sd_notify::NotifyState;
use serde_json::Value;
use tokio::signal::unix::{SignalKind, signal};
use xfilter_datapath::{Hook, Pins};

pub use self::audit::{Subject, plain};
use self::brakes::Brakes;
pub use self::brakes::{Pauses, SHARED_PAUSE, shared_pause_key};
pub use self::events::Events;
use self::helper::Helper;
pub use self::host::{Host, Refusal};
use self::libvirt::Link;
pub use self::rule_requests::shown;
pub use self::rules::Rules;
pub use self::settings::{Lookup, Optimization, Settings};
pub use self::store::{FORMAT as STORE_FORMAT, RuleTable, Store};
pub use self::threads::BRIEFLY;
pub use self::vm::{
    Machine, Nic, Record, Report, StoredVm, Vm, VmSettings, ifindex_of, no_such_tap,
};
use crate::alerts::{Alerts, Log};
use crate::clock::Clock;
use crate::config::Config;
use crate::fleet::Fleet;
use crate::health::Health;
use crate::history::History;
use crate::jails::{Bans, Jails};
use crate::journal::Journal;
use crate::state::{WAY_OUT, check_for_loss, claim};
use crate::worker::{Background, LONGEST_WAIT, Tables};
use crate::{api, fleet, metrics, owners, paths};

/// How long an agent that ends waits for a receiver of alerts or of the log.
const FAREWELL: Duration = Duration::from_secs(2);

/// The configuration in force.
#[derive(Clone)]
pub struct Current(Arc<Mutex<Arc<Config>>>);

impl Current {
    pub fn get(&self) -> Arc<Config> {
        Arc::clone(&self.0.lock())
    }
}

pub struct Shared {
    pub settings: Settings,
    pub hook: Hook,
    pub pins: Pins,
    pub rules: Rules,
    /// The rules that would have been made, but for observe mode, a pause or a preset.
    pub observed: Rules,
    pub brakes: Brakes,
    pub events: Events,
    pub history: History,
    pub journal: Journal,
    /// Of the metrics.
    pub listener: Health,
    pub owners: Health,
    pub fleet: Fleet,
    pub helper: Helper,
    pub jails: Jails,
    pub store: Arc<Store>,
    pub tables: Tables,
    pub compiler: Background,
    pub port_checker: Background,
    clock: Clock,
    checkpoints: Health,
    retention: Health,
    xen: Health,
    log: Log,
    config: Current,
    libvirt: Link,
}

impl Shared {
    pub fn config(&self) -> Arc<Config> {
        self.config.get()
    }

    pub fn table(&self, table: RuleTable) -> &Rules {
        match table {
            RuleTable::InForce => &self.rules,
            RuleTable::Observed => &self.observed,
        }
    }

    fn damage(&self) -> Option<String> {
        let damage = self.store.damage();
        let more = (damage.len() > 1).then(|| format!(", and {} more", damage.len() - 1));
        let (first, more) = (plain(damage.first()?), more.unwrap_or_default());
        Some(format!("{:?}: {first}{more}; the rest is in force", paths::store()))
    }

    fn await_helper(&self, config: &Config) -> Result<()> {
        if config.uses_helper() { self.helper.listen() } else { Ok(()) }
    }

    /// A file that has gone is a mistake, and no wish for the defaults.
    fn reload(&self) -> Result<()> {
        let config = self.settings.read_config()?;
        config.check_durations()?;
        self.fleet.check_name(&config.fleet)?;
        self.await_helper(&config)?;
        *self.config.0.lock() = Arc::new(config);
        Ok(())
    }
}

pub fn run(settings: Settings) -> Result<()> {
    if !nix::unistd::geteuid().is_root() {
        bail!("the agent loads BPF programs and reads guest memory; run it as root");
    }
    let log = Log::start(settings.log_level())?;
    let ran = work(settings, log.clone());
    log.flush(Instant::now() + FAREWELL);
    ran
}

/// Loading programs and recognising a kernel take some 10 MB for a moment. Left to itself, glibc
/// would keep that much for each VM's thread.
fn return_large_blocks_when_freed() {
    const LARGE_BYTES: i32 = 128 << 10;
    // SAFETY: the call takes no pointer.
    unsafe { nix::libc::mallopt(nix::libc::M_MMAP_THRESHOLD, LARGE_BYTES) };
}

fn work(settings: Settings, log: Log) -> Result<()> {
    // The socket and the store are root's alone.
    umask(Mode::from_bits_truncate(0o077));
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;

    return_large_blocks_when_freed();

    // A core dump would hold pieces of tenants' memory.
    nix::sys::prctl::set_dumpable(false)?;

    let config = Current(Arc::new(Mutex::new(Arc::new(settings.first_config()?))));
    let advice = "stop it, or set XFILTER_RUN_DIR and XFILTER_STATE_DIR to run a second one";
    let _claims = [claim(&paths::run_lock(), advice)?, claim(&paths::state_lock(), advice)?];
    let events = Events::new(Alerts::start(&config)?);
    refuse_loss(&events)?;
    events.failed(None, config.get().check_durations().context("these are taken as minutes"));
    let clock = Clock::start(paths::clock());
    let store = Arc::new(Store::open(&paths::store())?);
    let (libvirt, news) = Link::new();
    let (fleet, rings) = Fleet::open(&paths::ledger())?;
    fleet.check_name(&config.get().fleet)?;
    let shared = Shared {
        fleet,
        owners: Health::default(),
        hook: settings.hook(),
        settings,
        rules: Rules::load(Arc::clone(&store), RuleTable::InForce)?,
        observed: Rules::load(Arc::clone(&store), RuleTable::Observed)?,
        brakes: Brakes::new(store.pauses()?),
        pins: Pins::mount(paths::pins())?,
        events,
        history: History::new(paths::history()),
        journal: Journal::new(paths::journal()),
        listener: Health::default(),
        helper: Helper::default(),
        jails: Jails::new(Bans::new()?),
        tables: Tables::default(),
        compiler: Background::spawn("rules")?,
        port_checker: Background::spawn("ports")?,
        clock,
        checkpoints: Health::default(),
        retention: Health::default(),
        xen: Health::default(),
        log,
        config,
        libvirt,
        store,
    };
    shared.await_helper(&shared.config())?;
    let runtime = new_runtime()?;
    let host = Arc::new(Host::restore(Arc::new(shared))?);
    host.follow_clock();
    let _ = host.shared.clock.save();
    host.follow_fleet_settings()?;
    host.start_jails()?;
    if let Some(damage) = host.shared.damage() {
        host.shared.events.emit("store-damaged", None, format!("{damage}; {WAY_OUT}"), Value::Null);
    }
    spawn("fleet", &host, move |host| host.keep_fleet(&rings))?;
    spawn_async("etcd", &host, fleet::follow_etcd)?;
    // Anyone can keep this one busy.
    spawn_async("owners", &host, owners::listen)?;
    spawn("libvirt", &host, move |host| follower::run(host, &news))?;
    spawn("Xen", &host, Host::follow_xen)?;
    host.collect_flows();
    spawn("records", &host, Host::keep_records)?;
    if host.shared.hook == Hook::Clsact {
        spawn("Open vSwitch", &host, |host| host.follow_open_vswitch())?;
    }
    let served = runtime.block_on(serve(Arc::clone(&host)));
    // Requests under way may finish, unless they hang on libvirt.
    runtime.shutdown_timeout(Duration::from_secs(10));
    let _ = [paths::socket(), paths::helper_socket()].map(fs::remove_file);
    host.shut_down();
    host.shared.events.alerts.flush(Instant::now() + FAREWELL);
    served
}

fn spawn(name: &str, host: &Arc<Host>, work: impl FnOnce(&Host) + Send + 'static) -> Result<()> {
    let host = Arc::clone(host);
    thread::Builder::new().name(name.into()).spawn(move || work(&host))?;
    Ok(())
}

fn spawn_async<F: Future<Output = ()> + 'static>(
    name: &str,
    host: &Arc<Host>,
    work: fn(Arc<Host>) -> F,
) -> Result<()> {
    let (host, runtime) = (Arc::clone(host), new_runtime()?);
    thread::Builder::new().name(name.into()).spawn(move || runtime.block_on(work(host)))?;
    Ok(())
}

fn new_runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

/// systemd tries again every second, so each loss raises one alert.
fn refuse_loss(events: &Events) -> Result<()> {
    let Err(loss) = check_for_loss() else {
        let _ = fs::remove_file(paths::reported_loss());
        return Ok(());
    };
    let message = format!("{loss:#}");
    if fs::read_to_string(paths::reported_loss()).ok().as_ref() != Some(&message) {
        let _ = fs::write(paths::reported_loss(), &message);
        events.emit("store-damaged", None, message, Value::Null);
        events.alerts.flush(Instant::now() + FAREWELL);
    }
    Err(loss)
}

async fn serve(host: Arc<Host>) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hangup = signal(SignalKind::hangup())?;
    // A killed agent leaves its socket behind.
    let _ = fs::remove_file(paths::socket());
    let listener = paths::with_address_of(&paths::socket(), |address| UnixListener::bind(address))
        .with_context(|| format!("cannot listen on {:?}", paths::socket()))?;
    listener.set_nonblocking(true)?;
    let server =
        axum::serve(tokio::net::UnixListener::from_std(listener)?, api::service(Arc::clone(&host)));
    tracing::info!("listening on {:?}", paths::socket());

    let _ = sd_notify::notify(&[NotifyState::Ready]);

    let last_round = Cell::new(Instant::now());
    let housekeeping = async {
        for second in 0.. {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let host = Arc::clone(&host);
            let _ = tokio::task::spawn_blocking(move || host.keep_house(second)).await;
            last_round.set(Instant::now());
        }
    };
    let watchdog = async {
        loop {
            if host.is_at_work() && last_round.get().elapsed() < 2 * LONGEST_WAIT {
                let _ = sd_notify::notify(&[NotifyState::Watchdog]);
            }
            tokio::time::sleep(Duration::from_secs(5)).await;
        }
    };
    let reloads = async {
        while hangup.recv().await.is_some() {
            let host = Arc::clone(&host);
            // An event tells the outcome.
            let reload = move || {
                host.audited("config reload", None, Subject::default(), |host, _| host.reload())
            };
            let _ = tokio::task::spawn_blocking(reload).await;
        }
    };
    tokio::select! {
        served = server => served.context("the API stopped"),
        _ = async { tokio::join!(housekeeping, watchdog, reloads, metrics::listen(Arc::clone(&host))) } => Ok(()),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}
