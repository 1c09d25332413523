//! Tokens, and the VMs' owners who hold them.

use std::fmt;
use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use uuid::Uuid;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct IssueToken {
    pub vm: String,
    /// By default 30 days, and at most 366.
    pub ttl_secs: Option<u64>,
    /// Whom it is for, for the audit log.
    pub label: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct TokenChoice {
    pub vm: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Token {
    pub id: String,
    pub vm: String,
    pub uuid: Uuid,
    pub label: Option<String>,
    pub created: Timestamp,
    pub expires: Timestamp,
    pub by: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Issued {
    /// What the owner presents. It is not stored, and cannot be shown again.
    pub secret: String,
    pub token: Token,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Revoked {
    pub token: Token,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Owner {
    /// Its id.
    pub token: String,
    pub label: Option<String>,
    #[schema(value_type = String)]
    pub address: IpAddr,
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let label = self.label.as_ref().map(|label| format!(" {label:?}")).unwrap_or_default();
        write!(f, "the owner{label} (token {}, from {})", self.token, self.address)
    }
}
