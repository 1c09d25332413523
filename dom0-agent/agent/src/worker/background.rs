//! A thread that does slow work for all VMs, so that their own go on giving verdicts.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::{io, thread};

type Job = Box<dyn FnOnce() + Send>;

pub struct Background(Sender<Job>);

impl Background {
    pub fn spawn(name: &str) -> io::Result<Self> {
        let (jobs, inbox) = channel::<Job>();
        let work = || inbox.into_iter().for_each(|job| drop(catch_unwind(AssertUnwindSafe(job))));
        thread::Builder::new().name(name.into()).spawn(work)?;
        Ok(Self(jobs))
    }

    /// `done` is called once the result can be taken. If `work` panics, the channel closes.
    pub(super) fn run<T: Clone + Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
        done: impl FnOnce(T) + Send + 'static,
    ) -> Receiver<T> {
        let (reply, replies) = channel();
        let _ = self.0.send(Box::new(move || {
            let result = work();
            let _ = reply.send(result.clone());
            done(result);
        }));
        replies
    }
}
