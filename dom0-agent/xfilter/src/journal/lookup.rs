//! `xfilter lookup`, on the agent's side.

use anyhow::{Result, bail};
use jiff::Timestamp;
use xfilter_datapath::{Parsed, parse};
use xfilter_journal::{Cause, Endpoint, Entry, Gap, Group, Hit, Micros, Query, Sender, Verdict};
use xfilter_rules::{Flow, VmRef};

use super::{endpoint, proto};
use crate::agent::{Host, Refusal};
use crate::api::model::{self, Sighting};

const DEFAULT_LIMIT: usize = 20;
const MAX_LIMIT: usize = 100_000;
const MAX_SENDERS: usize = 1000;
const MAX_GAPS: usize = 100;
const MAX_INCIDENTS_TRIED: usize = 1000;

impl Host {
    pub fn lookup(&self, request: &model::Lookup) -> Result<model::LookedUp> {
        let mut query = query(request).map_err(Refusal::Invalid)?;
        let now = self.collect_flows();
        let view = self.shared.journal.with_files(|files| Ok(files.view()))?;
        let until = request.until.map_or(now, |until| until.min(now));
        let start = view.start(query.vm.as_ref()).map(time);
        let since = request.since.unwrap_or(start.map_or(until, |start| start.min(until)));
        if since > until {
            bail!(Refusal::Invalid(if since > now {
                format!("{since:.0} is yet to come; is the time zone right?")
            } else {
                "since must not be later than until".into()
            }));
        }
        query.span = (since.as_microsecond(), until.as_microsecond());
        query.around = request.around.unwrap_or(until).as_microsecond();
        let found = view.search(&query);

        let is_unrecorded = |gap: &Gap| {
            gap.span == query.span && gap.cause == Cause::NotRecording && found.vms.is_empty()
        };
        let status = match &found.gaps[..] {
            _ if found.matches > 0 => Sighting::Found,
            [] => Sighting::NotSeen,
            gaps if gaps.iter().any(is_unrecorded) => Sighting::NotRecording,
            _ => Sighting::PartlyRecorded,
        };
        let is_narrowed = request.since.or(request.until).is_some();
        let nearest = (found.matches == 0 && is_narrowed).then(|| {
            view.search(&Query { span: (Micros::MIN, Micros::MAX), limit: 1, ..query.clone() }).hits
        });
        Ok(model::LookedUp {
            status,
            since,
            until,
            recording: self.shared.config().journal.enabled.0,
            matches: found.matches,
            senders: found.groups.into_iter().take(MAX_SENDERS).map(Into::into).collect(),
            flows: found.hits.into_iter().map(Into::into).collect(),
            nearest: nearest.and_then(|mut hits| hits.pop()).map(Into::into),
            incidents: self.matching_incidents(request, &query)?,
            gaps: found.gaps.into_iter().take(MAX_GAPS).map(Into::into).collect(),
            vms: found.vms.into_iter().collect(),
        })
    }

    fn matching_incidents(
        &self,
        request: &model::Lookup,
        query: &Query,
    ) -> Result<Vec<model::Incident>> {
        let model::Lookup { since, until, .. } = *request;
        let selection =
            model::Selection { vm: request.vm.clone(), since, until, limit: None, fleet: false };
        let ends = || query.either.iter().chain([&query.victim]);
        self.read_history(|store| {
            let mut matching = Vec::new();
            for incident in store.active_incidents(&selection, MAX_INCIDENTS_TRIED)? {
                let is_named = ends()
                    .any(|end| end.net.zip(incident.ip).is_some_and(|(net, ip)| net.contains(&ip)));
                // Only some packets are kept, and a scan of one host went to its other ports too.
                let other_ports = || ends().filter_map(|end| end.port).filter(|_| is_named);
                let fits = |flow: Flow| {
                    let mut ports = other_ports().chain([flow.dst_port]);
                    ports.any(|dst_port| query.matches(&Flow { dst_port, ..flow }))
                };
                let packets = store.packets(incident.id)?;
                if packets
                    .iter()
                    .any(|p| matches!(parse(&p.headers), Parsed::Packet(p) if fits(p.flow)))
                {
                    matching.push(incident);
                }
            }
            matching.reverse();
            Ok(matching)
        })
    }
}

fn query(request: &model::Lookup) -> Result<Query, String> {
    let end = |text: &Option<String>| text.as_deref().map(endpoint).transpose();
    let port = request.port.map(|port| Endpoint { net: None, port: Some(port) });
    let vm = |name: &String| {
        let vm = VmRef::parse(name).filter(|vm| !matches!(vm, VmRef::Number(_)));
        vm.ok_or("vm must be a VM's name or UUID")
    };
    Ok(Query {
        source: end(&request.source)?.unwrap_or_default(),
        victim: end(&request.victim)?.unwrap_or_default(),
        either: end(&request.address)?.into_iter().chain(port).collect(),
        proto: request.proto.as_deref().map(proto).transpose()?,
        vm: request.vm.as_ref().map(vm).transpose()?,
        limit: Some(request.limit.unwrap_or(DEFAULT_LIMIT))
            .filter(|limit| *limit <= MAX_LIMIT)
            .ok_or_else(|| format!("the limit may be at most {MAX_LIMIT}"))?,
        ..Query::default()
    })
}

fn time(micros: Micros) -> Timestamp {
    Timestamp::from_microsecond(micros).unwrap_or_default()
}

impl From<Sender<String>> for model::Who {
    fn from(sender: Sender<String>) -> Self {
        let (kind, pid, uid, comm) = match sender {
            Sender::Unknown => ("unknown", None, None, None),
            Sender::Kernel => ("kernel", None, None, None),
            Sender::User { uid } => ("user", None, Some(uid), None),
            Sender::Process { pid, uid, comm } => ("process", Some(pid), Some(uid), Some(comm)),
        };
        Self { kind: kind.into(), pid, uid, comm }
    }
}

impl From<Group> for model::FlowSender {
    fn from(Group { vm, sender, passed, dropped, span }: Group) -> Self {
        let (first, last) = (time(span.0), time(span.1));
        Self { vm: vm.name, uuid: vm.uuid, sender: sender.into(), passed, dropped, first, last }
    }
}

impl From<Hit> for model::Flow {
    fn from(Hit { vm, entry }: Hit) -> Self {
        let Entry { flow, verdict, rule, sender, .. } = entry;
        let port = |port| flow.proto.has_ports().then_some(port);
        let verdict = match verdict {
            Verdict::Passed => "pass",
            Verdict::Dropped => "drop",
            Verdict::WouldDrop => "would-drop",
        };
        Self {
            time: time(entry.time),
            vm: vm.name,
            uuid: vm.uuid,
            proto: flow.proto.to_string(),
            src: flow.src,
            src_port: port(flow.src_port),
            dst: flow.dst,
            dst_port: port(flow.dst_port),
            verdict: verdict.into(),
            rule,
            sender: sender.into(),
        }
    }
}

impl From<Gap> for model::Gap {
    fn from(Gap { cause, vm, span }: Gap) -> Self {
        let cause = match cause {
            Cause::NotRecording => "not-recording",
            Cause::Erased => "erased",
            Cause::TooFast => "too-fast",
            Cause::Unfiltered => "unfiltered",
            Cause::Damaged => "damaged",
        };
        Self { since: time(span.0), until: time(span.1), vm, cause: cause.into() }
    }
}
