//! `xfilter rule`

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use jiff::Timestamp;
use xfilter_rules::{Full, MAX_FILE_BYTES, RuleId, decode, parse_file, parse_rule};

use super::output::{Output, titled};
use super::{client, duration};
use crate::api::model::{AddRule, Added, Rule};

#[derive(Subcommand)]
pub enum Command {
    /// Add a rule, such as: deny port 25 vm web uid 33
    Add {
        /// The rule, as one argument or several; quote any * for the shell
        #[arg(required = true)]
        rule: Vec<String>,
        /// Remove it after this long
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        ttl: Option<Duration>,
    },
    /// Delete a rule
    Del { id: RuleId },
    /// List the rules in force
    List {
        /// List those that would have been made, but were not enforced
        #[arg(long)]
        observed: bool,
    },
    /// Print a file's rules in canonical form, without an agent
    Check {
        /// A file, or - for standard input
        file: PathBuf,
    },
    /// Add all of a file's rules, or none
    Import {
        /// A file, or - for standard input
        file: PathBuf,
    },
    /// Print all rules in the form that import reads
    Export,
}

impl Command {
    pub fn run(self, output: Output) -> Result<()> {
        let lines = |lines: &Vec<String>| lines.join("\n");
        match self {
            Self::Add { rule, ttl } => {
                let rule = join(&rule);
                parse_rule(&rule)?;
                let added = warn(client::post(
                    "/v1/rules",
                    &AddRule { rule, ttl_secs: ttl.map(|ttl| ttl.as_secs()) },
                )?);
                output.show(added.first().context("nothing was added")?, |rule| {
                    format!("added rule {}: {}", rule.id, rule.text)
                })
            }
            Self::Del { id } => output
                .show(&client::delete(&format!("/v1/rules/{id}"))?, |rule: &Rule| {
                    format!("deleted rule {id}: {}", rule.text)
                }),
            Self::List { observed: true } => {
                output.show(&client::get("/v1/rules/observed")?, |rules: &Vec<Rule>| {
                    let row = |rule: &Rule| {
                        let last = rule.last_hit.unwrap_or(rule.created);
                        [
                            format!("{:.0}", rule.created),
                            format!("{last:.0}"),
                            rule.hits.to_string(),
                            text(rule),
                        ]
                    };
                    titled(["FIRST", "LAST", "HITS", "RULE"], rules.iter().map(row))
                })
            }
            Self::List { observed: false } => {
                output.show(&client::get("/v1/rules")?, |rules: &Vec<Rule>| {
                    titled(["ID", "ORIGIN", "HITS", "EXPIRES", "RULE"], rules.iter().map(row))
                })
            }
            Self::Check { file } => {
                let rules = parse_file(&decode(&read(&file)?)).with_context(|| label(&file))?;
                output.show(&rules.iter().map(|(_, rule)| Full(rule).to_string()).collect(), lines)
            }
            Self::Import { file } => {
                let added = warn(
                    client::post_text("/v1/rules/import", read(&file)?)
                        .with_context(|| label(&file))?,
                );
                output.show(&added, |rules| format!("imported {} rules", rules.len()))
            }
            Self::Export => output.show(
                &str::from_utf8(&client::get_bytes("/v1/rules/export")?)?
                    .lines()
                    .map(str::to_owned)
                    .collect(),
                lines,
            ),
        }
    }
}

/// Puts back the quotes that the shell took off a name with spaces.
fn join(words: &[String]) -> String {
    let previous = [""].into_iter().chain(words.iter().map(String::as_str));
    let requote = |(word, previous): (&String, &str)| {
        let is_text =
            previous.eq_ignore_ascii_case("comm") || previous.eq_ignore_ascii_case("cgroup");
        if is_text && word.contains([' ', '#']) && !word.contains('"') {
            format!("\"{word}\"")
        } else {
            word.clone()
        }
    };
    words.iter().zip(previous).map(requote).collect::<Vec<_>>().join(" ")
}

fn warn(added: Added) -> Vec<Rule> {
    added.warnings.iter().for_each(|warning| eprintln!("xfilter: {warning}"));
    added
        .lifted
        .iter()
        .for_each(|rule| eprintln!("xfilter: lifted rule {}: {}", rule.id, rule.text));
    added.rules
}

fn label(file: &Path) -> String {
    if file == Path::new("-") {
        "standard input".into()
    } else {
        file.to_string_lossy().escape_debug().to_string()
    }
}

fn read(file: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let source: io::Result<Box<dyn Read>> = if file == Path::new("-") {
        Ok(Box::new(io::stdin()))
    } else {
        File::open(file).map(|file| Box::new(file) as _)
    };
    source
        .and_then(|source| source.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", label(file)))?;
    ensure!(
        bytes.len() <= MAX_FILE_BYTES,
        "{}: a rule file may have at most {} MiB",
        label(file),
        MAX_FILE_BYTES >> 20
    );
    Ok(bytes)
}

fn row(rule: &Rule) -> [String; 5] {
    let expires = rule.expires.map_or("never".into(), |time| {
        match time.duration_since(Timestamp::now()).as_secs().max(0) {
            secs @ ..120 => format!("in {secs}s"),
            secs @ ..7200 => format!("in {}m", (secs + 30) / 60),
            secs => format!("in {}h", (secs + 1800) / 3600),
        }
    });
    [rule.id.to_string(), rule.origin.clone(), rule.hits.to_string(), expires, text(rule)]
}

fn text(rule: &Rule) -> String {
    if rule.unattributed { format!("{} (unattributed)", rule.text) } else { rule.text.clone() }
}
