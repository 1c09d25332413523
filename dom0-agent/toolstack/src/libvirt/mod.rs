//! libvirt: the connection through which its domains are followed, and its hook.

mod api;
mod connection;
pub mod daemon;
mod follower;
mod process;
mod xml;

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use uuid::Uuid;
use xfilter_config::{Config, Current};
use xfilter_guest::xen::Xen as Dom0;
use xfilter_guest::{Error, Hardware};
use xfilter_model::{Domain, DomainReport, Events, Machine, Refusal, State};

pub use self::connection::Connection;
use crate::{Process, Protected, Reached, Toolstack};

const REVIEW_PATIENCE: Duration = Duration::from_secs(15);

/// On a Xen host, its domains are Xen's.
pub(crate) fn is_installed(config: &Config) -> bool {
    let sockets = ["/run/libvirt/libvirt-sock", "/run/libvirt/virtqemud-sock"];
    let is_named = config.libvirt.uri != xfilter_config::Libvirt::default().uri;
    !Dom0::is_here() && (is_named || sockets.iter().any(|socket| Path::new(socket).exists()))
}

enum News {
    /// Anything may have changed. The sender, if there is one, hears when that has been seen to.
    All(Option<Sender<()>>),
    Changed(Uuid),
    Handover {
        domain: String,
        qemu: Process,
        tap: String,
    },
}

pub struct Libvirt {
    config: Current,
    events: Events,
    /// With its URI, or why there is none.
    connection: Mutex<Result<(String, Arc<Connection>), String>>,
    news: Sender<News>,
    inbox: Mutex<Receiver<News>>,
}

impl Libvirt {
    pub(crate) fn new(config: Current, events: Events) -> Self {
        let (news, inbox) = channel();
        let connection = Mutex::new(Err("it has not answered yet".into()));
        Self { config, events, connection, news, inbox: Mutex::new(inbox) }
    }

    pub fn uri(&self) -> String {
        self.config.get().libvirt.uri.clone()
    }

    /// For the hook: the domain's taps exist, and its QEMU does not yet. Returns whether it is protected.
    pub fn domain_starts(&self, xml: &str, vms: &dyn Protected) -> anyhow::Result<bool> {
        let asked = Instant::now();
        let domain = xml::parse_domain(xml, State::Starting)
            .map_err(|error| Refusal::Invalid(error.to_string()))?;
        let followed = vms.follow(&Machine::Libvirt, domain.uuid, Some(&domain), asked);
        domain.number.into_iter().for_each(|number| vms.announce(domain.uuid, number));
        // This request may have waited for a hung agent, and be out of date.
        self.tell(News::Changed(domain.uuid));
        followed
    }

    fn tell(&self, news: News) {
        let _ = self.news.send(news);
    }

    /// Never waits.
    fn connection(&self, wanted: &str) -> Result<Arc<Connection>, Error> {
        match &*self.connection.lock() {
            Ok((uri, libvirt)) if uri == wanted && libvirt.is_alive() => Ok(Arc::clone(libvirt)),
            Ok(_) => Err(Error::Libvirt("it has gone, or does not answer".into())),
            Err(why) => Err(Error::Libvirt(why.clone())),
        }
    }

    /// Waits for as long as a daemon hangs.
    fn connect(&self, uri: &str) -> Result<Arc<Connection>, Error> {
        if let Ok(libvirt) = self.connection(uri) {
            return Ok(libvirt);
        }
        let news = self.news.clone();
        let opened = Connection::connect(uri).and_then(|libvirt| {
            libvirt.watch(move |uuid| drop(news.send(News::Changed(uuid))))?;
            Ok(Arc::new(libvirt))
        });
        let new = opened.as_ref().map(|libvirt| (uri.into(), Arc::clone(libvirt)));
        // Closing talks to the daemon, so it happens once the lock is free.
        let _old =
            std::mem::replace(&mut *self.connection.lock(), new.map_err(ToString::to_string));
        opened.inspect(|_| self.tell(News::All(None)))
    }
}

impl Toolstack for Libvirt {
    fn machine(&self) -> Machine {
        Machine::Libvirt
    }

    fn name(&self) -> String {
        format!("libvirt at {:?}", self.uri())
    }

    /// libvirtd serves only five requests of one connection at a time, and a stuck domain keeps its own
    /// waiting, so none is shared.
    fn reach(&self, uuid: Uuid, _: Option<&DomainReport>) -> Reached {
        let qemu = Connection::connect(&self.uri()).and_then(|it| Arc::new(it).qemu(uuid));
        Reached {
            tap: None,
            hardware: qemu.map(|it| Box::new(it) as Box<dyn Hardware>).map_err(Into::into),
        }
    }

    fn find(&self, name: &str) -> anyhow::Result<Option<Domain>> {
        Ok(self.connect(&self.uri())?.find(name)?)
    }

    fn list(&self) -> anyhow::Result<Vec<Domain>> {
        let libvirt = self.connect(&self.uri())?;
        let domains = libvirt.uuids()?.into_iter().filter_map(|it| libvirt.domain(it).transpose());
        Ok(domains.collect::<Result<_, _>>()?)
    }

    fn hands_taps_over(&self) -> bool {
        true
    }

    fn hear_of_handover(&self, qemu: Process, tap: &str) {
        if let Some(domain) = process::domain_name(&qemu.command_line()) {
            self.tell(News::Handover { domain, qemu, tap: tap.into() });
        }
    }

    fn is_needed(&self, vms: &dyn Protected) -> bool {
        self.config.get().libvirt.domains.has_patterns() || vms.has_domains(&Machine::Libvirt)
    }

    fn problem(&self) -> Option<String> {
        self.connection(&self.uri()).err().map(|error| error.to_string())
    }

    /// If libvirt is away or slow, that happens when it is back.
    fn review(&self, _: &dyn Protected) {
        let (done, reviewed) = channel();
        self.tell(News::All(Some(done)));
        let _ = reviewed.recv_timeout(REVIEW_PATIENCE);
    }

    fn follow(&self, vms: &dyn Protected) {
        follower::run(self, vms)
    }
}
