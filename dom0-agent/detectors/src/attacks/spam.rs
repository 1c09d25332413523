//! SMTP to many servers, or very often to a few.

use std::time::Duration;

use xfilter_model::detection::{Action, Key, Settings};
use xfilter_rules::{Proto, Sender, Target};

use crate::contacts::Contacts;
use crate::detector::Detector;
use crate::inquiries::Inquiries;
use crate::private::is_private;
use crate::sessions::{SMALL_BYTES, Sessions};
use crate::successes::{Deed, Successes, Terms};
use crate::symptom::destination;
use crate::tally::Bar;
use crate::{Gravity, Happening, Manner, Observation, Registration, Symptom, Wording};

/// Port 25, on which a mail server delivers to each recipient's server.
const DELIVERY: Key = Key::counts("spam.delivery", 150, 50);
/// The same, by connections instead of servers.
const CONNECTIONS: Key = Key::counts("spam.connections", 400, 100);
/// Ports 465 and 587, on which a client logs in to its own few providers.
const SUBMISSION: Key = Key::counts("spam.submission", 30, 15);
const WITHIN: Key = Key::secs("spam.within", 5 * 60);

pub static DETECTOR: Registration = Registration {
    name: "spam",
    action: Action::Block,
    keys: &[DELIVERY, CONNECTIONS, SUBMISSION, WITHIN],
    wording: Wording {
        attack: "A spam run",
        deed: "sent",
        symptom: |symptom| match symptom.manner {
            Manner::Repeated => format!("a great deal of mail on {}", symptom.service()),
            _ => format!("mail to many servers on {}", symptom.service()),
        },
        suspicion: "deliveries were taken",
        confirmation: "more deliveries were taken",
    },
    needs: |_, _| {},
    new: |settings| {
        Box::new(Spam { bars: bars(settings), sessions: Sessions::new(), mail: Successes::new() })
    },
};

struct Spam {
    bars: [Bar; 3],
    sessions: Sessions,
    mail: Successes,
}

fn bars(settings: &Settings) -> [Bar; 3] {
    let window = settings.span(&WITHIN);
    [DELIVERY, CONNECTIONS, SUBMISSION].map(|key| Bar {
        threshold: settings.threshold(&key),
        odds: 0,
        window,
    })
}

/// A newsletter goes to many servers too, and is larger.
fn by_size(deeds: &[Deed]) -> Option<Gravity> {
    let sizes = || deeds.iter().filter_map(|deed| deed.bytes);
    let small = sizes().filter(|bytes| *bytes <= SMALL_BYTES).count();
    Some(if 4 * small > 3 * sizes().count() { Gravity::Certain } else { Gravity::Doubtful })
}

impl Detector for Spam {
    fn configure(&mut self, settings: &Settings) {
        self.bars = bars(settings);
    }

    fn observe(
        &mut self,
        observation: &Observation,
        sender: Option<&Sender>,
        _: &Contacts,
        inquiries: &mut Inquiries,
    ) {
        let Observation { time, flow, happening } = *observation;
        if flow.proto != Proto::TCP || ![25, 465, 587].contains(&flow.dst_port) {
            return;
        }
        if let Some(session) = self.sessions.observe(observation) {
            self.mail.note_size(&flow, session.bytes);
        }
        let [delivery, connections, submission] = self.bars;
        let symptom = Symptom::at(Proto::TCP, None, Some(flow.dst_port));
        let deed = Deed { flow, item: destination(&flow), is_innocent: false, time, bytes: None };
        match happening {
            Happening::Attempt => self.mail.attempt(&flow, sender, inquiries),
            Happening::Answered if flow.dst_port == 25 => {
                self.mail.count(symptom, Terms::new(delivery, by_size), deed, inquiries);
                // A private server is the tenant's or the provider's own, and has its own limits.
                if !is_private(flow.dst) {
                    let terms = Terms::new(connections, |_| Some(Gravity::Doubtful));
                    let deed = Deed { item: (flow.dst, flow.src_port), ..deed };
                    self.mail.count(symptom.in_manner(Manner::Repeated), terms, deed, inquiries);
                }
            }
            Happening::Answered => {
                let terms = Terms::new(submission, |_| Some(Gravity::Certain));
                self.mail.count(symptom, terms, deed, inquiries);
            }
            _ => {}
        }
    }

    fn advance(&mut self, now: Duration, _: &Contacts, inquiries: &mut Inquiries) {
        self.mail.advance(now, inquiries);
    }

    fn remembered(&self) -> usize {
        self.sessions.len() + self.mail.remembered()
    }

    fn spend(&mut self, target: &Target, inquiries: &mut Inquiries) {
        self.mail.spend(target, inquiries);
    }
}
