//! What is known of one kernel build, and its placement in one boot.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use xfilter_inspector::sys::{self, xf_profile};
use xfilter_inspector::{AddressSpace, GuestPhys, GuestVirt, Inspector, Paging, printable};

use crate::schema::{self, Names, Need, name};
use crate::{Btf, Error, Image, u32_at};

pub(crate) const MAX_BANNER_BYTES: usize = 512;
pub(crate) const MAX_NOTES_BYTES: u64 = 64 << 10;
/// No kernel struct comes near this.
const MAX_OFFSET_BITS: u64 = 8 << 20;

/// Which kernel a profile is for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Build {
    /// As `uname -r` prints it.
    pub release: String,
    pub banner: Option<String>,
    pub build_id: Option<String>,
}

impl Build {
    pub(crate) fn new(banner: String, build_id: Option<String>) -> Self {
        Self {
            release: banner.split(' ').nth(2).unwrap_or_default().into(),
            banner: Some(banner),
            build_id,
        }
    }

    /// By the most exact mark that both have.
    fn is(&self, other: &Self) -> bool {
        let by_id = self.build_id.as_ref().zip(other.build_id.as_ref());
        let by_banner = self.banner.as_ref().zip(other.banner.as_ref());
        by_id.or(by_banner).map_or(self.release == other.release, |(ours, theirs)| ours == theirs)
    }
}

/// Keyed by the kernel's own names, so that it holds whatever the inspector makes of them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    #[serde(flatten)]
    pub build: Build,
    /// Bytes from the start of the image. With none, they are taken from the guest.
    pub symbols: BTreeMap<String, u64>,
    /// In bits: offsets of members, and sizes of structs.
    pub layout: BTreeMap<String, u64>,
    /// In bits, of the members that are narrower than a pointer.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub widths: BTreeMap<String, u64>,
}

/// A profile fitted to a running kernel.
#[derive(Clone, Copy)]
pub struct Placed {
    pub inspector: xf_profile,
    image: (u64, GuestVirt, GuestPhys),
    pub jiffies: GuestVirt,
    pub system_state: GuestVirt,
    pub end_of_ram: GuestVirt,
    pub boot_mark: GuestVirt,
}

impl Placed {
    /// Where the kernel's image starts.
    pub fn text(&self) -> GuestVirt {
        self.image.1
    }

    /// Whether a vCPU's page tables still lead to this kernel.
    pub fn is_at(&self, image: &Image<'_>) -> bool {
        self.image == image.location()
    }
}

impl Profile {
    /// It has no symbols.
    pub(crate) fn of_types(build: Build, btf: &Btf<'_>, names: &Names) -> Result<Self, Error> {
        let (symbols, layout, widths) = Default::default();
        let mut profile = Self { build, symbols, layout, widths };
        profile.add_types(btf, names);
        profile.fields().map(|_| profile)
    }

    /// Adds those that it lacks.
    pub(crate) fn add_types(&mut self, btf: &Btf<'_>, names: &Names) {
        for path in &names.layout {
            let found = match btf.size(path) {
                _ if self.layout.contains_key(path) => None,
                Some(bytes) => Some((8 * u64::from(bytes), None)),
                None => btf.member(path).map(|member| (member.offset, member.width)),
            };
            if let Some((bits, width)) = found {
                self.layout.insert(path.clone(), bits);
                self.widths.extend(width.filter(|it| *it < 64).map(|it| (path.clone(), it)));
            }
        }
    }

    pub(crate) fn with_symbols(self, symbols: BTreeMap<String, u64>) -> Result<Self, Error> {
        let profile = Self { symbols, ..self };
        profile.resolve(GuestVirt(0)).map(|_| profile)
    }

    pub fn has_only_types(&self) -> bool {
        self.symbols.is_empty()
    }

    /// The symbols and members that the two place differently.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        let pairs = [(&self.symbols, &other.symbols), (&self.layout, &other.layout)];
        let differing = pairs.into_iter().flat_map(|(ours, theirs)| {
            ours.iter().filter(|(name, at)| theirs.get(*name).is_some_and(|its| its != *at))
        });
        differing.map(|(name, _)| name.clone()).collect()
    }

    /// A stored profile may have no widths. A member then ends, at the latest, where the next begins.
    fn width(&self, path: &str) -> u64 {
        let gap = || {
            let (start, within) = (self.bits(path)?, &path[..=path.find('.')?]);
            let others =
                self.layout.iter().filter(|(it, at)| it.starts_with(within) && **at > start);
            others.map(|(_, at)| at - start).min()
        };
        self.widths.get(path).copied().or_else(gap).unwrap_or(u64::MAX)
    }

    /// The inspector's.
    pub(crate) fn fields(&self) -> Result<[u32; sys::XF_FIELD_COUNT as usize], Error> {
        let mut fields = [sys::XF_ABSENT; _];
        for (field, need, entry) in schema::FIELDS {
            let (choices, width) = schema::field_choices(entry);
            let unit = if schema::IN_BITS.contains(&field) { 1 } else { 8 };
            let offset = match choices.split('|').find_map(|path| Some((path, self.bits(path)?))) {
                Some((path, _)) if width > 0 && self.width(path) < width => {
                    Err(Error::Narrow(path))
                }
                Some((_, bits)) if bits % unit == 0 => {
                    u32::try_from(bits / unit).or(Err(Error::Lacks(choices)))
                }
                _ => Err(Error::Lacks(choices)),
            };
            match offset {
                Ok(offset) => fields[field as usize] = offset,
                Err(error) if need == Need::Required => return Err(error),
                Err(_) => {}
            }
        }
        Ok(fields)
    }

    /// The first of the choices that it has.
    pub(crate) fn bytes(&self, choices: &str) -> Option<u32> {
        choices.split('|').find_map(|path| (self.bits(path)? / 8).try_into().ok())
    }

    pub(crate) fn bits(&self, path: &str) -> Option<u64> {
        self.layout.get(path).copied().filter(|bits| *bits < MAX_OFFSET_BITS)
    }

    pub(crate) fn address(
        &self,
        text: GuestVirt,
        choices: &'static str,
    ) -> Result<GuestVirt, Error> {
        let choose = |(name, member): (&str, Option<&str>)| {
            Some(
                text + *self.symbols.get(name)?
                    + member.map_or(Some(0), |member| self.bits(member))? / 8,
            )
        };
        schema::symbol_choices(choices).find_map(choose).ok_or(Error::Lacks(choices))
    }

    /// The inspector's profile, all but its paging, for an image that starts at `text`.
    pub fn resolve(&self, text: GuestVirt) -> Result<xf_profile, Error> {
        let (version, field) = (sys::XF_PROFILE_VERSION, self.fields()?);
        let mut resolved = xf_profile { version, field, ..xf_profile::default() };
        for (symbol, need, choices) in schema::SYMBOLS {
            resolved.symbol[symbol as usize] = match (self.address(text, choices), need) {
                (Err(error), Need::Required) => return Err(error),
                (Err(error), Need::Unless(other)) if field[other as usize] == sys::XF_ABSENT => {
                    return Err(error);
                }
                (address, _) => address.map_or(0, |address| address.0),
            };
        }
        Ok(resolved)
    }

    /// Whether this is the build that runs. Its banner must lie exactly where the profile says.
    pub fn identifies(&self, image: &Image<'_>) -> bool {
        let at = |name| self.address(image.start, name).ok();
        let running_id = || {
            let (start, stop) = (at(name::NOTES[0])?, at(name::NOTES[1])?);
            build_id(
                &image.constants(start, stop.0.checked_sub(start.0)?.min(MAX_NOTES_BYTES))?.bytes,
            )
        };
        let banner = at(name::BANNER).and_then(|at| banner_at(image, at));
        banner.is_some_and(|banner| self.build.is(&Build::new(banner, running_id())))
    }

    /// Fits the profile to the running kernel, and checks that it reads sense there. Without
    /// `ram_end`, RAM is taken to lie in no order.
    pub fn place(&self, image: &Image<'_>, ram_end: Option<GuestPhys>) -> Result<Placed, Error> {
        image.require_sealed()?;
        if !self.identifies(image) {
            return Err(Error::Misfit("it is for another build"));
        }
        let mut inspector = self.resolve(image.start)?;
        // A vCPU's root belongs to a process and goes with it. The kernel's own stays.
        let root = image.space().translate(self.address(image.start, name::PAGE_ROOT)?).phys;
        inspector.paging = Paging { root: root.map_or(0, |root| root.0), ..image.paging };
        let space = AddressSpace { memory: image.memory(), paging: inspector.paging };
        if space.translate(image.start).phys != Some(image.start_phys) {
            return Err(Error::Misfit("its page tables do not map the kernel"));
        }

        // Tasks come from the slab, which lies in the direct map.
        let tasks = GuestVirt(inspector.symbol[sys::XF_INIT_TASK as usize])
            + inspector.field[sys::XF_TASK_TASKS as usize].into();
        let first_task = space.word(tasks).unwrap_or(0);
        let phys = space
            .translate(GuestVirt(first_task))
            .phys
            .ok_or(Error::Misfit("the process list leads nowhere"))?;
        if let Some(end) = ram_end {
            (inspector.direct_map, inspector.direct_map_size) =
                (first_task.wrapping_sub(phys.0), end.0);
        }
        if !Inspector::new(inspector).profile_fits(space.memory) {
            return Err(Error::Misfit("processes and sockets are not where it says"));
        }

        Ok(Placed {
            inspector,
            image: image.location(),
            jiffies: self.address(image.start, name::JIFFIES)?,
            system_state: self.address(image.start, name::SYSTEM_STATE)?,
            end_of_ram: self.address(image.start, name::END_OF_RAM)?,
            boot_mark: self.address(image.start, name::BOOT_MARK)?,
        })
    }
}

pub(crate) fn banner_at(image: &Image<'_>, at: GuestVirt) -> Option<String> {
    banner(&image.constants(at, MAX_BANNER_BYTES as u64)?.bytes)
}

pub(crate) fn banner(bytes: &[u8]) -> Option<String> {
    let line = bytes[..bytes.len().min(MAX_BANNER_BYTES)]
        .split(|byte| matches!(byte, 0 | b'\n'))
        .next()?;
    line.starts_with(b"Linux version ").then(|| printable(line))
}

/// The GNU build id among ELF notes, in hexadecimal.
pub(crate) fn build_id(mut notes: &[u8]) -> Option<String> {
    const GNU_BUILD_ID: u32 = 3;
    loop {
        let (name_size, size) = (u32_at(notes, 0)? as usize, u32_at(notes, 4)? as usize);
        let (name, rest) = notes.get(12..)?.split_at_checked(name_size.next_multiple_of(4))?;
        if name == b"GNU\0" && u32_at(notes, 8)? == GNU_BUILD_ID && size <= 64 {
            return Some(hex::encode(rest.get(..size)?));
        }
        notes = rest.get(size.next_multiple_of(4)..)?;
    }
}
