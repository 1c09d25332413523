//! What a running kernel says of itself: its build, its symbols, and its types if it has BTF.

use std::collections::{BTreeMap, HashMap};

use xfilter_inspector::{AddressSpace, GuestVirt, Paging};

use crate::btf::{self, MAX_BTF_BYTES};
use crate::profile::{Build, MAX_NOTES_BYTES, banner_at, build_id};
use crate::schema::{Names, name};
use crate::{Btf, Error, Image, Profile, Region, unlisted};

/// Functions that lead to unlisted variables. Profiles do not keep them.
const INIT_CODE: &str = "_sinittext";
const SOCKET_RELEASE: &str = "sock_close";
/// Each list, and a function that refers to it before any other.
const LISTS: [(&str, &str); 3] = [
    (name::MODULES, "print_modules"),
    (name::MODULE_TYPES, "btf_try_get_module"),
    (name::MODULE_TYPES, "btf_module_notify"),
];

/// Picks the symbols that are wanted out of a kernel's many.
pub(crate) struct Symbols<'a>(HashMap<&'a [u8], Option<(bool, GuestVirt)>>);

impl<'a> Symbols<'a> {
    pub fn new(names: &'a Names) -> Self {
        let functions = LISTS.map(|(_, it)| it).into_iter().chain([INIT_CODE, SOCKET_RELEASE]);
        let all =
            names.symbols.iter().map(String::as_str).chain(functions.map(|it| -> &'a str { it }));
        Self(all.map(|name| (name.as_bytes(), None)).collect())
    }

    /// Compilers add a dotted part to the name of a local variable, before or after it. Such a name
    /// gives way to an exact one. Of code it names a piece, unless it is from clang's linking. Some
    /// kernels list global data as code.
    pub fn offer(&mut self, is_code: bool, name: &[u8], address: GuestVirt) {
        if is_code && name.split(|byte| *byte == b'.').nth(1).is_some_and(|it| it != b"llvm") {
            return;
        }
        for part in name.split(|byte| *byte == b'.') {
            let exact = part.len() == name.len();
            if let Some(slot) = self.0.get_mut(part)
                && slot.is_none_or(|(was_exact, _)| exact && !was_exact)
            {
                *slot = Some((exact, address));
            }
        }
    }

    fn add(&mut self, name: &str, address: Option<GuestVirt>) {
        address.into_iter().for_each(|address| self.offer(false, name.as_bytes(), address));
    }

    /// The first of the alternatives that there is.
    pub fn get(&self, choices: &str) -> Option<GuestVirt> {
        choices.split('|').find_map(|name| Some((*self.0.get(name.as_bytes())?)?.1))
    }

    /// As a profile has them.
    pub fn offsets(&self, names: &Names) -> Result<BTreeMap<String, u64>, Error> {
        let text = self.get(name::TEXT).ok_or(Error::Lacks(name::TEXT))?;
        let offset = |name: &String| Some((name.clone(), self.get(name)?.0.checked_sub(text.0)?));
        Ok(names.symbols.iter().filter_map(offset).collect())
    }

    /// For a kernel that lists only its functions.
    fn add_variables(&mut self, image: &Image<'_>, constants: &Region) -> Option<()> {
        constants.exports().into_iter().for_each(|(name, at)| self.offer(false, name, at));
        self.add(name::BANNER, unlisted::banner(constants));
        let btf = btf::find(&constants.bytes);
        self.add(name::OWN_BTF[0], btf.as_ref().map(|it| constants.address(it.start)));
        self.add(name::OWN_BTF[1], btf.map(|it| constants.address(it.end)));
        let root = unlisted::page_root(image, self.get(name::FIRST_TASK)?, self.get(INIT_CODE)?)?;
        self.add(name::OWN_PAGE_ROOT, Some(root));
        let paging = Paging { root: image.space().translate(root).phys?.0, ..image.paging };
        let space = AddressSpace { memory: image.memory(), paging };
        for (list, function) in LISTS {
            self.add(list, self.get(function).and_then(|at| unlisted::list_of(image, &space, at)));
        }
        Some(())
    }
}

pub struct Tables {
    build: Build,
    symbols: BTreeMap<String, u64>,
    /// In the image, the member of sockets' file operations that releases one.
    socket_release: Option<u64>,
    btf: Option<Vec<u8>>,
}

impl Tables {
    /// `names` must include the own.
    pub fn read(image: &Image<'_>, names: &Names) -> Result<Self, Error> {
        image.require_sealed()?;
        let mut symbols = Symbols::new(names);
        let mut offer =
            |letter, name: &[u8], at| symbols.offer(b"tTwW".contains(&letter), name, at);
        let constants = image.regions().find(|it| it.symbols(image.start, &mut offer));
        let constants = constants.ok_or(Error::NoSymbols)?;
        let mut socket_release = None;
        if symbols.get(name::SOCKET_OPERATIONS).is_none() {
            symbols.add_variables(image, &constants);
            socket_release =
                symbols.get(SOCKET_RELEASE).and_then(|it| unlisted::pointer_to(&constants, it));
        }
        drop(constants);
        // Some kernels leave their BTF writable, though only to themselves.
        let between = |[start, stop]: [&str; 2], limit| {
            let start = symbols.get(start)?;
            let size = symbols
                .get(stop)?
                .0
                .checked_sub(start.0)
                .filter(|size| (1..=limit).contains(size))?;
            image.copy(start, size)
        };
        let banner = symbols.get(name::BANNER).and_then(|at| banner_at(image, at));
        let build_id = between(name::NOTES, MAX_NOTES_BYTES).and_then(|notes| build_id(&notes));
        Ok(Self {
            build: Build::new(banner.ok_or(Error::Lacks(name::BANNER))?, build_id),
            btf: between(name::BTF, MAX_BTF_BYTES as u64),
            socket_release: socket_release.and_then(|at| at.0.checked_sub(image.start.0)),
            symbols: symbols.offsets(names)?,
        })
    }

    /// As `uname -r` prints it.
    pub fn release(&self) -> &str {
        &self.build.release
    }

    /// With the types of the kernel's own BTF.
    pub fn profile(&self, names: &Names) -> Result<Profile, Error> {
        let btf = Btf::parse(self.btf.as_ref().ok_or(Error::NoBtf)?)?;
        self.complete(Profile::of_types(self.build.clone(), &btf, names)?)
    }

    /// Gives a profile that has only types this kernel's symbols.
    pub fn complete(&self, types: Profile) -> Result<Profile, Error> {
        let mut symbols = self.symbols.clone();
        let operations = || self.socket_release?.checked_sub(types.bits(name::FILE_RELEASE)? / 8);
        symbols.extend(operations().map(|at| (name::SOCKET_OPERATIONS.into(), at)));
        Profile { build: self.build.clone(), ..types }.with_symbols(symbols)
    }
}
