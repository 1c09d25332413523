//! What the agent and a helper say to each other.
//!
//! Each message is a line of JSON, and a line that does not parse is skipped. A serial channel
//! outlives the processes at its ends, so this lets a new one take over in mid-message. Unknown
//! members are ignored, so a helper may be ahead of its agent.

mod agent_end;

use std::io::{self, BufRead, Read, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xfilter_inspector::{Block, Filter, Found, GuestVirt, Query};
use xfilter_profiles::{Names, Profile};

pub use self::agent_end::{Helper, Inspected};

pub const PROTOCOL: u32 = 2;
const MAX_LINE_BYTES: u64 = 4 << 20;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ToHelper {
    Hello,
    /// The agent has given up on a batch, and wants to hear when the helper is free.
    Abandon,
    Batch(Batch),
    Kernel {
        batch: u64,
        profile: Profile,
        text: GuestVirt,
    },
    Blocks {
        batch: u64,
        blocks: Vec<Option<Encoded>>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Batch {
    pub number: u64,
    /// Tells one guest's boot, and its profile then, from any other.
    pub profile_tag: u64,
    pub by_traversal: bool,
    pub filter: Option<Filter>,
    pub queries: Vec<Query>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ToAgent {
    Hello {
        protocol: u32,
    },
    Abandoned,
    /// Asks for `Kernel`.
    Describe {
        batch: u64,
        names: Names,
    },
    /// Asks for `Blocks`.
    Copy {
        batch: u64,
        addresses: Vec<GuestVirt>,
    },
    Senders {
        batch: u64,
        senders: Result<Vec<Found>, String>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Encoded(String);

impl Encoded {
    pub fn new(block: Block) -> Self {
        Self(BASE64_STANDARD.encode(block))
    }

    pub fn decode(self) -> Option<Block> {
        BASE64_STANDARD.decode(self.0).ok()?.try_into().ok()
    }
}

pub fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    // The first line break ends whatever a predecessor left unfinished.
    let mut line = vec![b'\n'];
    serde_json::to_writer(&mut line, message)?;
    line.push(b'\n');
    to.write_all(&line)
}

pub fn receive<T: DeserializeOwned>(from: &mut impl BufRead) -> io::Result<T> {
    let mut line = Vec::new();
    loop {
        line.clear();
        if from.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if let Ok(message) = serde_json::from_slice(&line) {
            return Ok(message);
        }
    }
}

#[test]
fn a_message_is_found_after_a_cut_off_or_endless_one() {
    let mut stream = br#"{"copy":{"batch":1,"addre"#.to_vec();
    stream.resize(9 << 20, b'[');
    send(&mut stream, &ToAgent::Hello { protocol: 7 }).unwrap();
    let mut rest = &stream[..];
    assert!(matches!(receive(&mut rest), Ok(ToAgent::Hello { protocol: 7 })));
    assert!(receive::<ToAgent>(&mut rest).is_err());
}
