//! `xfilter jail`

use std::fs::File;
use std::io::{Read, stdin};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use clap::Subcommand;
use serde::Serialize;
use xfilter_api::shapes::{Ban, BanChoice, Jail, UnsupportedPattern};
use xfilter_config::paths;
use xfilter_jail::{Definition, Failure, Filter, Lines, MAX_LINE_BYTES};
use xfilter_model::plain;

use crate::client;
use crate::output::{Output, or_dash, titled, warn};

#[derive(Subcommand)]
pub enum Command {
    /// List the jails, with what they have read and done
    List,
    /// List the bans in force
    Bans {
        /// [default: every jail's]
        jail: Option<String>,
        /// Show so many, of those that end last
        #[arg(long, default_value_t = 1000)]
        limit: usize,
    },
    /// Lift an address's bans now
    Unban { address: IpAddr },
    /// Try a filter on a log, without an agent
    Test {
        /// A file, a name such as 'sshd[mode=aggressive]', or a pattern with <HOST>
        filter: String,
        /// `-` is standard input
        log: PathBuf,
    },
}

impl Command {
    pub fn run(self, output: Output) -> Result<()> {
        match self {
            Self::List => output.show(&client::get("/v1/jails")?, |jails: &Vec<_>| list(jails)),
            Self::Bans { jail, limit } => {
                let path = client::with_query("/v1/bans", &BanChoice { jail, limit: Some(limit) })?;
                let row = |Ban { address, interface, jail, until }: &Ban| {
                    [
                        address.to_string(),
                        interface.clone(),
                        or_dash(jail.as_ref()),
                        format!("{until:.0}"),
                    ]
                };
                output.show(&client::get(&path)?, |bans: &Vec<Ban>| {
                    if bans.len() == limit {
                        eprintln!("xfilter: there may be more; see --limit");
                    }
                    titled(["ADDRESS", "INTERFACE", "JAIL", "UNTIL"], bans.iter().map(row))
                })
            }
            Self::Unban { address } => {
                let lifted: Vec<Ban> = client::delete(&format!("/v1/bans/{address}"))?;
                output.show(&lifted, |_| format!("{address} is no longer banned"))
            }
            Self::Test { filter, log } => test(&filter, &log, output),
        }
    }
}

fn list(jails: &[Jail]) -> String {
    for Jail { name, problem, interface, unsupported, .. } in jails {
        let unattached = interface
            .iter()
            .filter_map(|it| Some(format!("{}: {}", it.name, it.problem.as_ref()?)));
        let slow = interface.iter().filter_map(|it| {
            Some(format!("{} uses the slower generic XDP: {}", it.name, it.fallback.as_ref()?))
        });
        let unused = unsupported
            .iter()
            .map(|it| format!("failregex {} is not supported: {}", it.number, it.reason));
        let notes = problem.iter().cloned().chain(unattached).chain(slow).chain(unused);
        warn(&notes.map(|note| format!("{name}: {}", plain(&note))).collect::<Vec<_>>());
    }
    let row = |jail: &Jail| {
        let on = jail.interface.as_ref().map(|it| format!(" on {}", it.name));
        [
            jail.name.clone(),
            format!("{} {}", jail.source, jail.path),
            jail.action.clone() + &on.unwrap_or_default(),
            jail.lines.to_string(),
            jail.lost_lines.to_string(),
            jail.failures.to_string(),
            jail.banned.to_string(),
            jail.undelivered.to_string(),
        ]
    };
    titled(
        ["NAME", "SOURCE", "ACTION", "LINES", "LOST", "FAILURES", "BANNED", "UNDELIVERED"],
        jails.iter().map(row),
    )
}

#[derive(Default, Serialize)]
struct Trial {
    lines: u64,
    matches: Vec<Match>,
    /// Lines that were passed over for their length.
    too_long: u64,
    unsupported: Vec<UnsupportedPattern>,
}

#[derive(Serialize)]
struct Match {
    line: u64,
    address: Option<IpAddr>,
    /// What else the line says of the flow, by tag.
    #[serde(flatten)]
    more: serde_json::Map<String, serde_json::Value>,
}

impl Match {
    fn new(
        line: u64,
        Failure { address, vm, port, destination, destination_port, proto }: Failure,
    ) -> Self {
        let told = [
            ("vm", vm.map(|it| plain(&it).into())),
            ("port", port.map(Into::into)),
            ("dst", destination.map(|it| it.to_string().into())),
            ("dst_port", destination_port.map(Into::into)),
            ("proto", proto.map(|it| it.to_string().into())),
        ];
        let more = told.into_iter().filter_map(|(tag, value)| Some((tag.into(), value?))).collect();
        Self { line, address, more }
    }
}

fn test(filter: &str, log: &Path, output: Output) -> Result<()> {
    let is_pattern =
        ["<HOST>", "<ADDR>", "<IP4>", "<IP6>", "<F-"].iter().any(|tag| filter.contains(tag))
            && Definition::read(filter, &paths::filters()).is_err();
    let definition = match is_pattern {
        true => Definition::default().with(&[filter.into()], &[], None, &[]),
        false => Definition::read(filter, &paths::filters()),
    };
    let mut filter =
        definition.and_then(|it| Filter::new(&it)).map_err(|it| anyhow!(plain(&it.to_string())))?;
    warn(&filter.unsupported.iter().map(|it| plain(&it.to_string())).collect::<Vec<_>>());

    let mut trial = Trial {
        unsupported: filter.unsupported.iter().map(Into::into).collect(),
        ..Trial::default()
    };
    each_line(log, |line| {
        trial.lines += 1;
        trial.too_long += u64::from(line.is_none());
        trial
            .matches
            .extend(line.and_then(|it| filter.find(it)).map(|it| Match::new(trial.lines, it)));
    })
    .with_context(|| format!("cannot read {log:?}"))?;
    if trial.too_long > 0 {
        eprintln!("xfilter: lines of over {MAX_LINE_BYTES} bytes, passed over: {}", trial.too_long);
    }
    output.show(&trial, |Trial { lines, matches, .. }| {
        let row = |Match { line, address, more }: &Match| {
            let more = more.iter().map(|(tag, value)| {
                format!("  {tag} {}", value.as_str().map_or(value.to_string(), Into::into))
            });
            format!("line {line}: {}{}\n", or_dash(*address), more.collect::<String>())
        };
        format!(
            "{}lines: {lines}, matches: {}",
            matches.iter().map(row).collect::<String>(),
            matches.len()
        )
    })
}

fn each_line(log: &Path, mut take: impl FnMut(Option<&[u8]>)) -> Result<()> {
    let mut input: Box<dyn Read> =
        if log == Path::new("-") { Box::new(stdin()) } else { Box::new(File::open(log)?) };
    let (mut lines, mut buffer) = (Lines::default(), vec![0; 256 << 10]);
    while let length @ 1.. = input.read(&mut buffer)? {
        lines.feed(&buffer[..length], &mut take);
    }
    lines.finish(take);
    Ok(())
}
