//! The thread that hears libvirt's events, and asks it about the domains that they concern.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use uuid::Uuid;
use xfilter_guest::State;
use xfilter_guest::libvirt::Libvirt;

use super::libvirt::News;
use super::{Host, Machine};

const RECONNECT_EVERY: Duration = Duration::from_secs(1);
/// Events say what has changed; this makes up for any that is missed, and for failures.
const REVIEW_EVERY: Duration = Duration::from_secs(60);
const REVIEW_AFTER_FAILURE: Duration = Duration::from_secs(5);

struct Follower<'a> {
    host: &'a Host,
    /// The URI that was last reached, until that is reported lost.
    reached: Option<String>,
    is_lost: bool,
    next_review: Instant,
    /// What was last reported about each domain, or about the list of them.
    failures: HashMap<Option<Uuid>, String>,
}

pub(super) fn run(host: &Host, inbox: &Receiver<News>) -> ! {
    let mut follower = Follower {
        host,
        reached: None,
        is_lost: false,
        next_review: Instant::now(),
        failures: HashMap::new(),
    };
    let mut news = None;
    loop {
        if let Some(libvirt) = host.needs_libvirt().then(|| follower.connect()).flatten() {
            if let Some(News::Changed(uuid)) = news {
                follower.hear(&libvirt, uuid);
            }
            if matches!(news, Some(News::All(_))) || Instant::now() >= follower.next_review {
                follower.review_all(&libvirt);
            }
        }
        if let Some(News::All(Some(done))) = news {
            let _ = done.send(());
        }
        news = inbox.recv_timeout(RECONNECT_EVERY).ok();
    }
}

impl Follower<'_> {
    fn connect(&mut self) -> Option<Arc<Libvirt>> {
        let shared = &self.host.shared;
        let uri = &shared.config().libvirt.uri;
        // Said first, as connecting to a daemon that hangs takes for ever.
        if let (Err(error), true) =
            (shared.libvirt.connection(uri), self.reached.as_ref() == Some(uri))
        {
            self.lose(&error);
        }
        let libvirt = shared.libvirt.connect(uri).inspect_err(|error| self.lose(error)).ok()?;
        self.reached = Some(uri.clone());
        if std::mem::take(&mut self.is_lost) {
            shared.events.emit("libvirt-back", None, "connected".into(), Value::Null);
        }
        Some(libvirt)
    }

    fn lose(&mut self, error: &xfilter_guest::Error) {
        if !std::mem::replace(&mut self.is_lost, true) {
            self.host.shared.events.emit("libvirt-lost", None, error.to_string(), Value::Null);
        }
    }

    /// Each failure is reported once. One that comes of a lost connection is reported as that.
    fn note<T>(
        &mut self,
        libvirt: &Libvirt,
        subject: Option<Uuid>,
        result: Result<T>,
    ) -> Option<T> {
        let Err(error) = &result else {
            self.failures.remove(&subject);
            return result.ok();
        };
        self.next_review = self.next_review.min(Instant::now() + REVIEW_AFTER_FAILURE);
        let text = format!("{error:#}");
        if libvirt.is_alive() && self.failures.insert(subject, text.clone()) != Some(text) {
            self.host.shared.events.error(None, error);
        }
        None
    }

    fn review_all(&mut self, libvirt: &Arc<Libvirt>) {
        self.next_review = Instant::now() + REVIEW_EVERY;
        let Some(listed) =
            self.note(libvirt, None, libvirt.uuids().context("cannot list the domains"))
        else {
            return;
        };
        // Known ones first, so that a name which one of them has given up is free.
        let domains =
            self.host.handles().into_iter().filter(|handle| handle.vm.machine == Machine::Libvirt);
        let known: Vec<_> = domains.filter_map(|handle| handle.vm.id.uuid).collect();
        for uuid in known.iter().chain(listed.iter().filter(|uuid| !known.contains(uuid))) {
            self.review(libvirt, *uuid);
        }
    }

    fn review(&mut self, libvirt: &Arc<Libvirt>, uuid: Uuid) {
        let (host, asked) = (self.host, Instant::now());
        let followed = libvirt.domain(uuid).map_err(Into::into).and_then(|domain| {
            let is_overlooked = || {
                host.handle_where(|vm| vm.id.uuid == Some(uuid) && !vm.pins.ports().is_empty())
                    .and_then(|handle| handle.vm.record().domain.clone())
                    .is_some_and(|name| libvirt.overlooks(&name))
            };
            ensure!(
                domain.is_some() || !is_overlooked(),
                "it runs, but libvirt does not know it; its filters stay. Is libvirt.uri right?"
            );
            host.follow(&Machine::Libvirt, uuid, domain.as_ref(), asked)
        });
        self.note(libvirt, Some(uuid), followed.with_context(|| format!("domain {uuid}")));
    }

    fn hear(&mut self, libvirt: &Arc<Libvirt>, uuid: Uuid) {
        let host = self.host;
        let running = || {
            let handle = host.handle_where(|vm| vm.id.uuid == Some(uuid))?;
            let number =
                handle.vm.report().filter(|report| report.state != State::Starting)?.number?;
            Some((number, handle))
        };
        let before = running().map(|(number, _)| number);
        self.review(libvirt, uuid);
        if let Some((number, handle)) = running()
            && ![before, Some(handle.vm.announced.load(Relaxed))].contains(&Some(number))
        {
            handle
                .vm
                .miss_hook("libvirt's hook", "run systemctl reload libvirtd, and xfilter doctor");
        }
    }
}
