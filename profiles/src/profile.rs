//! What is known of one kernel build, and its placement in one boot.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::{Deserialize, Serialize};
use xfilter_inspector::sys::{self, xf_profile};
use xfilter_inspector::{AddressSpace, GuestPhys, GuestVirt, Inspector, Paging, printable};

use crate::btf::MAX_BTF_BYTES;
use crate::schema::{self, Names, Need, name};
use crate::{Btf, Error, Image, u32_at};

pub(crate) const MAX_BANNER_BYTES: usize = 512;
const MAX_NOTES_BYTES: u64 = 64 << 10;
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
    /// Bytes from the start of the image.
    pub symbols: BTreeMap<String, u64>,
    /// In bits: offsets of members, and sizes of structs.
    pub layout: BTreeMap<String, u64>,
}

/// Picks the symbols that a profile needs out of a kernel's many.
pub(crate) struct Symbols<'a> {
    names: &'a Names,
    found: HashMap<&'a [u8], Option<(bool, GuestVirt)>>,
}

impl<'a> Symbols<'a> {
    pub fn new(names: &'a Names) -> Self {
        Self { names, found: names.symbols.iter().map(|name| (name.as_bytes(), None)).collect() }
    }

    /// Compilers add a dotted part to the name of a local variable, before or after it. Such a name
    /// gives way to an exact one, and counts only for data. Some kernels list global data as code.
    pub fn offer(&mut self, is_code: bool, name: &[u8], address: GuestVirt) {
        if is_code && name.contains(&b'.') {
            return;
        }
        for part in name.split(|byte| *byte == b'.') {
            let exact = part.len() == name.len();
            if let Some(slot) = self.found.get_mut(part)
                && slot.is_none_or(|(was_exact, _)| exact && !was_exact)
            {
                *slot = Some((exact, address));
            }
        }
    }

    pub fn get(&self, name: &str) -> Option<GuestVirt> {
        self.found.get(name.as_bytes()).copied().flatten().map(|(_, address)| address)
    }
}

/// A profile fitted to a running kernel.
#[derive(Clone, Copy)]
pub struct Placed {
    pub inspector: xf_profile,
    image: (u64, GuestVirt, GuestPhys),
    pub jiffies: GuestVirt,
    pub system_state: GuestVirt,
    pub last_page: GuestVirt,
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
    /// Reads the profile from the kernel's own kallsyms and BTF. `names` must include the own.
    pub fn discover(image: &Image<'_>, names: &Names) -> Result<Self, Error> {
        image.require_sealed()?;
        let mut symbols = Symbols::new(names);
        let found = image.regions().any(|region| {
            region.symbols(|letter, name, address| {
                symbols.offer(b"tTwW".contains(&letter), name, address)
            })
        });
        if !found {
            return Err(Error::NoSymbols);
        }
        let between = |[start, stop]: [&str; 2], limit| {
            let start = symbols.get(start)?;
            let size = symbols.get(stop)?.0.checked_sub(start.0).filter(|size| *size <= limit)?;
            image.constants(start, size).map(|region| region.bytes)
        };
        let btf = between(name::BTF, MAX_BTF_BYTES as u64).ok_or(Error::NoBtf)?;
        let banner = symbols
            .get(name::BANNER)
            .and_then(|at| banner_at(image, at))
            .ok_or(Error::NoSymbols)?;
        let build_id = between(name::NOTES, MAX_NOTES_BYTES).and_then(|notes| build_id(&notes));
        Self::assemble(Build::new(banner, build_id), &symbols, &Btf::parse(&btf)?)
    }

    pub(crate) fn assemble(
        build: Build,
        symbols: &Symbols<'_>,
        btf: &Btf<'_>,
    ) -> Result<Self, Error> {
        let text = symbols.get(name::TEXT).ok_or(Error::Lacks(name::TEXT))?;
        let symbol =
            |name: &str| Some((name.to_owned(), symbols.get(name)?.0.checked_sub(text.0)?));
        let bits = |path: &str| Some((path.to_owned(), measure(btf, path)?));
        let Names { symbols: names, layout: paths } = symbols.names;
        let profile = Self {
            build,
            symbols: names.iter().map(String::as_str).filter_map(symbol).collect(),
            layout: paths.iter().map(String::as_str).filter_map(bits).collect(),
        };
        profile.resolve(text)?;
        Ok(profile)
    }

    /// The symbols and members that only one of the two has, or that they place differently.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        let symbols = schema::symbol_names()
            .filter(|name| *name != name::TASKLIST_LOCK || other.symbols.contains_key(*name))
            .filter(|name| self.symbols.get(*name) != other.symbols.get(*name));
        let layout = schema::type_paths()
            .filter(|path| *path != name::NET_OWNER || other.layout.contains_key(*path))
            .filter(|path| self.layout.get(*path) != other.layout.get(*path));
        symbols.chain(layout).map(str::to_owned).collect::<BTreeSet<_>>().into_iter().collect()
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
        let mut resolved = xf_profile { version: sys::XF_PROFILE_VERSION, ..xf_profile::default() };
        for (symbol, need, choices) in schema::SYMBOLS {
            resolved.symbol[symbol as usize] = match self.address(text, choices) {
                Err(error) if need == Need::Required => return Err(error),
                address => address.map_or(0, |address| address.0),
            };
        }
        for (field, need, choices) in schema::FIELDS {
            let unit = if schema::IN_BITS.contains(&field) { 1 } else { 8 };
            let bits =
                choices.split('|').find_map(|path| self.bits(path)).filter(|bits| bits % unit == 0);
            resolved.field[field as usize] =
                match bits.and_then(|bits| u32::try_from(bits / unit).ok()) {
                    None if need == Need::Required => return Err(Error::Lacks(choices)),
                    offset => offset.unwrap_or(sys::XF_ABSENT),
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
            last_page: self.address(image.start, name::LAST_PAGE)?,
        })
    }
}

/// In bits: a member's offset, or a struct's size.
pub(crate) fn measure(btf: &Btf<'_>, path: &str) -> Option<u64> {
    if path.contains('.') { btf.bit_offset(path) } else { Some(8 * u64::from(btf.size(path)?)) }
}

fn banner_at(image: &Image<'_>, at: GuestVirt) -> Option<String> {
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
