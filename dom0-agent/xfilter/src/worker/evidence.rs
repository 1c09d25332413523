//! What is kept about the inquiries under way, for the incidents that they may end in.

use std::collections::VecDeque;
use std::time::Duration;

use jiff::Timestamp;
use xfilter_datapath::{Packet, now};
use xfilter_detectors::Suspicion;
use xfilter_rules::{Culprit, Process, RuleId, Sender};

use crate::api::model::Count;
use crate::api::model::process_name;
use crate::history::{self, History, MAX_PACKETS, Note};

const MAX_ATTEMPTS: usize = 512;
/// Of an incident's packets, this many are for those that its rule stops.
const STOPPED_PACKETS: usize = 32;
const MAX_FOLLOWED: usize = 64;
const MAX_HEADER_BYTES: usize = 256;

/// From the clock that the datapath uses.
pub fn wall_time(time: Duration) -> Timestamp {
    Timestamp::now().checked_sub(now().saturating_sub(time)).unwrap_or_default()
}

pub struct Dossier {
    about: Suspicion,
    pub suspected: Timestamp,
    pub suspicion: Count,
    /// What a sender has to reach.
    pub confirm: usize,
    /// The packets that raised it. They never left the kernel, so only their times are known.
    pub earlier: Vec<Timestamp>,
    attempts: VecDeque<(history::Packet, Sender)>,
}

impl Dossier {
    /// The times of the culprit's attempts, and the first of its packets. A bystander's are left out.
    pub fn against(&self, culprit: Option<&Culprit>) -> (Vec<Timestamp>, Vec<history::Packet>) {
        let own =
            self.attempts.iter().filter(|(_, sender)| culprit.is_none_or(|it| it.includes(sender)));
        let times = self.earlier.iter().copied().chain(own.clone().map(|(packet, _)| packet.time));
        let packets = own.take(MAX_PACKETS - STOPPED_PACKETS).map(|(packet, _)| packet.clone());
        (times.collect(), packets.collect())
    }
}

#[derive(Default)]
pub struct Evidence {
    dossiers: Vec<Dossier>,
    /// A rule by its id in the datapath, its incident, and how many more of its packets are wanted.
    followed: VecDeque<(RuleId, u64, usize)>,
}

/// The frame may end after its headers.
fn capture(
    (frame, frame_bytes): (&[u8], usize),
    packet: &Packet,
    sender: &Sender,
    fate: &str,
) -> history::Packet {
    let who = match sender {
        Sender::Process(Process { pid, uid, comm, .. }) => process_name(comm, *pid, *uid),
        Sender::User { uid, .. } => format!("uid {uid}"),
        Sender::Kernel => "the kernel".into(),
        Sender::Unknown => "an unknown sender".into(),
    };
    history::Packet {
        time: Timestamp::now(),
        frame_bytes: frame_bytes.try_into().unwrap_or(u32::MAX),
        headers: frame.iter().take(packet.header_bytes.min(MAX_HEADER_BYTES)).copied().collect(),
        comment: format!("sent by {who}; {fate}"),
    }
}

impl Evidence {
    /// The packet that raises a suspicion may be on file before that is.
    pub fn dossier(&mut self, suspicion: &Suspicion) -> &mut Dossier {
        let index =
            self.dossiers.iter().position(|it| it.about == *suspicion).unwrap_or_else(|| {
                self.dossiers.push(Dossier {
                    about: *suspicion,
                    suspected: Timestamp::now(),
                    suspicion: Count { count: None, threshold: 0 },
                    confirm: 0,
                    earlier: Vec::new(),
                    attempts: VecDeque::new(),
                });
                self.dossiers.len() - 1
            });
        &mut self.dossiers[index]
    }

    pub fn close(&mut self, suspicion: &Suspicion) {
        self.dossiers.retain(|dossier| dossier.about != *suspicion);
    }

    pub fn keep_only(&mut self, suspicions: &[Suspicion]) {
        self.dossiers.retain(|dossier| suspicions.contains(&dossier.about));
    }

    pub fn note(
        &mut self,
        suspicions: &[Suspicion],
        frame: (&[u8], usize),
        packet: &Packet,
        sender: &Sender,
    ) {
        for suspicion in suspicions {
            let attempts = &mut self.dossier(suspicion).attempts;
            if attempts.len() == MAX_ATTEMPTS {
                attempts.pop_front();
            }
            attempts.push_back((capture(frame, packet, sender, "passed"), sender.clone()));
        }
    }

    pub fn follow(&mut self, rule: RuleId, incident: u64) {
        self.followed.truncate(MAX_FOLLOWED - 1);
        self.followed.push_front((rule, incident, STOPPED_PACKETS));
    }

    pub fn note_denied(
        &mut self,
        history: &History,
        (rule, fate): (RuleId, &str),
        (frame, packet, sender): (&[u8], &Packet, &Sender),
    ) {
        if let Some((_, incident, wanted)) = self.followed.iter_mut().find(|(its, ..)| *its == rule)
        {
            history
                .note(Note::Packet(*incident, capture((frame, frame.len()), packet, sender, fate)));
            *wanted -= 1;
            self.followed.retain(|(.., wanted)| *wanted > 0);
        }
    }
}
