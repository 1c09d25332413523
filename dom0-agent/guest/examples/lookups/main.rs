//! Sender lookups on live guests, for the lab.
//!
//! `lookups agree QMP` looks up every socket that has a port, by each method, and prints who is named.
//! `lookups time CASES ROUNDS` takes a JSON list of cases, and prints their µs per verdict in each round.
//! `lookups placed QMP` writes the `struct xf_profile` that fits the guest.
//! In a dom0, `lookups profile DOMAIN` does that, and `lookups compare DOMAIN PID` times each way to
//! find that sender.

mod xen;

use std::error::Error;
use std::hint::black_box;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::{Value, json};
use xfilter_guest::{Guest, Qemu, Reader, Sources, recognise};
use xfilter_inspector::{Filter, Found, Method, Origin, Query, Socket, SocketKind, Who};
use xfilter_rules::{
    Flow, Process, Proto, Question, Rule, Sender, Situation, Verdict, decide, parse_rule,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ROUND: Duration = Duration::from_millis(5);

fn main() -> Result<()> {
    let result = match &std::env::args().collect::<Vec<_>>()[1..] {
        [command, qmp] if command == "agree" => agree(Path::new(qmp))?,
        [command, cases, rounds] if command == "time" => {
            time(serde_json::from_str(cases)?, rounds.parse()?)?
        }
        [command, qmp] if command == "placed" => return write_profile(&open(Path::new(qmp))?.0),
        [command, domain, pid] if command == "compare" => xen::compare(domain, pid.parse()?)?,
        [command, domain] if command == "profile" => {
            return write_profile(&xen::open(domain, Reader::Own)?);
        }
        _ => return Err("unknown command; the first lines of the source list them".into()),
    };
    println!("{result}");
    Ok(())
}

fn open(qmp: &Path) -> Result<(Guest, Vec<(Socket, Query)>)> {
    let mut guest = recognise(&mut Qemu::connect(qmp)?, &Sources::default())?;
    connected(&mut guest).map(|sockets| (guest, sockets))
}

fn write_profile(guest: &Guest) -> Result<()> {
    let profile = guest.placed();
    // SAFETY: the bytes are those of a live value, and only copied.
    let bytes = unsafe {
        std::slice::from_raw_parts(std::ptr::from_ref(profile).cast(), size_of_val(profile))
    };
    Ok(std::io::stdout().write_all(bytes)?)
}

/// Oldest first.
fn connected(guest: &mut Guest) -> Result<Vec<(Socket, Query)>> {
    let with_query = |socket: Socket| {
        let proto = match socket.kind {
            SocketKind::Tcp => 6,
            SocketKind::Udp => 17,
            _ => return None,
        };
        let query =
            Query { proto, src: socket.local, dst: socket.remote, syn: None, origin: Origin::Any };
        (socket.remote.port() != 0).then_some((socket, query))
    };
    let mut sockets: Vec<_> = guest.sockets()?.into_iter().filter_map(with_query).collect();
    sockets.sort_by_key(|(socket, _)| socket.inode);
    Ok(sockets)
}

fn agree(qmp: &Path) -> Result<Value> {
    let (mut guest, sockets) = open(qmp)?;
    let pid = |found: &Found| match &found.who {
        Who::Process { task, .. } => json!(task.pid),
        other => json!(format!("{other:?}")),
    };
    let queries: Vec<Query> = sockets.iter().map(|(_, query)| *query).collect();
    let batch = guest.senders(Method::Traversal(None), &queries).0;
    let rows = sockets.iter().zip(batch).map(|((socket, query), in_batch)| {
        let filter = Filter { uids: vec![socket.holder.uid], ..Filter::default() };
        let methods = [Method::Tables, Method::Traversal(None), Method::Traversal(Some(&filter))];
        let named = methods.map(|method| pid(&guest.senders(method, &[*query]).0[0]));
        let named = [&named[..], &[pid(&in_batch)]].concat();
        json!({"inode": socket.inode, "named": named})
    });
    Ok(rows.collect())
}

#[derive(Deserialize)]
struct Case {
    qmp: PathBuf,
    /// `tables`, `full` or `optimized`.
    method: String,
    rules: Vec<String>,
    sender: u32,
    /// Go round all of the sender's sockets, instead of using its newest.
    every_socket: bool,
    denied: bool,
}

struct Run {
    case: Case,
    guest: Guest,
    rules: Vec<Rule>,
    filter: Filter,
    queries: Vec<Query>,
    turn: usize,
}

impl Run {
    fn new(case: Case) -> Result<Self> {
        let (guest, sockets) = open(&case.qmp)?;
        let own = sockets.into_iter().rev().filter(|(socket, _)| socket.holder.pid == case.sender);
        let queries: Vec<_> = own
            .map(|(_, query)| query)
            .take(if case.every_socket { usize::MAX } else { 1 })
            .collect();
        if queries.is_empty() {
            return Err(format!("process {} has no connected socket", case.sender).into());
        }
        let mut rules = Vec::new();
        for rule in &case.rules {
            rules.push(parse_rule(rule)?);
        }
        let filter = Filter {
            pids: rules.iter().filter_map(|rule| rule.sender.pid).collect(),
            uids: rules.iter().filter_map(|rule| rule.sender.uid).collect(),
        };
        Ok(Self { case, guest, rules, filter, queries, turn: 0 })
    }

    fn verdict(&mut self) -> Verdict {
        let method = match self.case.method.as_str() {
            "tables" => Method::Tables,
            "optimized" => Method::Traversal(Some(&self.filter)),
            _ => Method::Traversal(None),
        };
        // A large prime stride, so that neighbouring sockets do not warm the cache for each other.
        self.turn = (self.turn + 7919) % self.queries.len();
        let query = self.queries[self.turn];
        let sender = match self.guest.senders(method, &[query]).0.remove(0).who {
            Who::Process { task, .. } if task.pid == self.case.sender => Sender::Process(Process {
                pid: task.pid,
                uid: task.uid,
                comm: task.comm,
                ..Process::default()
            }),
            Who::Other => Sender::Kernel,
            wrong => panic!("process {} was expected, not {wrong:?}", self.case.sender),
        };
        let (src, dst) = (query.src, query.dst);
        let flow = Flow {
            proto: Proto::new(query.proto),
            src: src.ip(),
            dst: dst.ip(),
            src_port: src.port(),
            dst_port: dst.port(),
        };
        decide(
            (1..).zip(&self.rules),
            &Question {
                flow,
                situation: Situation::Initiated,
                opens: true,
                distrusts_unknown: false,
                is_unheld: false,
            },
            &sender,
        )
    }

    fn round(&mut self) -> Duration {
        let (start, mut count) = (Instant::now(), 0);
        while start.elapsed() < ROUND {
            for _ in 0..8 {
                assert_eq!(black_box(self.verdict()) != Verdict::Pass, self.case.denied);
            }
            count += 8;
        }
        start.elapsed() / count
    }
}

/// The cases take turns in random order, so that they all see the same noise.
fn time(cases: Vec<Case>, rounds: usize) -> Result<Value> {
    let mut runs = cases.into_iter().map(Run::new).collect::<Result<Vec<_>>>()?;
    let mut times = vec![Vec::new(); runs.len()];
    let mut order: Vec<_> = (0..runs.len()).collect();
    for _ in 0..rounds {
        fastrand::shuffle(&mut order);
        order.iter().for_each(|at| times[*at].push(runs[*at].round().as_secs_f64() * 1e6));
    }
    Ok(json!(times))
}
