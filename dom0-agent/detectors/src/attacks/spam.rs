//! SMTP to many servers.

use std::time::Duration;

use xfilter_model::detection::{Action, Key, Settings};
use xfilter_rules::{Proto, Sender};

use crate::contacts::Contacts;
use crate::detector::Detector;
use crate::inquiries::Inquiries;
use crate::successes::{Deed, Successes};
use crate::symptom::destination;
use crate::tally::Bar;
use crate::{Happening, Observation, Registration, Symptom, Wording};

/// Port 25, on which a mail server delivers to each recipient's server.
const DELIVERY: Key = Key::counts("spam.delivery", 150, 50);
/// Ports 465 and 587, on which a client logs in to its own few providers.
const SUBMISSION: Key = Key::counts("spam.submission", 30, 15);
const WITHIN: Key = Key::secs("spam.within", 5 * 60);

pub static DETECTOR: Registration = Registration {
    name: "spam",
    action: Action::Block,
    keys: &[DELIVERY, SUBMISSION, WITHIN],
    wording: Wording {
        attack: "A spam run",
        deed: "sent",
        symptom: |symptom| format!("mail to many servers on {}", symptom.service()),
        suspicion: "mail servers took a connection",
        confirmation: "more mail servers were reached",
    },
    needs: |_, _| {},
    new: |settings| Box::new(Spam { bars: bars(settings), servers: Successes::new() }),
};

struct Spam {
    bars: [Bar; 2],
    servers: Successes,
}

fn bars(settings: &Settings) -> [Bar; 2] {
    let window = settings.span(&WITHIN);
    [DELIVERY, SUBMISSION].map(|key| Bar { threshold: settings.threshold(&key), odds: 0, window })
}

impl Detector for Spam {
    fn configure(&mut self, settings: &Settings) {
        self.bars = bars(settings);
    }

    fn observe(
        &mut self,
        observation: &Observation,
        sender: Option<&Sender>,
        inquiries: &mut Inquiries,
    ) {
        let (Observation { time, flow, happening }, [delivery, submission]) =
            (*observation, self.bars);
        let bar = match (flow.proto, flow.dst_port) {
            (Proto::TCP, 25) => delivery,
            (Proto::TCP, 465 | 587) => submission,
            _ => return,
        };
        match happening {
            Happening::Attempt => self.servers.attempt(&flow, sender, inquiries),
            Happening::Answered => {
                let symptom = Symptom::at(Proto::TCP, None, Some(flow.dst_port));
                let deed = Deed { flow, item: destination(&flow), is_innocent: false, time };
                self.servers.count(symptom, bar, deed, inquiries);
            }
            _ => {}
        }
    }

    fn advance(&mut self, now: Duration, _: &Contacts, inquiries: &mut Inquiries) {
        self.servers.advance(now, inquiries);
    }

    fn remembered(&self) -> usize {
        self.servers.remembered()
    }
}
