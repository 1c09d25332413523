//! Which of a toolstack's domains are protected, and which VMs a table of settings is for.

use serde::Deserialize;
use uuid::Uuid;
use wildmatch::WildMatch;

/// What the configuration and commands can call a VM.
#[derive(Clone, Copy)]
pub struct Names<'a> {
    pub name: &'a str,
    pub uuid: Option<Uuid>,
    /// Only one that lasts from one start to the next, as Proxmox's does.
    pub number: Option<u32>,
}

impl<'a> From<&'a str> for Names<'a> {
    fn from(text: &'a str) -> Self {
        Self { name: text, uuid: text.parse().ok(), number: None }
    }
}

pub struct Libvirt {
    pub uri: String,
    pub domains: Choice,
}

impl Default for Libvirt {
    fn default() -> Self {
        LibvirtTable::default().into()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub(crate) struct LibvirtTable {
    uri: Option<String>,
    protect: Vec<Selector>,
    except: Vec<Selector>,
}

impl From<LibvirtTable> for Libvirt {
    fn from(LibvirtTable { uri, protect, except }: LibvirtTable) -> Self {
        Self { uri: uri.unwrap_or("qemu:///system".into()), domains: Choice { protect, except } }
    }
}

/// The domains that are protected without a command.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Choice {
    protect: Vec<Selector>,
    except: Vec<Selector>,
}

impl Choice {
    pub fn has_patterns(&self) -> bool {
        !self.protect.is_empty()
    }

    pub fn includes(&self, domain: Names<'_>) -> bool {
        self.protect.iter().any(|one| one.matches(domain)) && !self.excepts(domain)
    }

    pub fn excepts(&self, domain: Names<'_>) -> bool {
        self.except.iter().any(|one| one.matches(domain))
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a name, number, UUID or pattern")]
enum Written {
    Text(String),
    Number(u32),
}

#[derive(Deserialize)]
#[serde(from = "Written")]
pub enum Selector {
    Pattern(WildMatch),
    /// Or number.
    Name(String),
    Uuid(Uuid),
}

impl From<Written> for Selector {
    fn from(written: Written) -> Self {
        match written {
            Written::Text(text) => text.into(),
            Written::Number(number) => Self::Name(number.to_string()),
        }
    }
}

impl From<String> for Selector {
    fn from(text: String) -> Self {
        match Uuid::try_parse(&text) {
            Ok(uuid) => Self::Uuid(uuid),
            Err(_) if text.contains(['*', '?']) => Self::Pattern(WildMatch::new(&text)),
            Err(_) => Self::Name(text),
        }
    }
}

fn is_for_numbers(pattern: &WildMatch) -> bool {
    let text = pattern.to_string().replace(['*', '?'], "");
    !text.is_empty() && text.bytes().all(|it| it.is_ascii_digit())
}

impl Selector {
    pub fn matches(&self, Names { name, uuid, number }: Names<'_>) -> bool {
        let number = number.map(|number| number.to_string());
        let mut texts = [name].into_iter().chain(number.as_deref());
        match self {
            // A tenant could give its VM a name that fits.
            Self::Pattern(pattern) if number.is_some() && is_for_numbers(pattern) => {
                texts.skip(1).any(|text| pattern.matches(text))
            }
            Self::Pattern(pattern) => texts.any(|text| pattern.matches(text)),
            Self::Name(own) => texts.any(|text| text == own),
            Self::Uuid(own) => Some(*own) == uuid,
        }
    }

    /// Later ones beat earlier ones. A tenant may choose a name, but not a number.
    pub(crate) fn precedence(&self) -> u8 {
        match self {
            Self::Pattern(_) => 0,
            Self::Name(name) if name.parse::<u32>().is_err() => 1,
            Self::Name(_) => 2,
            Self::Uuid(_) => 3,
        }
    }
}
