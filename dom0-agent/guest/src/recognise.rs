//! Finds the profile that fits a guest's running kernel.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use xfilter_profiles::{
    Error as KernelError, FileError, Image, Library, ModuleWatch, Names, Placed, Profile, Tables,
    btf_files,
};

use crate::hardware::Ram;
use crate::{Error, Guest, Hardware, Reader};

/// Where a profile may come from, in the order that they are tried.
#[derive(Clone)]
pub struct Sources {
    /// The one that fitted this guest before. One guest's word about a kernel is never taken for another's.
    pub last: Option<(Arc<Profile>, Source)>,
    /// The guest's own kallsyms and BTF.
    pub guest_ram: bool,
    pub library: Option<Library>,
    pub btf_folder: Option<PathBuf>,
    pub reader: Reader,
}

impl Default for Sources {
    fn default() -> Self {
        Self {
            last: None,
            guest_ram: true,
            library: None,
            btf_folder: None,
            reader: Reader::default(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    GuestRam,
    Stored(String),
    /// With the guest's own symbols.
    BtfFile {
        path: PathBuf,
        basis: Box<Basis>,
    },
}

/// What led to a BTF file: the folder, and when the file and the stored profiles last changed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Basis(Option<PathBuf>, [Option<SystemTime>; 2]);

impl Sources {
    fn basis_of(&self, file: &Path) -> Box<Basis> {
        let modified = file.metadata().and_then(|it| it.modified()).ok();
        Box::new(Basis(
            self.btf_folder.clone(),
            [modified, self.library.as_ref().and_then(Library::modified)],
        ))
    }

    /// An operator may have corrected it.
    fn has_outdated(&self, source: &Source) -> bool {
        matches!(source, Source::BtfFile { path, basis } if *basis != self.basis_of(path))
    }
}

/// How a profile fares against a running kernel.
pub struct Trial {
    pub source: Source,
    pub outcome: Result<(), String>,
    /// The entries in which it disagrees with the guest's own tables, if the guest has any.
    pub differences: Option<Vec<String>>,
}

/// Reading a kernel's constants or a BTF file takes much memory, so a host full of guests takes turns.
static TABLES: Mutex<()> = Mutex::new(());
static FILES: Mutex<()> = Mutex::new(());

/// A guest that makes its turn last cannot keep the others waiting.
fn take_turn(at: &Mutex<()>) -> Option<MutexGuard<'_, ()>> {
    at.try_lock_for(Duration::from_secs(1))
}

fn running_image<'a>(machine: &mut dyn Hardware, ram: &'a dyn Ram) -> Result<Image<'a>, Error> {
    let image =
        machine.page_tables()?.into_iter().find_map(|paging| Image::locate(ram, paging).ok());
    Ok(image.ok_or(KernelError::NoKernel)?)
}

type Fitted = (Arc<Profile>, Source, Placed);
/// A profile that claims to be for the kernel, or why it could not be made.
type Candidate = (Result<Profile, String>, Source);

struct Running<'a> {
    image: &'a Image<'a>,
    ram: &'a dyn Ram,
    /// `None` if they must not be read.
    tables: Option<Result<Tables, KernelError>>,
    /// The profile that they give alone.
    own: Option<Result<Profile, KernelError>>,
}

impl<'a> Running<'a> {
    fn new(image: &'a Image<'a>, ram: &'a dyn Ram, may_read_tables: bool) -> Self {
        let (_turn, names) = (take_turn(&TABLES), Names::own());
        let tables = may_read_tables.then(|| Tables::read(image, &names));
        let own = tables.as_ref().map(|it| it.as_ref().map_err(Clone::clone)?.profile(&names));
        Self { image, ram, tables, own }
    }

    fn tables(&self) -> Option<&Tables> {
        self.tables.as_ref()?.as_ref().ok()
    }

    fn place(&self, profile: &Profile) -> Result<Placed, KernelError> {
        profile.place(self.image, self.ram.end())
    }

    fn fit(&self, (profile, source): Candidate) -> Result<Fitted, Error> {
        let placed = profile.and_then(|it| Ok((self.place(&it).map_err(|e| e.to_string())?, it)));
        match placed {
            Ok((placed, profile)) => Ok((profile.into(), source, placed)),
            Err(cause) => Err(Error::Refused { profile: source, cause }),
        }
    }

    /// Those that go by a release alone, or cannot be read, claim it by their name.
    fn stored(&self, library: Option<&Library>) -> Vec<Candidate> {
        let is_for = |release: &str| self.tables().filter(|it| it.release() == release);
        let for_it = |(name, profile): (String, Result<Profile, FileError>)| {
            let profile = match profile {
                Err(error) => is_for(&name).map(|_| Err(error.to_string()))?,
                Ok(types) if types.has_only_types() => {
                    is_for(&types.build.release)?.complete(types).map_err(|error| error.to_string())
                }
                Ok(whole) => {
                    let is_named =
                        whole.build.banner.is_none() && is_for(&whole.build.release).is_some();
                    Ok((is_named || whole.identifies(self.image)).then_some(whole)?)
                }
            };
            Some((profile, Source::Stored(name)))
        };
        let all = library.and_then(|library| library.profiles().ok()).unwrap_or_default();
        all.into_iter().filter_map(for_it).collect()
    }

    fn in_folder(&self, sources: &Sources) -> Result<Vec<Candidate>, Error> {
        let (Some(folder), Some(tables), Some(Err(KernelError::NoBtf))) =
            (&sources.btf_folder, self.tables(), &self.own)
        else {
            return Ok(Vec::new());
        };
        let files = btf_files(folder, tables.release());
        let files = files.map_err(|cause| Error::BtfFolder { folder: folder.clone(), cause })?;
        let read = |path: PathBuf| {
            let (_turn, basis) = (take_turn(&FILES), sources.basis_of(&path));
            let profile =
                Profile::from_btf(&path, tables.release()).and_then(|it| Ok(tables.complete(it)?));
            (profile.map_err(|error| error.to_string()), Source::BtfFile { path, basis })
        };
        Ok(files.into_iter().map(read).collect())
    }

    fn choose(&self, sources: &Sources) -> Result<Fitted, Error> {
        let own = self.own.clone().map(|own| own.and_then(|it| Ok((self.place(&it)?, it))));
        let mut failure = match (own, self.tables()) {
            (Some(Ok((placed, profile))), _) => {
                return Ok((profile.into(), Source::GuestRam, placed));
            }
            (Some(Err(KernelError::NoBtf)), Some(tables)) => Error::NoTypes {
                release: tables.release().into(),
                folder: sources.btf_folder.clone(),
            },
            (own, _) => Error::NoProfile(own.and_then(Result::err)),
        };
        let mut fit = |candidate| self.fit(candidate).map_err(|refusal| failure = refusal).ok();
        if let Some(found) = self.stored(sources.library.as_ref()).into_iter().find_map(&mut fit) {
            return Ok(found);
        }
        let files = self.in_folder(sources)?;
        let mut fitting: Vec<_> = files.into_iter().filter_map(fit).collect();
        // Two builds can have one release, and the check against the guest does not test every offset.
        let offsets = |(it, ..): &Fitted| (it.layout.clone(), it.widths.clone());
        if let Some([one, other]) = fitting.windows(2).find(|it| offsets(&it[0]) != offsets(&it[1]))
        {
            return Err(Error::SeveralFit(one.1.clone(), other.1.clone()));
        }
        fitting.pop().ok_or(failure)
    }
}

fn choose(sources: &Sources, image: &Image<'_>, ram: &dyn Ram) -> Result<Fitted, Error> {
    image.require_sealed()?;
    if let Some((profile, source)) = sources.last.clone()
        && !sources.has_outdated(&source)
        && let Ok(placed) = profile.place(image, ram.end())
    {
        return Ok((profile, source, placed));
    }
    Running::new(image, ram, sources.guest_ram).choose(sources)
}

pub fn recognise(machine: &mut dyn Hardware, sources: &Sources) -> Result<Guest, Error> {
    let ram = machine.ram(sources.reader)?;
    let (profile, source, placed) = choose(sources, &running_image(machine, &*ram)?, &*ram)?;
    // The first page tables may have been freed while they were read, so a second look must agree.
    if !placed.is_at(&running_image(machine, &*ram)?) {
        return Err(KernelError::NoKernel.into());
    }
    ram.shed();
    let mut guest = Guest::new(ram, profile, source, placed).ok_or(KernelError::NoKernel)?;
    if sources.guest_ram {
        guest.modules = ModuleWatch::new(&guest.kernel.profile);
        guest.learn_modules();
    }
    if sources.reader == Reader::Fastest
        && let Some(hypercall) = machine.hypercall()
    {
        guest.look_up_through(hypercall);
    }
    Ok(guest)
}

/// Tries the guest's own profile, and each other one that claims to be for its kernel.
pub fn verify(machine: &mut dyn Hardware, sources: &Sources) -> Result<Vec<Trial>, Error> {
    let ram = machine.ram(sources.reader)?;
    let image = running_image(machine, &*ram)?;
    let running = Running::new(&image, &*ram, true);
    let own =
        running.own.clone().map(|own| (own.map_err(|error| error.to_string()), Source::GuestRam));
    let reference = own.as_ref().and_then(|(own, _)| own.clone().ok());
    let trial = |(profile, source): Candidate| Trial {
        differences: reference
            .as_ref()
            .zip(profile.as_ref().ok().filter(|_| source != Source::GuestRam))
            .map(|(own, other)| own.differences(other)),
        outcome: profile.and_then(|it| running.place(&it).map(drop).map_err(|e| e.to_string())),
        source,
    };
    let (stored, files) = (running.stored(sources.library.as_ref()), running.in_folder(sources)?);
    Ok(own.into_iter().chain(stored).chain(files).map(trial).collect())
}

impl std::fmt::Display for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::GuestRam => f.write_str("guest RAM"),
            Self::Stored(name) => f.write_str(name),
            Self::BtfFile { path, .. } => {
                f.write_str(&xfilter_inspector::printable(path.as_os_str().as_encoded_bytes()))
            }
        }
    }
}
