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

const MAX_SIEVE_BYTES: usize = 32 << 20;

#[derive(Clone)]
pub struct Patterns {
    programs: Vec<Program>,
    sieve: Automaton,
    may_match: Vec<bool>,
    scratch: Scratch,
    /// The first pattern matched the last text. It mostly will again, and then needs no sieve.
    is_first_likely: bool,
}

impl Patterns {
    pub fn new(programs: Vec<Program>) -> Result<Self, Error> {
        let loosened: Vec<_> = programs.iter().map(|program| &program.loosened).collect();
        let sieve = Automaton::new(&loosened, false, MAX_SIEVE_BYTES)?;
        Ok(Self {
            may_match: vec![false; programs.len()],
            programs,
            sieve,
            scratch: Scratch::default(),
            is_first_likely: false,
        })
    }

    /// What the first pattern that matches captures.
    pub fn first(&mut self, text: &[u8]) -> Option<Captures> {
        let Self { programs, sieve, may_match, scratch, is_first_likely } = self;
        let first = programs.first_mut()?;
        if *is_first_likely && let Some(captures) = scratch.search(first, text) {
            return Some(captures);
        }
        sieve.sift(text, may_match);
        let mut left = (0..programs.len()).filter(|index| may_match[*index]);
        let found =
            left.find_map(|index| Some((index, scratch.search(&mut programs[index], text)?)));
        *is_first_likely = matches!(found, Some((0, _)));
        found.map(|(_, captures)| captures)
    }
}

#[cfg(test)]
mod tests;
