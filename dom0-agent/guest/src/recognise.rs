//! Finds the profile that fits a guest's running kernel.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use xfilter_profiles::{Error as KernelError, Image, Library, Names, Placed, Profile};

use crate::hardware::Ram;
use crate::{Error, Guest, Hardware, Reader};

/// Reading a profile copies the kernel's constants, so a host full of guests takes turns.
static DISCOVERY: Mutex<()> = Mutex::new(());

/// Where a profile may come from, in the order that they are tried.
#[derive(Clone)]
pub struct Sources {
    /// The one that fitted this guest before. One guest's word about a kernel is never taken for another's.
    pub last: Option<(Arc<Profile>, Source)>,
    /// The guest's own kallsyms and BTF.
    pub guest_ram: bool,
    pub library: Option<Library>,
    pub reader: Reader,
}

impl Default for Sources {
    fn default() -> Self {
        Self { last: None, guest_ram: true, library: None, reader: Reader::default() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    GuestRam,
    Stored(String),
}

/// How a profile fares against a running kernel.
pub struct Trial {
    pub source: Source,
    pub outcome: Result<(), KernelError>,
    /// The entries in which it disagrees with the guest's own tables, if the guest has any.
    pub differences: Option<Vec<String>>,
}

fn running_image<'a>(machine: &mut dyn Hardware, ram: &'a dyn Ram) -> Result<Image<'a>, Error> {
    let image =
        machine.page_tables()?.into_iter().find_map(|paging| Image::locate(ram, paging).ok());
    Ok(image.ok_or(KernelError::NoKernel)?)
}

fn discover(image: &Image<'_>) -> Result<Profile, KernelError> {
    // A guest that makes its turn last cannot keep the others waiting.
    let _turn = DISCOVERY.try_lock_for(Duration::from_secs(1));
    Profile::discover(image, &Names::own())
}

/// The stored profiles that claim to be for this kernel. `profile list` reports unreadable ones.
fn stored_for(library: Option<&Library>, image: &Image<'_>) -> Vec<(Profile, Source)> {
    let all = library.and_then(|library| library.profiles().ok()).unwrap_or_default();
    let readable =
        all.into_iter().filter_map(|(name, profile)| Some((profile.ok()?, Source::Stored(name))));
    readable.filter(|(profile, _)| profile.identifies(image)).collect()
}

fn choose(
    sources: &Sources,
    image: &Image<'_>,
    ram: &dyn Ram,
) -> Result<(Arc<Profile>, Source, Placed), Error> {
    image.require_sealed()?;
    let fit = |profile: Arc<Profile>, source| {
        profile.place(image, ram.end()).map(|placed| (profile, source, placed))
    };
    if let Some(Ok(found)) = sources.last.clone().map(|(profile, source)| fit(profile, source)) {
        return Ok(found);
    }
    let mut failure = Error::NoProfile(None);
    if sources.guest_ram {
        match discover(image).and_then(|profile| fit(Arc::new(profile), Source::GuestRam)) {
            Ok(found) => return Ok(found),
            Err(cause) => failure = Error::NoProfile(Some(cause)),
        }
    }
    for (profile, source) in stored_for(sources.library.as_ref(), image) {
        match (fit(Arc::new(profile), source.clone()), source) {
            (Ok(found), _) => return Ok(found),
            (Err(cause), Source::Stored(name)) => failure = Error::Refused { name, cause },
            (Err(_), Source::GuestRam) => {}
        }
    }
    Err(failure)
}

pub fn recognise(machine: &mut dyn Hardware, sources: &Sources) -> Result<Guest, Error> {
    let ram = machine.ram(sources.reader)?;
    let image = running_image(machine, &*ram)?;
    let (mut profile, source, placed) = choose(sources, &image, &*ram)?;
    if sources.guest_ram && profile.awaits_virtio() && ram.in_qemu().is_some() {
        let _turn = DISCOVERY.try_lock_for(Duration::from_secs(1));
        profile = profile.with_virtio(&image, &placed).map_or(profile, Arc::new);
    }
    // The first page tables may have been freed while they were read, so a second look must agree.
    if !placed.is_at(&running_image(machine, &*ram)?) {
        return Err(KernelError::NoKernel.into());
    }
    ram.shed();
    let mut guest = Guest::new(ram, profile, source, placed).ok_or(KernelError::NoKernel)?;
    if sources.reader == Reader::Fastest
        && let Some(hypercall) = machine.hypercall()
    {
        guest.look_up_through(hypercall);
    }
    Ok(guest)
}

/// Tries the guest's own profile, and each stored one that claims to be for its kernel.
pub fn verify(
    machine: &mut dyn Hardware,
    reader: Reader,
    library: &Library,
) -> Result<Vec<Trial>, Error> {
    let ram = machine.ram(reader)?;
    let image = running_image(machine, &*ram)?;
    let place = |profile: &Profile| profile.place(&image, ram.end()).map(drop);
    let own = discover(&image);
    let first = Trial {
        source: Source::GuestRam,
        outcome: own.clone().and_then(|own| place(&own)),
        differences: None,
    };
    let stored = stored_for(Some(library), &image).into_iter().map(|(profile, source)| Trial {
        source,
        outcome: place(&profile),
        differences: own.as_ref().ok().map(|own| own.differences(&profile)),
    });
    Ok([first].into_iter().chain(stored).collect())
}
