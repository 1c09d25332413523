//! What the engine is told of the world outside it.

use std::time::Duration;

use jiff::Timestamp;
use xfilter_inspector::{Details, Socket, Task};
use xfilter_model::{Enforcement, OpenStack, Policy, RuleTable};
use xfilter_rules::{Change, Flow, GenerateError, Process, Rule, RuleId, Rulebook};

/// One moment, on each of the clocks that matter.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// The clock of observations.
    pub monotonic: Duration,
    /// Incidents and packets are dated by this one.
    pub wall: Timestamp,
    /// Rules expire by this one, which does not jump when the host's clock is set.
    pub steady: Timestamp,
}

impl Now {
    /// For a world with one clock, which began in 1970.
    pub fn simulated(monotonic: Duration) -> Self {
        let wall = Timestamp::UNIX_EPOCH.checked_add(monotonic).unwrap_or(Timestamp::MAX);
        Self { monotonic, wall, steady: wall }
    }

    pub(crate) fn wall_secs_at_zero(self) -> i64 {
        self.wall_time_of(Duration::ZERO).as_second()
    }

    pub(crate) fn wall_time_of(self, earlier: Duration) -> Timestamp {
        self.wall.checked_sub(self.monotonic.saturating_sub(earlier)).unwrap_or_default()
    }
}

/// The questions that come up only now and then, and are too dear to answer beforehand.
pub trait Surroundings {
    /// Whether every port still has its filter. If not, answers may have gone unseen.
    fn has_filters(&mut self) -> bool {
        true
    }

    /// What the guest can add about a process that is about to be blamed.
    fn details(&mut self, _process: &Process) -> Option<Details> {
        None
    }

    /// These four are `None` while the guest cannot be read.
    fn boot(&mut self) -> Option<u64> {
        None
    }

    fn processes(&mut self) -> Option<Vec<Task>> {
        None
    }

    fn process(&mut self, _pid: u32) -> Option<Process> {
        None
    }

    fn sockets(&mut self) -> Option<Vec<Socket>> {
        None
    }

    /// Takes a token for a new flow from a limit's bucket, if that has one.
    fn admits(&mut self, _flow: &Flow, _limit: (RuleId, &Rule)) -> bool {
        true
    }

    /// As it is this very moment, if it may have changed since the rule set was made.
    fn enforcement(&self, _policy: &Policy) -> Option<Enforcement> {
        None
    }

    fn openstack(&self) -> Option<OpenStack> {
        None
    }

    fn next_incident_id(&mut self) -> u64;

    /// Those in force.
    fn read_rules<T>(&self, read: impl FnOnce(&Rulebook) -> T) -> T;

    /// Applies what `plan` makes of a table, with no other change in between.
    fn change_rules(
        &mut self,
        table: RuleTable,
        plan: impl FnOnce(&Rulebook) -> Result<Change, GenerateError>,
    ) -> Result<Change, GenerateError>;
}

/// The rules and the count of incidents, for an engine that has no agent around it.
#[derive(Default)]
pub struct Books {
    pub in_force: Rulebook,
    pub observed: Rulebook,
    pub incidents: u64,
}

impl Books {
    pub fn table(&mut self, table: RuleTable) -> &mut Rulebook {
        match table {
            RuleTable::InForce => &mut self.in_force,
            RuleTable::Observed => &mut self.observed,
        }
    }
}

impl Surroundings for Books {
    fn next_incident_id(&mut self) -> u64 {
        self.incidents += 1;
        self.incidents
    }

    fn read_rules<T>(&self, read: impl FnOnce(&Rulebook) -> T) -> T {
        read(&self.in_force)
    }

    fn change_rules(
        &mut self,
        table: RuleTable,
        plan: impl FnOnce(&Rulebook) -> Result<Change, GenerateError>,
    ) -> Result<Change, GenerateError> {
        let book = self.table(table);
        plan(book).inspect(|change| book.apply(change))
    }
}
