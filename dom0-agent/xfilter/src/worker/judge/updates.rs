//! Keeps the rules current. They are compiled and installed in the background, and
//! verdicts go on meanwhile.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::thread;

use anyhow::{Result, anyhow};
use xfilter_datapath::QUEUE_PACKETS;

use super::Judge;
use crate::config::Policy;
use crate::worker::handle::FAULT;
use crate::worker::ruleset::Ruleset;

type Waiter = Sender<Result<()>>;

struct Update {
    result: Receiver<Result<Ruleset, String>>,
    /// How many of the fresh rules were made before it began.
    fresh: usize,
    waiters: Vec<Waiter>,
}

pub(super) struct Updates {
    policy: Arc<Policy>,
    is_unreadable: bool,
    running: Option<Update>,
    /// They have asked since that began, so it may be too old for them.
    waiters: Vec<Waiter>,
}

impl Updates {
    pub fn new(policy: Arc<Policy>, is_unreadable: bool) -> Self {
        Self { policy, is_unreadable, running: None, waiters: Vec::new() }
    }
}

fn answer(waiters: Vec<Waiter>, outcome: &Result<()>) {
    let copy = || outcome.as_ref().copied().map_err(|error| anyhow!("{error:#}"));
    waiters.into_iter().for_each(|waiter| drop(waiter.send(copy())));
}

impl Judge {
    pub fn sync(&mut self, policy: Arc<Policy>, is_unreadable: bool) {
        (self.updates.policy, self.updates.is_unreadable) = (policy, is_unreadable);
        self.begin_update();
    }

    pub fn reply_when_in_force(&mut self, waiter: Waiter) {
        self.updates.waiters.push(waiter);
        self.begin_update();
    }

    /// Unless one is under way, or none is needed.
    pub(super) fn begin_update(&mut self) {
        let Updates { policy, is_unreadable, running: running @ None, waiters } = &mut self.updates
        else {
            return;
        };
        let (waiters, is_unreadable) = (std::mem::take(waiters), *is_unreadable);
        if self.ruleset.is_current(&self.vm, policy, is_unreadable) {
            return answer(waiters, &Ok(()));
        }
        let (vm, policy, bell) = (Arc::clone(&self.vm), Arc::clone(policy), Arc::clone(&self.bell));
        let compile =
            move || Ruleset::compiled(&vm, policy, is_unreadable).map_err(|e| format!("{e:#}"));
        let result = self.vm.shared.compiler.run(compile, move |_| bell.ring());
        *running = Some(Update { result, fresh: self.ruleset.fresh.len(), waiters });
    }

    /// Puts an update into force if it is ready. One that has failed is tried again at the next tick.
    pub fn finish_update(&mut self) -> Result<()> {
        let compiled = match self.updates.running.as_ref().map(|it| it.result.try_recv()) {
            None | Some(Err(TryRecvError::Empty)) => return Ok(()),
            Some(received) => received.unwrap_or_else(|_| Err(FAULT.into())),
        };
        let Some(Update { fresh, waiters, .. }) = self.updates.running.take() else {
            return Ok(());
        };
        let compiled = match compiled {
            Ok(new) if new.is_slow_to_replace(&self.ruleset) => {
                self.updates.running =
                    Some(Update { result: self.put_in_slot(new), fresh, waiters });
                return Ok(());
            }
            ready => ready,
        };
        let outcome = compiled.map_err(anyhow::Error::msg).and_then(|new| self.adopt(new, fresh));
        answer(waiters, &outcome);
        outcome.inspect(|()| self.begin_update())
    }

    /// It takes a thread of its own, so that all VMs wait for the kernel at once. If none can be had,
    /// the channel closes.
    fn put_in_slot(&self, new: Ruleset) -> Receiver<Result<Ruleset, String>> {
        let (slot, bell) = (Arc::clone(&self.datapath.table_slot), Arc::clone(&self.bell));
        let (reply, result) = channel();
        let _ = thread::Builder::new().name("install".into()).spawn(move || {
            let _ = reply.send(new.put_in(&slot).map_err(|error| format!("{error:#}")));
            bell.ring();
        });
        result
    }

    fn adopt(&mut self, mut new: Ruleset, fresh: usize) -> Result<()> {
        new.install(&self.datapath, Some(&self.ruleset))?;
        let (was_observing, held_attempts) = (self.is_observing(), self.holds_attempts());
        let has_new_policy = !Arc::ptr_eq(&new.policy, &self.ruleset.policy);
        if new.duty == self.ruleset.duty {
            new.fresh = self.ruleset.fresh.split_off(fresh);
        }
        self.ruleset = new;
        if has_new_policy {
            self.detectors.configure(&self.ruleset.policy.detection);
            self.evidence.keep_only(&self.detectors.suspicions().collect::<Vec<_>>());
        }
        if self.is_observing() && !was_observing {
            self.originals = usize::from(QUEUE_PACKETS) * self.datapath.queues().count();
        }
        if self.holds_attempts() != held_attempts {
            self.forget_evidence();
        }
        self.update_watch();
        Ok(())
    }
}
