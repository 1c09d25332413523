//! Finds senders for an agent, from copies of guest memory that it asks the agent for.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Parser;
use xfilter_helper::{Batch, Encoded, PROTOCOL, ToAgent, ToHelper, receive, send};
use xfilter_inspector::{Copier, Found, GuestVirt, Method};
use xfilter_profiles::Names;

const RECONNECT_EVERY: Duration = Duration::from_millis(200);
const MAX_GUESTS: usize = 64;

/// Runs xFilter's inspector outside the agent, for VMs whose policy has backend = "helper"
#[derive(Parser)]
#[command(name = "xfilter-helper", version)]
struct Cli {
    /// The agent's socket for helpers, or a serial port that leads to it
    #[arg(default_value = "/run/xfilter/helper.sock")]
    channel: PathBuf,
    /// Print each query and its result
    #[arg(long, short)]
    verbose: bool,
}

/// Why a batch was left unfinished.
enum Interruption {
    Broken(io::Error),
    /// The agent has given up on it, and says this instead.
    Overtaken(Box<ToHelper>),
}

impl From<io::Error> for Interruption {
    fn from(error: io::Error) -> Self {
        Self::Broken(error)
    }
}

struct Channel(BufReader<File>);

impl Channel {
    fn open(path: &Path) -> io::Result<Self> {
        let kind = fs::metadata(path)?.file_type();
        let file = if kind.is_socket() {
            OwnedFd::from(UnixStream::connect(path)?).into()
        } else if kind.is_char_device() {
            File::options().read(true).write(true).open(path)?
        } else {
            return Err(io::Error::other("it is neither a socket nor a serial port"));
        };
        Ok(Self(BufReader::with_capacity(1 << 16, file)))
    }

    fn tell(&self, message: &ToAgent) -> io::Result<()> {
        send(self.0.get_ref(), message)
    }

    fn ask(&mut self, message: &ToAgent) -> io::Result<ToHelper> {
        self.tell(message)?;
        receive(&mut self.0)
    }
}

/// By their profiles' tags.
#[derive(Default)]
struct Guests(HashMap<u64, Result<Copier, String>>);

impl Guests {
    fn senders(
        &mut self,
        channel: &mut Channel,
        &Batch { number, profile_tag, by_traversal, ref filter, ref queries }: &Batch,
    ) -> Result<Result<Vec<Found>, String>, Interruption> {
        if !self.0.contains_key(&profile_tag) {
            let placed =
                match channel.ask(&ToAgent::Describe { batch: number, names: Names::own() })? {
                    ToHelper::Kernel { batch, profile, text } if batch == number => {
                        profile.resolve(text)
                    }
                    other => return Err(Interruption::Overtaken(other.into())),
                };
            if self.0.len() >= MAX_GUESTS {
                self.0.clear();
            }
            self.0.insert(profile_tag, placed.map(Copier::new).map_err(|error| error.to_string()));
        }
        let copier = match self.0.get_mut(&profile_tag).expect("it has just been added") {
            Ok(copier) => copier,
            Err(cause) => return Ok(Err(cause.clone())),
        };
        let fetch = |addresses: &[GuestVirt]| match channel
            .ask(&ToAgent::Copy { batch: number, addresses: addresses.into() })?
        {
            ToHelper::Blocks { batch, blocks } if batch == number => {
                Ok(blocks.into_iter().map(|block| block.and_then(Encoded::decode)).collect())
            }
            other => Err(Interruption::Overtaken(other.into())),
        };
        let method = if by_traversal { Method::Traversal(filter.as_ref()) } else { Method::Tables };
        copier.senders(fetch, method, queries).map(Ok)
    }
}

fn serve(cli: &Cli) -> io::Result<Infallible> {
    let (mut channel, mut guests) = (Channel::open(&cli.channel)?, Guests::default());
    let mut next = Some(ToHelper::Hello);
    loop {
        let batch = match next.take().map_or_else(|| receive(&mut channel.0), Ok)? {
            ToHelper::Batch(batch) => batch,
            ToHelper::Hello => {
                channel.tell(&ToAgent::Hello { protocol: PROTOCOL })?;
                continue;
            }
            ToHelper::Abandon => {
                channel.tell(&ToAgent::Abandoned)?;
                continue;
            }
            ToHelper::Kernel { .. } | ToHelper::Blocks { .. } => continue,
        };
        match guests.senders(&mut channel, &batch) {
            Ok(senders) => {
                let results = batch.queries.iter().zip(senders.iter().flatten());
                for (query, found) in results.filter(|_| cli.verbose) {
                    println!("{} > {}: {found:?}", query.src, query.dst);
                }
                channel.tell(&ToAgent::Senders { batch: batch.number, senders })?;
            }
            Err(Interruption::Overtaken(message)) => next = Some(*message),
            Err(Interruption::Broken(error)) => return Err(error),
        }
    }
}

fn main() {
    let (cli, mut last) = (Cli::parse(), String::new());
    loop {
        let Err(error) = serve(&cli);
        if std::mem::replace(&mut last, error.to_string()) != last {
            eprintln!("xfilter-helper: waiting for an agent at {:?}: {last}", cli.channel);
        }
        std::thread::sleep(RECONNECT_EVERY);
    }
}
