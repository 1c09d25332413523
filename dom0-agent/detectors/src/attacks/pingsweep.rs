//! ICMP requests to many hosts that do not answer.

use xfilter_model::detection::{Action, Key};
use xfilter_rules::Proto;

use super::portscan;
use crate::failures::{Bars, Failures, Method};
use crate::tally::Bar;
use crate::{Registration, Wording};

const HOSTS: Key = Key::counts("pingsweep.hosts", 100, 30);

pub static DETECTOR: Registration = Registration {
    name: "pingsweep",
    action: Action::Block,
    keys: &[HOSTS],
    wording: Wording {
        attack: "A ping sweep",
        deed: "sent",
        symptom: |_| "pings to many hosts".into(),
        suspicion: "hosts did not answer",
        confirmation: "more failed",
    },
    needs: |_, _| {},
    new: |settings| Failures::boxed(&METHOD, settings),
};

const METHOD: Method = Method {
    // Only an echo reply has a destination port.
    counts: |flow| flow.proto == Proto::ICMP && flow.dst_port == 0,
    bars: |settings| Bars {
        anywhere: Some(Bar {
            threshold: settings.threshold(&HOSTS),
            odds: 2,
            window: portscan::WINDOW,
        }),
        ..Bars::default()
    },
    is_slow: false,
    max_destinations: 2048,
    max_inquiries: 1,
};
