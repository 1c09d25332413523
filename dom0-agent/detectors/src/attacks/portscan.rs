//! Many TCP or UDP destinations that do not answer, within a minute.

use std::ops::RangeInclusive;
use std::time::Duration;

use xfilter_model::detection::{Action, Key, Settings};
use xfilter_rules::{Flow, Proto};

use crate::failures::{Bars, Failures, Method};
use crate::tally::Bar;
use crate::{Registration, Wording};

pub const WINDOW: Duration = Duration::from_secs(60);
/// traceroute sends each probe to the next of these UDP ports, and few are ever answered.
const TRACEROUTE_PORTS: RangeInclusive<u16> = 33434..=33689;

pub const PORTS_ON_A_HOST: Key = Key::counts("portscan.ports-on-a-host", 20, 10);
pub const HOSTS_ON_A_PORT: Key = Key::counts("portscan.hosts-on-a-port", 100, 30);
/// A scan of many hosts and ports in random order repeats neither often enough to show otherwise.
const ANYWHERE: Key = Key::counts("portscan.anywhere", 500, 100);

pub const WORDING: Wording = Wording {
    attack: "A port scan",
    deed: "tried to reach",
    symptom: |symptom| format!("{} on {}", symptom.service(), symptom.hosts()),
    suspicion: "destinations refused or did not answer",
    confirmation: "more failed",
};

pub static DETECTOR: Registration = Registration {
    name: "portscan",
    action: Action::Block,
    keys: &[PORTS_ON_A_HOST, HOSTS_ON_A_PORT, ANYWHERE],
    wording: WORDING,
    needs: |_, _| {},
    new: |settings| Failures::boxed(&METHOD, settings),
};

const METHOD: Method =
    Method { counts: is_probe, bars, is_slow: false, max_destinations: 6144, max_inquiries: 8 };

pub fn is_probe(flow: &Flow) -> bool {
    let is_traceroute = flow.proto == Proto::UDP && TRACEROUTE_PORTS.contains(&flow.dst_port);
    flow.proto.has_ports() && !is_traceroute
}

fn bars(settings: &Settings) -> Bars {
    let bar = |key, odds| Some(Bar { threshold: settings.threshold(key), odds, window: WINDOW });
    Bars {
        one_host: bar(&PORTS_ON_A_HOST, 2),
        one_port: bar(&HOSTS_ON_A_PORT, 2),
        // Peer-to-peer clients fail on most of their peers, but not on nine in ten.
        anywhere: bar(&ANYWHERE, 9),
    }
}
