//! Data hidden in a header field that Linux would keep the same from packet to packet.
//!
//! The first phase compares the field's histogram with the guest's baseline. A new program may bring
//! a new value, so the second phase asks for more: one sender that switches it again and again.

use std::collections::BTreeMap;
use std::time::Duration;

use lru::LruCache;
use xfilter_model::detection::{Action, Key, Kind, Settings, Threshold};
use xfilter_model::{Field, MAX_BINS};
use xfilter_rules::{Culprit, Flow, Period, Rate, Sender, Unit};

use crate::blame::{Conviction, narrowest};
use crate::contacts::Contacts;
use crate::detector::Detector;
use crate::inquiries::Inquiries;
use crate::symptom::common_target;
use crate::{
    Baseline, Baselines, Gravity, Happening, Histogram, Observation, Outcome, Registration, Remedy,
    Symptom, Watch, Wording,
};

const SAMPLES_PER_REVIEW: u64 = 50;
const MAX_LANES: usize = 64;
const MAX_SWITCHES: usize = 64;
/// A longer gap between reviews is time in which the guest was not watched.
const MAX_STEP: Duration = Duration::from_secs(5);
const LIMIT: Rate = Rate { count: 10, unit: Unit::Packets, per: Period::Minute };

const FIELDS: Key = Key { name: "covert.fields", kind: Kind::Fields };
const BINS: Key = Key { name: "covert.bins", kind: Kind::Number(256, 2..=MAX_BINS) };
const LEARN: Key = Key::secs("covert.learn", 3600);
const CHANGES: Key = Key::counts("covert.changes", 40, 20);
const WITHIN: Key = Key::secs("covert.within", 5 * 60);

pub static DETECTOR: Registration = Registration {
    name: "covert",
    action: Action::Alert,
    keys: &[FIELDS, BINS, LEARN, CHANGES, WITHIN],
    wording: Wording {
        attack: "A covert channel",
        deed: "sent",
        symptom: |symptom| {
            let field = symptom.field.map(|field| field.to_string()).unwrap_or_default();
            format!("packets whose {field} keeps changing")
        },
        suspicion: "changes did not fit the baseline",
        confirmation: "more changes went to one destination",
    },
    needs: |settings, needs| {
        needs.fields.extend(settings.fields(&FIELDS));
        (needs.bins, needs.learning) = (settings.number(&BINS), settings.span(&LEARN));
    },
    new: |settings| {
        let (baselines, windows) = Default::default();
        Box::new(Covert { settings: Own::of(settings), baselines, windows, reviewed: None })
    },
};

struct Own {
    fields: Vec<Field>,
    learn: Duration,
    threshold: Threshold,
    window: Duration,
}

impl Own {
    fn of(settings: &Settings) -> Self {
        Self {
            fields: settings.fields(&FIELDS).into(),
            learn: settings.span(&LEARN),
            threshold: settings.threshold(&CHANGES),
            window: settings.span(&WITHIN),
        }
    }
}

/// One user's packets of one flow, or to one destination.
#[derive(Default)]
struct Lane {
    /// Its senders, each with its latest value. The last is the latest of all.
    values: Vec<(Sender, u32)>,
    switches: Vec<Sender>,
    count: usize,
}

impl Lane {
    /// Two programs that each keep their own value make no switch, however they take turns.
    fn note(&mut self, sender: &Sender, value: u32) -> bool {
        let latest = self.values.last().map(|(_, value)| *value);
        let own = self.values.extract_if(.., |(its, _)| its == sender).next();
        let is_switch = own.map(|(_, value)| value).or(latest).is_some_and(|old| old != value);
        if self.values.len() == MAX_SWITCHES {
            self.values.remove(0);
        }
        self.values.push((sender.clone(), value));
        if is_switch && self.switches.len() < MAX_SWITCHES {
            self.switches.push(sender.clone());
        }
        self.count += usize::from(is_switch);
        is_switch
    }

    fn conviction(&self, uid: Option<u32>, threshold: Threshold) -> Option<Conviction> {
        let needed = if uid.is_some() { threshold.confirm } else { threshold.suspect };
        let evidence: Vec<_> = self.switches.iter().enumerate().collect();
        let culprit = || uid.map_or(Culprit::Unattributed, |uid| narrowest(uid, &evidence));
        (self.count >= needed).then(|| Conviction { culprit: culprit(), count: self.count, needed })
    }
}

struct Inquiry {
    marks: Vec<bool>,
    one_in: u64,
    lanes: LruCache<(Flow, Option<u32>), Lane>,
}

/// What a field has held since some time. It joins the baseline unless it hid a channel.
#[derive(Default)]
struct Window {
    since: Duration,
    counts: Histogram,
    is_tainted: bool,
    inquiry: Option<Inquiry>,
}

impl Window {
    /// The bins that unusual changes lead to or from, if there are enough such.
    fn anomaly(&self, field: Field, baseline: &Baseline, needed: u64) -> Option<Vec<bool>> {
        if self.counts.changes < needed {
            return None;
        }
        if baseline.has_fewer_changes_than(&self.counts) {
            return Some(vec![true; self.counts.bins.len()]);
        }
        // These fall into any bin by design.
        let is_spread = matches!(field, Field::Ipv6FlowLabel | Field::TcpAck | Field::UdpChecksum);
        let marks = baseline.unusual_bins(&self.counts);
        let marked = self.counts.bins.iter().zip(&marks).filter(|(_, is_marked)| **is_marked);
        (!is_spread && 2 * marked.map(|(count, _)| count).sum::<u64>() >= needed).then_some(marks)
    }
}

struct Covert {
    settings: Own,
    baselines: Baselines,
    windows: BTreeMap<Field, Window>,
    reviewed: Option<Duration>,
}

fn symptom(field: Field) -> Symptom {
    Symptom { field: Some(field), ..Symptom::default() }
}

impl Covert {
    fn review_field(
        &mut self,
        field: Field,
        more: &Histogram,
        now: Duration,
        inquiries: &mut Inquiries,
    ) {
        let Own { learn, threshold, window: length, .. } = self.settings;
        let baseline = self.baselines.entry(field).or_default();
        let window = self.windows.entry(field).or_default();
        if baseline.counts.bins.len() != more.bins.len() {
            *baseline = Baseline { millis: 0, counts: Histogram::new(more.bins.len()) };
        }
        let is_learning = baseline.age() < learn;
        let step = self.reviewed.map_or(Duration::ZERO, |last| now.saturating_sub(last));
        let millis = step.min(MAX_STEP).as_millis().try_into().unwrap_or(0);
        baseline.millis = baseline.millis.saturating_add(millis);
        window.counts.add(more);

        let one_in = more.changes.div_ceil(SAMPLES_PER_REVIEW).max(1);
        if let Some(inquiry) = &mut window.inquiry {
            inquiry.one_in = one_in;
        } else if !is_learning
            && let Some(marks) = window.anomaly(field, baseline, threshold.suspect as u64)
        {
            window.is_tainted = !inquiries.may_open(&symptom(field), now);
            if !window.is_tainted {
                let count = window.counts.changes.try_into().unwrap_or(usize::MAX);
                let Threshold { suspect: needed, confirm } = threshold;
                inquiries.report(
                    symptom(field),
                    Outcome::Suspected { count, needed, confirm, earlier: Vec::new() },
                );
                window.inquiry = Some(Inquiry { marks, one_in, lanes: LruCache::unbounded() });
                window.since = now;
            }
        }
        if is_learning || window.is_tainted || now >= window.since + length {
            let ended = std::mem::replace(window, Window { since: now, ..Window::default() });
            if ended.inquiry.is_some() {
                inquiries
                    .report(symptom(field), Outcome::Cleared("no one sender keeps switching it"));
            }
            if !ended.is_tainted {
                baseline.absorb(&ended.counts);
            }
        }
    }
}

impl Detector for Covert {
    fn configure(&mut self, settings: &Settings) {
        self.settings = Own::of(settings);
    }

    fn observe(
        &mut self,
        observation: &Observation,
        sender: Option<&Sender>,
        _: &Contacts,
        inquiries: &mut Inquiries,
    ) {
        let (Happening::Change { field, value, in_flow }, Some(sender)) =
            (observation.happening, sender.filter(|sender| **sender != Sender::Kernel))
        else {
            return;
        };
        let Some(window) = self.windows.get_mut(&field) else { return };
        let Some(Inquiry { lanes, .. }) = &mut window.inquiry else { return };
        let flow = observation.flow;
        let key = if in_flow { flow } else { Flow { src: flow.dst, src_port: 0, ..flow } };
        if lanes.len() > MAX_LANES {
            lanes.pop_lru();
        }
        let lane = lanes.get_or_insert_mut((key, sender.uid()), Lane::default);
        if !lane.note(sender, value) {
            return;
        }
        inquiries.cited.push(symptom(field));
        if let Some(conviction) = lane.conviction(sender.uid(), self.settings.threshold) {
            *window = Window { since: observation.time, ..Window::default() };
            let remedy = Remedy { rate: LIMIT, ..Remedy::by_destination(Gravity::Certain) };
            inquiries.report(
                symptom(field),
                conviction.of(common_target(&flow, [].into_iter()), remedy),
            );
        }
    }

    fn advance(&mut self, _: Duration, _: &Contacts, inquiries: &mut Inquiries) {
        let is_off = |field: &Field| !self.settings.fields.contains(field);
        while let Some(field) = self.windows.keys().copied().find(is_off) {
            if self.windows.remove(&field).is_some_and(|window| window.inquiry.is_some()) {
                inquiries
                    .report(symptom(field), Outcome::Cleared("the field has been switched off"));
            }
        }
    }

    fn remembered(&self) -> usize {
        self.windows.values().map(|window| window.counts.bins.len() / 4).sum()
    }

    fn watch(&self, _: &Inquiries, watch: &mut Watch) {
        for (field, window) in &self.windows {
            if let Some(Inquiry { marks, one_in, .. }) = &window.inquiry {
                watch.marks.push((*field, marks.clone()));
                watch.changes_one_in =
                    watch.changes_one_in.max((*one_in).try_into().unwrap_or(u32::MAX));
            }
        }
    }

    fn wants_sender(&self, _: &Flow, _: &Inquiries) -> bool {
        false
    }

    fn review(&mut self, counts: &[(Field, Histogram)], now: Duration, inquiries: &mut Inquiries) {
        for (field, more) in counts {
            self.review_field(*field, more, now, inquiries);
        }
        self.reviewed = Some(now);
    }

    fn baselines(&mut self) -> Option<&mut Baselines> {
        Some(&mut self.baselines)
    }
}
