//! A VM's thread, as the rest of the agent reaches it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use xfilter_datapath::{Interfaces, now};

use super::waker::Waker;
use super::{Services, Worker};
use crate::Vm;

/// Just under what a command waits for the agent.
pub const LONGEST_WAIT: Duration = Duration::from_secs(80);
pub(super) const FAULT: &str = "internal fault; see the agent's log";

pub(super) type Task = Box<dyn FnOnce(&mut Worker) + Send>;

pub struct Handle {
    pub vm: Arc<Vm>,
    tasks: Sender<Task>,
    waker: Arc<Waker>,
}

/// The outcome of a task that a VM's thread has been given.
pub struct Reply<T> {
    vm: Arc<Vm>,
    asked: Duration,
    outcome: Receiver<Result<T>>,
}

impl<T> Reply<T> {
    /// It fails once the thread has shown no sign of life for `patience`, so a thread that is stuck
    /// is waited for only once. `None` if the thread has ended.
    pub fn wait(self, patience: Duration) -> Option<Result<T>> {
        await_outcome(&self.outcome, || {
            (self.vm.last_turn() + patience).min(self.asked + LONGEST_WAIT)
        })
    }
}

fn await_outcome<T>(
    outcome: &Receiver<Result<T>>,
    deadline: impl Fn() -> Duration,
) -> Option<Result<T>> {
    loop {
        match outcome.recv_timeout(deadline().saturating_sub(now())) {
            Ok(outcome) => return Some(outcome),
            Err(RecvTimeoutError::Disconnected) => return None,
            Err(RecvTimeoutError::Timeout) if now() < deadline() => {}
            Err(RecvTimeoutError::Timeout) => {
                return Some(Err(anyhow!("its thread does not answer")));
            }
        }
    }
}

/// A fault that one guest's data provokes must neither end its protection nor pass for success.
pub(super) fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(anyhow!(FAULT)))
}

impl Handle {
    pub fn spawn(vm: Arc<Vm>, services: Services) -> Result<Self> {
        let ((tasks, inbox), waker) = (channel(), Arc::new(Waker::new()?));
        let (its_vm, its_waker) = (Arc::clone(&vm), Arc::clone(&waker));
        let interfaces = Interfaces::open()?;
        thread::Builder::new()
            .name(vm.id.name.clone())
            .spawn(move || Worker::new(its_vm, services, its_waker, interfaces).run(&inbox))?;
        Ok(Self { vm, tasks, waker })
    }

    fn send<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Worker, Sender<Result<T>>) + Send + 'static,
    ) -> Reply<T> {
        let (reply, outcome) = channel();
        let _ = self.tasks.send(Box::new(move |worker| task(worker, reply)));
        self.waker.wake();
        Reply { vm: Arc::clone(&self.vm), asked: now(), outcome }
    }

    /// Runs `task` on the VM's thread.
    pub fn ask<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Worker) -> Result<T> + Send + 'static,
    ) -> Reply<T> {
        self.send(|worker, reply| drop(reply.send(guarded(|| task(worker)))))
    }

    /// The reply comes once the configuration, the brakes, the rules and the ports are in force as
    /// they are now.
    pub fn ask_sync(&self) -> Reply<()> {
        self.send(|worker, reply| match guarded(|| worker.sync()) {
            Ok(()) => worker.reply_when_in_force(reply),
            failed => drop(reply.send(failed)),
        })
    }

    fn wait<T>(&self, reply: Reply<T>) -> Result<T> {
        reply
            .wait(LONGEST_WAIT)
            .with_context(|| format!("{} is no longer protected", self.vm.id.name))?
    }

    pub fn call<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Worker) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.wait(self.ask(task))
    }

    pub fn sync(&self) -> Result<()> {
        self.wait(self.ask_sync())
    }

    /// Runs a last task and ends the thread.
    pub fn ask_to_stop(&self, last: fn(&mut Worker) -> Result<()>) -> Reply<()> {
        self.ask(move |worker| {
            worker.stopping = true;
            last(worker)
        })
    }

    pub fn stop(&self, last: fn(&mut Worker) -> Result<()>) -> Result<()> {
        self.wait(self.ask_to_stop(last))
    }
}

#[test]
fn a_panic_and_a_silence_are_failures_and_an_ended_thread_is_none() {
    let soon = now() + Duration::from_millis(20);
    let (reply, outcome) = channel::<Result<()>>();
    let failure = || await_outcome(&outcome, || soon).map(|it| it.unwrap_err().to_string());
    reply.send(guarded(|| panic!("on purpose"))).unwrap();
    assert_eq!(failure().as_deref(), Some(FAULT));
    assert_eq!(failure().as_deref(), Some("its thread does not answer"));
    drop(reply);
    assert_eq!(failure(), None);
}
