//! Recognises a sender that sends for others, and finds who feeds it.
//!
//! An attacker can pose as a relay, and is then limited instead of denied. That is the lesser harm.

use std::collections::HashMap;
use std::time::Duration;

use itertools::Itertools;
use xfilter_inspector::{Socket, SocketKind};
use xfilter_model::Relay;
use xfilter_rules::{Culprit, Process, Target};

use crate::evidence::InquiryEvidence;
use crate::{Engine, Now, Surroundings};

pub(crate) const MAIL_PORTS: [u16; 3] = [25, 465, 587];
const DNS_PORTS: [u16; 2] = [53, 853];
/// SOCKS, Squid, Privoxy, tinyproxy and Tor.
const PROXY_PORTS: [u16; 5] = [1080, 3128, 8118, 8888, 9050];
/// These deliver mail even where nothing listens for it. The first is Postfix's.
const MAIL_PROGRAMS: [&str; 8] =
    ["smtp", "exim", "exim4", "sendmail", "sendmail-mta", "qmail-remote", "smtpd", "dma"];
const PROXY_PROGRAMS: [&str; 12] = [
    "squid",
    "tinyproxy",
    "privoxy",
    "3proxy",
    "danted",
    "sockd",
    "microsocks",
    "tor",
    "haproxy",
    "nginx",
    "envoy",
    "traefik",
];
const SHELLS: [&str; 4] = ["sh", "dash", "bash", "ash"];
const SENDMAIL: &str = "sendmail";
const TCP_ESTABLISHED: u8 = 1;
const TCP_LISTEN: u8 = 10;
const MAX_NEW_FEEDS: usize = 16;
const MAX_FEEDS: usize = 256;
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// Each look walks all of the guest's sockets, so the pause grows by itself for so many.
const SOCKETS_PER_PAUSE: usize = 1000;
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

fn is_among(target: &Target, ports: &[u16]) -> bool {
    target.port.is_some_and(|range| range.first == range.last && ports.contains(&range.first))
}

/// For a sender that cannot be looked at. Nearly all that goes to these ports is a relay's.
fn is_presumed_relay(target: &Target) -> bool {
    is_among(target, &[25, 53])
}

struct Recognised {
    relay: Relay,
    /// Those that it listens on.
    ports: Vec<u16>,
}

fn listening_ports(sockets: &[Socket], pids: [Option<u32>; 2]) -> Vec<u16> {
    let listens = |it: &&Socket| match it.kind {
        SocketKind::Tcp => it.state == TCP_LISTEN,
        SocketKind::Udp => it.remote.port() == 0 && DNS_PORTS.contains(&it.local.port()),
        _ => false,
    };
    let own = sockets.iter().filter(|it| pids.contains(&Some(it.holder.pid)));
    own.filter(listens).map(|it| it.local.port()).unique().collect()
}

/// A mail server or a resolver is one only in what it sends to its own kind.
fn recognise(process: &Process, target: &Target, sockets: &[Socket]) -> Option<Recognised> {
    let (comm, is_mail) = (process.comm.as_str(), is_among(target, &MAIL_PORTS));
    // A mail server's listener and its deliveries are different programs.
    let master = process.parents.first().filter(|up| up.pid != 1 && (is_mail || up.comm == comm));
    let ports = listening_ports(sockets, [Some(process.pid), master.map(|up| up.pid)]);
    let listens_on = |known: &[u16]| ports.iter().any(|port| known.contains(port));
    let relay = if is_mail && (listens_on(&MAIL_PORTS) || MAIL_PROGRAMS.contains(&comm)) {
        Relay::MailServer
    } else if is_among(target, &DNS_PORTS) && listens_on(&DNS_PORTS) {
        Relay::Resolver
    } else if listens_on(&PROXY_PORTS) || (PROXY_PROGRAMS.contains(&comm) && !ports.is_empty()) {
        Relay::Proxy
    } else {
        return None;
    };
    Some(Recognised { relay, ports })
}

/// Each counts once, however long it lasts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Feed {
    Connection { inode: u64 },
    Sendmail { pid: u32 },
}

/// Who was seen to hand work to one relay.
#[derive(Default)]
pub(crate) struct Feeders(HashMap<Feed, Process>);

impl Feeders {
    fn look(
        &mut self,
        (sender, Recognised { relay, ports }): (&Process, &Recognised),
        sockets: &[Socket],
        around: &mut impl Surroundings,
    ) {
        let is_client = |Socket { kind, state, local, remote, holder, .. }: &&Socket| {
            (remote.ip().is_loopback() || remote.ip() == local.ip())
                && ports.contains(&remote.port())
                && (*kind == SocketKind::Udp || *state == TCP_ESTABLISHED)
                && (holder.uid, &holder.comm) != (sender.uid, &sender.comm)
        };
        let clients = sockets.iter().rev().filter(is_client);
        let clients = clients.map(|it| (Feed::Connection { inode: it.inode }, it.holder.pid));
        let tasks = (*relay == Relay::MailServer).then(|| around.processes()).flatten();
        let runs = tasks.iter().flatten().filter(|it| it.comm == SENDMAIL);
        let runs = runs.map(|it| (Feed::Sendmail { pid: it.pid }, it.pid));
        let room = MAX_FEEDS.saturating_sub(self.0.len());
        // Spread over all of them, or a few processes would stand for a crowd.
        let new: Vec<_> =
            runs.chain(clients).filter(|(feed, _)| !self.0.contains_key(feed)).collect();
        for (feed, pid) in new.iter().step_by(new.len().div_ceil(MAX_NEW_FEEDS).max(1)).take(room) {
            let feeder = around.process(*pid).and_then(|process| match feed {
                Feed::Connection { .. } => Some(process),
                Feed::Sendmail { .. } => caller_of(&process).and_then(|pid| around.process(pid)),
            });
            self.0.extend(feeder.map(|feeder| (*feed, feeder)));
        }
    }

    /// The process, or else the user and service, behind most of them.
    fn likely_origin(&self) -> Option<Culprit> {
        let owner = |it: &&Process| (it.uid, it.service().map(str::to_owned));
        let groups = self.0.values().into_group_map_by(owner);
        let ((uid, cgroup), own) =
            groups.into_iter().find(|(_, own)| 2 * own.len() > self.0.len())?;
        let by_process = own.iter().into_group_map_by(|it| (it.pid, it.start_ns));
        Some(match by_process.values().find(|its| 2 * its.len() > own.len()) {
            Some(its) => Culprit::Process((*its[0]).clone()),
            None => Culprit::User { uid, cgroup },
        })
    }
}

/// Whoever ran sendmail, perhaps through a shell. The daemon of that name has no caller.
fn caller_of(sendmail: &Process) -> Option<u32> {
    let [parent, further @ ..] = &sendmail.parents[..] else { return None };
    let behind_shell = further.first().filter(|up| up.pid != 1 && SHELLS.contains(&&*parent.comm));
    let caller = behind_shell.unwrap_or(parent);
    (caller.pid != 1 && caller.comm != SENDMAIL).then_some(caller.pid)
}

/// What a culprit has turned out to be.
#[derive(Default)]
pub(crate) struct Role {
    pub relay: Option<Relay>,
    pub origin: Option<Culprit>,
    /// It is a relay, or cannot be told from one.
    pub may_be_relay: bool,
}

impl InquiryEvidence {
    fn examine(
        &mut self,
        process: &Process,
        target: &Target,
        sockets: &[Socket],
        around: &mut impl Surroundings,
    ) -> Option<Relay> {
        let feeders = self.feeders.entry(process.uid).or_default();
        let found = recognise(process, target, sockets)?;
        feeders.get_or_insert_default().look((process, &found), sockets, around);
        Some(found.relay)
    }

    /// `is_by_flows` says that the attack is one of many flows, as a relay's work is.
    pub fn role_of(
        &mut self,
        (culprit, target, is_by_flows): (&Culprit, &Target, bool),
        around: &mut impl Surroundings,
    ) -> Role {
        let own = match culprit {
            Culprit::Process(process) => Some(process),
            _ => self.process_of(culprit),
        };
        let is_presumed = is_by_flows && is_presumed_relay(target);
        let Some(process) = own.cloned() else {
            let is_hidden = *culprit == Culprit::Unattributed || around.boot().is_none();
            return Role { may_be_relay: is_hidden && is_presumed, ..Role::default() };
        };
        let sockets = around.sockets();
        let relay = self.examine(&process, target, sockets.as_deref().unwrap_or_default(), around);
        let feeders = self.feeders.get(&process.uid).and_then(Option::as_ref);
        let may_be_relay =
            relay.is_some() || (sockets.is_none() && (is_presumed || feeders.is_some()));
        Role { relay, origin: relay.and_then(|_| feeders?.likely_origin()), may_be_relay }
    }
}

impl Engine {
    /// Feeders come and go in moments, so they are looked for throughout an inquiry.
    pub(crate) fn look_for_feeders(&mut self, now: Now, around: &mut impl Surroundings) {
        if self.evidence.inquiries().is_empty() {
            self.next_look = now.monotonic + LOOK_EVERY;
        }
        if now.monotonic < self.next_look {
            return;
        }
        let mut sockets = None;
        for inquiry in self.evidence.inquiries() {
            let may_be_relay =
                |it: &&Process| inquiry.feeders.get(&it.uid).is_none_or(Option::is_some);
            if let Some(process) = inquiry.busiest_process().filter(may_be_relay).cloned()
                && let Some(sockets) = sockets.get_or_insert_with(|| around.sockets())
            {
                let target = inquiry.about.symptom.target;
                inquiry.examine(&process, &target, sockets, around);
            }
        }
        let walked = sockets.map_or(0, |sockets| sockets.map_or(usize::MAX, |it| it.len()));
        let pauses = u32::try_from(1 + walked / SOCKETS_PER_PAUSE).unwrap_or(u32::MAX);
        self.next_look = now.monotonic + (LOOK_EVERY * pauses).min(LONGEST_PAUSE);
    }
}
