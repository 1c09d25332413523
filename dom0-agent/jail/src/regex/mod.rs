//! Python's regular expressions, matched in time linear in the text.
//!
//! Filters need lookarounds and conditionals, which no linear engine on offer has. So one automaton
//! sifts a line for all patterns at once, each loosened to what an automaton can do, and a search
//! that never tries the same thing twice settles those that remain.
//!
//! A text is bytes, and has one newline, at its end. Every character beyond ASCII is a letter.

mod automaton;
mod program;
mod search;
mod syntax;

use self::automaton::Automaton;
pub use self::program::Program;
use self::search::Scratch;
pub use self::search::{Captures, MAX_CAPTURES};
pub use self::syntax::{Anchor, Node, Syntax};
use crate::Error;

#[derive(Clone)]
pub struct Patterns {
    programs: Vec<Program>,
    sieve: Automaton,
    may_match: Vec<bool>,
    scratch: Scratch,
}

impl Patterns {
    pub fn new(programs: Vec<Program>) -> Result<Self, Error> {
        let loosened: Vec<_> = programs.iter().map(|program| &program.loosened).collect();
        let sieve = Automaton::new(&loosened, false)?;
        Ok(Self {
            may_match: vec![false; programs.len()],
            programs,
            sieve,
            scratch: Scratch::default(),
        })
    }

    /// What the first pattern that matches captures.
    pub fn first(&mut self, text: &[u8]) -> Option<Captures> {
        let Self { programs, sieve, may_match, scratch } = self;
        if programs.is_empty() {
            return None;
        }
        sieve.sift(text, may_match);
        let mut left = programs.iter_mut().zip(may_match).filter(|(_, may_match)| **may_match);
        left.find_map(|(program, _)| scratch.search(program, text))
    }
}

#[cfg(test)]
mod tests;
