//! Asking all VMs' threads at once. One that fails or hangs holds up no other.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use super::{Host, Vm};
use crate::worker::{Handle, LONGEST_WAIT, Reply, Worker};

/// For the agent's own rounds, and for answers that can do without one VM.
pub const BRIEFLY: Duration = Duration::from_secs(5);

/// Each VM's outcome, but for those that were unprotected meanwhile.
pub struct Outcomes<T>(pub Vec<(Arc<Vm>, Result<T>)>);

impl Outcomes<()> {
    pub fn all_done(self) -> Result<()> {
        self.0.into_iter().try_for_each(|(vm, done)| done.with_context(|| vm.id.name.clone()))
    }
}

impl Host {
    pub fn ask_all<T>(&self, ask: impl Fn(&Handle) -> Reply<T>, patience: Duration) -> Outcomes<T> {
        let replies: Vec<_> =
            self.handles().iter().map(|it| (Arc::clone(&it.vm), ask(it))).collect();
        let wait = |(vm, reply): (_, Reply<T>)| Some((vm, reply.wait(patience)?));
        Outcomes(replies.into_iter().filter_map(wait).collect())
    }

    /// Returns when every change so far is in force on every port.
    pub fn sync_all(&self) -> Result<()> {
        self.ask_all(Handle::ask_sync, LONGEST_WAIT).all_done()
    }

    /// For a change that the clock has made. A VM's own thread reports a failure, and tries again.
    pub(super) fn sync_all_briefly(&self) {
        self.ask_all(Handle::ask_sync, BRIEFLY);
    }

    /// Takes rules' hits from the kernel. Returns the VMs whose hits could not be had.
    pub fn collect_hits(&self) -> Vec<Arc<Vm>> {
        let outcomes = self.ask_all(|handle| handle.ask(Worker::report_hits), BRIEFLY).0;
        outcomes.into_iter().filter_map(|(vm, done)| done.err().map(|_| vm)).collect()
    }
}
