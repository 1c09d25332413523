//! One page about an incident, for the VM's owner. It runs no script and loads nothing, and says
//! nothing about the host or about other VMs.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use xfilter_detectors::Wording;
use xfilter_model::{Attacker, Incident, Outcome, RuleEnd};
use xfilter_rules::{Entry, Reach};

use super::plot::plot;

fn utc(time: Timestamp) -> String {
    time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()
}

pub fn report(incident: &Incident, pcapng: &[u8]) -> String {
    let instance = incident.openstack.as_ref().and_then(|openstack| openstack.instance.as_ref());
    let vm = instance.unwrap_or(&incident.vm);
    let attack = Wording::of(&incident.detector).attack;
    let (title, decision) = match incident.outcome {
        Outcome::Blocked => (format!("{attack} from {vm} was blocked"), "blocked"),
        Outcome::Limited => (format!("{attack} from {vm} was slowed down"), "limited"),
        Outcome::Unconfirmed => (format!("Unusual traffic from {vm}"), "inspection ended"),
        _ => (format!("{attack} was seen from {vm}"), "confirmed"),
    };
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) }
                style { (PreEscaped(include_str!("report.css"))) }
            }
            body {
                header {
                    p { "Incident " (incident.id) " · " (utc(incident.time)) }
                    h1 { (title) }
                }
                p.lead { (lead(incident)) }
                h2 { "Timeline" }
                (timeline(incident, decision))
                h2 { "What to do next" }
                ol { (advice(incident)) }
                h2 { "Details" }
                table { (details(incident, pcapng)) }
                footer {
                    "Made by xFilter, which runs outside the VM. It reads packet headers, and from the "
                    "VM's memory the identity of the process that sent them. A name's unprintable "
                    "bytes are shown as \\xNN."
                }
            }
        }
    };
    page.into_string()
}

fn restraint(incident: &Incident) -> &'static str {
    if incident.outcome == Outcome::Limited { "limit" } else { "block" }
}

fn service(cgroup: Option<&String>) -> Markup {
    html! { @if let Some(cgroup) = cgroup.filter(|it| *it != "/") { " in " code { bdi { (cgroup) } } } }
}

fn named(Attacker { pid, uid, comm, cgroup, .. }: &Attacker, begins_sentence: bool) -> Markup {
    html! {
        @if let Some((pid, comm)) = pid.zip(comm.as_ref()) {
            (if begins_sentence { "The" } else { "the" })
            " process " code { bdi { (comm) } } " (pid " (pid) ", user id " (uid) ")"
            @if !begins_sentence { (service(cgroup.as_ref())) }
        } @else {
            (if begins_sentence { "Processes" } else { "processes" })
            " of user id " (uid) (service(cgroup.as_ref()))
        }
    }
}

fn lead(incident: &Incident) -> Markup {
    let spares_visitors = incident.rule.as_ref().is_some_and(|entry| entry.rule.initiated);
    html! {
        @match &incident.sender {
            Some(sender) => { (named(sender, true)) }
            None => { "Something in the VM" }
        }
        " " (Wording::of(&incident.detector).deed) " " (incident.symptom) ". "
        @if let Some(relay) = &incident.relay {
            "That is your " (relay) ", which sends for other programs. "
            @if let Some(origin) = &incident.origin { "The likely origin is " (named(origin, false)) ". " }
        }
        @match (incident.outcome, &incident.rule) {
            (Outcome::Blocked | Outcome::Limited, Some(Entry { rule, .. })) => {
                @match (rule.sender.pid, rule.sender.uid) {
                    (Some(_), _) => { "That process and its new children were" }
                    (_, Some(uid)) => { "User id " (uid) (service(rule.sender.cgroup.as_ref())) " was" }
                    _ => { "The whole VM was" }
                }
                @match rule.action.rate() {
                    Some(rate) => { " held to " (rate) " towards " }
                    None => { " kept from " (if spares_visitors { "opening connections to " } else { "reaching " }) }
                }
                (Reach(rule)) ". "
                @if rule.sender.uid.is_some() { "The rest of the VM stayed online." }
                @else { "Connections from outside were still answered." }
            }
            (Outcome::Unconfirmed, _) => {
                "It could not be confirmed as an attack, and a network fault can look the same. "
                "Nothing was blocked."
            }
            _ => { "Nothing was blocked this time." }
        }
    }
}

fn timeline(incident: &Incident, decision: &str) -> Markup {
    let Incident { suspicion, confirmation, hits, .. } = incident;
    let attempts = incident.timeline.as_ref().and_then(|timeline| timeline.attempts.last());
    let is_blocked = incident.outcome.is_enforced();
    let row = |time: Timestamp, text: String| {
        html! { tr { th { (time.strftime("%b %-d, %H:%M:%S")) } td { (text) } } }
    };
    html! {
        figure {
            (plot(incident, decision))
            figcaption {
                span.attempts { "packets on record until the decision: " (attempts.map_or(0, |last| last.total)) }
                @if incident.rule.is_some() {
                    span.hits { (if is_blocked { "packets stopped: " } else { "packets that followed: " }) (hits) }
                }
            }
        }
        table {
            (row(incident.started, "The first attempt. All times are UTC.".into()))
            (row(incident.suspected, format!(
                "{} {}. The threshold for an inspection is {}.",
                suspicion.count.unwrap_or(0), Wording::of(&incident.detector).suspicion, suspicion.threshold,
            )))
            (row(incident.time, match confirmation.count {
                Some(count) => format!(
                    "From the sender, {count} {}. The threshold for an attack is {}.",
                    Wording::of(&incident.detector).confirmation, confirmation.threshold,
                ),
                None => "The inspection ended without a finding.".into(),
            }))
            @if let Some(time) = incident.last_hit { (row(time, "The sender's latest packet.".into())) }
            @if let Some(ending) = incident.rule_ended.as_ref().filter(|_| is_blocked) {
                (row(ending.time, if matches!(ending.how, RuleEnd::Merged { .. }) {
                    format!("The {} became part of a wider one.", restraint(incident))
                } else {
                    format!("The {} ended.", restraint(incident))
                }))
            }
        }
    }
}

/// Only numbers go into commands, as the reader will paste them into a root shell.
fn advice(incident: &Incident) -> Markup {
    // A relay is only the messenger.
    let suspect = if incident.relay.is_some() { &incident.origin } else { &incident.sender };
    let (pid, uid) = suspect.as_ref().map_or((None, None), |it| (it.pid, Some(it.uid)));
    let is_in_force = incident.outcome.is_enforced() && incident.rule_ended.is_none();
    html! {
        li {
            strong { "Find the program. " }
            @match (pid, uid) {
                (Some(pid), _) => {
                    "If it still runs, " code { "ps -fww -p " (pid) } " and "
                    code { "ls -l /proc/" (pid) "/exe /proc/" (pid) "/cwd" }
                    " show what it is and where it lives. Check that the name matches: pids are reused."
                }
                (_, Some(uid)) => { code { "ps -fww -u " (uid) } " lists that user's processes." }
                _ => { "While it goes on, " code { "ss -tupn" } " shows who opens connections." }
            }
        }
        li {
            strong { "If it is yours, " }
            "and this traffic is meant to be sent, ask your provider to allow it. Quote incident "
            (incident.id) "."
        }
        li {
            strong { "If it is not, treat the VM as broken into. " }
            "Take a snapshot, stop the program, and look for the way in: the service that started "
            "it, recent logins, " code { "authorized_keys" } ", cron jobs and timers. "
            @if uid == Some(0) {
                "It ran as root, so rebuild the VM from a clean image, and replace every secret on it."
            } @else {
                "Update that service and replace the secrets that it could read. If in doubt, rebuild the VM."
            }
        }
        @if is_in_force {
            li {
                strong { "The " (restraint(incident)) " ends by itself " }
                "some time after the attempts stop, and returns if they start again. It does not "
                "remove the intruder."
            }
        }
    }
}

fn details(incident: &Incident, pcapng: &[u8]) -> Markup {
    let row = |name: &str, text: Option<&String>| {
        html! { @if let Some(text) = text { tr { th { (name) } td { code { bdi { (text) } } } } } }
    };
    let named = |comm: &str, pid: u32| html! { code { bdi { (comm) } } " (pid " (pid) ") " };
    let sender = incident.sender.clone().unwrap_or_default();
    html! {
        (row("VM", Some(&incident.vm)))
        (row("UUID", incident.uuid.map(|uuid| uuid.to_string()).as_ref()))
        (row("Program", sender.executable.as_ref()))
        (row("Command line", sender.command_line.map(|words| words.join(" ")).as_ref()))
        (row("Cgroup", sender.cgroup.as_ref()))
        @if !sender.parents.is_empty() {
            tr { th { "Started by" } td {
                @for (index, parent) in sender.parents.iter().enumerate() {
                    @if index > 0 { "← " }
                    (named(&parent.comm, parent.pid))
                }
            } }
        }
        @if sender.pid.is_none() && !incident.candidates.is_empty() {
            tr { th { "Holders of raw sockets" } td {
                @for process in &incident.candidates { (named(&process.comm, process.pid)) }
            } }
        }
        @if incident.outcome.is_enforced() { (row("Rule", incident.rule.as_ref().map(|it| it.rule.to_string()).as_ref())) }
        @if incident.packets > 0 {
            tr { th { "Packets" } td {
                a download={ "incident-" (incident.id) ".pcapng" }
                    href={ "data:application/x-pcapng;base64," (BASE64_STANDARD.encode(pcapng)) } {
                    "The headers of " (incident.packets) " packets"
                }
                ", for Wireshark"
            } }
        }
    }
}
