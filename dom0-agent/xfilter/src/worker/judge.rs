//! Decides held packets, and feeds the detector.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use xfilter_datapath::{Datapath, Held, Kind, Known, Lifetime, Packet, Parsed, Ruling, now};
use xfilter_detectors::{Happening, Observation, Outcome, PortScan, Thresholds};
use xfilter_inspector::{Doubt, Method, Who};
use xfilter_rules::{Flow, Proto, Question, Rule, RuleId, Sender, Situation, Verdict, decide};

use super::port_reuse::PortReuse;
use super::senders::{self, Attribution};
use super::sight::Sight;
use super::{Scene, findings};
use crate::agent::Lookup;
use crate::api::model::Counters;

const BATCH: usize = 64;
/// Attempts beyond these, and larger ones, are dropped instead of kept waiting.
const MAX_WAITING: usize = 1024;
const MAX_WAITING_FRAME_BYTES: usize = 9216;

struct Case {
    held: Held,
    /// `None` for a later fragment, which the datapath judges by its first.
    packet: Option<Packet>,
    attribution: Option<Attribution>,
}

pub struct Judge {
    scene: Arc<Scene>,
    pub datapath: Datapath,
    rules: Vec<(RuleId, Rule)>,
    rules_version: Option<u64>,
    detector: PortScan,
    /// Attempts that an inquiry has asked to keep back.
    waiting: VecDeque<Case>,
    port_reuse: PortReuse,
    hits: HashMap<RuleId, u64>,
    counters: Counters,
    /// The raw-socket holders behind the latest packet that had any.
    candidates: Vec<xfilter_inspector::Task>,
}

impl Judge {
    pub(super) fn new(scene: Arc<Scene>, datapath: Datapath) -> Self {
        Self {
            scene,
            datapath,
            rules: Vec::new(),
            rules_version: None,
            detector: PortScan::new(Thresholds::default()),
            waiting: VecDeque::new(),
            port_reuse: PortReuse::default(),
            hits: HashMap::new(),
            counters: Counters::default(),
            candidates: Vec::new(),
        }
    }

    pub fn is_inspecting(&self) -> bool {
        !self.detector.symptoms().is_empty()
    }

    pub fn is_idle(&self) -> bool {
        !self.is_inspecting() && !self.rules.iter().any(|(_, rule)| rule.names_sender())
    }

    pub fn next_timeout(&self) -> Option<Duration> {
        self.detector.next_timeout()
    }

    pub fn counters(&self) -> Result<Counters> {
        let kernel = self.datapath.counters()?;
        Ok(Counters {
            packets: kernel.packets,
            dropped: kernel.dropped + self.counters.dropped,
            held: kernel.held,
            overflowed: self.datapath.hold.overflowed().unwrap_or(0),
            cache_hits: kernel.cache_hits,
            malformed: kernel.malformed,
            lost_observations: kernel.lost_observations,
            unattended: kernel.unattended,
            ..self.counters
        })
    }

    pub fn sync_rules(&mut self) -> Result<()> {
        let Scene { vm, shared } = &*self.scene;
        let version = Some(shared.rules.version());
        if version == self.rules_version {
            return Ok(());
        }
        let rules: Vec<_> = shared.rules.read(|book| {
            book.entries_for(&vm.id).map(|entry| (entry.id, entry.rule.clone())).collect()
        });
        if rules != self.rules || self.rules_version.is_none() {
            self.datapath.set_rules(&rules)?;
        }
        (self.rules, self.rules_version) = (rules, version);
        Ok(())
    }

    pub fn report_hits(&mut self) -> Result<()> {
        self.scene
            .shared
            .rules
            .record_hits(self.datapath.take_hits()?.into_iter().chain(self.hits.drain()));
        Ok(())
    }

    /// Deals with what the datapath has reported and held. Returns after one batch, so that a flood
    /// cannot keep the thread from its other duties.
    pub fn serve(&mut self, sight: &mut Sight) -> Result<()> {
        let unanswered = self.datapath.control.unanswered();
        self.catch_up(sight)?;
        self.datapath.control.reviewed(unanswered);

        let mut cases = std::mem::take(&mut self.waiting);
        self.port_reuse.note_held(self.datapath.control.take_held_since());
        let batch_end = cases.len() + BATCH;
        for _ in 0..BATCH {
            let Some(held) = self.datapath.hold.receive().context("cannot read held packets")?
            else {
                break;
            };
            match held.parse() {
                Parsed::Packet(packet) => {
                    cases.push_back(Case { held, packet: Some(packet), attribution: None })
                }
                Parsed::LaterFragment => {
                    cases.push_back(Case { held, packet: None, attribution: None })
                }
                Parsed::NotIp | Parsed::Malformed => self.counters.dropped += 1,
            }
        }
        let drained = cases.len() < batch_end;
        while let Some(first) = cases.front() {
            if self.lacks_sender(first).is_some() {
                self.look_up(cases.make_contiguous(), sight);
            }
            if let Some(case) = cases.pop_front() {
                self.decide(case)?;
            }
            self.catch_up(sight)?;
        }
        if drained {
            self.port_reuse.note_drained();
        }
        Ok(())
    }

    fn catch_up(&mut self, sight: &mut Sight) -> Result<()> {
        // Read first: an answer that came before this moment is then among the observations.
        let time = now();
        for observation in self.datapath.observations.take() {
            self.detector.observe(&observation, None);
        }
        let found = self.detector.advance(time);
        if found.is_empty() {
            return Ok(());
        }
        for finding in &found {
            findings::act_on(&self.scene, finding, &self.candidates, sight);
        }
        // The rule goes in before the watch comes off.
        let synced = self.sync_rules();
        self.datapath.control.watch(&self.detector.symptoms());
        if found.iter().any(|finding| matches!(finding.outcome, Outcome::Confirmed { .. })) {
            self.candidates.clear();
        }
        synced
    }

    /// If the case cannot be decided without a lookup, what is known of it so far.
    fn lacks_sender(&self, case: &Case) -> Option<(Packet, Known)> {
        let packet = case.packet.filter(|_| case.attribution.is_none())?;
        let known = self.datapath.flows.known(&packet, &self.datapath.control);
        let question = question(&packet, &known, Situation::Initiated);
        let needed = known.situation.is_none()
            || self.rules.iter().any(|(_, rule)| rule.names_sender() && question.concerns(rule))
            || (known.opens && self.detector.wants_sender(&packet.flow));
        (needed && known.verdict.is_none() && !is_icmp_reply(&packet, &known))
            .then_some((packet, known))
    }

    /// Looks up, in one call, the first case and each after it that lacks a sender.
    fn look_up(&mut self, cases: &mut [Case], sight: &mut Sight) {
        let mut flows = HashSet::new();
        let wanted: Vec<(&mut Case, Packet, Known)> = cases
            .iter_mut()
            .filter_map(|case| self.lacks_sender(case).map(|(packet, known)| (case, packet, known)))
            // The rest of a flow gets the first packet's verdict from the cache.
            .filter(|(_, packet, _)| flows.insert(packet.flow) || packet.kind == Kind::Opening)
            .take(BATCH)
            .collect();
        let queries: Vec<_> = wanted
            .iter()
            .map(|(case, packet, known)| senders::query(&case.held, packet, known))
            .collect();

        let by_traversal = self.scene.shared.settings.lookup == Lookup::Traversal;
        let for_rules_alone =
            || !self.is_inspecting() && wanted.iter().all(|(.., known)| known.situation.is_some());
        let filter = (by_traversal && for_rules_alone()).then(|| {
            let questions: Vec<_> = wanted
                .iter()
                .map(|(_, packet, known)| question(packet, known, Situation::Initiated))
                .collect();
            senders::filter(&questions, self.rules.iter().map(|(_, rule)| rule))
        });
        let filter = filter.flatten();
        let method = if by_traversal { Method::Traversal(filter.as_ref()) } else { Method::Tables };
        let (found, boot) = sight
            .current()
            .map(|guest| (guest.senders(method, &queries), guest.kernel.boot))
            .unwrap_or_default();
        if found.iter().any(|found| found.who == Who::Unknown(Doubt::Torn)) {
            sight.doubt();
        }

        let mut found = found.into_iter();
        for (case, packet, _) in wanted {
            let Flow { proto, src_port, .. } = packet.flow;
            let attribution = match found.next() {
                None => Attribution::unknown("the kernel is not recognised", Lifetime::Epochs(0)),
                Some(found)
                    if proto == Proto::UDP
                        && self.port_reuse.casts_doubt(src_port, found.rebindable, now()) =>
                {
                    Attribution::unknown("its port may have changed hands", Lifetime::Packet)
                }
                Some(found) => Attribution::new(found, proto, boot),
            };
            tracing::debug!(
                "{}: {}: {}",
                self.scene.vm.id.name,
                packet.flow,
                attribution.describe()
            );
            self.counters.lookups += 1;
            self.counters.unknown_senders += u64::from(attribution.sender == Sender::Unknown);
            if !attribution.candidates.is_empty() {
                self.candidates.clone_from(&attribution.candidates);
            }
            case.attribution = Some(attribution);
        }
    }

    fn decide(&mut self, case: Case) -> Result<()> {
        let Some(packet) = case.packet else {
            // Its first fragment may be among those that wait.
            if self.waiting.is_empty() {
                self.release(&case.held)
            } else {
                self.keep_waiting(case)
            }
            return Ok(());
        };
        let known = self.datapath.flows.known(&packet, &self.datapath.control);
        if let Some(denied_by) = known.verdict {
            self.carry_out(&case.held, denied_by.map_or(Verdict::Pass, Verdict::Deny));
            return Ok(());
        }

        let attribution = case.attribution.as_ref();
        // Without an attribution, no rule that names a sender concerns the packet, or the kernel made it.
        let sender = attribution.map_or(&Sender::Kernel, |attribution| &attribution.sender);
        let accepted = attribution.is_some_and(|attribution| attribution.accepted);
        // A flow whose opening nobody saw, and whose socket says nothing, gets the benefit of the doubt.
        let presumed = if accepted || sender.uid().is_none() {
            Situation::Accepted
        } else {
            Situation::Initiated
        };
        let verdict = decide(
            self.rules.iter().map(|(id, rule)| (*id, rule)),
            &question(&packet, &known, presumed),
            sender,
        );

        let is_attempt = known.opens && verdict == Verdict::Pass && packet.flow.proto.has_ports();
        if is_attempt && self.detector.should_wait(&packet.flow, attribution.map(|_| sender)) {
            self.keep_waiting(case);
            return Ok(());
        }
        if is_attempt {
            let observation =
                Observation { time: now(), flow: packet.flow, happening: Happening::Attempt };
            self.detector.observe(&observation, attribution.map(|attribution| &attribution.sender));
        }
        let lifetime = attribution.map_or(Lifetime::Flow, |attribution| attribution.lifetime);
        let denied_by = if let Verdict::Deny(id) = verdict { Some(id) } else { None };
        let ruling = Ruling { denied_by, accepted, lifetime, await_answer: is_attempt };
        let recorded = self.datapath.flows.record(&packet, &ruling, &self.datapath.control);
        self.carry_out(&case.held, verdict);
        Ok(recorded?)
    }

    fn carry_out(&mut self, held: &Held, verdict: Verdict) {
        if let Verdict::Allow(id) | Verdict::Deny(id) = verdict {
            *self.hits.entry(id).or_default() += 1;
        }
        if matches!(verdict, Verdict::Deny(_)) {
            self.counters.dropped += 1
        } else {
            self.release(held)
        }
    }

    fn release(&mut self, held: &Held) {
        // The kernel may refuse a frame, and the guest made it; that is no fault of the agent's.
        match self.datapath.hold.release(held) {
            Ok(()) => self.counters.released += 1,
            Err(_) => self.counters.dropped += 1,
        }
    }

    fn keep_waiting(&mut self, case: Case) {
        if self.waiting.len() < MAX_WAITING && case.held.frame().len() <= MAX_WAITING_FRAME_BYTES {
            self.waiting.push_back(case);
        } else {
            self.counters.dropped += 1;
        }
    }
}

/// `presumed` stands in where the datapath does not know who opened the flow.
fn question(packet: &Packet, known: &Known, presumed: Situation) -> Question {
    let opens = match packet.kind {
        Kind::Datagram => known.opens || known.unanswered,
        Kind::Reset => !known.seen,
        _ => known.opens,
    };
    Question { flow: packet.flow, situation: known.situation.unwrap_or(presumed), opens }
}

/// The kernel answers pings itself.
fn is_icmp_reply(packet: &Packet, known: &Known) -> bool {
    packet.flow.proto == Proto::ICMP && known.situation == Some(Situation::Accepted)
}
