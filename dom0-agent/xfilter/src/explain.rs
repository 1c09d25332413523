//! `xfilter explain`

use anyhow::{Context, Result};
use clap::Args;
use xfilter_api::shapes::{Explain, Explanation, Rule};
use xfilter_records::journal::{Endpoint, endpoint};

use crate::lookup::checked_proto;
use crate::output::{Output, table};
use crate::{client, vm};

#[derive(Args)]
#[command(after_help = "Example: xfilter explain web 198.51.100.7:25 --pid 1234")]
pub struct Command {
    vm: String,
    /// The destination, as ADDRESS:PORT; without a port for ICMP
    #[arg(value_parser = endpoint)]
    destination: Endpoint,
    /// tcp, udp, icmp or a number [default: tcp]
    #[arg(long, value_parser = checked_proto)]
    proto: Option<String>,
    /// The sender; its user, name, cgroup and parents are read from the guest
    #[arg(long)]
    pid: Option<u32>,
    /// The sender's user
    #[arg(long)]
    uid: Option<u32>,
    /// The sender's name
    #[arg(long)]
    comm: Option<String>,
    /// The sender's cgroup
    #[arg(long)]
    cgroup: Option<String>,
    /// The path of the sender's program
    #[arg(long)]
    exe: Option<String>,
    /// Suppose that the sender cannot be found
    #[arg(long, conflicts_with_all = ["pid", "uid", "comm", "cgroup", "exe"])]
    unknown_sender: bool,
    /// Suppose that the destination opened the flow
    #[arg(long)]
    accepted: bool,
}

impl Command {
    pub fn run(self, output: Output) -> Result<()> {
        let Self {
            destination: Endpoint { net, port }, proto, pid, uid, comm, cgroup, exe, ..
        } = self;
        let host = net.filter(|net| net.prefix_len() == net.max_prefix_len());
        let ip = host.context("the destination must be one address")?.addr();
        let (unknown_sender, accepted) = (Some(self.unknown_sender), Some(self.accepted));
        let request =
            Explain { ip, port, proto, pid, uid, comm, cgroup, exe, unknown_sender, accepted };
        let route = client::with_query(&(vm::route(&self.vm)? + "/explain"), &request)?;
        output.show(&client::get(&route)?, describe)
    }
}

fn describe(answer: &Explanation) -> String {
    let text = |rule: &Rule| format!("{}: {}", rule.id, rule.text);
    let mut facts = vec![
        ("verdict", format!("{}: {}", answer.verdict, answer.reason)),
        ("sender", answer.sender.clone()),
    ];
    facts.extend(
        answer
            .rule
            .iter()
            .map(|rule| ("rule", if answer.observed { rule.text.clone() } else { text(rule) })),
    );
    let also = if answer.verdict == "pass" { "overrules" } else { "also denied by" };
    facts.extend(answer.also_denied_by.iter().map(|rule| (also, text(rule))));
    facts.extend(answer.for_other_senders.iter().map(|rule| ("for other senders", text(rule))));
    facts.extend(answer.notes.iter().map(|note| ("note", note.clone())));
    table(facts.into_iter().map(|(name, value)| [name.into(), value]))
}
