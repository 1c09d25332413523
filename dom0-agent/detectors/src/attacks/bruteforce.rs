//! Many connections that end soon, carry no more than a login, and are much alike.

use std::time::Duration;

use itertools::Itertools;
use xfilter_model::detection::{Action, Key, Kind, Settings, Threshold};
use xfilter_rules::{Flow, Proto, Sender, Target};

use crate::contacts::Contacts;
use crate::detector::Detector;
use crate::inquiries::Inquiries;
use crate::private::is_private;
use crate::sessions::{SMALL_BYTES, Session, Sessions};
use crate::successes::{Deed, Successes, Terms};
use crate::tally::{Bar, Tally};
use crate::{Gravity, Happening, Manner, Observation, Registration, Symptom, Usual, Wording};

/// OpenSSH gives up after six passwords, with a pause of about three seconds after each.
const SHORT: Duration = Duration::from_secs(30);
/// No request and its answer take less.
const LEAST_REQUEST_BYTES: u32 = 100;
const ODDS: usize = 4;
/// A slow spray is counted over so many times `within`, and a usual site over so many times less.
const STRETCH: u32 = 5;
const MAILBOX_PORTS: [u16; 4] = [110, 143, 993, 995];
const LEAST_MAILBOX_HOSTS: usize = 10;
/// Honest programs meet new web servers all day long, so only a quick spray of these counts.
const WEB_PORTS: [u16; 4] = [80, 443, 8080, 8443];
/// It is left to `spam`.
const SMTP_PORT: u16 = 25;

/// SSH, Telnet, RDP and VNC.
const PORTS: Key =
    Key { name: "bruteforce.ports", kind: Kind::Ports(&[22, 23, 2222, 2323, 3389, 5900]) };
const ONE_HOST: Key = Key::counts("bruteforce.one-host", 100, 40);
const ONE_SITE: Key = Key::counts("bruteforce.one-site", 600, 150);
const MANY_HOSTS: Key = Key::counts("bruteforce.many-hosts", 600, 100);
const MAILBOXES: Key = Key::counts("bruteforce.mailboxes", 80, 30);
const WITHIN: Key = Key::secs("bruteforce.within", 2 * 60);

pub static DETECTOR: Registration = Registration {
    name: "bruteforce",
    action: Action::Block,
    keys: &[PORTS, ONE_HOST, ONE_SITE, MANY_HOSTS, MAILBOXES, WITHIN],
    wording: Wording {
        attack: "A brute-force attack",
        deed: "made",
        symptom: |symptom| {
            let hosts = if symptom.manner == Manner::Slow {
                "ever new hosts".into()
            } else {
                symptom.hosts()
            };
            format!("many short connections to {} on {hosts}", symptom.service())
        },
        suspicion: "connections were short",
        confirmation: "more were short",
    },
    needs: |_, _| {},
    new: |settings| {
        let (sessions, ended) = (Sessions::new(), Successes::new());
        Box::new(BruteForce { settings: Own::of(settings), sessions, ended })
    },
};

/// How many in a hundred are as large as the median, to within one of so many parts.
fn percent_alike(deeds: &[Deed], parts: u32) -> usize {
    let sizes: Vec<u32> = deeds.iter().filter_map(|deed| deed.bytes).sorted().collect();
    let Some(median) = sizes.get(sizes.len() / 2) else { return 0 };
    let alike = sizes.iter().filter(|size| size.abs_diff(*median) <= median / parts + 32);
    100 * alike.count() / sizes.len()
}

fn doubtful(_: &[Deed]) -> Option<Gravity> {
    Some(Gravity::Doubtful)
}

fn doubtful_if_alike(deeds: &[Deed]) -> Option<Gravity> {
    (percent_alike(deeds, 7) >= 60).then_some(Gravity::Doubtful)
}

fn certain_if_all_alike(deeds: &[Deed]) -> Option<Gravity> {
    if percent_alike(deeds, 50) >= 90 { Some(Gravity::Certain) } else { doubtful_if_alike(deeds) }
}

/// A monitor's first round has only new hosts too, but is over sooner.
fn has_gone_on(tally: &Tally, bar: &Bar, now: Duration) -> bool {
    tally.times().next().is_some_and(|first| now >= first + bar.window / STRETCH)
}

struct Own {
    ports: Vec<u16>,
    one_host: Bar,
    one_site: Bar,
    many_hosts: Bar,
    mailboxes: Bar,
}

impl Own {
    fn of(settings: &Settings) -> Self {
        let window = settings.span(&WITHIN);
        let bar = |key| Bar { threshold: settings.threshold(key), odds: ODDS, window };
        Self {
            ports: settings.ports(&PORTS).into(),
            one_host: bar(&ONE_HOST),
            one_site: bar(&ONE_SITE),
            many_hosts: bar(&MANY_HOSTS),
            mailboxes: bar(&MAILBOXES),
        }
    }

    fn at_one_host(&self, flow: &Flow, session: &Session, usual: &Usual) -> Option<Terms> {
        if self.ports.contains(&flow.dst_port) {
            return Some(Terms::new(self.one_host, certain_if_all_alike));
        }
        let window = self.one_site.window;
        // What the guest has always called may be an API that it depends on.
        let is_new = usual.is_new_since(flow, session.began.saturating_sub(2 * window));
        let bar = Bar { window: if is_new { window } else { window / STRETCH }, ..self.one_site };
        (!is_private(flow.dst) && session.bytes >= LEAST_REQUEST_BYTES)
            .then(|| Terms::new(bar, doubtful_if_alike))
    }

    /// Quickly, and slowly.
    fn at_new_hosts(&self, flow: &Flow) -> [Option<Terms>; 2] {
        let is_login = self.ports.contains(&flow.dst_port);
        let quick =
            Terms::new(self.many_hosts, if is_login { doubtful } else { doubtful_if_alike });
        let Bar { threshold: Threshold { suspect, confirm }, window, odds } = self.many_hosts;
        let threshold =
            Threshold { suspect: (2 * suspect).div_ceil(5), confirm: (2 * confirm).div_ceil(5) };
        let slow = Terms {
            bar: Bar { threshold, odds, window: window * STRETCH },
            is_ripe: has_gone_on,
            ..quick
        };
        let counts = is_login || !is_private(flow.dst);
        let is_web = !is_login && WEB_PORTS.contains(&flow.dst_port);
        [counts.then_some(quick), (counts && !is_web).then_some(slow)]
    }

    fn at_mailboxes(&self, flow: &Flow, session: &Session, usual: &Usual) -> Option<Terms> {
        let is_ripe = |tally: &Tally, _: &Bar, _| tally.hosts() >= LEAST_MAILBOX_HOSTS;
        let began = session.began.saturating_sub(self.mailboxes.window);
        (MAILBOX_PORTS.contains(&flow.dst_port)
            && !is_private(flow.dst)
            && !usual.was_usual(flow, began))
        .then(|| Terms { is_ripe, ..Terms::new(self.mailboxes, doubtful) })
    }
}

struct BruteForce {
    settings: Own,
    sessions: Sessions,
    ended: Successes,
}

impl Detector for BruteForce {
    fn configure(&mut self, settings: &Settings) {
        self.settings = Own::of(settings);
    }

    fn observe(
        &mut self,
        observation: &Observation,
        sender: Option<&Sender>,
        Contacts { usual, .. }: &Contacts,
        inquiries: &mut Inquiries,
    ) {
        let (Observation { time, flow, happening }, own) = (*observation, &self.settings);
        if flow.proto != Proto::TCP
            || (flow.dst_port == SMTP_PORT && !own.ports.contains(&SMTP_PORT))
        {
            return;
        }
        if happening == Happening::Attempt {
            self.ended.attempt(&flow, sender, inquiries);
        }
        let Some(session) = self.sessions.observe(observation) else { return };
        let is_innocent = time.saturating_sub(session.began) > SHORT || session.bytes > SMALL_BYTES;
        let is_first_visit = !usual.has_answered_before(&flow, session.began);
        let [quick, slow] = if is_first_visit { own.at_new_hosts(&flow) } else { [None; 2] };
        let anywhere = Symptom::at(Proto::TCP, None, Some(flow.dst_port));
        let here = Symptom::at(Proto::TCP, Some(flow.dst), Some(flow.dst_port));
        // A new host counts once, and otherwise each connection does.
        for (symptom, terms, port) in [
            (here, own.at_one_host(&flow, &session, usual), flow.src_port),
            (anywhere, quick, 0),
            (anywhere.in_manner(Manner::Slow), slow, 0),
            (
                anywhere.in_manner(Manner::Repeated),
                own.at_mailboxes(&flow, &session, usual),
                flow.src_port,
            ),
        ] {
            let deed = Deed {
                flow,
                item: (flow.dst, port),
                is_innocent,
                time,
                bytes: Some(session.bytes),
            };
            terms.into_iter().for_each(|terms| self.ended.count(symptom, terms, deed, inquiries));
        }
    }

    fn advance(&mut self, now: Duration, _: &Contacts, inquiries: &mut Inquiries) {
        self.ended.advance(now, inquiries);
    }

    fn remembered(&self) -> usize {
        self.sessions.len() + self.ended.remembered()
    }

    fn spend(&mut self, target: &Target, inquiries: &mut Inquiries) {
        self.ended.spend(target, inquiries);
    }
}
