//! One thread for each VM, so that none can delay another: its ports, its guest and its verdicts.

mod background;
mod bell;
mod budget;
mod evidence;
mod explain;
mod findings;
mod flows;
mod handle;
mod histograms;
mod judge;
mod lookups;
mod migration;
mod overload;
mod port_reuse;
mod ports;
mod ruleset;
mod senders;
mod sight;
mod status;
mod supposition;
mod tables;
mod verdict;

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde_json::json;
use xfilter_datapath::{Datapath, Interfaces, now};
use xfilter_detectors::LogLine;
use xfilter_guest::{Guest, State};
use xfilter_journal::Loss;

pub use self::background::Background;
use self::bell::Bell;
use self::budget::{Budget, thread_cpu_time};
pub use self::handle::{Handle, LONGEST_WAIT, Reply};
use self::handle::{Task, guarded};
use self::judge::Judge;
use self::ports::Ports;
pub use self::sight::INTROSPECTION_OFF;
use self::sight::{Means, Sight};
pub use self::tables::Tables;
use crate::agent::{Machine, Nic, Record, Report, Vm, VmSettings};
use crate::config::{Config, Policy};

/// The length of an epoch while verdicts depend on senders, and otherwise.
const BUSY_TICK: Duration = Duration::from_millis(250);
const IDLE_TICK: Duration = Duration::from_secs(1);
/// The datapath takes the agent for hung after this long without a tick.
const HEARTBEAT: Duration = Duration::from_secs(3);
const NICENESS: i32 = -10;
const COMPLAIN_EVERY: Duration = Duration::from_secs(300);

/// On Linux this sets the calling thread alone.
fn set_niceness(niceness: i32) {
    // SAFETY: the call takes no pointer.
    unsafe { nix::libc::setpriority(nix::libc::PRIO_PROCESS, 0, niceness) };
}

/// All VMs tick together, so that only the first finds the CPU asleep and its caches cold.
fn next_multiple(after: Duration, period: Duration) -> Duration {
    let late_nanos = u64::try_from(after.as_nanos() % period.as_nanos()).unwrap_or_default();
    after + period - Duration::from_nanos(late_nanos)
}

pub struct Worker {
    vm: Arc<Vm>,
    bell: Arc<Bell>,
    policy: Arc<Policy>,
    /// What `policy` was made from.
    basis: (Arc<Config>, Record, Arc<VmSettings>),
    /// The domain's state and number, as last acted on.
    run: Option<(State, Option<u32>)>,
    sight: Sight,
    interfaces: Interfaces,
    ports: Ports,
    /// There is one while the VM has ports.
    judge: Option<Judge>,
    budget: Budget,
    last_tick: Duration,
    last_error: (String, Duration),
    /// The last tick could not bring the datapath into line, so there may be none.
    has_failed: bool,
    stopping: bool,
}

impl Worker {
    fn new(vm: Arc<Vm>, bell: Arc<Bell>, interfaces: Interfaces) -> Self {
        let basis = (vm.shared.config(), vm.record(), vm.settings());
        let policy = Arc::new(vm.policy());
        Self {
            sight: Sight::new(Arc::clone(&vm), Arc::clone(&bell), Means::of(&policy)),
            vm,
            bell,
            policy,
            basis,
            run: None,
            interfaces,
            ports: Ports::default(),
            judge: None,
            budget: Budget::default(),
            last_tick: Duration::ZERO,
            last_error: Default::default(),
            has_failed: false,
            stopping: false,
        }
    }

    fn run(mut self, tasks: &Receiver<Task>) {
        // The sooner a packet is looked up, the likelier its sender is still there, and vCPUs would
        // otherwise make this thread wait.
        set_niceness(NICENESS);
        while !self.stopping {
            let turn = guarded(|| self.turn(tasks));
            self.vm.note_turn();
            if let Err(error) = turn {
                self.complain(&error);
                std::thread::sleep(Duration::from_millis(10));
            }
        }
    }

    fn complain(&mut self, error: &anyhow::Error) {
        let text = format!("{error:#}");
        if text != self.last_error.0 || now() >= self.last_error.1 + COMPLAIN_EVERY {
            self.last_error = (text, now());
            self.vm.shared.events.error(Some(&self.vm.id.name), error);
        }
    }

    fn turn(&mut self, tasks: &Receiver<Task>) -> Result<()> {
        self.sleep()?;
        self.sight.collect(Duration::ZERO);
        let updated = self.judge.as_mut().map_or(Ok(()), Judge::finish_update);
        let is_due = self.bell.take_wish_for_tick() || now() >= self.next_tick();
        let ticked = if is_due { self.tick() } else { Ok(()) }.and(updated);
        for task in tasks.try_iter() {
            task(self);
            if self.stopping {
                return Ok(());
            }
        }
        let Some(judge) = self.judge.as_mut().filter(|_| now() >= self.budget.rests_until()) else {
            return ticked;
        };
        let before = thread_cpu_time();
        let served = judge.serve(&mut self.sight);
        self.budget.spend(thread_cpu_time() - before, self.policy.cpu_percent, now());
        served.and(ticked)
    }

    fn next_tick(&self) -> Duration {
        let is_idle = self.judge.as_ref().is_none_or(Judge::is_idle)
            && !self.ports.any_is_lost()
            && !(self.is_running() && self.sight.is_looking());
        next_multiple(self.last_tick, if is_idle { IDLE_TICK } else { BUSY_TICK })
    }

    /// A bare QEMU does not say, so it may be.
    fn is_running(&self) -> bool {
        self.run.is_none_or(|(state, _)| state == State::Running)
    }

    fn sleep(&self) -> Result<()> {
        let mut sources = vec![self.bell.as_fd()];
        let mut until = self.next_tick();
        if now() < self.budget.rests_until() {
            until = until.min(self.budget.rests_until());
        } else if let Some(judge) = &self.judge {
            let Datapath { observations, samples, .. } = &judge.datapath;
            sources.extend(judge.datapath.queues().chain([observations.as_fd(), samples.as_fd()]));
            until = judge.next_timeout().map_or(until, |timeout| timeout.min(until));
        }
        let mut sources: Vec<_> =
            sources.into_iter().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let timeout =
            PollTimeout::try_from(until.saturating_sub(now()).as_micros().div_ceil(1000))?;
        match poll(&mut sources, timeout) {
            Ok(_) if sources[0].any() == Some(true) => self.bell.silence(),
            Ok(_) | Err(nix::errno::Errno::EINTR) => {}
            Err(error) => return Err(error).context("cannot wait for packets"),
        }
        Ok(())
    }

    fn tick(&mut self) -> Result<()> {
        self.last_tick = now();
        let synced = self.sync();
        self.has_failed = synced.is_err();
        self.sight.tick(self.is_running(), self.judge.is_some());
        if let Some(judge) = &mut self.judge {
            judge.datapath.control.beat(now() + HEARTBEAT);
            judge.tick()?;
        }
        synced
    }

    /// Brings the datapath into line with the configuration, the brakes, the rules and the VM's ports.
    /// Rules follow a moment later.
    fn sync(&mut self) -> Result<()> {
        self.renew_policy();
        let report = self.vm.report();
        if let Some(report) = &report {
            self.follow_state(report);
        }
        let wanted = self.wanted_ports(report);
        if wanted.is_empty() {
            return self.detach();
        }
        let (policy, is_unreadable) = (Arc::clone(&self.policy), self.sight.is_unreadable());
        let judge = match &mut self.judge {
            Some(judge) => judge,
            none => {
                let (vm, bell) = (Arc::clone(&self.vm), Arc::clone(&self.bell));
                let judge = Judge::new(vm, bell, Arc::clone(&policy), is_unreadable)?;
                judge.datapath.control.beat(now() + HEARTBEAT);
                none.insert(judge)
            }
        };
        judge.sync(policy, is_unreadable);
        if self.ports.follow((&self.vm, &self.bell), wanted, &mut judge.datapath)? {
            judge.forget_evidence();
            self.vm.flows.lose(Loss::Unfiltered);
        }
        Ok(())
    }

    fn reply_when_in_force(&mut self, reply: Sender<Result<()>>) {
        match &mut self.judge {
            Some(judge) => judge.reply_when_in_force(reply),
            None => drop(reply.send(Ok(()))),
        }
    }

    fn renew_policy(&mut self) {
        let basis = (self.vm.shared.config(), self.vm.record(), self.vm.settings());
        let (config, record, settings) = &self.basis;
        if !Arc::ptr_eq(&basis.0, config) || (&basis.1, &basis.2) != (record, settings) {
            (self.basis, self.policy) = (basis, Arc::new(self.vm.policy()));
            self.sight.allow(Means::of(&self.policy));
        }
    }

    fn follow_state(&mut self, &Report { state, number, .. }: &Report) {
        let before = self.run.replace((state, number));
        if before == self.run {
            return;
        }
        if state == State::Stopped || before.is_some_and(|(_, was)| was != number) {
            self.sight.start_over(state != State::Stopped);
        }
        if state == State::Migrating {
            self.sight.expect_arrival();
        }
        self.sight.hurry();
        if before.is_some() {
            let state = status::state_name(state);
            self.vm.emit("vm-state", state.into(), json!({"state": state}));
        }
    }

    fn wanted_ports(&self, report: Option<Report>) -> Vec<Nic> {
        let present = |ifindex: u32| {
            Some(Nic { name: self.interfaces.name_of(ifindex)?, ifindex: Ok(ifindex) })
        };
        match (&self.vm.machine, report) {
            // A tap comes and goes with its QEMU. One that bears the name is filtered again if it
            // was ours before, or once that QEMU is seen to hold it.
            (Machine::Qemu { tap, .. }, _) => {
                let is_ours = |ifindex: &u32| {
                    self.sight.tap() == Some(*ifindex) || self.vm.pins.ports().contains(ifindex)
                };
                self.interfaces
                    .index_of(tap)
                    .filter(is_ours)
                    .and_then(present)
                    .into_iter()
                    .collect()
            }
            (_, Some(Report { mut nics, .. })) => {
                nics.retain(|nic| {
                    nic.ifindex.as_ref().map_or(true, |ifindex| present(*ifindex).is_some())
                });
                nics
            }
            (_, None) => self.vm.pins.ports().into_iter().filter_map(present).collect(),
        }
    }

    /// The first sync of a VM that an operator protects. `tap` is one that its QEMU was seen to hold.
    pub fn attach(&mut self, tap: Option<u32>) -> Result<()> {
        self.sight.vouch_for(tap);
        self.sync()?;
        self.ports.refusal().map_or(Ok(()), |why| Err(anyhow!(why)))
    }

    pub fn detach(&mut self) -> Result<()> {
        let reported = self.hand_in().and(self.judge.as_mut().map_or(Ok(()), Judge::report_flows));
        self.vm.pins.remove()?;
        (self.judge, self.ports) = (None, Ports::default());
        reported
    }

    pub fn make_way_for_limits(&mut self, limited: &[String]) {
        let Some(judge) = &mut self.judge else { return };
        if let Err(error) = self.ports.make_way(&self.vm, limited, &mut judge.datapath) {
            self.complain(&error);
        }
    }

    /// They are dropped while the VM has used up its time.
    pub fn take_tips(&mut self, tips: &[LogLine]) {
        let Some(judge) = self.judge.as_mut().filter(|_| now() >= self.budget.rests_until()) else {
            return;
        };
        let before = thread_cpu_time();
        judge.take_tips(tips, &mut self.sight);
        self.budget.spend(thread_cpu_time() - before, self.policy.cpu_percent, now());
    }

    /// What would be lost with the thread or the datapath.
    pub fn hand_in(&mut self) -> Result<()> {
        self.judge.iter_mut().for_each(Judge::save_baselines);
        self.report_hits()
    }

    pub fn report_hits(&mut self) -> Result<()> {
        self.judge.as_mut().map_or(Ok(()), Judge::report_hits)
    }

    pub fn report_flows(&mut self) -> Result<()> {
        if self.ports.any_is_open() || self.has_failed {
            self.vm.flows.lose(Loss::Unfiltered);
        }
        self.judge.as_mut().map_or(Ok(()), Judge::report_flows)
    }

    /// The channel closes once the kernel is recognised, or a search has failed.
    pub fn look_for_kernel(&mut self) -> Receiver<()> {
        self.sight.look()
    }

    pub fn view(&mut self) -> impl FnOnce() -> Result<Guest> + use<> {
        self.sight.view()
    }
}
