//! The thread that hears libvirt's events, and asks it about the domains that they concern.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use uuid::Uuid;
use xfilter_datapath::has_been_silent;
use xfilter_model::{Domain, DomainReport, Event, Interface, Machine, State};

use super::daemon::Daemon;
use super::{Connection, Libvirt, News};
use crate::{Process, Protected, Toolstack};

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
    /// libvirt tells of a hot-plugged NIC only once the guest has it. These are on their way.
    plugged: Vec<(Uuid, Process, String)>,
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
        plugged: Vec::new(),
    };
    let mut news = None;
    loop {
        if let Some(libvirt) = toolstack.is_needed(vms).then(|| follower.connect()).flatten() {
            match &news {
                Some(News::Changed(uuid)) => follower.hear(&libvirt, *uuid),
                Some(News::Handover { domain, qemu, tap }) => {
                    follower.take(&libvirt, domain, *qemu, tap)
                }
                _ => {}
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
        let followed = libvirt.domain(uuid).map_err(Into::into).and_then(|mut domain| {
            self.add_plugged(uuid, domain.as_mut());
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

    /// A domain's QEMU has come to hold a new tap.
    fn take(&mut self, libvirt: &Arc<Connection>, domain: &str, qemu: Process, tap: &str) {
        if let Ok(Some(uuid)) = libvirt.uuid_of(domain) {
            self.plugged.push((uuid, qemu, tap.into()));
            self.hear(libvirt, uuid);
        }
    }

    fn add_plugged(&mut self, uuid: Uuid, domain: Option<&mut Domain>) {
        let Some(Domain { interfaces, .. }) = domain.filter(|it| it.state != State::Stopped) else {
            return self.plugged.retain(|(its, ..)| *its != uuid);
        };
        self.plugged.retain(|(its, qemu, tap)| {
            *its != uuid
                || (interfaces.iter().all(|known| known.tap.as_ref() != Ok(tap))
                    && qemu.taps().is_ok_and(|held| held.contains(tap)))
        });
        let own = self.plugged.iter().filter(|(its, ..)| *its == uuid);
        interfaces.extend(own.map(|(.., tap)| Interface::on_tap(tap)));
    }

    fn hear(&mut self, libvirt: &Arc<Connection>, uuid: Uuid) {
        let vms = self.vms;
        let running =
            |report: &DomainReport| report.number.filter(|_| report.state != State::Starting);
        let before = vms.report_of(uuid);
        self.review(libvirt, uuid);
        let Some(after @ DomainReport { number: Some(number), .. }) = vms.report_of(uuid) else {
            return;
        };
        // A hook that is there and fails is worth its alert, even if no harm came of it.
        if before.as_ref().and_then(|it| it.number) != Some(number)
            && after.nics.iter().filter_map(|nic| nic.ifindex.clone().ok()).all(has_been_silent)
            && Daemon::find().is_some_and(|daemon| !daemon.has_hook())
        {
            vms.announce(uuid, number);
        }
        if running(&after).is_some() && before.as_ref().and_then(running) != Some(number) {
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
