//! One thread for each VM, so that none can delay another: its port, its guest and its verdicts.

mod findings;
mod handle;
mod judge;
mod port_reuse;
mod senders;
mod sight;

use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::EventFd;
use xfilter_datapath::{Datapath, Hook, PortPins, now};
use xfilter_guest::Guest;

pub use self::handle::Handle;
use self::handle::Task;
use self::judge::Judge;
use self::sight::Sight;
use crate::agent::{Shared, StoredVm};
use crate::api::model;

/// The length of an epoch while verdicts depend on senders, and otherwise.
const BUSY_TICK: Duration = Duration::from_millis(250);
const IDLE_TICK: Duration = Duration::from_secs(1);
/// The datapath takes the agent for hung after this long without a tick.
const HEARTBEAT: Duration = Duration::from_secs(3);
const NICENESS: i32 = -10;

pub fn ifindex_of(tap: &str) -> Option<u32> {
    nix::net::if_::if_nametoindex(tap).ok()
}

/// What everything on a VM's thread needs to know.
struct Scene {
    vm: StoredVm,
    shared: Arc<Shared>,
}

impl Scene {
    fn emit(&self, kind: &str, message: String, details: serde_json::Value) {
        self.shared.events.emit(kind, Some(&self.vm.id.name), message, details);
    }
}

struct Port {
    pins: PortPins,
    judge: Judge,
}

pub struct Worker {
    scene: Arc<Scene>,
    bell: Arc<EventFd>,
    sight: Sight,
    port: Option<Port>,
    last_tick: Duration,
    last_error: String,
    stopping: bool,
}

impl Worker {
    fn new(vm: StoredVm, shared: Arc<Shared>, bell: Arc<EventFd>) -> Self {
        let scene = Arc::new(Scene { vm, shared });
        let sight = Sight::new(Arc::clone(&scene), Arc::clone(&bell));
        Self {
            scene,
            bell,
            sight,
            port: None,
            last_tick: Duration::ZERO,
            last_error: String::new(),
            stopping: false,
        }
    }

    fn run(mut self, tasks: &Receiver<Task>) {
        // The sooner a packet is looked up, the likelier its sender is still there, and vCPUs would
        // otherwise make this thread wait. On Linux this sets the calling thread alone.
        // SAFETY: the call takes no pointer.
        unsafe { nix::libc::setpriority(nix::libc::PRIO_PROCESS, 0, NICENESS) };
        while !self.stopping {
            // A fault that one guest's data provokes must not end its protection.
            let turn = catch_unwind(AssertUnwindSafe(|| self.turn(tasks)));
            if let Err(error) =
                turn.unwrap_or_else(|_| Err(anyhow!("internal fault; see the agent's log")))
            {
                self.complain(&error);
                std::thread::sleep(Duration::from_millis(10));
            }
        }
    }

    fn complain(&mut self, error: &anyhow::Error) {
        let text = format!("{error:#}");
        if text != std::mem::replace(&mut self.last_error, text.clone()) {
            self.scene.shared.events.error(Some(&self.scene.vm.id.name), error);
        }
    }

    fn turn(&mut self, tasks: &Receiver<Task>) -> Result<()> {
        self.sleep()?;
        let _ = self.bell.read();
        self.sight.collect(Duration::ZERO);
        let ticked = if now() >= self.next_tick() { self.tick() } else { Ok(()) };
        for task in tasks.try_iter() {
            task(self);
            if self.stopping {
                return Ok(());
            }
        }
        self.port.as_mut().map_or(Ok(()), |port| port.judge.serve(&mut self.sight)).and(ticked)
    }

    fn next_tick(&self) -> Duration {
        let is_idle = self.port.as_ref().is_some_and(|port| port.judge.is_idle())
            && self.sight.guest().is_some();
        self.last_tick + if is_idle { IDLE_TICK } else { BUSY_TICK }
    }

    fn sleep(&self) -> Result<()> {
        let mut sources = vec![self.bell.as_fd()];
        let mut until = self.next_tick();
        if let Some(Port { judge, .. }) = &self.port {
            sources.extend([judge.datapath.hold.as_fd(), judge.datapath.observations.as_fd()]);
            until = judge.next_timeout().map_or(until, |timeout| timeout.min(until));
        }
        let mut sources: Vec<_> =
            sources.into_iter().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let timeout =
            PollTimeout::try_from(until.saturating_sub(now()).as_micros().div_ceil(1000))?;
        match poll(&mut sources, timeout) {
            Ok(_) | Err(nix::errno::Errno::EINTR) => Ok(()),
            Err(error) => Err(error).context("cannot wait for packets"),
        }
    }

    fn tick(&mut self) -> Result<()> {
        self.last_tick = now();
        self.sight.tick();
        self.follow_tap()?;
        if let Some(port) = &self.port {
            port.judge.datapath.control.beat(now() + HEARTBEAT);
        }
        self.sync_rules()?;
        self.report_hits()
    }

    /// A tap comes and goes with its QEMU. One that bears the name is filtered again if it was ours
    /// before, or once that QEMU is seen to hold it.
    fn follow_tap(&mut self) -> Result<()> {
        let ifindex = ifindex_of(&self.scene.vm.tap);
        if self.port.as_ref().is_some_and(|port| Some(port.pins.ifindex()) != ifindex) {
            self.detach()?;
        }
        let Some(ifindex) = ifindex.filter(|_| self.port.is_none()) else { return Ok(()) };
        let pins = &self.scene.shared.pins;
        if self.sight.tap() == Some(ifindex) || pins.ports().contains(&pins.port(ifindex)) {
            self.attach()?;
        }
        Ok(())
    }

    pub fn attach(&mut self) -> Result<()> {
        if self.port.is_some() {
            return Ok(());
        }
        let Scene { vm, shared } = &*self.scene;
        let ifindex = ifindex_of(&vm.tap).with_context(|| {
            format!("there is no {} here; run the agent in its network namespace", vm.tap)
        })?;
        let pins = shared.pins.port(ifindex);
        let mut judge =
            Judge::new(Arc::clone(&self.scene), Datapath::load(ifindex, shared.hook, Some(&pins))?);
        judge.sync_rules()?;
        judge.datapath.control.beat(now() + HEARTBEAT);
        judge.datapath.attach(shared.hook, &pins)?;
        self.port = Some(Port { pins, judge });
        Ok(())
    }

    pub fn detach(&mut self) -> Result<()> {
        let reported = self.report_hits();
        // A failed attach leaves pins, but no port.
        let by_name =
            || ifindex_of(&self.scene.vm.tap).map(|ifindex| self.scene.shared.pins.port(ifindex));
        let pins = self.port.as_ref().map(|port| port.pins.clone()).or_else(by_name);
        pins.as_ref().map_or(Ok(()), PortPins::remove)?;
        self.port = None;
        reported
    }

    pub fn sync_rules(&mut self) -> Result<()> {
        self.port.as_mut().map_or(Ok(()), |port| port.judge.sync_rules())
    }

    pub fn report_hits(&mut self) -> Result<()> {
        self.port.as_mut().map_or(Ok(()), |port| port.judge.report_hits())
    }

    /// The channel closes once the kernel is recognised, or a search has failed.
    pub fn look_for_kernel(&mut self) -> Receiver<()> {
        self.sight.look()
    }

    pub fn view(&mut self) -> impl FnOnce() -> Result<Guest> + use<> {
        self.sight.view()
    }

    pub fn status(&mut self) -> Result<model::Vm> {
        let Scene { vm, shared } = &*self.scene;
        let guest = self.sight.guest();
        let phase = match &self.port {
            None => "stopped",
            Some(port) if port.judge.is_inspecting() => "inspection",
            Some(_) => "detection",
        };
        Ok(model::Vm {
            name: vm.id.name.clone(),
            uuid: vm.id.uuid,
            qmp: vm.qmp.clone(),
            tap: vm.tap.clone(),
            phase: phase.into(),
            kernel: guest.map(|guest| guest.kernel.profile.build.release.clone()),
            profile: guest.map(|guest| model::profile_name(&guest.kernel.source)),
            reason: guest.is_none().then(|| self.sight.reason().into()),
            memory: guest.map(|guest| if guest.is_mapped() { "mapped" } else { "process" }.into()),
            hook: if shared.hook == Hook::Tcx { "tcx" } else { "clsact" }.into(),
            counters: self
                .port
                .as_ref()
                .map(|port| port.judge.counters())
                .transpose()?
                .unwrap_or_default(),
        })
    }
}
