//! Ends the generated rules whose processes have gone.

use std::collections::HashMap;
use std::time::Duration;

use xfilter_inspector::Task;
use xfilter_model::{Event, ListedRule, RuleEnd, RuleTable};
use xfilter_rules::{Change, Rule, RuleId, Sender};

use crate::{Engine, Now, Output, Surroundings, table_of};

const CHECK_EVERY: Duration = Duration::from_secs(5);
/// A rule also stops what its process left in closed sockets, and an operator may be reading it.
const GRACE: Duration = Duration::from_secs(30);
/// With more young processes of its user, a rule is taken to cover one.
const MAX_HEIRS: usize = 64;
const MAX_FORMER: usize = 64;

#[derive(Default)]
pub(crate) struct Departures {
    next_check: Duration,
    gone_since: HashMap<RuleId, Duration>,
    /// Rules that have ended so, and until when each would have lasted. An attacker that starts one
    /// process after another still gets a merged rule.
    former: Vec<(Rule, Duration)>,
}

impl Departures {
    pub fn former(&self, now: Duration) -> Vec<Rule> {
        self.former.iter().filter(|(_, until)| now < *until).map(|(rule, _)| rule.clone()).collect()
    }
}

fn covers_any(rule: &Rule, tasks: &[Task], around: &mut impl Surroundings) -> bool {
    let Some(identity) = rule.identity() else { return true };
    let is_itself = |it: &Task| (Some(it.pid), it.start_ns) == (rule.sender.pid, identity.start_ns);
    let is_young =
        |it: &&Task| Some(it.uid) == rule.sender.uid && it.start_ns > identity.children_after_ns;
    let is_covered = |it: &Task| {
        around.process(it.pid).is_some_and(|it| rule.matches_sender(&Sender::Process(it)))
    };
    tasks.iter().any(is_itself)
        || tasks.iter().filter(is_young).count() > MAX_HEIRS
        || tasks.iter().filter(is_young).any(is_covered)
}

impl Engine {
    pub(crate) fn end_rules_of_the_departed(&mut self, now: Now, around: &mut impl Surroundings) {
        let (state, time) = (&mut self.departures, now.monotonic);
        if time < state.next_check {
            return;
        }
        state.next_check = time + CHECK_EVERY;
        let is_tied = |(id, rule): &(RuleId, &Rule)| {
            rule.identity().is_some() && matches!(table_of(*id), Some((RuleTable::InForce, _)))
        };
        let tied: Vec<_> = self.ruleset.generated().filter(is_tied).collect();
        let earlier = std::mem::take(&mut state.gone_since);
        let Some(boot) = tied.first().and_then(|_| around.boot()) else { return };
        let Some(tasks) = around.processes() else { return };
        let mut over = Vec::new();
        for (id, rule) in tied {
            if rule.identity().is_some_and(|identity| identity.boot != boot) {
                over.push(id);
            } else if !covers_any(rule, &tasks, around) {
                let since =
                    *state.gone_since.entry(id).or_insert(*earlier.get(&id).unwrap_or(&time));
                over.extend((time >= since + GRACE).then_some(id));
            }
        }
        if over.is_empty() {
            return;
        }
        let table = RuleTable::InForce;
        let ended = around
            .change_rules(table, |book| Ok(Change::removing(book, |it| over.contains(&it.id))));
        let idle = Duration::from_secs(self.ruleset.policy.generation.idle_secs.into());
        for entry in ended.into_iter().flat_map(|change| change.removed) {
            if entry.rule.identity().is_some_and(|identity| identity.boot == boot) {
                self.departures.former.push((entry.rule.clone(), time + idle));
            }
            let listed = ListedRule::new(entry.clone(), std::slice::from_ref(&self.vm));
            self.outputs.push(Output::RuleEnded {
                table,
                entry: Box::new(entry),
                how: RuleEnd::ProcessGone,
            });
            self.emit(Event::RuleExpired(listed));
        }
        let former = &mut self.departures.former;
        former.drain(..former.len().saturating_sub(MAX_FORMER));
    }
}
