//! Keeps the programs on a VM's ports, as ports come and go and others change them.
//!
//! Looking at a port waits for a lock that others may hold for seconds, so the routine looks are
//! taken on another thread.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use xfilter_datapath::{Datapath, Placement, PortCheck, now};

use super::bell::Bell;
use crate::agent::{Nic, Vm};
use crate::api::model;

/// Whoever took a qdisc away may be about to add their own, which would fail beside a new clsact.
const GRACE: Duration = Duration::from_millis(200);
const GRACE_FOR_A_LIMIT: Duration = Duration::from_secs(3);
const RETRY_EVERY: Duration = Duration::from_secs(2);
const CLASH: &str = "Open vSwitch cannot set its rate limit beside a clsact qdisc";

enum Status {
    Filtered,
    Lost {
        since: Duration,
        from: Placement,
    },
    /// It is reported when it has happened twice, as a tap goes just before its domain does.
    Refused {
        why: String,
        at: Duration,
        is_reported: bool,
    },
}

struct Port {
    nic: Nic,
    status: Status,
    /// It has given up its clsact qdisc for a rate limit that is still wanted.
    has_made_way: bool,
    /// The look that is under way. It fails with why the port is not filtered, or cannot be.
    look: Option<Receiver<Result<(), String>>>,
}

#[derive(Default)]
pub struct Ports(Vec<Port>);

fn hook_name(placement: Placement) -> &'static str {
    match placement {
        Placement::Tcx => "tcx",
        Placement::Clsact => "clsact",
        Placement::Ingress | Placement::BehindLimit => "ingress",
    }
}

impl Ports {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn any_is_open(&self) -> bool {
        self.0.iter().any(|port| !matches!(port.status, Status::Filtered))
    }

    pub fn any_is_lost(&self) -> bool {
        self.0.iter().any(|port| matches!(port.status, Status::Lost { .. }))
    }

    /// Why none is filtered, if there are ports and none is.
    pub fn refusal(&self) -> Option<String> {
        let why = |port: &Port| match &port.status {
            Status::Refused { why, .. } => Some(format!("{}: {why}", port.nic.name)),
            _ => None,
        };
        let reasons: Vec<_> = self.0.iter().map(why).collect::<Option<_>>()?;
        (!reasons.is_empty()).then(|| reasons.join("; "))
    }

    pub fn describe(&self, datapath: Option<&Datapath>) -> Vec<model::VmPort> {
        let describe = |port: &Port| {
            let placement = datapath
                .zip(port.nic.ifindex.as_ref().ok())
                .and_then(|(datapath, ifindex)| datapath.placement(*ifindex));
            let (placement, problem) = match &port.status {
                Status::Filtered => (
                    placement,
                    (port.has_made_way && placement == Some(Placement::Clsact))
                        .then(|| CLASH.into()),
                ),
                Status::Lost { .. } => (None, Some("the filter is being put back".into())),
                Status::Refused { why, .. } => (None, Some(why.clone())),
            };
            model::VmPort {
                name: port.nic.name.clone(),
                hook: placement.map(|at| hook_name(at).into()),
                problem,
            }
        };
        self.0.iter().map(describe).collect()
    }

    /// Returns whether a filter is or was missing, so that answers may have gone unseen.
    pub fn follow(
        &mut self,
        (vm, bell): (&Vm, &Arc<Bell>),
        wanted: Vec<Nic>,
        datapath: &mut Datapath,
    ) -> Result<bool> {
        if !self.0.iter().map(|port| &port.nic).eq(&wanted) {
            self.keep_only(vm, &wanted, datapath)?;
        }
        let mut had_gap = self.any_is_lost();
        for port in &mut self.0 {
            had_gap |= port.check(vm, datapath);
            port.begin_look(vm, bell, datapath);
        }
        for nic in wanted {
            if self.0.iter().all(|port| port.nic != nic) {
                self.0.push(Port {
                    status: attach(vm, &nic, datapath),
                    nic,
                    has_made_way: false,
                    look: None,
                });
            }
        }
        Ok(had_gap || self.any_is_lost())
    }

    /// An earlier agent's ports go too.
    fn keep_only(&mut self, vm: &Vm, wanted: &[Nic], datapath: &mut Datapath) -> Result<()> {
        let is_wanted = |ifindex: &u32| wanted.iter().any(|nic| nic.ifindex == Ok(*ifindex));
        let ours = self.0.iter().filter_map(|port| port.nic.ifindex.clone().ok());
        for ifindex in vm.pins.ports().into_iter().chain(ours).filter(|ifindex| !is_wanted(ifindex))
        {
            datapath.detach(ifindex, &vm.pins)?;
        }
        self.0.retain(|port| wanted.contains(&port.nic));
        Ok(())
    }

    /// Removing a port's hold device makes Open vSwitch try again, and the filter then joins its qdisc.
    pub fn make_way(&mut self, vm: &Vm, limited: &[String], datapath: &mut Datapath) -> Result<()> {
        for port in &mut self.0 {
            let Ok(ifindex) = port.nic.ifindex else { continue };
            if !limited.contains(&port.nic.name) {
                port.has_made_way = false;
            } else if !port.has_made_way && datapath.placement(ifindex) == Some(Placement::Clsact) {
                port.emit(vm, "port-clash", &format!("{CLASH}; making way for it"));
                datapath.detach(ifindex, &vm.pins)?;
                port.look = None;
                (port.has_made_way, port.status) =
                    (true, Status::Lost { since: now(), from: Placement::Ingress });
            }
        }
        Ok(())
    }
}

fn attach(vm: &Vm, nic: &Nic, datapath: &mut Datapath) -> Status {
    let attach = |ifindex| {
        datapath.attach(ifindex, vm.shared.hook, &vm.pins).map_err(|error| error.to_string())
    };
    match nic.ifindex.clone().and_then(attach) {
        Ok(()) => Status::Filtered,
        Err(why) => Status::Refused { why, at: now(), is_reported: false },
    }
}

impl Port {
    fn emit(&self, vm: &Vm, kind: &str, message: &str) {
        vm.emit(kind, format!("{}: {message}", self.nic.name), json!({"port": self.nic.name}));
    }

    fn begin_look(&mut self, vm: &Vm, bell: &Arc<Bell>, datapath: &Datapath) {
        let (Ok(ifindex), None) = (self.nic.ifindex.clone(), &self.look) else { return };
        let (checker, bell) = (&vm.shared.port_checker, Arc::clone(bell));
        self.look = match self.status {
            Status::Filtered => {
                let check = datapath.check(ifindex, &vm.pins);
                let look =
                    move || check.filter(PortCheck::is_attached).map(drop).ok_or_else(String::new);
                Some(checker.run(look, move |it| it.unwrap_or_else(|_| bell.ring_for_tick())))
            }
            Status::Refused { at, .. } if now() >= at + RETRY_EVERY => {
                let (hook, pins) = (vm.shared.hook, vm.pins.clone());
                let look = move || {
                    Datapath::plan(ifindex, hook, &pins).map(drop).map_err(|e| e.to_string())
                };
                Some(checker.run(look, move |_| bell.ring_for_tick()))
            }
            _ => None,
        };
    }

    fn take_look(&mut self) -> Option<Result<(), String>> {
        let seen = self.look.as_ref()?.try_recv();
        self.look.take_if(|_| seen != Err(TryRecvError::Empty));
        seen.ok()
    }

    /// Returns whether the filter was put back.
    fn check(&mut self, vm: &Vm, datapath: &mut Datapath) -> bool {
        let (ifindex, seen) = (self.nic.ifindex.clone().unwrap_or(0), self.take_look());
        if let (Status::Filtered, Some(Err(_)), Some(from)) =
            (&self.status, &seen, datapath.placement(ifindex))
        {
            self.status = Status::Lost { since: now(), from };
        }
        let is_due = match self.status {
            Status::Filtered => false,
            Status::Lost { from: Placement::Tcx, .. } => true,
            Status::Lost { since, from } => {
                let has_limit = || {
                    Datapath::plan(ifindex, vm.shared.hook, &vm.pins).ok()
                        != Some(Placement::Clsact)
                };
                now() >= since + GRACE
                    && (from == Placement::Clsact
                        || now() >= since + GRACE_FOR_A_LIMIT
                        || has_limit())
            }
            Status::Refused { at, .. } if self.nic.ifindex.is_err() => now() >= at + RETRY_EVERY,
            Status::Refused { .. } => seen.is_some(),
        };
        if !is_due {
            return false;
        }
        let status = match (&self.status, seen) {
            (Status::Refused { .. }, Some(Err(why))) => {
                Status::Refused { why, at: now(), is_reported: false }
            }
            _ => attach(vm, &self.nic, datapath),
        };
        let before = std::mem::replace(&mut self.status, status);
        let alert = match (&mut self.status, before) {
            (
                Status::Refused { why, is_reported, .. },
                Status::Refused { why: was, is_reported: had_been, .. },
            ) => {
                *is_reported = true;
                (!had_been || *why != was).then(|| ("port-refused", format!("not filtered: {why}")))
            }
            (Status::Filtered, Status::Lost { .. }) => {
                Some(("filter-restored", "the filter was removed, and is back".into()))
            }
            (Status::Filtered, _) => {
                Some(("filter-restored", "it can be filtered now, and is".into()))
            }
            _ => None,
        };
        if let Some((kind, message)) = alert {
            self.emit(vm, kind, &message);
        }
        matches!(self.status, Status::Filtered)
    }
}
