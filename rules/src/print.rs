//! Writes rules in canonical form.

use std::fmt::{self, Display, Formatter};

use ipnet::IpNet;

use crate::{Action, PortRange, Rule, Target, VmRef};

pub(crate) const FORMAT_PREFIX: &str = "# xfilter rules, format ";
/// The first line of an exported file.
pub const EXPORT_HEADER: &str = "# xfilter rules, format 1";

impl Display for Action {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Allow => "allow",
            Self::Deny => "deny",
        })
    }
}

impl Display for VmRef {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Uuid(uuid) => uuid.fmt(f),
            Self::Number(number) => number.fmt(f),
        }
    }
}

impl Display for PortRange {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { first, last } = self;
        if first == last { first.fmt(f) } else { write!(f, "{first}-{last}") }
    }
}

impl Target {
    /// The `ip` field, with a single address written without a prefix length.
    pub fn ip_text(&self) -> Option<String> {
        let is_host = |net: &IpNet| net.prefix_len() == net.max_prefix_len();
        self.ip.map(|net| if is_host(&net) { net.addr().to_string() } else { net.to_string() })
    }
}

impl Display for Target {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "ip {} port {}", Wild(self.ip_text()), Wild(self.port))?;
        optional(f, "proto", self.proto)
    }
}

/// What the rule matches.
impl Display for Rule {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { action, target, vm, sender, .. } = self;
        write!(f, "{action} {target} vm {}", Wild(vm.as_ref()))?;
        write!(f, " pid {} uid {}", Wild(sender.pid), Wild(sender.uid))?;
        optional(f, "cgroup", sender.cgroup.as_deref().map(Quoted))?;
        optional(f, "ancestor", sender.ancestor)?;
        optional(f, "comm", sender.comm.as_deref().map(Quoted))?;
        flag(f, "initiated", self.initiated)
    }
}

/// A rule with its origin, expiry and process identity: the form that is stored and exported.
pub struct Full<'a>(pub &'a Rule);

impl Display for Full<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)?;
        optional(f, "expires", self.0.expires)?;
        let Some(generated) = &self.0.generated else { return Ok(()) };
        f.write_str(" origin auto")?;
        optional(f, "idle", generated.idle_secs.map(|secs| format!("{secs}s")))?;
        if let Some(id) = generated.identity {
            write!(f, " process {:x}:{}:{}", id.boot, id.start_ns, id.children_after_ns)?;
        }
        optional(f, "service", generated.service.as_deref().map(Quoted))?;
        flag(f, "unattributed", generated.unattributed)
    }
}

fn optional(f: &mut Formatter<'_>, field: &str, value: Option<impl Display>) -> fmt::Result {
    value.map_or(Ok(()), |value| write!(f, " {field} {value}"))
}

fn flag(f: &mut Formatter<'_>, field: &str, set: bool) -> fmt::Result {
    if set { write!(f, " {field}") } else { Ok(()) }
}

struct Wild<T>(Option<T>);

impl<T: Display> Display for Wild<T> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Some(value) => value.fmt(f),
            None => f.write_str("*"),
        }
    }
}

struct Quoted<'a>(&'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let bare = self.0 != "*" && self.0.chars().all(|c| c.is_ascii_graphic() && c != '#');
        if bare { f.write_str(self.0) } else { write!(f, "\"{}\"", self.0) }
    }
}
