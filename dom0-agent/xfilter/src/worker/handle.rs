//! A VM's thread, as the rest of the agent reaches it.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use anyhow::{Context, Result};
use nix::sys::eventfd::{EfdFlags, EventFd};
use xfilter_datapath::Interfaces;

use super::Worker;
use crate::agent::Vm;

pub(super) type Task = Box<dyn FnOnce(&mut Worker) + Send>;

pub struct Handle {
    pub vm: Arc<Vm>,
    tasks: Sender<Task>,
    bell: Arc<EventFd>,
}

impl Handle {
    pub fn spawn(vm: Arc<Vm>) -> Result<Self> {
        let (tasks, inbox) = channel();
        let bell = Arc::new(EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?);
        let (its_vm, its_bell) = (Arc::clone(&vm), Arc::clone(&bell));
        let interfaces = Interfaces::open()?;
        thread::Builder::new()
            .name(vm.id.name.clone())
            .spawn(move || Worker::new(its_vm, its_bell, interfaces).run(&inbox))?;
        Ok(Self { vm, tasks, bell })
    }

    /// Runs `task` on the VM's thread. No reply comes if the thread has ended.
    pub fn ask<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Worker) -> T + Send + 'static,
    ) -> Receiver<T> {
        let (reply, replies) = channel();
        let _ = self.tasks.send(Box::new(move |worker| drop(reply.send(task(worker)))));
        let _ = self.bell.write(1);
        replies
    }

    pub fn call<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Worker) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.ask(task)
            .recv()
            .with_context(|| format!("{} is no longer protected", self.vm.id.name))?
    }

    /// Runs a last task and ends the thread.
    pub fn stop(&self, last: fn(&mut Worker) -> Result<()>) -> Result<()> {
        self.call(move |worker| {
            worker.stopping = true;
            last(worker)
        })
    }
}
