//! The kinds of value in the configuration file.

use std::time::Duration;

use bytesize::ByteSize;
use serde::Deserialize;
use toml::Value;
use xfilter_rules::{Action, Rule, Target, parse_rule};

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "Value")]
pub struct Span(pub Duration);

impl TryFrom<Value> for Span {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let text = value
            .as_integer()
            .map_or_else(|| value.as_str().unwrap_or_default().into(), |secs| secs.to_string());
        crate::cli::duration(text.trim()).map(Self)
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "Value")]
pub struct Switch(pub bool);

impl TryFrom<Value> for Switch {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match (value.as_bool(), value.as_str()) {
            (Some(true), _) | (_, Some("on")) => Ok(Self(true)),
            (Some(false), _) | (_, Some("off")) => Ok(Self(false)),
            _ => Err("expected \"on\" or \"off\""),
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "Value")]
pub struct Within<const LEAST: u32, const MOST: u32>(pub u32);

impl<const LEAST: u32, const MOST: u32> TryFrom<Value> for Within<LEAST, MOST> {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let number = value.as_integer().and_then(|number| number.try_into().ok());
        let number = number.filter(|number| (LEAST..=MOST).contains(number));
        number.map(Self).ok_or_else(|| format!("expected a whole number from {LEAST} to {MOST}"))
    }
}

/// The destination fields of a rule, of which a leading `ip` may be left out.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Destination(pub Target);

impl TryFrom<String> for Destination {
    type Error = String;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let has_keyword = matches!(text.split_whitespace().next(), Some("ip" | "port" | "proto"));
        let rule = parse_rule(&format!("allow {} {text}", if has_keyword { "" } else { "ip" }))
            .map_err(|error| format!("expected {}, found {}", error.expected, error.found))?;
        if rule != (Rule { target: rule.target, ..Rule::new(Action::Allow) }) {
            return Err(
                "a destination has only ip, port and proto; for more, add an allow rule".into()
            );
        }
        Ok(Self(rule.target))
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "Value")]
pub struct Size(pub u64);

impl TryFrom<Value> for Size {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let bytes = match value {
            Value::Integer(bytes) => bytes.try_into().ok(),
            Value::String(text) => text.parse::<ByteSize>().ok().map(|size| size.0),
            _ => None,
        };
        let bytes = bytes.filter(|bytes| (1_000_000..=1 << 40).contains(bytes));
        bytes.map(Self).ok_or("expected a size from \"1MB\" to \"1TiB\", such as \"500MiB\"")
    }
}
