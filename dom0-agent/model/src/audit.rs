//! Who asked for a change, or for a look into a guest.

use std::fmt;
use std::net::IpAddr;

use jiff::Timestamp;
use uuid::Uuid;

/// One entry of the audit log.
#[derive(Clone, Debug, Default)]
pub struct Act {
    pub time: Timestamp,
    /// The command, such as `ps` or `rule add`.
    pub action: String,
    pub vm: Option<String>,
    pub uuid: Option<Uuid>,
    pub detail: Option<String>,
    /// With neither of these two, a signal asked.
    pub by: Option<Caller>,
    pub owner: Option<Owner>,
    /// Set in what is listed for the whole fleet.
    pub host: Option<String>,
    /// Why it failed.
    pub error: Option<String>,
}

impl Act {
    pub fn who(&self) -> String {
        let who =
            self.by.as_ref().map(Caller::to_string).or(self.owner.as_ref().map(Owner::to_string));
        let place = self.host.iter().map(|host| format!(" on {host}"));
        place.fold(who.unwrap_or("a signal".into()), |who, place| who + &place)
    }

    pub fn what(&self) -> String {
        let detail = self.detail.iter().map(|detail| format!(": {detail}"));
        let error = self.error.iter().map(|error| format!(" (failed: {error})"));
        detail.chain(error).fold(self.action.clone(), |text, more| text + &more)
    }
}

/// A process on the host, as the kernel tells it.
#[derive(Clone, Debug)]
pub struct Caller {
    pub uid: u32,
    pub user: Option<String>,
    /// Who logged in, which `sudo` and `su` do not change.
    pub login_uid: Option<u32>,
    pub login_user: Option<String>,
    pub pid: Option<u32>,
    pub program: Option<String>,
}

impl Caller {
    pub fn person(&self) -> String {
        let name =
            |user: &Option<String>, uid| user.clone().unwrap_or_else(|| format!("uid {uid}"));
        let login = self.login_uid.filter(|login| *login != self.uid);
        let login = login.map(|login| format!("{} as ", name(&self.login_user, login)));
        login.unwrap_or_default() + &name(&self.user, self.uid)
    }
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.person())?;
        match (&self.program, self.pid) {
            (Some(program), Some(pid)) => write!(f, " ({program}, pid {pid})"),
            _ => Ok(()),
        }
    }
}

/// A VM's owner, who has shown a token.
#[derive(Clone, Debug)]
pub struct Owner {
    /// The token's id.
    pub token: String,
    pub label: Option<String>,
    pub address: IpAddr,
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let label = self.label.as_ref().map(|label| format!(" {label:?}")).unwrap_or_default();
        write!(f, "the owner{label} (token {}, from {})", self.token, self.address)
    }
}
