//! Where guests' kernels are described, if they do not describe themselves.

use std::path::PathBuf;

use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Profiles {
    /// Of BTF files, named by their kernels' releases.
    pub btf: Option<Folder>,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Folder(pub PathBuf);

impl TryFrom<String> for Folder {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        crate::FilePath::try_from(text)
            .map(|it| Self(it.0))
            .or(Err("expected a folder's absolute path"))
    }
}
