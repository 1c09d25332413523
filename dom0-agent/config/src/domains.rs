//! Which of a toolstack's domains are protected, and which VMs a table of settings is for.

use serde::Deserialize;
use uuid::Uuid;
use wildmatch::WildMatch;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Libvirt {
    pub uri: String,
    protect: Vec<Selector>,
    except: Vec<Selector>,
}

impl Default for Libvirt {
    fn default() -> Self {
        Self { uri: "qemu:///system".into(), protect: Vec::new(), except: Vec::new() }
    }
}

impl Libvirt {
    pub fn has_patterns(&self) -> bool {
        !self.protect.is_empty()
    }

    pub fn chooses(&self, name: &str, uuid: Uuid) -> bool {
        is_chosen(&self.protect, &self.except, name, uuid)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Xen {
    protect: Vec<Selector>,
    except: Vec<Selector>,
}

impl Xen {
    pub fn has_patterns(&self) -> bool {
        !self.protect.is_empty()
    }

    pub fn chooses(&self, name: &str, uuid: Uuid) -> bool {
        is_chosen(&self.protect, &self.except, name, uuid)
    }
}

fn is_chosen(protect: &[Selector], except: &[Selector], name: &str, uuid: Uuid) -> bool {
    let any = |selectors: &[Selector]| selectors.iter().any(|one| one.matches(name, Some(uuid)));
    any(protect) && !any(except)
}

#[derive(Deserialize)]
#[serde(from = "String")]
pub(crate) enum Selector {
    Pattern(WildMatch),
    Name(String),
    Uuid(Uuid),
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

impl Selector {
    pub fn matches(&self, name: &str, uuid: Option<Uuid>) -> bool {
        match self {
            Self::Pattern(pattern) => pattern.matches(name),
            Self::Name(own) => own == name,
            Self::Uuid(own) => Some(*own) == uuid,
        }
    }
}
