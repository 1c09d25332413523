//! Tokens, each of which lets an owner see one VM's incidents and lift its generated rules.

use std::time::Duration;

use anyhow::{Result, bail};
use jiff::Timestamp;
use uuid::Uuid;
use xfilter_model::{Refusal, Scope};
use xfilter_state::clock;

use crate::keys::{Folder, STATE, TOKENS, Token as Stored, encode};
use crate::replica::Edit;
use crate::{Directory, RuleStore, random_hex};

const PREFIX: &str = "xft_";
const MAX_PER_VM: usize = 100;
const MAX_LABEL_CHARS: usize = 100;
const DEFAULT_LIFETIME_SECS: u64 = 30 * 86_400;
const LONGEST_LIFETIME_SECS: u64 = 366 * 86_400;
const ID_DIGITS: usize = 16;

#[derive(Clone, Debug)]
pub struct Token {
    pub id: String,
    pub vm: String,
    pub uuid: Uuid,
    pub label: Option<String>,
    pub created: Timestamp,
    pub expires: Timestamp,
    pub by: String,
}

/// Whoever has shown a valid token.
#[derive(Clone)]
pub struct Bearer {
    pub uuid: Uuid,
    pub token: String,
    pub label: Option<String>,
}

fn digest(secret: &str) -> String {
    hex::encode(openssl::sha::sha256(secret.as_bytes()))
}

fn key(uuid: Uuid, id: &str) -> String {
    Scope::Vm(uuid).key(&format!("{TOKENS}{id}"))
}

impl dyn RuleStore {
    fn all_tokens(&self, pattern: &str, directory: &Directory) -> Result<Vec<Token>> {
        let shown = |(scope, leaf, token): (Scope, String, Stored)| {
            let (Scope::Vm(uuid), Stored { label, created, expires, by, .. }) = (scope, token)
            else {
                return None;
            };
            let id = leaf.strip_prefix(TOKENS).filter(|id| is_id(id))?.into();
            Some(Token { id, vm: directory.name_of(uuid), uuid, label, created, expires, by })
        };
        Ok(self.in_force().replica.find_decoded(pattern)?.into_iter().filter_map(shown).collect())
    }

    /// Those that have not expired, oldest first.
    pub fn tokens(&self, vm: Option<&str>) -> Result<Vec<Token>> {
        let directory = self.directory()?;
        let pattern = match vm {
            Some(name) => key(directory.find_with_uuid(name)?.1, "*"),
            None => format!("{STATE}vms/*/{TOKENS}*"),
        };
        let mut tokens = self.all_tokens(&pattern, &directory)?;
        tokens.retain(|token| token.expires > clock::now());
        tokens.sort_by_key(|token| token.created);
        Ok(tokens)
    }

    /// Returns the secret, which is not stored, and a warning.
    pub fn issue_token(
        &self,
        vm: &str,
        ttl_secs: Option<u64>,
        label: Option<String>,
        by: &str,
    ) -> Result<(String, Token, Option<String>)> {
        let (directory, now) = (self.directory()?, clock::now());
        let (vm, uuid) = directory.find_with_uuid(vm)?;
        let secs = ttl_secs.unwrap_or(DEFAULT_LIFETIME_SECS);
        if !(1..=LONGEST_LIFETIME_SECS).contains(&secs) {
            bail!(Refusal::Invalid("a token lasts from a second to 366 days".into()));
        }
        let is_unfit =
            |it: &String| it.chars().count() > MAX_LABEL_CHARS || it.contains(char::is_control);
        if label.as_ref().is_some_and(is_unfit) {
            bail!(Refusal::Invalid(format!(
                "a label is one line of at most {MAX_LABEL_CHARS} characters"
            )));
        }

        let (expired, live): (Vec<_>, Vec<_>) = self
            .all_tokens(&key(uuid, "*"), &directory)?
            .into_iter()
            .partition(|it| it.expires <= now);
        if live.len() >= MAX_PER_VM {
            bail!(Refusal::Conflict(format!("{} has {MAX_PER_VM} tokens; revoke some", vm.name)));
        }
        let secret = format!("{PREFIX}{}_{}", uuid.simple(), random_hex::<32>());
        let (sha256, expires, by) =
            (digest(&secret), now + Duration::from_secs(secs), self.sign(by));
        let id = sha256[..ID_DIGITS].to_owned();
        let stored = Stored { sha256, label: label.clone(), created: now, expires, by: by.clone() };
        let mut edits = vec![Edit::put(key(uuid, &id), encode(&stored))];
        edits.extend(expired.iter().map(|token| Edit::delete(key(uuid, &token.id))));
        let warning = self.write(uuid, &edits, &|| Ok(()))?;
        Ok((secret, Token { id, vm: vm.name, uuid, label, created: now, expires, by }, warning))
    }

    /// Returns a warning too.
    pub fn revoke_token(&self, id: &str) -> Result<(Token, Option<String>)> {
        let id = id.to_lowercase();
        // What is no id may be the token itself, which must not be echoed into logs.
        if !is_id(&id) {
            bail!(Refusal::Invalid("that is not a token's id; see xfilter token list".into()));
        }
        let found = self.all_tokens(&format!("{STATE}vms/*/{TOKENS}{id}"), &self.directory()?)?;
        let Some(token) = found.first().cloned() else {
            bail!(Refusal::NotFound(format!("there is no token {id}; see xfilter token list")));
        };

        let edits: Vec<_> = found.iter().map(|it| Edit::delete(key(it.uuid, &id))).collect();
        let warning = self.write(token.uuid, &edits, &|| Ok(()))?;
        Ok((token, warning))
    }

    pub fn bearer(&self, secret: &str) -> Result<Option<Bearer>> {
        let vm = secret.strip_prefix(PREFIX).and_then(|rest| Uuid::try_parse(rest.get(..32)?).ok());
        let (Some(uuid), sha256) = (vm, digest(secret)) else { return Ok(None) };
        let id = &sha256[..ID_DIGITS];
        let token: Option<Stored> = self.in_force().replica.decoded(&key(uuid, id))?;
        let token = token.filter(|token| token.sha256 == sha256 && token.expires > clock::now());
        Ok(token.map(|token| Bearer { uuid, token: id.into(), label: token.label }))
    }
}

fn is_id(text: &str) -> bool {
    text.len() == ID_DIGITS && text.chars().all(|c| c.is_ascii_hexdigit())
}
