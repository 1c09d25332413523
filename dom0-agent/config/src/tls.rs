//! Loads the certificates and keys that the configuration names.

use std::path::Path;

use anyhow::{Result, anyhow};
use openssl::error::ErrorStack;
use openssl::ssl::{SslContextBuilder, SslFiletype};
use openssl::x509::store::X509StoreBuilder;

pub fn present(tls: &mut SslContextBuilder, certificate: &Path, key: &Path) -> Result<()> {
    tls.set_certificate_chain_file(certificate).map_err(|cause| unusable(certificate, &cause))?;
    let loaded = tls.set_private_key_file(key, SslFiletype::PEM);
    loaded.and_then(|()| tls.check_private_key()).map_err(|cause| unusable(key, &cause))
}

/// In place of the system's authorities, and not beside them.
pub fn trust_only(tls: &mut SslContextBuilder, authority: &Path) -> Result<()> {
    tls.set_cert_store(X509StoreBuilder::new()?.build());
    tls.set_ca_file(authority).map_err(|cause| unusable(authority, &cause))
}

fn unusable(path: &Path, cause: &ErrorStack) -> anyhow::Error {
    let reason = cause.errors().first().and_then(|error| error.reason());
    match std::fs::File::open(path) {
        Err(cause) => anyhow!("cannot read {path:?}: {cause}"),
        Ok(_) => {
            anyhow!("cannot use {path:?}, which should be PEM: {}", reason.unwrap_or("it is empty"))
        }
    }
}
