//! A jail's lines about the guest. They open the inspection phase, and further ones are the evidence.
//!
//! A line counts against the sender of the very flow that it names. One that gives no source port
//! counts only while nobody else has a flow that it could be about.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use xfilter_model::detection::{Action, Key, Settings, Threshold};
use xfilter_rules::{Flow, Proto, Sender, Target};

use crate::blame::accused;
use crate::contacts::Contacts;
use crate::detector::Detector;
use crate::inquiries::Inquiries;
use crate::{
    Gravity, GuestView, Happening, LogLine, Observation, Outcome, Registration, Remedy, Symptom,
    Wording,
};

/// A line is taken to come no later than this after its packet.
const LAG: Duration = Duration::from_secs(2);
/// An attempt's sender answers for it this long after its socket has gone.
const REMEMBERED_FOR: Duration = Duration::from_secs(10);
/// Lines about what was sent before a rule are still on their way.
const REST: Duration = Duration::from_secs(10);
const MAX_INQUIRIES: usize = 4;
const MAX_CONFIRM: usize = 100;
const MIN_WEIGHED: usize = 16;
const MAX_FLOWS_PER_PORT: usize = 8;
/// Of attempts, and of flows that were open before the inquiry.
const MAX_FLOWS: usize = 16384;
const MAX_LOOKED_UP: usize = 256;

const WITHIN: Key = Key::secs("log.within", 2 * 60);

pub static DETECTOR: Registration = Registration {
    name: "log",
    action: Action::Block,
    keys: &[WITHIN],
    wording: Wording {
        attack: "Abuse that a log tells of",
        deed: "caused",
        symptom: |symptom| match symptom.target {
            Target { ip: None, port: None, proto: None } => "log lines about its traffic".into(),
            target => format!("log lines about traffic to {target}"),
        },
        suspicion: "lines named the VM",
        confirmation: "lines were traced to flows",
    },
    needs: |_, _| {},
    new: |settings| Box::new(Log { within: settings.span(&WITHIN), ..Log::default() }),
};

#[derive(Default)]
struct Log {
    within: Duration,
    /// By jail: the lines that have opened no inquiry yet.
    lines: HashMap<Arc<str>, VecDeque<(Duration, Target)>>,
    inquiries: Vec<Inquiry>,
}

impl Detector for Log {
    fn configure(&mut self, settings: &Settings) {
        self.within = settings.span(&WITHIN);
    }

    fn observe(
        &mut self,
        observation: &Observation,
        sender: Option<&Sender>,
        _: &Contacts,
        inquiries: &mut Inquiries,
    ) {
        let Observation { time, flow, happening } = *observation;
        let (Happening::Attempt, Some(sender)) = (happening, sender) else { return };
        for inquiry in self.inquiries.iter_mut().filter(|it| it.target.matches(&flow)) {
            inquiry.remember(flow, Some((time, sender.clone())));
            inquiry.users.add(sender);
            inquiries.cited.push(inquiry.target.into());
        }
    }

    fn take_log_line(
        &mut self,
        line: &LogLine,
        now: Duration,
        guest: &mut dyn GuestView,
        inquiries: &mut Inquiries,
    ) {
        let open = self
            .inquiries
            .iter()
            .position(|it| it.jail == line.jail && it.target.covers(&line.target));
        let Some(index) = open.or_else(|| self.count(line, now, guest, inquiries)) else { return };
        if let Some(outcome) = self.inquiries[index].weigh(line, now, guest) {
            let symptom = self.inquiries.remove(index).target.into();
            inquiries.report(symptom, outcome);
            inquiries.rest(symptom, now + REST);
        }
    }

    fn advance(&mut self, now: Duration, _: &Contacts, inquiries: &mut Inquiries) {
        for inquiry in self.inquiries.extract_if(.., |it| now >= it.opened + self.within) {
            inquiries.report(inquiry.target.into(), Outcome::Unconfirmed(inquiry.obstacle));
        }
    }

    fn remembered(&self) -> usize {
        self.lines.values().map(VecDeque::len).sum::<usize>()
            + self.inquiries.iter().map(|it| it.order.len() + it.evidence.len()).sum::<usize>()
    }

    fn spend(&mut self, target: &Target, inquiries: &mut Inquiries) {
        for inquiry in self.inquiries.extract_if(.., |it| target.covers(&it.target)) {
            inquiries
                .report(inquiry.target.into(), Outcome::Cleared("another detector has found it"));
        }
    }
}

impl Log {
    /// Returns the inquiry that the line opens, if it does.
    fn count(
        &mut self,
        line: &LogLine,
        now: Duration,
        guest: &mut dyn GuestView,
        inquiries: &mut Inquiries,
    ) -> Option<usize> {
        let lines = self.lines.entry(Arc::clone(&line.jail)).or_default();
        while lines.len() >= line.maxretry
            || lines.front().is_some_and(|it| it.0 + line.findtime < now)
        {
            lines.pop_front()?;
        }
        lines.push_back((now, line.target));
        if lines.len() < line.maxretry || self.inquiries.len() == MAX_INQUIRIES {
            return None;
        }
        let (earlier, targets): (Vec<_>, Vec<_>) = lines.drain(..).unzip();
        let target = common(targets)?;
        if !inquiries.may_open(&target.into(), now) {
            return None;
        }
        let (count, confirm) = (line.maxretry, line.maxretry.min(MAX_CONFIRM));
        inquiries
            .report(target.into(), Outcome::Suspected { count, needed: count, confirm, earlier });
        self.inquiries.push(Inquiry::new(&line.jail, target, confirm, now, guest));
        Some(self.inquiries.len() - 1)
    }
}

/// With a wildcard wherever they differ.
fn common(targets: impl IntoIterator<Item = Target>) -> Option<Target> {
    targets.into_iter().reduce(|one, other| Target {
        ip: one.ip.filter(|_| one.ip == other.ip),
        port: one.port.filter(|_| one.port == other.port),
        proto: one.proto.filter(|_| one.proto == other.proto),
    })
}

/// The narrowest sender that stands for all who were added.
#[derive(Default)]
struct Users(Option<Sender>);

impl Users {
    fn add(&mut self, sender: &Sender) {
        let process = |sender: &Sender| sender.process().map(|it| (it.pid, it.start_ns));
        self.0 = match (self.0.take(), sender.uid()) {
            (sole, _) if *sender == Sender::Kernel => sole,
            (None, _) => Some(sender.clone()),
            (Some(sole), _) if process(&sole).is_some() && process(&sole) == process(sender) => {
                Some(sole)
            }
            (Some(sole), Some(uid)) if sole.uid() == Some(uid) => {
                let cgroup = sole.cgroup().filter(|it| sender.cgroup() == Some(it));
                Some(Sender::User { uid, cgroup: cgroup.map(Into::into) })
            }
            _ => Some(Sender::Unknown),
        };
    }
}

/// With when its attempt was seen and who made it, unless it was open before the inquiry.
type Known = (Flow, Option<(Duration, Sender)>);

struct Inquiry {
    jail: Arc<str>,
    target: Target,
    opened: Duration,
    confirm: usize,
    /// By source port.
    flows: HashMap<u16, Vec<Known>>,
    order: VecDeque<Flow>,
    /// All who have a flow to the target, but for those of `unasked`.
    users: Users,
    unasked: Vec<Flow>,
    /// The latest lines: whom each counts against, and where its flow went.
    evidence: VecDeque<(Sender, Target)>,
    obstacle: &'static str,
}

impl Inquiry {
    fn new(
        jail: &Arc<str>,
        target: Target,
        confirm: usize,
        now: Duration,
        guest: &mut dyn GuestView,
    ) -> Self {
        let open = guest.flows(&target);
        let mut inquiry = Self {
            jail: Arc::clone(jail),
            target,
            opened: now,
            confirm,
            flows: HashMap::new(),
            order: VecDeque::new(),
            users: Users::default(),
            unasked: open.iter().take(MAX_LOOKED_UP + 1).copied().collect(),
            evidence: VecDeque::new(),
            obstacle: "too few lines could be traced to one sender",
        };
        open.into_iter().for_each(|flow| inquiry.remember(flow, None));
        inquiry
    }

    fn remember(&mut self, flow: Flow, attempt: Option<(Duration, Sender)>) {
        let known = self.flows.entry(flow.src_port).or_default();
        if let Some((_, former)) = known.iter_mut().find(|(own, _)| *own == flow) {
            // A line that comes now could be about either's.
            let has_changed_hands = (former.iter().zip(&attempt))
                .any(|((then, one), (now, other))| one != other && *now < *then + LAG);
            *former =
                attempt.map(|it| if has_changed_hands { (it.0, Sender::Unknown) } else { it });
        } else if known.len() < MAX_FLOWS_PER_PORT {
            known.push((flow, attempt));
            self.order.push_back(flow);
        }
        if self.order.len() > MAX_FLOWS
            && let Some(oldest) = self.order.pop_front()
        {
            self.flows.entry(oldest.src_port).or_default().retain(|(own, _)| *own != oldest);
        }
    }

    /// `None` if no flow that is known fits.
    fn by_port(
        &self,
        line: &LogLine,
        now: Duration,
        guest: &mut dyn GuestView,
    ) -> Option<(Sender, Target)> {
        let (mut users, mut targets) = (Users::default(), Vec::new());
        for (flow, attempt) in
            self.flows.get(&line.port?)?.iter().filter(|(flow, _)| line.fits(flow))
        {
            let opener = attempt.as_ref().filter(|(then, _)| now < *then + REMEMBERED_FOR);
            let holder = guest.sender(flow, LAG);
            // That a socket is too young to say does not matter if its first packet was looked up.
            let holder = holder.filter(|it| opener.is_none() || *it != Sender::Unknown);
            for sender in opener.map(|(_, sender)| sender).into_iter().chain(&holder) {
                users.add(sender);
                targets.push(
                    Symptom::at(
                        flow.proto,
                        Some(flow.dst),
                        Some(flow.dst_port).filter(|_| flow.proto.has_ports()),
                    )
                    .target,
                );
            }
        }
        users.0.zip(common(targets))
    }

    fn by_elimination(
        &mut self,
        line: &LogLine,
        guest: &mut dyn GuestView,
    ) -> Result<Option<Sender>, &'static str> {
        // Anyone can send a datagram in the guest's name.
        if self.target.proto != Some(Proto::TCP)
            || (self.target.ip, self.target.port) == (None, None)
        {
            return Err("the lines give no source port, and the jail no TCP destination");
        }
        if line.is_address_shared {
            return Err("the lines give no source port, and another VM has used their address");
        }
        if guest.is_partly_exempt(&self.target) {
            return Err("the lines give no source port, and could be about what is allowed");
        }
        if self.unasked.len() > MAX_LOOKED_UP {
            return Err("the lines give no source port, and too many flows are open");
        }
        for flow in std::mem::take(&mut self.unasked) {
            guest.sender(&flow, Duration::ZERO).iter().for_each(|sender| self.users.add(sender));
        }
        match &self.users.0 {
            Some(Sender::Unknown) => Err("the lines give no source port, and several senders fit"),
            sole => Ok(sole.clone()),
        }
    }

    fn weigh(
        &mut self,
        line: &LogLine,
        now: Duration,
        guest: &mut dyn GuestView,
    ) -> Option<Outcome> {
        // An early line may be about a flow that ended unseen, and must weigh against any other. So
        // must one about a datagram, or a forger could sweep the ports until some of them fit.
        // The connections that the datapath leaves out later are as much anyone's.
        let is_early = now < self.opened + LAG;
        let weighs_untraced = is_early || line.target.proto != Some(Proto::TCP);
        let untraced = weighs_untraced.then_some((Sender::Unknown, line.target));
        let piece = match line.port {
            Some(_) => self.by_port(line, now, guest).or(untraced),
            None => {
                let sole = self.by_elimination(line, guest).inspect_err(|why| self.obstacle = why);
                sole.ok().flatten().filter(|_| !is_early).map(|sender| (sender, line.target))
            }
        };
        self.evidence.push_back(piece?);
        if self.evidence.len() > MIN_WEIGHED.max(2 * self.confirm) {
            self.evidence.pop_front();
        }
        let all: Vec<_> = self.evidence.iter().map(|(sender, _)| sender).enumerate().collect();
        // A line is no ground for a rule against all of the guest's senders.
        let threshold = Threshold { suspect: usize::MAX, confirm: self.confirm };
        let conviction = accused(&all, threshold).into_iter().next()?;
        let named = self.evidence.iter().filter(|(sender, _)| sender.uid().is_some());
        Some(conviction.of(
            common(named.map(|(_, target)| *target))?,
            Remedy::by_destination(Gravity::Certain),
        ))
    }
}
