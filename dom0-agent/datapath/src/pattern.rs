//! Patterns of flows: those that an inspection watches, and those that a blocked flood consists of.

use std::collections::HashMap;
use std::net::IpAddr;

use xfilter_detectors::{Aim, Symptom};
use xfilter_rules::{Flow, Proto};

use crate::flows::address_words;
use crate::shared::xf_pattern;

/// Denied flows are summed up this many at a time, and a pattern must fit one in eight of them.
const SAMPLE: usize = 64;
const COMMON: usize = SAMPLE / 8;

/// `None` is a wildcard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pattern {
    proto: Proto,
    dst: Option<IpAddr>,
    dst_port: Option<u16>,
    src_port: Option<u16>,
}

impl Pattern {
    fn any(proto: Proto) -> Self {
        Self { proto, dst: None, dst_port: None, src_port: None }
    }
}

impl From<Symptom> for Pattern {
    fn from(Symptom { proto, aim }: Symptom) -> Self {
        match aim {
            Aim::Host(address) => Self { dst: Some(address), ..Self::any(proto) },
            Aim::Port(port) => Self { dst_port: Some(port), ..Self::any(proto) },
            Aim::Anywhere => Self::any(proto),
        }
    }
}

impl From<&Pattern> for xf_pattern {
    fn from(pattern: &Pattern) -> Self {
        Self {
            dst: pattern.dst.map(address_words).unwrap_or_default(),
            dst_mask: pattern.dst.map_or(0, |_| !0),
            proto: pattern.proto.number().into(),
            dst_port: pattern.dst_port.unwrap_or(0),
            dst_port_mask: pattern.dst_port.map_or(0, |_| !0),
            src_port: pattern.src_port.unwrap_or(0),
            src_port_mask: pattern.src_port.map_or(0, |_| !0),
        }
    }
}

/// The latest denied flows.
#[derive(Default)]
pub struct Denials(Vec<Flow>);

impl Denials {
    /// With every so many flows, returns the patterns that most of them fit, the most exact first.
    pub fn note(&mut self, flow: Flow) -> Option<Vec<Pattern>> {
        self.0.push(flow);
        if self.0.len() < SAMPLE {
            return None;
        }
        let shapes: [fn(&Flow) -> Pattern; 5] = [
            |f| Pattern { dst: Some(f.dst), dst_port: Some(f.dst_port), ..Pattern::any(f.proto) },
            |f| Pattern { src_port: Some(f.src_port), ..Pattern::any(f.proto) },
            |f| Pattern { dst: Some(f.dst), ..Pattern::any(f.proto) },
            |f| Pattern { dst_port: Some(f.dst_port), ..Pattern::any(f.proto) },
            |f| Pattern::any(f.proto),
        ];
        let mut patterns = Vec::new();
        for shape in shapes {
            let mut counts = HashMap::<Pattern, usize>::new();
            self.0.iter().for_each(|flow| *counts.entry(shape(flow)).or_default() += 1);
            counts.retain(|_, count| *count >= COMMON);
            self.0.retain(|flow| !counts.contains_key(&shape(flow)));
            patterns.extend(counts.into_keys());
        }
        self.0.clear();
        Some(patterns)
    }
}
