//! Backtracking, in Python's order, that takes each fork once at each position.
//!
//! What follows a fork depends on nothing but the position and the conditionals' marks. So if it is
//! reached again, it has failed already, and the whole search is linear in the text.

use std::ops::Range;

use super::program::{Lookaround, Program, Step};
use super::syntax::{Anchor, is_word};

pub const MAX_CAPTURES: usize = 9;
const UNSET: usize = usize::MAX;

#[derive(Clone, Copy)]
pub struct Captures([usize; 2 * MAX_CAPTURES]);

impl Captures {
    pub fn get(&self, capture: usize) -> Option<Range<usize>> {
        let (start, end) = (self.0[2 * capture], self.0[2 * capture + 1]);
        (end != UNSET).then_some(start..end)
    }
}

#[derive(Clone, Copy)]
enum Retreat {
    To { step: usize, at: usize, marks: u8 },
    Restore { slot: usize, value: usize },
}

#[derive(Clone, Default)]
pub struct Scratch {
    /// A row of bits for each position. It grows as far as the search gets.
    tried: Vec<u64>,
    retreats: Vec<Retreat>,
}

impl Scratch {
    pub fn search(&mut self, program: &mut Program, text: &[u8]) -> Option<Captures> {
        self.tried.clear();
        self.retreats.clear();
        program.lookarounds.iter_mut().for_each(|lookaround| lookaround.table.clear());
        let last_start = if program.is_anchored() { 0 } else { text.len() };
        (0..=last_start).find_map(|start| self.match_at(program, text, start))
    }

    fn is_first_try(&mut self, bit: usize) -> bool {
        if bit / 64 >= self.tried.len() {
            self.tried.resize(bit / 64 + 64, 0);
        }
        let (word, bit) = (&mut self.tried[bit / 64], 1 << (bit % 64));
        std::mem::replace(word, *word | bit) & bit == 0
    }

    fn match_at(&mut self, program: &mut Program, text: &[u8], start: usize) -> Option<Captures> {
        let (states, mark_bits) = (program.states(), program.conditions.len());
        let mut captures = Captures([UNSET; _]);
        let (mut step, mut at, mut marks) = (0, start, 0);
        loop {
            step += 1;
            let goes_on = match &program.steps[step - 1] {
                Step::Byte(bytes) => {
                    text.get(at).is_some_and(|byte| bytes.has(*byte)) && {
                        at += 1;
                        if text[at - 1] >= 0xc0 && bytes.is_wide() {
                            at += text[at..]
                                .iter()
                                .take(3)
                                .take_while(|it| *it & 0xc0 == 0x80)
                                .count();
                        }
                        true
                    }
                }
                Step::Fork { number, first, second } => {
                    self.is_first_try(at * states + (number << mark_bits | usize::from(marks))) && {
                        self.retreats.push(Retreat::To { step: *second, at, marks });
                        step = *first;
                        true
                    }
                }
                Step::Anchor(anchor) => holds(*anchor, text, at),
                Step::Look { index, is_negated } => {
                    let Lookaround { automaton, table } = &mut program.lookarounds[*index];
                    if table.is_empty() {
                        automaton.tabulate(text, table);
                    }
                    table[at] != *is_negated
                }
                Step::Match => return Some(captures),
                &Step::Jump(to) => {
                    step = to;
                    continue;
                }
                &Step::JumpUnless(mark, to) => {
                    step = if marks & mark == 0 { to } else { step };
                    continue;
                }
                Step::Mark(mark) => {
                    marks |= mark;
                    continue;
                }
                &Step::Save(slot) => {
                    let value = std::mem::replace(&mut captures.0[slot], at);
                    self.retreats.push(Retreat::Restore { slot, value });
                    continue;
                }
            };
            if !goes_on {
                (step, at, marks) = loop {
                    match self.retreats.pop()? {
                        Retreat::To { step, at, marks } => break (step, at, marks),
                        Retreat::Restore { slot, value } => captures.0[slot] = value,
                    }
                };
            }
        }
    }
}

fn holds(anchor: Anchor, text: &[u8], at: usize) -> bool {
    let is_letter = |byte: Option<&u8>| byte.copied().is_some_and(is_word);
    let sides = || (is_letter(text[..at].last()), is_letter(text.get(at)));
    match anchor {
        Anchor::Start => at == 0,
        Anchor::LineEnd => text.get(at).is_none_or(|byte| *byte == b'\n'),
        Anchor::End => at == text.len(),
        Anchor::Boundary => sides().0 != sides().1,
        Anchor::NoBoundary => sides().0 == sides().1,
        Anchor::Edge => sides() != (true, true),
    }
}
