//! Development mode: the agent's end of the channel to an inspector in another process.

use std::io::BufReader;
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use parking_lot::Mutex;
use xfilter_inspector::{Block, Found, GuestVirt, MAX_FETCH, Method, Query, printable};
use xfilter_profiles::{Names, Profile};

use crate::{Batch, Encoded, PROTOCOL, ToAgent, ToHelper, receive, send};

/// A helper has hung if it says nothing for this long, or takes that long over a batch.
const SILENCE: Duration = Duration::from_secs(2);
const LONGEST_BATCH: Duration = Duration::from_secs(10);
/// One that has hung gets no batch for this long, even if it speaks, unless it starts anew.
const REST: Duration = Duration::from_secs(5);
const MAX_NAMES: usize = 4096;

#[derive(Clone, Copy)]
enum State {
    /// A serial channel is connected whether or not a helper is at its other end.
    Silent,
    Ready,
    Foreign {
        protocol: u32,
    },
    Hung {
        since: Instant,
        has_spoken: bool,
    },
    Closed,
}

struct Channel {
    socket: PathBuf,
    stream: UnixStream,
    state: Mutex<State>,
    /// Held for a batch.
    inbox: Mutex<Receiver<ToAgent>>,
}

/// What a helper may ask of the guest whose senders it finds. This crate is rebuilt with each change to
/// the inspector, so it does not depend on the one that reads guests.
pub trait Inspected {
    /// It changes whenever the profile does.
    fn profile_tag(&self) -> u64;

    fn profile_with(&self, names: Names) -> Result<(Profile, GuestVirt)>;

    fn copy(&self, addresses: &[GuestVirt]) -> Vec<Option<Block>>;
}

pub struct Helper {
    socket: PathBuf,
    is_listening: AtomicBool,
    /// The latest to connect.
    channel: Arc<Mutex<Option<Arc<Channel>>>>,
}

impl Helper {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket, is_listening: false.into(), channel: Arc::default() }
    }

    /// Once it listens, it does until the agent ends.
    pub fn listen(&self, bind: impl Fn(&Path) -> io::Result<UnixListener>) -> Result<()> {
        if self.is_listening.swap(true, Relaxed) {
            return Ok(());
        }
        let (path, current) = (&self.socket, Arc::clone(&self.channel));
        let start = || {
            let (listener, socket) = (bind(path)?, path.clone());
            thread::Builder::new().name("helpers".into()).spawn(move || {
                for stream in listener.incoming() {
                    let Ok(channel) = stream.and_then(|it| Channel::open(socket.clone(), it))
                    else {
                        thread::sleep(Duration::from_secs(1));
                        continue;
                    };
                    if let Some(old) = current.lock().replace(channel) {
                        let _ = old.stream.shutdown(Shutdown::Both);
                    }
                }
            })
        };
        let started = start().inspect_err(|_| self.is_listening.store(false, Relaxed));
        started.map(drop).with_context(|| format!("cannot listen on {path:?}"))
    }

    fn channel(&self) -> Result<Arc<Channel>> {
        let channel = self.channel.lock().clone().ok_or_else(|| absence(&self.socket))?;
        channel.check().map(|()| channel)
    }

    pub fn problem(&self) -> Option<String> {
        self.channel().err().map(|error| error.to_string())
    }

    pub fn senders(
        &self,
        guest: &impl Inspected,
        method: Method<'_>,
        queries: &[Query],
    ) -> Result<Vec<Found>> {
        let channel = self.channel()?;
        let inbox = channel.inbox.lock();
        // It may have hung on another VM's batch meanwhile.
        channel.check()?;
        inbox.try_iter().for_each(drop);
        let (by_traversal, filter) = match method {
            Method::Tables => (false, None),
            Method::Traversal(filter) => (true, filter.cloned()),
        };
        let batch = Batch {
            number: next_number(),
            profile_tag: guest.profile_tag(),
            by_traversal,
            filter,
            queries: queries.into(),
        };
        let senders = channel.serve(&inbox, guest, batch)?;
        ensure!(senders.len() == queries.len(), "the helper answers for another number of packets");
        Ok(senders.into_iter().map(Found::made_printable).collect())
    }
}

fn next_number() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Relaxed) + 1
}

fn absence(socket: &Path) -> anyhow::Error {
    anyhow!("no helper is connected; run xfilter-helper {socket:?}")
}

impl Channel {
    fn open(socket: PathBuf, stream: UnixStream) -> io::Result<Arc<Self>> {
        stream.set_write_timeout(Some(SILENCE))?;
        send(&stream, &ToHelper::Hello)?;
        let (messages, inbox) = sync_channel(16);
        let channel =
            Arc::new(Self { socket, stream, state: State::Silent.into(), inbox: inbox.into() });
        let its_channel = Arc::clone(&channel);
        thread::Builder::new().name("helper".into()).spawn(move || its_channel.hear(&messages))?;
        Ok(channel)
    }

    fn hear(&self, messages: &SyncSender<ToAgent>) {
        let mut from = BufReader::new(&self.stream);
        while let Ok(message) = receive(&mut from) {
            match (&message, &mut *self.state.lock()) {
                (ToAgent::Hello { protocol: PROTOCOL }, state) => *state = State::Ready,
                (&ToAgent::Hello { protocol }, state) => *state = State::Foreign { protocol },
                (_, State::Hung { has_spoken, .. }) => *has_spoken = true,
                _ => {}
            }
            let _ = messages.try_send(message);
        }
        *self.state.lock() = State::Closed;
    }

    fn check(&self) -> Result<()> {
        match *self.state.lock() {
            State::Ready => Ok(()),
            State::Hung { since, has_spoken: true } if since.elapsed() >= REST => Ok(()),
            State::Hung { .. } => bail!("the helper does not answer"),
            State::Foreign { protocol } => {
                bail!("the helper speaks protocol {protocol}, and this agent {PROTOCOL}")
            }
            State::Silent | State::Closed => Err(absence(&self.socket)),
        }
    }

    fn give_up(&self) -> anyhow::Error {
        let mut state = self.state.lock();
        if matches!(*state, State::Ready | State::Hung { .. }) {
            *state = State::Hung { since: Instant::now(), has_spoken: false };
        }
        drop(state);
        let _ = send(&self.stream, &ToHelper::Abandon);
        anyhow!("the helper does not answer")
    }

    /// Memory is copied only while its guest's batch is under way.
    fn serve(
        &self,
        inbox: &Receiver<ToAgent>,
        guest: &impl Inspected,
        mut batch: Batch,
    ) -> Result<Vec<Found>> {
        let deadline = Instant::now() + LONGEST_BATCH;
        let mut reply = Some(ToHelper::Batch(batch.clone()));
        while Instant::now() < deadline
            && reply.take().is_none_or(|reply| send(&self.stream, &reply).is_ok())
        {
            let number = batch.number;
            reply = match inbox.recv_timeout(SILENCE) {
                Err(RecvTimeoutError::Timeout) => break,
                Err(RecvTimeoutError::Disconnected) => return Err(absence(&self.socket)),
                // It may have been restarted, and may or may not have seen the batch.
                Ok(ToAgent::Hello { .. }) => {
                    self.check()?;
                    batch.number = next_number();
                    Some(ToHelper::Batch(batch.clone()))
                }
                Ok(ToAgent::Describe { batch, names }) if batch == number => {
                    let count = names.symbols.len() + names.layout.len();
                    ensure!(count <= MAX_NAMES, "the helper asks for more than {MAX_NAMES} names");
                    let (profile, text) =
                        guest.profile_with(names).context("cannot make the helper's profile")?;
                    Some(ToHelper::Kernel { batch, profile, text })
                }
                Ok(ToAgent::Copy { batch, addresses }) if batch == number => {
                    ensure!(addresses.len() <= MAX_FETCH, "the helper asks for too much at once");
                    let blocks = guest.copy(&addresses).into_iter();
                    Some(ToHelper::Blocks {
                        batch,
                        blocks: blocks.map(|block| block.map(Encoded::new)).collect(),
                    })
                }
                Ok(ToAgent::Senders { batch, senders }) if batch == number => {
                    return senders.map_err(|cause| {
                        anyhow!("the helper fails: {:.200}", printable(cause.as_bytes()))
                    });
                }
                Ok(_) => None,
            };
        }
        Err(self.give_up())
    }
}
