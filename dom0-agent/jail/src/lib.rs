//! Finds failures in log lines, by filters in fail2ban's format, and counts them. It has no clock.

mod address;
mod date;
mod definition;
mod excerpt;
mod filter;
#[cfg(feature = "fuzz")]
mod fuzz;
mod ini;
mod lines;
mod regex;
mod rewrite;
mod strikes;
mod tail;

pub use definition::Definition;
pub use filter::{Failure, Filter, Unsupported};
pub use lines::{Lines, MAX_LINE_BYTES};
pub use rewrite::Clock;
pub use strikes::Strikes;
pub use tail::{Pace, Tail};

/// It may quote a filter, which may hold anything.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl<T: AsRef<str> + ?Sized> From<&T> for Error {
    fn from(text: &T) -> Self {
        Self(text.as_ref().into())
    }
}
