//! Patterns of flows: those that an inspection watches, and those that a blocked flood consists of.

use std::collections::HashMap;
use std::net::IpAddr;

use xfilter_detectors::{Symptom, Traffic};
use xfilter_rules::{Flow, Proto, Target};

use crate::flows::address_words;
use crate::shared::xf_pattern;

/// Denied flows are summed up this many at a time, and a pattern must fit one in eight of them.
const SAMPLE: usize = 64;
const COMMON: usize = SAMPLE / 8;

/// `None` is a wildcard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pattern {
    proto: Option<Proto>,
    /// A tool's packets tend to have one length, which tells them from others' to the same service.
    ip_bytes: Option<u16>,
    dst: Option<IpAddr>,
    dst_port: Option<u16>,
    src_port: Option<u16>,
}

impl Pattern {
    pub(crate) const ANY: Self =
        Self { proto: None, ip_bytes: None, dst: None, dst_port: None, src_port: None };

    /// The programs match a volume by its network's first address, with its kind as the length.
    pub(crate) fn of_volume((target, traffic): &(Target, Traffic)) -> Self {
        let dst = target.ip.map(|network| network.addr());
        Self { proto: target.proto, ip_bytes: Some(*traffic as u16), dst, ..Self::ANY }
    }
}

/// A network or a range of ports becomes a wildcard.
impl From<&Symptom> for Pattern {
    fn from(symptom: &Symptom) -> Self {
        Self {
            proto: symptom.target.proto,
            dst: symptom.ip(),
            dst_port: symptom.port(),
            ..Self::ANY
        }
    }
}

impl From<&Pattern> for xf_pattern {
    fn from(pattern: &Pattern) -> Self {
        Self {
            dst: pattern.dst.map(address_words).unwrap_or_default(),
            dst_mask: pattern.dst.map_or(0, |_| !0),
            shape: u32::from(pattern.ip_bytes.unwrap_or(0)) << 8
                | u32::from(pattern.proto.map_or(0, Proto::number)),
            shape_mask: pattern.ip_bytes.map_or(0, |_| !0xff) | pattern.proto.map_or(0, |_| 0xff),
            dst_port: pattern.dst_port.unwrap_or(0),
            dst_port_mask: pattern.dst_port.map_or(0, |_| !0),
            src_port: pattern.src_port.unwrap_or(0),
            src_port_mask: pattern.src_port.map_or(0, |_| !0),
        }
    }
}

/// The latest denied packets, each as the pattern that fits nothing else.
#[derive(Default)]
pub struct Denials(Vec<Pattern>);

impl Denials {
    /// With every so many flows, returns the patterns that most of them fit, the most exact first.
    pub fn note(&mut self, flow: Flow, ip_bytes: usize) -> Option<Vec<Pattern>> {
        self.0.push(Pattern {
            ip_bytes: ip_bytes.try_into().ok(),
            dst: Some(flow.dst),
            dst_port: Some(flow.dst_port),
            src_port: Some(flow.src_port),
            proto: Some(flow.proto),
        });
        if self.0.len() < SAMPLE {
            return None;
        }
        let shapes: [fn(Pattern) -> Pattern; 6] = [
            |it| Pattern { src_port: None, ..it },
            |it| Pattern { src_port: None, ip_bytes: None, ..it },
            |Pattern { proto, src_port, .. }| Pattern { proto, src_port, ..Pattern::ANY },
            |Pattern { proto, dst, .. }| Pattern { proto, dst, ..Pattern::ANY },
            |Pattern { proto, dst_port, .. }| Pattern { proto, dst_port, ..Pattern::ANY },
            |Pattern { proto, .. }| Pattern { proto, ..Pattern::ANY },
        ];
        let mut patterns = Vec::new();
        for shape in shapes {
            let mut counts = HashMap::<Pattern, usize>::new();
            self.0.iter().for_each(|packet| *counts.entry(shape(*packet)).or_default() += 1);
            counts.retain(|_, count| *count >= COMMON);
            self.0.retain(|packet| !counts.contains_key(&shape(*packet)));
            patterns.extend(counts.into_keys());
        }
        self.0.clear();
        Some(patterns)
    }
}
