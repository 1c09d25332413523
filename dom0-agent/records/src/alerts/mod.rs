//! Where alerts go. Each receiver has a queue and a thread, so that none can delay a verdict or another.

mod file;
mod queue;
mod webhook;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use parking_lot::Mutex;

use xfilter_config::{Current, paths};
use xfilter_model::Health;
use xfilter_rules::VmId;

use self::queue::Queue;
use crate::Recorded;

/// Takes an event, the alert's id and the host's name. An alert has the shape that the API gives an event.
pub type AlertJson = fn(&Recorded, &str, &str) -> String;

const QUEUED: usize = 4096;

struct Alert {
    time: Timestamp,
    /// The same in each attempt to deliver it.
    id: String,
    json: String,
}

pub struct Alerts {
    config: Current,
    host: String,
    to_json: AlertJson,
    file: Queue<Arc<Alert>>,
    /// Held by whoever changes the file.
    writing: Arc<Mutex<()>>,
    webhook: Queue<Arc<Alert>>,
}

impl Alerts {
    pub fn start(config: &Current, to_json: AlertJson) -> Result<Self> {
        let writing = Arc::new(Mutex::new(()));
        let (its_config, its_turn) = (config.clone(), Arc::clone(&writing));
        let file = Queue::spawn("alert file", QUEUED, move |alert: Arc<Alert>, health| {
            let _turn = its_turn.lock();
            let written =
                its_config.get().alerts.file.0.as_ref().map(|path| file::append(path, &alert));
            health.note(written.unwrap_or(Ok(())))
        })?;
        let (its_config, client) = (config.clone(), webhook::client());
        let webhook = Queue::spawn("webhook", QUEUED, move |alert: Arc<Alert>, health| {
            webhook::deliver(&client, &its_config, &alert, health)
        })?;
        let host = nix::unistd::gethostname()?.to_string_lossy().into();
        Ok(Self { config: config.clone(), host, to_json, file, writing, webhook })
    }

    pub(crate) fn send(&self, event: &Recorded) {
        let id = format!("{}-{}", event.time.as_microsecond(), event.seq);
        let json = (self.to_json)(event, &id, &self.host);
        let alert = Arc::new(Alert { time: event.time, id, json });
        self.file.send(Arc::clone(&alert));
        self.webhook.send(alert);
    }

    pub fn health(&self) -> [(&'static str, &Health); 2] {
        [("file", &self.file.health), ("webhook", &self.webhook.health)]
    }

    pub fn flush(&self, deadline: Instant) {
        self.file.flush(deadline);
        self.webhook.flush(deadline);
    }

    /// The default one may be left from before the configuration named another.
    fn files(&self) -> impl Iterator<Item = PathBuf> {
        self.config.get().alerts.file.0.clone().into_iter().chain([paths::alerts()])
    }

    pub fn prune(&self, now: Timestamp) -> Result<()> {
        let Some(_turn) = self.writing.try_lock() else { return Ok(()) };
        self.files()
            .try_for_each(|path| file::prune(&path, now, self.config.get().history.max_age.0))
    }

    pub fn forget(&self, vm: &VmId) -> Result<()> {
        ensure!(
            self.file.flush(Instant::now() + Duration::from_secs(5)),
            "the file of alerts hangs"
        );
        let _turn = self.writing.lock();
        self.files().try_for_each(|path| file::forget(&path, vm))
    }
}
