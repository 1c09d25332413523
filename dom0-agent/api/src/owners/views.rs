//! What an owner sees. Each field is picked, so that one added for operators does not appear here.

use std::net::IpAddr;

use jiff::Timestamp;
use serde::Serialize;

use crate::shapes::{self, Outcome, Sender};

#[derive(Serialize)]
pub struct Rule {
    id: u64,
    text: String,
    hits: u64,
    created: Timestamp,
    last_hit: Option<Timestamp>,
    expires: Option<Timestamp>,
}

impl From<shapes::Rule> for Rule {
    fn from(shapes::Rule { id, text, hits, created, last_hit, expires, .. }: shapes::Rule) -> Self {
        Self { id, text, hits, created, last_hit, expires }
    }
}

/// Not the reason for an outcome, which can name a manual rule.
#[derive(Serialize)]
pub struct Incident {
    time: Timestamp,
    started: Timestamp,
    detector: String,
    symptom: String,
    proto: String,
    ip: Option<IpAddr>,
    port: Option<u16>,
    sender: Option<Sender>,
    relay: Option<String>,
    origin: Option<Sender>,
    outcome: Outcome,
    /// The rule that it led to, as it was made.
    rule: Option<String>,
    rule_ended: Option<Timestamp>,
    hits: u64,
}

impl From<shapes::Incident> for Incident {
    fn from(incident: shapes::Incident) -> Self {
        let shapes::Incident {
            time,
            started,
            detector,
            symptom,
            proto,
            ip,
            port,
            sender,
            relay,
            origin,
            outcome,
            hits,
            ..
        } = incident;
        let rule = incident.rule.filter(|_| outcome.is_enforced()).map(|rule| rule.text);
        let rule_ended = incident.rule_ended.map(|ending| ending.time);
        Self {
            time,
            started,
            detector,
            symptom,
            proto,
            ip,
            port,
            sender,
            relay,
            origin,
            outcome,
            rule,
            rule_ended,
            hits,
        }
    }
}
