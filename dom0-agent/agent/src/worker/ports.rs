//! Keeps the programs on a VM's ports, as ports come and go and others change them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::Duration;

use anyhow::Result;
use xfilter_datapath::{Datapath, Placement, now};
use xfilter_model::{Event, Nic};

use super::port_watch::{PortWatch, Watched};
use super::waker::Waker;
use crate::Vm;

/// Whoever took a qdisc away may be about to add their own, which would fail beside a new clsact.
const GRACE: Duration = Duration::from_millis(200);
const GRACE_FOR_A_LIMIT: Duration = Duration::from_secs(3);
const RETRY_EVERY: Duration = Duration::from_secs(2);
const CLASH: &str = "Open vSwitch cannot set its rate limit beside a clsact qdisc";

pub struct PortStatus {
    pub name: String,
    /// Where its filter is, if it has one.
    pub placement: Option<Placement>,
    pub problem: Option<String>,
}

enum Status {
    Filtered(Arc<Watched>),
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
    /// Whether a refused port could be filtered now, while that is being looked into.
    look: Option<Receiver<Result<(), String>>>,
}

pub struct Ports {
    all: Vec<Port>,
    owner: Owner,
}

struct Owner {
    vm: Arc<Vm>,
    watch: Arc<PortWatch>,
    waker: Arc<Waker>,
}

impl Ports {
    pub fn new(vm: &Arc<Vm>, watch: &Arc<PortWatch>, waker: &Arc<Waker>) -> Self {
        Self {
            all: Vec::new(),
            owner: Owner { vm: vm.clone(), watch: watch.clone(), waker: waker.clone() },
        }
    }

    pub fn clear(&mut self) {
        self.all.clear();
    }

    pub fn check_often(&self, is_busy: bool) {
        for port in &self.all {
            if let Status::Filtered(watched) = &port.status {
                watched.set_busy(is_busy);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn any_is_open(&self) -> bool {
        self.all.iter().any(|port| !matches!(port.status, Status::Filtered(_)))
    }

    pub fn any_is_lost(&self) -> bool {
        self.all.iter().any(|port| matches!(port.status, Status::Lost { .. }))
    }

    /// Why none is filtered, if there are ports and none is.
    pub fn refusal(&self) -> Option<String> {
        let why = |port: &Port| match &port.status {
            Status::Refused { why, .. } => Some(format!("{}: {why}", port.nic.name)),
            _ => None,
        };
        let reasons: Vec<_> = self.all.iter().map(why).collect::<Option<_>>()?;
        (!reasons.is_empty()).then(|| reasons.join("; "))
    }

    pub fn describe(&self, datapath: Option<&Datapath>) -> Vec<PortStatus> {
        let describe = |port: &Port| {
            let placement = datapath
                .zip(port.nic.ifindex.as_ref().ok())
                .and_then(|(datapath, ifindex)| datapath.placement(*ifindex));
            let (placement, problem) = match &port.status {
                Status::Filtered(_) => (
                    placement,
                    (port.has_made_way && placement == Some(Placement::Clsact))
                        .then(|| CLASH.into()),
                ),
                Status::Lost { .. } => (None, Some("the filter is being put back".into())),
                Status::Refused { why, .. } => (None, Some(why.clone())),
            };
            PortStatus { name: port.nic.name.clone(), placement, problem }
        };
        self.all.iter().map(describe).collect()
    }

    /// Returns whether a filter is or was missing, so that answers may have gone unseen.
    pub fn follow(&mut self, wanted: Vec<Nic>, datapath: &mut Datapath) -> Result<bool> {
        if !self.all.iter().map(|port| &port.nic).eq(&wanted) {
            self.keep_only(&wanted, datapath)?;
        }
        let mut had_gap = self.any_is_lost();
        for port in &mut self.all {
            had_gap |= port.check(&self.owner, datapath);
            port.begin_look(&self.owner);
        }
        for nic in wanted {
            if self.all.iter().all(|port| port.nic != nic) {
                self.all.push(Port {
                    status: self.owner.attach(&nic, datapath),
                    nic,
                    has_made_way: false,
                    look: None,
                });
            }
        }
        Ok(had_gap || self.any_is_lost())
    }

    /// An earlier agent's ports go too.
    fn keep_only(&mut self, wanted: &[Nic], datapath: &mut Datapath) -> Result<()> {
        let vm = &self.owner.vm;
        let is_wanted = |ifindex: &u32| wanted.iter().any(|nic| nic.ifindex == Ok(*ifindex));
        let ours = self.all.iter().filter_map(|port| port.nic.ifindex.clone().ok());
        for ifindex in vm.pins.ports().into_iter().chain(ours).filter(|ifindex| !is_wanted(ifindex))
        {
            datapath.detach(ifindex, &vm.pins)?;
        }
        self.all.retain(|port| wanted.contains(&port.nic));
        Ok(())
    }

    /// Removing a port's hold device makes Open vSwitch try again, and the filter then joins its qdisc.
    pub fn make_way(&mut self, limited: &[String], datapath: &mut Datapath) -> Result<()> {
        let vm = &self.owner.vm;
        for port in &mut self.all {
            let Ok(ifindex) = port.nic.ifindex else { continue };
            if !limited.contains(&port.nic.name) {
                port.has_made_way = false;
            } else if !port.has_made_way && datapath.placement(ifindex) == Some(Placement::Clsact) {
                vm.emit(Event::PortClash { port: port.nic.name.clone(), clash: CLASH });
                datapath.detach(ifindex, &vm.pins)?;
                port.look = None;
                (port.has_made_way, port.status) =
                    (true, Status::Lost { since: now(), from: Placement::Ingress });
            }
        }
        Ok(())
    }
}

impl Owner {
    fn attach(&self, nic: &Nic, datapath: &mut Datapath) -> Status {
        let attach = |ifindex| {
            datapath
                .attach(ifindex, self.watch.hook, &self.vm.pins)
                .map_err(|it| it.to_string())?;
            datapath
                .check(ifindex, &self.vm.pins)
                .ok_or_else(|| "its hold device is down".to_owned())
        };
        match nic.ifindex.clone().and_then(attach) {
            Ok(check) => Status::Filtered(self.watch.add(check, Arc::clone(&self.waker))),
            Err(why) => Status::Refused { why, at: now(), is_reported: false },
        }
    }
}

impl Port {
    fn begin_look(&mut self, Owner { vm, watch, waker }: &Owner) {
        if let (Status::Refused { at, .. }, Ok(ifindex), None) =
            (&self.status, &self.nic.ifindex, &self.look)
            && now() >= *at + RETRY_EVERY
        {
            let (ifindex, hook, pins, waker) =
                (*ifindex, watch.hook, vm.pins.clone(), Arc::clone(waker));
            let look =
                move || Datapath::plan(ifindex, hook, &pins).map(drop).map_err(|e| e.to_string());
            self.look = Some(watch.background.run(look, move |_| waker.wake_for_tick()));
        }
    }

    fn take_look(&mut self) -> Option<Result<(), String>> {
        let seen = self.look.as_ref()?.try_recv();
        self.look.take_if(|_| seen != Err(TryRecvError::Empty));
        seen.ok()
    }

    /// Returns whether the filter was put back.
    fn check(&mut self, owner: &Owner, datapath: &mut Datapath) -> bool {
        let (ifindex, seen) = (self.nic.ifindex.clone().unwrap_or(0), self.take_look());
        if let (Status::Filtered(watched), Some(from)) = (&self.status, datapath.placement(ifindex))
            && (watched.is_lost.load(Relaxed) || !datapath.can_hold(ifindex))
        {
            self.status = Status::Lost { since: now(), from };
        }
        let is_due = match self.status {
            Status::Filtered(_) => false,
            Status::Lost { from: Placement::Tcx, .. } => true,
            Status::Lost { since, from } => {
                let has_limit = || {
                    Datapath::plan(ifindex, owner.watch.hook, &owner.vm.pins).ok()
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
            _ => owner.attach(&self.nic, datapath),
        };
        let before = std::mem::replace(&mut self.status, status);
        let port = self.nic.name.clone();
        let alert = match (&mut self.status, before) {
            (
                Status::Refused { why, is_reported, .. },
                Status::Refused { why: was, is_reported: had_been, .. },
            ) => {
                *is_reported = true;
                (!had_been || *why != was).then(|| Event::PortRefused { port, cause: why.clone() })
            }
            (Status::Filtered(_), before) => Some(Event::FilterRestored {
                port,
                was_removed: matches!(before, Status::Lost { .. }),
            }),
            _ => None,
        };
        alert.into_iter().for_each(|event| owner.vm.emit(event));
        matches!(self.status, Status::Filtered(_))
    }
}
