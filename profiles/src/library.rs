//! A folder of profile files.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use xfilter_inspector::{GuestVirt, printable};

use crate::Profile;
use crate::offline::read_at_most;

const FORMAT: u32 = 1;
const MAX_FILE_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is not a profile: {}", printable(.0.to_string().as_bytes()))]
    Syntax(serde_json::Error),
    #[error("it has format {0}, and this xFilter reads format {FORMAT}")]
    Format(u32),
    #[error("its names hold control characters")]
    Unprintable,
    #[error(transparent)]
    Incomplete(#[from] crate::Error),
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

#[derive(Deserialize)]
struct Anything {}

impl Profile {
    pub fn to_json(&self) -> serde_json::Value {
        serde_json::json!(Versioned { format: FORMAT, content: self })
    }

    pub fn read(path: &Path) -> Result<Self, FileError> {
        let bytes = read_at_most(fs::File::open(path)?, MAX_FILE_BYTES)?;
        let text = encoding_rs::UTF_8.decode(&bytes).0;
        let bytes = text.as_bytes();
        match serde_json::from_slice::<Versioned<Anything>>(bytes)
            .map_err(FileError::Syntax)?
            .format
        {
            FORMAT => {}
            other => return Err(FileError::Format(other)),
        }
        let profile =
            serde_json::from_slice::<Versioned<Self>>(bytes).map_err(FileError::Syntax)?.content;
        let build = &profile.build;
        let texts = build.banner.iter().chain(&build.build_id).chain([&build.release]);
        if texts
            .chain(profile.symbols.keys())
            .chain(profile.layout.keys())
            .any(|text| printable(text.as_bytes()) != *text)
        {
            return Err(FileError::Unprintable);
        }
        if profile.has_only_types() {
            profile.fields().map(drop)
        } else {
            profile.resolve(GuestVirt(0)).map(drop)
        }?;
        Ok(profile)
    }

    /// A reader sees the old file or the whole new one.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        let path = std::path::absolute(path)?;
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
        writeln!(file, "{:#}", self.to_json())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    }
}

#[derive(Clone, Debug)]
pub struct Library(pub PathBuf);

impl Library {
    pub fn path_of(&self, name: &str) -> PathBuf {
        self.0.join(format!("{name}.json"))
    }

    /// Files it under its release and the start of its build id.
    pub fn add(&self, profile: &Profile) -> io::Result<PathBuf> {
        let id = profile.build.build_id.as_ref().map(|id| format!("-{id:.8}")).unwrap_or_default();
        let name = format!("{}{id}", profile.build.release)
            .replace(|c: char| !c.is_ascii_alphanumeric() && !"+-._".contains(c), "_");
        fs::create_dir_all(&self.0)?;
        profile.write(&self.path_of(&name)).map(|()| self.path_of(&name))
    }

    /// By name. A missing folder is an empty one.
    pub fn profiles(&self) -> io::Result<Vec<(String, Result<Profile, FileError>)>> {
        let entries = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        paths.retain(|path| {
            path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
        });
        paths.sort();
        let name = |path: &Path| printable(path.file_stem().unwrap_or_default().as_encoded_bytes());
        Ok(paths.iter().map(|path| (name(path), Profile::read(path))).collect())
    }

    /// Changes when a profile is added or removed.
    pub fn modified(&self) -> Option<SystemTime> {
        fs::metadata(&self.0).and_then(|folder| folder.modified()).ok()
    }
}
