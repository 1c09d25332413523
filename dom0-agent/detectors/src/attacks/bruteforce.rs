//! Many connections to a login service that end soon, and carry no more than a login.

use std::time::Duration;

use lru::LruCache;
use xfilter_model::detection::{Action, Key, Kind, Settings};
use xfilter_rules::{Flow, Proto, Sender};

use crate::contacts::Contacts;
use crate::detector::Detector;
use crate::inquiries::Inquiries;
use crate::successes::{Deed, Successes};
use crate::tally::Bar;
use crate::{Happening, Observation, Registration, Symptom, Wording};

/// OpenSSH gives up after six passwords, with a pause of about three seconds after each.
const SHORT: Duration = Duration::from_secs(30);
/// A key exchange and those passwords take under half of this.
const SMALL_BYTES: u32 = 16 << 10;
const ODDS: usize = 4;
const MAX_OPEN: usize = 1024;

/// SSH, Telnet, RDP and VNC.
const PORTS: Key =
    Key { name: "bruteforce.ports", kind: Kind::Ports(&[22, 23, 2222, 2323, 3389, 5900]) };
const ONE_HOST: Key = Key::counts("bruteforce.one-host", 100, 40);
const MANY_HOSTS: Key = Key::counts("bruteforce.many-hosts", 600, 100);
const WITHIN: Key = Key::secs("bruteforce.within", 2 * 60);

pub static DETECTOR: Registration = Registration {
    name: "bruteforce",
    action: Action::Block,
    keys: &[PORTS, ONE_HOST, MANY_HOSTS, WITHIN],
    wording: Wording {
        attack: "A brute-force attack",
        deed: "made",
        symptom: |symptom| {
            format!("many short connections to {} on {}", symptom.service(), symptom.hosts())
        },
        suspicion: "connections were short",
        confirmation: "more were short",
    },
    needs: |settings, needs| needs.ports.extend(settings.ports(&PORTS)),
    new: |settings| {
        let (open, ended) = (LruCache::unbounded(), Successes::new());
        Box::new(BruteForce { settings: Own::of(settings), open, ended })
    },
};

struct Own {
    ports: Vec<u16>,
    one_host: Bar,
    many_hosts: Bar,
}

impl Own {
    fn of(settings: &Settings) -> Self {
        let window = settings.span(&WITHIN);
        let bar = |key| Bar { threshold: settings.threshold(key), odds: ODDS, window };
        let ports = settings.ports(&PORTS).into();
        Self { ports, one_host: bar(&ONE_HOST), many_hosts: bar(&MANY_HOSTS) }
    }
}

struct BruteForce {
    settings: Own,
    /// When each was established, and at which position.
    open: LruCache<Flow, (Duration, u32)>,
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
        inquiries: &mut Inquiries,
    ) {
        let Observation { time, flow, happening } = *observation;
        if flow.proto != Proto::TCP || !self.settings.ports.contains(&flow.dst_port) {
            return;
        }
        match happening {
            Happening::Attempt => self.ended.attempt(&flow, sender, inquiries),
            Happening::Established { position } => {
                self.open.put(flow, (time, position));
                if self.open.len() > MAX_OPEN {
                    self.open.pop_lru();
                }
            }
            Happening::Closed { position } => {
                let Some((since, start)) = self.open.pop(&flow) else { return };
                // A bare reset does not tell the bytes. It also ends a half-open probe, which
                // guesses nothing.
                let Some(bytes) = position.map(|end| end.wrapping_sub(start)) else { return };
                let is_innocent = time.saturating_sub(since) > SHORT || bytes > SMALL_BYTES;
                let Own { one_host, many_hosts, .. } = self.settings;
                // Over many hosts each counts once, so that one attack does not fill both tallies.
                for (ip, bar, port) in
                    [(Some(flow.dst), one_host, flow.src_port), (None, many_hosts, 0)]
                {
                    let deed = Deed { flow, item: (flow.dst, port), is_innocent, time };
                    let symptom = Symptom::at(Proto::TCP, ip, Some(flow.dst_port));
                    self.ended.count(symptom, bar, deed, inquiries);
                }
            }
            _ => {}
        }
    }

    fn advance(&mut self, now: Duration, _: &Contacts, inquiries: &mut Inquiries) {
        self.ended.advance(now, inquiries);
    }

    fn remembered(&self) -> usize {
        self.open.len() + self.ended.remembered()
    }
}
