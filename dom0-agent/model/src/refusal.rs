//! Telling a user what is wrong.

use xfilter_inspector::printable;

const MAX_TEXT_CHARS: usize = 1000;

/// A request that cannot be met as it stands.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    Unavailable(String),
}

impl Refusal {
    pub fn no_such_vm(name: &str) -> Self {
        Self::NotFound(format!("no protected VM is called {name:?}; see xfilter vm list"))
    }

    pub fn container(name: &str) -> Self {
        Self::Invalid(format!(
            "{name:?} is a container, and xFilter protects only virtual machines"
        ))
    }
}

/// Shortens and escapes a message that echoes a request, which may hold anything.
pub fn plain(text: &str) -> String {
    let mut short: String = text.chars().take(MAX_TEXT_CHARS).collect();
    if short.len() < text.len() {
        short += "...";
    }
    short.split('"').map(|part| printable(part.as_bytes())).collect::<Vec<_>>().join("\"")
}
