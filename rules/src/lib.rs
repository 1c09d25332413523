//! The rule language: parsing, matching, generation, merging and expiry.
//!
//! Nothing here does I/O or reads a clock; callers pass the time in.

mod book;
mod flow;
mod generate;
mod limits;
mod parse;
mod print;
mod rule;
mod sender;
mod verdict;
mod words;

pub use book::{BookError, Change, Entry, RuleId, Rulebook};
pub use flow::{Flow, Proto, Situation};
pub use generate::{Culprit, GenerateError, Generation, Width};
pub use limits::MAX_RULES;
pub use parse::{
    MAX_FILE_BYTES, decode, is_ambiguous_duration, is_export, parse_duration, parse_file,
    parse_rule,
};
pub use print::{EXPORT_HEADER, Full};
pub use rule::{Action, Generated, Identity, PortRange, Rule, Selector, Target, VmId, VmRef};
pub use sender::{Parent, Process, Sender};
pub use verdict::{Question, Verdict, decide, decide_among};
pub use words::ParseError;
