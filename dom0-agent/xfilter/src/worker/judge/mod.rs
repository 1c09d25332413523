//! Decides held packets.

mod inspection;
mod tips;
mod updates;

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use lru::LruCache;
use serde_json::json;
use xfilter_datapath::{
    Counters as KernelCounters, Datapath, Denials, FlowStart, Held, Kind, Known, Lifetime, Packet,
    Parsed, Ruling, now,
};
use xfilter_detectors::{Detectors, Happening, Watch};
use xfilter_rules::{Flow, Proto, RuleId, Sender, Situation, Verdict};

use self::updates::Updates;
use super::bell::Bell;
use super::evidence::Evidence;
use super::flows::{self, Flows};
use super::histograms::Histograms;
use super::lookups::Lookups;
use super::overload::Overload;
use super::ruleset::{self, Duty, Ruleset};
use super::senders::{self, Attribution, Blindness};
use super::sight::Sight;
use crate::agent::{Lookup, Optimization, Vm};
use crate::api::model::Counters;
use crate::config::{Policy, Preset};

const BATCH: usize = 64;
/// After this long the thread sees to its other duties, however slow the guest is to read.
const SLICE: Duration = Duration::from_millis(5);
/// Attempts beyond these, and larger ones, are dropped instead of kept waiting.
const MAX_WAITING: usize = 1024;
const MAX_WAITING_FRAME_BYTES: usize = 9216;
/// A flood's destinations are shed first for this long after its last packets.
const FLOOD_MEMORY: Duration = Duration::from_secs(5);
/// Lapses into on-failure that follow sooner than this are reported together.
const REPORT_LAPSES_EVERY: Duration = Duration::from_secs(10);

struct Case {
    held: Held,
    /// The packet itself has passed.
    is_copy: bool,
    /// `None` for a later fragment, which the datapath judges by its first.
    packet: Option<Packet>,
    attribution: Option<Attribution>,
}

pub struct Judge {
    vm: Arc<Vm>,
    bell: Arc<Bell>,
    pub datapath: Datapath,
    ruleset: Ruleset,
    updates: Updates,
    detectors: Detectors,
    /// As the datapath has it.
    watch: Watch,
    pub histograms: Histograms,
    lookups: Lookups,
    evidence: Evidence,
    flows: Flows,
    /// Taken from the datapath, and not decided yet.
    pending: VecDeque<Case>,
    /// Attempts that an inquiry has asked to keep back.
    waiting: VecDeque<Case>,
    /// How many of the queued packets may have been held before observing began. Those are sent on:
    /// better a duplicate than a loss.
    originals: usize,
    /// While observing, an attempt's outcome can be here before its copy is.
    early_outcomes: LruCache<Flow, Happening>,
    denials: Denials,
    flooded_until: Option<Duration>,
    at_last_tick: Option<KernelCounters>,
    overload: Overload,
    hits: HashMap<RuleId, u64>,
    counters: Counters,
    has_recalled_addresses: bool,
    /// Packets that on-failure has decided here, as the guest was not reached yet, and not reported.
    unattended: u64,
    next_lapse_report: Duration,
}

impl Judge {
    /// No packet is held for it yet, so it can take its time over the first rules.
    pub(super) fn new(
        vm: Arc<Vm>,
        bell: Arc<Bell>,
        policy: Arc<Policy>,
        is_unreadable: bool,
    ) -> Result<Self> {
        let datapath = Datapath::load(Some(&vm.pins))?;
        let ruleset = Ruleset::compiled(&vm, Arc::clone(&policy), is_unreadable)?;
        ruleset.install(&datapath, None)?;
        Ok(Self {
            vm,
            bell,
            datapath,
            detectors: Detectors::new(&policy.detection),
            watch: Watch::default(),
            histograms: Histograms::default(),
            ruleset,
            updates: Updates::new(policy, is_unreadable),
            lookups: Lookups::default(),
            evidence: Evidence::default(),
            flows: Flows::default(),
            pending: VecDeque::new(),
            waiting: VecDeque::new(),
            originals: 0,
            early_outcomes: LruCache::unbounded(),
            denials: Denials::default(),
            flooded_until: None,
            at_last_tick: None,
            overload: Overload::default(),
            hits: HashMap::new(),
            counters: Counters::default(),
            has_recalled_addresses: false,
            unattended: 0,
            next_lapse_report: Duration::ZERO,
        })
    }

    pub fn is_inspecting(&self) -> bool {
        self.detectors.suspicions().next().is_some()
    }

    pub fn is_idle(&self) -> bool {
        !self.is_inspecting() && !self.ruleset.names_senders() && !self.flows.is_busy()
    }

    fn is_observing(&self) -> bool {
        self.ruleset.duty == Duty::Observe
    }

    /// A router's packets have no sender to look up, and must not wait.
    fn holds_attempts(&self) -> bool {
        self.ruleset.policy.preset != Preset::Router
    }

    pub fn next_timeout(&self) -> Option<Duration> {
        if self.pending.is_empty() { self.detectors.next_timeout() } else { Some(Duration::ZERO) }
    }

    pub fn counters(&self) -> Result<Counters> {
        let kernel = self.datapath.counters()?;
        Ok(Counters {
            packets: kernel.packets,
            dropped: kernel.dropped + self.counters.dropped,
            held: kernel.held,
            released: self.counters.released,
            overflowed: self.datapath.overflowed(),
            cache_hits: kernel.cache_hits,
            lookups: self.lookups.made,
            hypervisor_lookups: self.lookups.in_hypervisor,
            helper_lookups: self.lookups.in_helper,
            unknown_senders: self.lookups.unknown,
            malformed: kernel.malformed,
            lost_observations: kernel.lost_observations,
            unattended: kernel.unattended,
            shed: kernel.shed,
            would_drop: kernel.would_drop + self.counters.would_drop,
            copied: kernel.copied,
            passed: kernel.passed,
            lost_flows: self.vm.flows.lost(),
        })
    }

    pub fn tick(&mut self) -> Result<()> {
        if self.flooded_until.take_if(|until| now() >= *until).is_some() {
            self.datapath.control.set_attacked(&[]);
        }
        self.review();
        self.recall_addresses();
        let kernel = self.datapath.counters()?;
        let before = self.at_last_tick.replace(kernel);
        let shed = |counters: KernelCounters| counters.shed.saturating_sub(counters.throttled);
        let more = before.map_or(0, |before| shed(kernel).saturating_sub(shed(before)));
        let has_shed = more > 0 && !self.is_observing();
        if self.overload.is_news(has_shed, self.flooded_until.is_some(), now()) {
            let message =
                "new flows come faster than their senders are found; the excess is dropped";
            self.vm.emit("overloaded", message.into(), json!({"count": more}));
        }
        self.report_lapse(kernel.unattended);
        self.flows.tick();
        // Looking through the datapath's hits takes a while, even if there are none.
        let may_have_hits = before != Some(kernel) || !self.hits.is_empty();
        self.report_flows().and(if may_have_hits { self.report_hits() } else { Ok(()) })
    }

    /// The datapath's count outlives the agent, so a new one reports what happened without any.
    fn report_lapse(&mut self, in_kernel: u64) {
        if now() < self.next_lapse_report {
            return;
        }
        let count =
            self.datapath.control.take_unattended(in_kernel) + std::mem::take(&mut self.unattended);
        if count == 0 || self.is_observing() {
            return;
        }
        self.next_lapse_report = now() + REPORT_LAPSES_EVERY;
        let message = format!(
            "{count} packets needed the agent while it was away or behind, so on-failure applied"
        );
        let details = json!({"count": count, "on_failure": self.ruleset.policy.on_failure});
        self.vm.emit("unattended", message, details);
    }

    pub fn report_flows(&mut self) -> Result<()> {
        self.flows.report(&self.datapath, self.ruleset.policy.journal.then_some(&self.vm.flows))
    }

    pub fn report_hits(&mut self) -> Result<()> {
        ruleset::record_hits(
            &self.vm.shared,
            self.datapath.take_hits()?.into_iter().chain(self.hits.drain()),
        );
        Ok(())
    }

    /// Deals with what the datapath has reported and held, for one batch or one slice of time.
    pub fn serve(&mut self, sight: &mut Sight) -> Result<()> {
        let (unanswered, deadline) = (self.datapath.control.unanswered(), now() + SLICE);
        self.catch_up(sight);
        self.datapath.control.reviewed(unanswered);
        self.inspect_samples(sight, deadline);

        let mut drained = false;
        if self.pending.is_empty() {
            std::mem::swap(&mut self.pending, &mut self.waiting);
            drained = self.receive()?;
        }
        while let Some(mut case) = self.pending.pop_front() {
            let known = case
                .packet
                .map(|packet| self.datapath.flows.known(&packet, &self.datapath.control));
            if let Some(known) = known.filter(|known| self.lacks_sender(&case, known)) {
                self.look_up(&mut case, known, sight);
            }
            self.decide(case, known, sight)?;
            self.catch_up(sight);
            if now() >= deadline && !self.pending.is_empty() {
                return Ok(());
            }
        }
        if drained {
            self.lookups.note_drained();
        }
        Ok(())
    }

    /// Takes a batch from the datapath, and returns whether that was all.
    fn receive(&mut self) -> Result<bool> {
        self.lookups.note_held(self.datapath.control.take_held_since());
        let drained = self.receive_batch();
        // Packets that were held meanwhile may be among them.
        self.lookups.note_held(self.datapath.control.held_since());
        drained
    }

    fn receive_batch(&mut self) -> Result<bool> {
        for _ in 0..BATCH {
            let Some(held) = self.datapath.receive().context("cannot read held packets")? else {
                self.originals = 0;
                return Ok(true);
            };
            let is_copy = self.is_observing() && self.originals == 0;
            self.originals = self.originals.saturating_sub(1);
            let packet = match held.parse() {
                Parsed::Packet(packet) => Some(packet),
                Parsed::LaterFragment => None,
                Parsed::NotIp | Parsed::Malformed => {
                    self.counters.dropped += u64::from(!is_copy);
                    continue;
                }
            };
            self.pending.push_back(Case { held, is_copy, packet, attribution: None });
        }
        Ok(false)
    }

    fn lacks_sender(&self, case: &Case, known: &Known) -> bool {
        let Some(packet) =
            case.packet.filter(|_| case.attribution.is_none() && known.verdict.is_none())
        else {
            return false;
        };
        let question = self.ruleset.question(&packet, known, Situation::Initiated);
        // The kernel answers pings itself.
        let is_icmp_reply =
            packet.flow.proto == Proto::ICMP && known.situation == Some(Situation::Accepted);
        !is_icmp_reply
            && (known.situation.is_none()
                || self
                    .ruleset
                    .rules()
                    .any(|(_, rule)| rule.names_sender() && question.concerns(rule))
                || (known.opens && self.detectors.wants_sender(&packet.flow)))
    }

    /// A traversal or a request serves the pending cases too, at little more cost. In the agent, the
    /// tables serve one flow at a time.
    fn look_up(&mut self, first: &mut Case, known: Known, sight: &mut Sight) {
        let by_traversal = self.vm.shared.settings.lookup == Lookup::Traversal;
        let in_batches = by_traversal || sight.is_remote();
        let mut others =
            if in_batches { std::mem::take(&mut self.pending) } else { VecDeque::new() };
        let lacking = others.iter_mut().filter_map(|case| {
            let known = self.datapath.flows.known(&case.packet?, &self.datapath.control);
            self.lacks_sender(case, &known).then_some((case, known))
        });
        let mut flows = HashSet::new();
        let wanted: Vec<(Packet, Known, &mut Case)> = [(first, known)]
            .into_iter()
            .chain(lacking)
            .filter_map(|(case, known)| Some((case.packet?, known, case)))
            // The rest of a flow gets the first packet's verdict from the cache.
            .filter(|(packet, ..)| flows.insert(packet.flow) || packet.kind == Kind::Opening)
            .take(BATCH)
            .collect();
        let (flows, queries): (Vec<_>, Vec<_>) = wanted
            .iter()
            .map(|(packet, known, case)| {
                (packet.flow, senders::query(packet, known, case.held.checksum_is_offloaded()))
            })
            .unzip();

        let for_rules_alone = || {
            wanted.iter().all(|(packet, known, _)| {
                known.situation.is_some() && !self.detectors.wants_sender(&packet.flow)
            })
        };
        let may_skip =
            by_traversal && self.vm.shared.settings.uses(Optimization::OptimizedTraversal);
        let filter = (may_skip && for_rules_alone()).then(|| {
            let questions: Vec<_> = wanted
                .iter()
                .map(|(packet, known, _)| {
                    self.ruleset.question(packet, known, Situation::Initiated)
                })
                .collect();
            senders::filter(&questions, self.ruleset.rules().map(|(_, rule)| rule))
        });
        let found =
            self.lookups.find(&self.vm, sight, (&flows, &queries), filter.flatten().as_ref());
        for ((.., case), attribution) in wanted.into_iter().zip(found) {
            self.unattended += u64::from(attribution.blindness == Some(Blindness::Awaited));
            // A copy's socket may have been closed by the answer.
            let is_abandoned = attribution.is_abandoned && !case.is_copy;
            case.attribution = Some(Attribution { is_abandoned, ..attribution });
        }
        self.pending.append(&mut others);
    }

    fn decide(&mut self, case: Case, known: Option<Known>, sight: &mut Sight) -> Result<()> {
        let Some((packet, known)) = case.packet.zip(known) else {
            // Its first fragment may be among those that wait.
            if self.waiting.is_empty() || self.is_observing() {
                self.release(&case)
            } else {
                self.keep_waiting(case)
            }
            return Ok(());
        };
        if let Some(denied_by) = known.verdict {
            self.carry_out(&case, denied_by.map_or(Verdict::Pass, Verdict::Deny));
            return Ok(());
        }

        let (attribution, flow) = (case.attribution.as_ref(), packet.flow);
        let mut verdict = self.ruleset.verdict(&packet, &known, attribution);
        let mut await_answer =
            known.opens && verdict == Verdict::Pass && !self.ruleset.ignores(&flow);
        if await_answer {
            let sender = attribution.and_then(Attribution::looked_up);
            if !self.is_observing() && self.detectors.should_wait(&flow, sender) {
                self.keep_waiting(case);
                return Ok(());
            }
            await_answer = self.observe_attempt(&case, &packet);
            // One packet can convict its sender, and is then the first that the rule stops.
            if self.detectors.has_findings() {
                self.catch_up(sight);
                verdict = self.ruleset.verdict(&packet, &known, attribution);
            }
        }
        let ruling = Ruling {
            denied_by: if let Verdict::Deny(id) = verdict { Some(id) } else { None },
            accepted: attribution.is_some_and(|attribution| attribution.accepted),
            lifetime: match attribution {
                _ if !self.vm.shared.settings.uses(Optimization::DecisionCache) => Lifetime::Packet,
                Some(attribution) => attribution.lifetime,
                None => Lifetime::Flow,
            },
            await_answer,
        };
        let recorded = self.datapath.flows.record(&packet, &ruling, &self.datapath.control);
        self.carry_out(&case, verdict);
        self.keep_record(&case, (&packet, &known), ruling.denied_by);
        Ok(recorded?)
    }

    fn keep_record(
        &mut self,
        case: &Case,
        (packet, known): (&Packet, &Known),
        denied_by: Option<RuleId>,
    ) {
        let sender = case.attribution.as_ref().map_or(&Sender::Unknown, Attribution::named);
        let is_observed = self.is_observing() || case.is_copy;
        if let Some(rule) = denied_by {
            let fate = if is_observed { "would have been dropped" } else { "dropped" };
            let history = &self.vm.shared.history;
            self.evidence.note_denied(history, (rule, fate), (case.held.frame(), packet, sender));
        }
        // By the time that a copy is read, answers may have made its flow look like the peer's.
        let is_own_datagram = packet.kind == Kind::Datagram
            && (case.is_copy || known.situation == Some(Situation::Initiated));
        if (known.opens || is_own_datagram) && self.ruleset.policy.journal {
            let start = FlowStart { time: now(), flow: packet.flow, denied_by, is_observed };
            let time = Timestamp::now().as_microsecond();
            self.vm.flows.push(&flows::entry(&start, time, sender.into()));
        }
    }

    fn carry_out(&mut self, case: &Case, verdict: Verdict) {
        if let Verdict::Allow(id) | Verdict::Deny(id) = verdict {
            *self.hits.entry(id).or_default() += 1;
        }
        let Verdict::Deny(_) = verdict else { return self.release(case) };
        let ip_bytes = |packet: &Packet| case.held.frame().len() - packet.network_offset;
        if let Some(patterns) = case.packet.and_then(|it| self.denials.note(it.flow, ip_bytes(&it)))
        {
            self.datapath.control.set_attacked(&patterns);
            self.flooded_until = Some(now() + FLOOD_MEMORY);
        }
        if self.is_observing() || case.is_copy {
            self.counters.would_drop += 1;
            self.release(case);
        } else {
            self.counters.dropped += 1;
        }
    }

    fn release(&mut self, case: &Case) {
        if case.is_copy {
            return;
        }
        // The kernel may refuse a frame, and the guest made it; that is no fault of the agent's.
        match self.datapath.release(&case.held) {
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
