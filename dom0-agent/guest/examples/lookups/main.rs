//! Sender lookups on live guests, for the lab.
//!
//! `lookups agree QMP` looks up every socket that has a port, by each method, and prints who is named.
//! `lookups time CASES` takes a JSON list of cases, and prints each one's median time per verdict.
//! In a dom0, `lookups compare DOMAIN PID` times each way to find that sender, and
//! `lookups profile DOMAIN` writes the `struct xf_profile` that fits the domain.

mod xen;

use std::error::Error;
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::{Value, json};
use xfilter_guest::{Guest, Qemu, Sources, recognise};
use xfilter_inspector::{Filter, Found, Method, Origin, Query, Socket, SocketKind, Who};
use xfilter_rules::{
    Flow, Process, Proto, Question, Rule, Sender, Situation, Verdict, decide, parse_rule,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ROUNDS: usize = 41;
const ROUND: Duration = Duration::from_millis(5);

fn main() -> Result<()> {
    let result = match &std::env::args().collect::<Vec<_>>()[1..] {
        [command, qmp] if command == "agree" => agree(Path::new(qmp))?,
        [command, cases] if command == "time" => time(serde_json::from_str(cases)?)?,
        [command, domain, pid] if command == "compare" => xen::compare(domain, pid.parse()?)?,
        [command, domain] if command == "profile" => return xen::write_profile(domain),
        _ => {
            return Err(
                "usage: lookups agree QMP | time CASES | compare DOMAIN PID | profile DOMAIN"
                    .into(),
            );
        }
    };
    println!("{result}");
    Ok(())
}

fn open(qmp: &Path) -> Result<(Guest, Vec<(Socket, Query)>)> {
    let mut guest = recognise(&mut Qemu::connect(qmp)?, &Sources::default())?;
    connected(&mut guest).map(|sockets| (guest, sockets))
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
    rule: String,
    sender: u32,
    /// Go round all of the sender's sockets, instead of using its newest.
    every_socket: bool,
    denied: bool,
}

struct Run {
    case: Case,
    guest: Guest,
    rule: Rule,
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
        let rule = parse_rule(&case.rule)?;
        let filter = Filter {
            pids: rule.sender.pid.into_iter().collect(),
            uids: rule.sender.uid.into_iter().collect(),
        };
        Ok(Self { case, guest, rule, filter, queries, turn: 0 })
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
            [(1, &self.rule)],
            &Question {
                flow,
                situation: Situation::Initiated,
                opens: true,
                distrusts_unknown: false,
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

/// The cases take turns, so that they all see the same noise.
fn time(cases: Vec<Case>) -> Result<Value> {
    let mut runs = cases.into_iter().map(Run::new).collect::<Result<Vec<_>>>()?;
    let mut times = vec![Vec::new(); runs.len()];
    for _ in 0..ROUNDS {
        runs.iter_mut().zip(&mut times).for_each(|(run, times)| times.push(run.round()));
    }
    Ok(times
        .iter_mut()
        .map(|times| json!(times.select_nth_unstable(ROUNDS / 2).1.as_secs_f64() * 1e6))
        .collect())
}
