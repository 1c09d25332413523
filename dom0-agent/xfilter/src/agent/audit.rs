//! Who asked for a change, or for a look into a guest.

use std::fs;

use jiff::Timestamp;
use nix::unistd::{Uid, User};
use xfilter_inspector::printable;
use xfilter_rules::{VmId, VmRef};

use super::Host;
use crate::api::model::{Act, Caller, Owner, Rule};

const MAX_TEXT_CHARS: usize = 1000;

/// What a request is about. Its work may say more, once it knows.
#[derive(Default)]
pub struct Subject {
    pub vm: Option<String>,
    pub detail: Option<String>,
    /// Who asks, in words.
    pub by: String,
    /// If it is a VM's owner who does.
    pub owner: Option<Owner>,
}

impl Subject {
    pub fn concerns(&mut self, rule: &Rule) {
        let is_for_all = rule.fleet.as_ref().is_some_and(|place| place.scope == "fleet");
        let whom = if is_for_all { ", for the fleet" } else { "" };
        self.detail = Some(format!("rule {}: {}{whom}", rule.id, rule.text));
        self.vm = self.vm.take().or(rule.vm.clone());
    }
}

impl Caller {
    /// The process may have gone, or be in another pid namespace.
    pub fn identify(uid: u32, pid: Option<u32>) -> Self {
        let read = |file| fs::read(format!("/proc/{}/{file}", pid?)).ok();
        let name = |uid| Some(printable(User::from_uid(Uid::from_raw(uid)).ok()??.name.as_bytes()));
        let login_uid = read("loginuid").and_then(|text| str::from_utf8(&text).ok()?.parse().ok());
        let login_uid = login_uid.filter(|uid| *uid != u32::MAX);
        Self {
            uid,
            user: name(uid),
            login_uid,
            login_user: login_uid.and_then(name),
            pid,
            program: read("comm").map(|comm| printable(comm.trim_ascii_end())),
        }
    }
}

/// Requests are echoed in errors, and may hold anything.
pub fn plain(text: &str) -> String {
    let mut short: String = text.chars().take(MAX_TEXT_CHARS).collect();
    if short.len() < text.len() {
        short += "...";
    }
    short.split('"').map(|part| printable(part.as_bytes())).collect::<Vec<_>>().join("\"")
}

impl Act {
    pub fn new(action: &str, by: Option<Caller>, detail: Option<&str>) -> Self {
        let (time, detail) = (Timestamp::now(), detail.map(plain));
        Self {
            time,
            action: action.into(),
            vm: None,
            uuid: None,
            detail,
            by,
            owner: None,
            host: None,
            error: None,
        }
    }
}

impl Host {
    /// Does the work, and logs it before the result is given out.
    pub fn audited<T>(
        &self,
        action: &str,
        by: Option<Caller>,
        mut subject: Subject,
        work: impl FnOnce(&Self, &mut Subject) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let find = |subject: &Subject| {
            let named = VmRef::parse(subject.vm.as_ref()?)?;
            let anywhere = || self.directory().ok()?.find(self, &named).ok()?;
            self.named(&named).map(|handle| handle.vm.id.clone()).or_else(anywhere)
        };
        let before = find(&subject);
        subject.by = by.as_ref().map(Caller::person).unwrap_or_default();
        let result = work(self, &mut subject);
        let named = || {
            let name = plain(subject.vm.as_ref()?);
            Some(VmId { uuid: name.parse().ok(), name })
        };
        let vm = find(&subject).or(before).or_else(named);
        self.shared.history.audit(&Act {
            uuid: vm.as_ref().and_then(|vm| vm.uuid),
            vm: vm.map(|vm| vm.name),
            owner: subject.owner,
            error: result.as_ref().err().map(|error| plain(&format!("{error:#}"))),
            ..Act::new(action, by, subject.detail.as_deref())
        });
        result
    }
}
