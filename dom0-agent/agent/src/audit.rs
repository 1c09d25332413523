//! Who asked for a change, or for a look into a guest.

use std::fs;

use jiff::Timestamp;
use nix::unistd::{Uid, User};
use xfilter_inspector::printable;
use xfilter_model::{Act, Caller, ListedRule, Owner, Scope, plain};
use xfilter_rules::{VmId, VmRef};

use crate::Agent;

/// What a request is about. Its work may say more, once it knows.
#[derive(Default)]
pub struct Audited {
    pub vm: Option<String>,
    pub detail: Option<String>,
    /// Who asks, in words.
    pub by: String,
    /// If it is a VM's owner who does.
    pub owner: Option<Owner>,
}

impl Audited {
    pub fn concerns(&mut self, listed: &ListedRule) {
        let is_for_all = listed.fleet.as_ref().is_some_and(|place| place.scope == Scope::Fleet);
        let whom = if is_for_all { ", for the fleet" } else { "" };
        self.detail = Some(format!("{listed}{whom}"));
        self.vm = self.vm.take().or(listed.entry.rule.vm.as_ref().map(VmRef::to_string));
    }
}

/// The process may have gone, or be in another pid namespace.
pub fn identify(uid: u32, pid: Option<u32>) -> Caller {
    let read = |file| fs::read(format!("/proc/{}/{file}", pid?)).ok();
    let name = |uid| Some(printable(User::from_uid(Uid::from_raw(uid)).ok()??.name.as_bytes()));
    let login_uid = read("loginuid").and_then(|text| str::from_utf8(&text).ok()?.parse().ok());
    let login_uid = login_uid.filter(|uid| *uid != u32::MAX);
    Caller {
        uid,
        user: name(uid),
        login_uid,
        login_user: login_uid.and_then(name),
        pid,
        program: read("comm").map(|comm| printable(comm.trim_ascii_end())),
    }
}

pub fn act(action: &str, by: Option<Caller>, detail: Option<&str>) -> Act {
    let (time, detail) = (Timestamp::now(), detail.map(plain));
    Act { time, action: action.into(), detail, by, ..Act::default() }
}

impl Agent {
    /// Does the work, and logs it before the result is given out.
    pub fn audited<T>(
        &self,
        action: &str,
        by: Option<Caller>,
        mut subject: Audited,
        work: impl FnOnce(&Self, &mut Audited) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let find = |subject: &Audited| {
            let named = VmRef::parse(subject.vm.as_ref()?)?;
            let anywhere = || self.stores.current().directory().ok()?.find(&named).ok()?;
            self.vms.named(&named).map(|handle| handle.vm.id.clone()).or_else(anywhere)
        };
        let before = find(&subject);
        subject.by = by.as_ref().map(Caller::person).unwrap_or_default();
        let result = work(self, &mut subject);
        let named = || {
            let name = plain(subject.vm.as_ref()?);
            Some(VmId { uuid: name.parse().ok(), name })
        };
        let vm = find(&subject).or(before).or_else(named);
        self.recorder.history.audit(&Act {
            uuid: vm.as_ref().and_then(|vm| vm.uuid),
            vm: vm.map(|vm| vm.name),
            owner: subject.owner,
            error: result.as_ref().err().map(|error| plain(&format!("{error:#}"))),
            ..act(action, by, subject.detail.as_deref())
        });
        result
    }
}
