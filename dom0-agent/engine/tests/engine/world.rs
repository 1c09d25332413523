//! What surrounds an engine: its books, a guest's processes and sockets, and limits' buckets.

use std::collections::HashMap;
use std::time::Duration;

use xfilter_engine::{Books, Surroundings};
use xfilter_inspector::{Details, Socket, SocketKind, Task};
use xfilter_model::RuleTable;
use xfilter_rules::{Change, Flow, GenerateError, Process, Rule, RuleId, Rulebook, Sender};

#[derive(Default)]
pub struct World {
    pub books: Books,
    pub is_unreadable: bool,
    pub has_too_many_sockets: bool,
    pub boot: u64,
    pub processes: Vec<Process>,
    pub sockets: Vec<Socket>,
    pub time: Duration,
    /// When each is full again.
    buckets: HashMap<RuleId, Duration>,
}

fn task(Process { pid, uid, comm, start_ns, .. }: &Process) -> Task {
    Task { pid: *pid, uid: *uid, comm: comm.clone(), start_ns: *start_ns }
}

impl World {
    pub fn start(&mut self, sender: &Sender) {
        let new = sender.process().filter(|it| !self.processes.contains(it));
        self.processes.extend(new.cloned());
    }

    /// A TCP socket on the loopback device. With no `peer` it listens.
    pub fn give_socket(&mut self, holder: &Sender, port: u16, peer: Option<u16>) {
        self.start(holder);
        self.sockets.push(Socket {
            inode: self.sockets.len() as u64,
            kind: SocketKind::Tcp,
            state: if peer.is_some() { 1 } else { 10 },
            local: ([127, 0, 0, 1], port).into(),
            remote: peer.map_or(([0; 4], 0), |port| ([127, 0, 0, 1], port)).into(),
            holder: task(holder.process().unwrap()),
        });
    }
}

impl Surroundings for World {
    fn details(&mut self, _: &Process) -> Option<Details> {
        let youngest_start_ns = self.processes.iter().map(|it| it.start_ns).max()?;
        Some(Details { youngest_start_ns, command_line: None })
    }

    fn boot(&mut self) -> Option<u64> {
        (!self.is_unreadable).then_some(self.boot)
    }

    fn processes(&mut self) -> Option<Vec<Task>> {
        self.boot().map(|_| self.processes.iter().map(task).collect())
    }

    fn process(&mut self, pid: u32) -> Option<Process> {
        self.processes.iter().find(|it| it.pid == pid).cloned()
    }

    fn sockets(&mut self) -> Option<Vec<Socket>> {
        self.boot().filter(|_| !self.has_too_many_sockets).map(|_| self.sockets.clone())
    }

    fn admits(&mut self, _: &Flow, (id, rule): (RuleId, &Rule)) -> bool {
        let (rate, full) = (rule.action.rate().unwrap(), self.buckets.entry(id).or_default());
        let later = self.time.max(*full) + Duration::from_secs_f64(1.0 / rate.per_second());
        let has_room = later <= self.time + rate.per.length() + Duration::from_millis(1);
        *full = if has_room { later } else { *full };
        has_room
    }

    fn next_incident_id(&mut self) -> u64 {
        self.books.next_incident_id()
    }

    fn read_rules<T>(&self, read: impl FnOnce(&Rulebook) -> T) -> T {
        self.books.read_rules(read)
    }

    fn change_rules(
        &mut self,
        table: RuleTable,
        plan: impl FnOnce(&Rulebook) -> Result<Change, GenerateError>,
    ) -> Result<Change, GenerateError> {
        self.books.change_rules(table, plan)
    }
}
