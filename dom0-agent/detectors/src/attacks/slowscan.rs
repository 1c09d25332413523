//! A port scan that takes many minutes.

use xfilter_model::detection::{Action, Key, Settings};

use super::portscan;
use crate::failures::{Bars, Failures, Method};
use crate::tally::Bar;
use crate::{Registration, Wording};

const PORTS_ON_A_HOST: Key = Key::counts("slowscan.ports-on-a-host", 40, 10);
const HOSTS_ON_A_PORT: Key = Key::counts("slowscan.hosts-on-a-port", 400, 50);
const WITHIN: Key = Key::secs("slowscan.within", 15 * 60);

pub static DETECTOR: Registration = Registration {
    name: "slowscan",
    action: Action::Block,
    keys: &[PORTS_ON_A_HOST, HOSTS_ON_A_PORT, WITHIN],
    wording: Wording { attack: "A slow port scan", ..portscan::WORDING },
    needs: |_, _| {},
    new: |settings| Failures::boxed(&METHOD, settings),
};

const METHOD: Method = Method {
    counts: portscan::is_probe,
    bars,
    is_slow: true,
    max_destinations: 4096,
    max_inquiries: 4,
};

fn bars(settings: &Settings) -> Bars {
    let window = settings.span(&WITHIN);
    let bar = |key, fast| {
        let (mut threshold, fast) = (settings.threshold(key), settings.threshold(fast));
        // A guest that has been given room to fail within a minute has it over longer times too.
        threshold.suspect = threshold.suspect.max(2 * fast.suspect);
        threshold.confirm = threshold.confirm.max(fast.confirm);
        Some(Bar { threshold, odds: 9, window })
    };
    Bars {
        one_host: bar(&PORTS_ON_A_HOST, &portscan::PORTS_ON_A_HOST),
        one_port: bar(&HOSTS_ON_A_PORT, &portscan::HOSTS_ON_A_PORT),
        anywhere: None,
    }
}
