//! The thread that hears libvirt's events, and asks it about the domains that they concern.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use uuid::Uuid;
use xfilter_model::{Event, Machine, State};

use super::{Connection, Libvirt, News};
use crate::{Protected, Toolstack};

const RECONNECT_EVERY: Duration = Duration::from_secs(1);
/// Events say what has changed; this makes up for any that is missed, and for failures.
const REVIEW_EVERY: Duration = Duration::from_secs(60);
const REVIEW_AFTER_FAILURE: Duration = Duration::from_secs(5);

struct Follower<'a> {
    toolstack: &'a Libvirt,
    vms: &'a dyn Protected,
    /// The URI that was last reached, until that is reported lost.
    reached: Option<String>,
    is_lost: bool,
    next_review: Instant,
    /// What was last reported about each domain, or about the list of them.
    failures: HashMap<Option<Uuid>, String>,
}

pub(super) fn run(toolstack: &Libvirt, vms: &dyn Protected) -> ! {
    let inbox = toolstack.inbox.lock();
    let mut follower = Follower {
        toolstack,
        vms,
        reached: None,
        is_lost: false,
        next_review: Instant::now(),
        failures: HashMap::new(),
    };
    let mut news = None;
    loop {
        if let Some(libvirt) = toolstack.is_needed(vms).then(|| follower.connect()).flatten() {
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
    fn connect(&mut self) -> Option<Arc<Connection>> {
        let (toolstack, uri) = (self.toolstack, self.toolstack.uri());
        // Said first, as connecting to a daemon that hangs takes for ever.
        if let (Err(error), true) =
            (toolstack.connection(&uri), self.reached.as_ref() == Some(&uri))
        {
            self.lose(&error);
        }
        let libvirt = toolstack.connect(&uri).inspect_err(|error| self.lose(error)).ok()?;
        self.reached = Some(uri);
        if std::mem::take(&mut self.is_lost) {
            toolstack.events.of_host(Event::LibvirtBack);
        }
        Some(libvirt)
    }

    fn lose(&mut self, error: &xfilter_guest::Error) {
        if !std::mem::replace(&mut self.is_lost, true) {
            self.toolstack.events.of_host(Event::LibvirtLost(error.to_string()));
        }
    }

    /// Each failure is reported once. One that comes of a lost connection is reported as that.
    fn note<T>(
        &mut self,
        libvirt: &Connection,
        subject: Option<Uuid>,
        result: Result<T>,
    ) -> Option<T> {
        let Err(error) = &result else {
            self.failures.remove(&subject);
            return result.ok();
        };
        self.next_review = self.next_review.min(Instant::now() + REVIEW_AFTER_FAILURE);
        let text = format!("{error:#}");
        if libvirt.is_alive() && self.failures.insert(subject, text.clone()).as_ref() != Some(&text)
        {
            self.toolstack.events.of_host(Event::Error(text));
        }
        None
    }

    fn review_all(&mut self, libvirt: &Arc<Connection>) {
        self.next_review = Instant::now() + REVIEW_EVERY;
        let Some(listed) =
            self.note(libvirt, None, libvirt.uuids().context("cannot list the domains"))
        else {
            return;
        };
        // Known ones first, so that a name which one of them has given up is free.
        let known: Vec<_> =
            self.vms.domains(&Machine::Libvirt).into_iter().map(|(uuid, _)| uuid).collect();
        for uuid in known.iter().chain(listed.iter().filter(|uuid| !known.contains(uuid))) {
            self.review(libvirt, *uuid);
        }
    }

    fn review(&mut self, libvirt: &Arc<Connection>, uuid: Uuid) {
        let (vms, asked) = (self.vms, Instant::now());
        let followed = libvirt.domain(uuid).map_err(Into::into).and_then(|domain| {
            let is_overlooked = || {
                let is_it = |(its, name): &(Uuid, String)| {
                    *its == uuid && vms.has_filters(uuid) && libvirt.overlooks(name)
                };
                vms.domains(&Machine::Libvirt).iter().any(is_it)
            };
            ensure!(
                domain.is_some() || !is_overlooked(),
                "it runs, but libvirt does not know it; its filters stay. Is libvirt.uri right?"
            );
            vms.follow(&Machine::Libvirt, uuid, domain.as_ref(), asked)
        });
        self.note(libvirt, Some(uuid), followed.with_context(|| format!("domain {uuid}")));
    }

    fn hear(&mut self, libvirt: &Arc<Connection>, uuid: Uuid) {
        let vms = self.vms;
        let running =
            || vms.report_of(uuid).filter(|report| report.state != State::Starting)?.number;
        let before = running();
        self.review(libvirt, uuid);
        if let Some(number) = running().filter(|number| before != Some(*number)) {
            vms.expect_announced(
                uuid,
                number,
                Event::HookMissed {
                    hook: "libvirt's hook",
                    advice: "run systemctl reload libvirtd, and xfilter doctor",
                },
            );
        }
    }
}
