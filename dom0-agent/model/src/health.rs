//! How one of the agent's outputs fares. None of them may stop the filtering, so they report here.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

#[derive(Default)]
pub struct Health {
    lost: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    problem: Option<String>,
    /// A problem that has begun, and that nobody has been told of.
    news: Option<String>,
}

impl Health {
    pub fn lose(&self, count: u64) {
        self.lost.fetch_add(count, Relaxed);
    }

    /// For a count that is kept elsewhere.
    pub fn lose_in_all(&self, count: u64) {
        self.lost.fetch_max(count, Relaxed);
    }

    pub fn lost(&self) -> u64 {
        self.lost.load(Relaxed)
    }

    /// Takes the outcome of the latest attempt, and returns whether it succeeded.
    pub fn note(&self, result: anyhow::Result<()>) -> bool {
        let (mut state, problem) = (self.state.lock(), result.err().map(|e| format!("{e:#}")));
        if state.problem.is_none() && problem.is_some() {
            state.news.clone_from(&problem);
        }
        state.problem = problem;
        state.problem.is_none()
    }

    pub fn problem(&self) -> Option<String> {
        self.state.lock().problem.clone()
    }

    pub fn take_news(&self) -> Option<String> {
        self.state.lock().news.take()
    }
}
