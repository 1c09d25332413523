//! What would stop an attack, and how sure it is to be one.

use itertools::Itertools;
use xfilter_model::detection::Action;
use xfilter_rules::{Flow, Period, Rate, Unit};

use crate::symptom::{Destination, destination};

/// A destination is a victim if it has so many pieces of the evidence, and one in so many.
const VICTIM_AT: usize = 3;
const VICTIM_ONE_IN: usize = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gravity {
    /// It could not be held back without the guest's honest work.
    Inseparable,
    /// Honest tenants do it too.
    Doubtful,
    /// No honest program does it, unless it sends for others.
    Certain,
    /// The operator has ruled it out for everyone.
    Forbidden,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remedy {
    pub gravity: Gravity,
    /// For a limit. It is below what raises the symptom.
    pub rate: Rate,
    /// The guest's usual destinations are spared, but for these. With `None`, none is.
    pub victims: Option<Vec<Destination>>,
}

impl Remedy {
    /// For an attack that is known by where it goes, and not by its pace.
    pub(crate) fn by_destination(gravity: Gravity) -> Self {
        Self {
            gravity,
            rate: Rate { count: 10, unit: Unit::Flows, per: Period::Minute },
            victims: None,
        }
    }

    /// What a detector that is set to `configured` does.
    pub fn action(&self, configured: Action, is_relay: bool) -> Action {
        match (configured, self.gravity) {
            (Action::Block | Action::Limit, Gravity::Inseparable) => Action::Alert,
            (Action::Block, Gravity::Doubtful) => Action::Limit,
            (Action::Block, Gravity::Certain) if is_relay => Action::Limit,
            _ => configured,
        }
    }
}

pub(crate) fn victims_among<'a>(flows: impl Iterator<Item = &'a Flow>) -> Vec<Destination> {
    let counts = flows.map(destination).counts();
    let least = VICTIM_AT.max(counts.values().sum::<usize>() / VICTIM_ONE_IN);
    counts.into_iter().filter(|(_, count)| *count >= least).map(|(it, _)| it).sorted().collect()
}
