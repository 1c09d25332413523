//! Offsets and sizes of structs, from BTF.
//!
//! The agent runs as root and the BTF is the guest's, so it is read by safe code that does only this.

use std::collections::HashMap;
use std::ops::Range;

use crate::{Error, u32_at};

pub(crate) const MAX_BTF_BYTES: usize = 64 << 20;
const MAGIC: [u8; 3] = [0x9f, 0xeb, 1];
/// Bounds one query, whatever cycles the types form.
const MAX_STEPS: u32 = 100_000;
const MAX_DEPTH: u32 = 16;

/// A BPF program that is built into the kernel has less.
const MIN_KERNEL_BYTES: usize = 128 << 10;

const INTEGER: u32 = 1;
const POINTER: u32 = 2;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const HEAD_BYTES: usize = 12;
const MEMBER_BYTES: usize = 12;

#[derive(Clone, Copy)]
struct Type<'a> {
    info: u32,
    size_or_target: u32,
    rest: &'a [u8],
}

impl Type<'_> {
    fn kind(&self) -> u32 {
        self.info >> 24 & 0x7f
    }
}

/// In bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Member {
    pub offset: u64,
    /// `None` for an array.
    pub width: Option<u64>,
}

pub struct Btf<'a> {
    /// Type 1 comes first.
    types: Vec<Type<'a>>,
    /// The kernel's, and then a module's, whose offsets count on.
    strings: [&'a [u8]; 2],
    structs: HashMap<&'a [u8], usize>,
}

impl<'a> Btf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        Self { types: Vec::new(), strings: [&[]; 2], structs: HashMap::new() }.add(bytes, 0)
    }

    /// A module's BTF has only what the kernel's lacks, and numbers its types on from those.
    pub fn and_module(self, bytes: &'a [u8]) -> Result<Self, Error> {
        self.add(bytes, 1)
    }

    fn add(mut self, bytes: &'a [u8], part: usize) -> Result<Self, Error> {
        if !bytes.starts_with(&MAGIC) || bytes.len() > MAX_BTF_BYTES {
            return Err(Error::BadBtf(
                "it is not raw little-endian BTF of at most 64 MiB; a packed file must be named .xz or .tar.xz",
            ));
        }
        let number = |offset| u32_at(bytes, offset).map(|value| value as usize);
        let section = |at| bytes.get(number(4)?..)?.get(number(at)?..)?.get(..number(at + 4)?);
        let (mut records, strings) =
            section(8).zip(section(16)).ok_or(Error::BadBtf("it is cut short"))?;
        // A longer header points at a table of record sizes, which covers kinds that came later.
        let layouts = section(24).filter(|_| number(4) >= Some(32)).unwrap_or_default();

        self.strings[part] = strings;
        while let Some((head, body)) = records.split_at_checked(HEAD_BYTES) {
            let [name, info, size_or_target] = [0, 4, 8].map(|at| u32_at(head, at).unwrap_or(0));
            let mut found = Type { info, size_or_target, rest: &[] };
            let (fixed, each) = record_size(found.kind(), layouts)
                .ok_or(Error::BadBtf("it has a type of unknown kind"))?;
            let size = fixed + each * (info & 0xff_ffff) as usize;
            (found.rest, records) =
                body.split_at_checked(size).ok_or(Error::BadBtf("a type is cut short"))?;
            if found.kind() == STRUCT {
                self.structs.entry(self.text(name)).or_insert(self.types.len());
            }
            self.types.push(found);
        }
        Ok(self)
    }

    /// Longer names than this are never asked for.
    fn text(&self, offset: u32) -> &'a [u8] {
        let ([kernels, modules], offset) = (self.strings, offset as usize);
        let rest =
            offset.checked_sub(kernels.len()).map_or(kernels.get(offset..), |it| modules.get(it..));
        let rest = rest.unwrap_or_default();
        let rest = &rest[..rest.len().min(64)];
        &rest[..memchr::memchr(0, rest).unwrap_or(rest.len())]
    }

    /// The type behind an id, through typedefs and qualifiers.
    fn plain(&self, mut id: u32) -> Option<Type<'a>> {
        for _ in 0..MAX_DEPTH {
            let found = *self.types.get((id as usize).checked_sub(1)?)?;
            match found.kind() {
                8..=11 | 18 => id = found.size_or_target,
                _ => return Some(found),
            }
        }
        None
    }

    fn aggregate(&self, id: u32) -> Option<Type<'a>> {
        self.plain(id).filter(|found| matches!(found.kind(), STRUCT | UNION))
    }

    /// A bit field's width is in its struct if that has a flag, and else in its own type.
    fn measure(&self, of: Type<'a>, id: u32, place: u32) -> Member {
        let (offset, bits) =
            if of.info >> 31 != 0 { (place & 0xff_ffff, place >> 24) } else { (place, 0) };
        let (skipped, width) = match self.plain(id).map(|it| (it.kind(), it)) {
            _ if bits != 0 => (0, Some(bits.into())),
            Some((INTEGER, it)) => (it.rest[2], Some(it.rest[0].into())),
            Some((POINTER, _)) => (0, Some(64)),
            Some((STRUCT | UNION | 6 | 19, it)) => (0, Some(8 * u64::from(it.size_or_target))),
            _ => (0, None),
        };
        Member { offset: u64::from(offset) + u64::from(skipped), width }
    }

    /// With its type id. Anonymous structs and unions are looked into.
    fn member_of(
        &self,
        of: Type<'a>,
        name: &str,
        depth: u32,
        steps: &mut u32,
    ) -> Option<(Member, u32)> {
        for member in of.rest.chunks_exact(MEMBER_BYTES) {
            *steps = steps.checked_sub(1)?;
            let [its_name, id, place] = [0, 4, 8].map(|at| u32_at(member, at).unwrap_or(0));
            if self.text(its_name) == name.as_bytes() {
                return Some((self.measure(of, id, place), id));
            }
            if its_name == 0
                && depth < MAX_DEPTH
                && let Some((inner, its_id)) = self
                    .aggregate(id)
                    .and_then(|inner| self.member_of(inner, name, depth + 1, steps))
            {
                let offset = self.measure(of, id, place).offset + inner.offset;
                return Some((Member { offset, ..inner }, its_id));
            }
        }
        None
    }

    fn named(&self, name: &str) -> Option<Type<'a>> {
        self.structs.get(name.as_bytes()).map(|index| self.types[*index])
    }

    /// Of `struct.member.member`. Pointers are not followed.
    pub fn member(&self, path: &str) -> Option<Member> {
        let (outermost, members) = path.split_once('.')?;
        let mut within = self.named(outermost);
        let (mut whole, mut steps) = (Member { offset: 0, width: None }, MAX_STEPS);
        for name in members.split('.') {
            let (member, id) = self.member_of(within?, name, 0, &mut steps)?;
            whole = Member { offset: whole.offset + member.offset, ..member };
            within = self.aggregate(id);
        }
        Some(whole)
    }

    pub fn size(&self, name: &str) -> Option<u32> {
        self.named(name).map(|found| found.size_or_target)
    }
}

/// Where the kernel's BTF is among its constants. Its strings come last.
pub(crate) fn find(constants: &[u8]) -> Option<Range<usize>> {
    let extent = |start: usize| {
        let [header, types, _, strings, length] =
            [4, 8, 12, 16, 20].map(|at| u32_at(constants, start + at).unwrap_or(u32::MAX) as usize);
        let size = header + strings + length;
        let is_sound = matches!(header, 24 | 32) && types == 0 && start + size <= constants.len();
        (is_sound && size >= MIN_KERNEL_BYTES).then_some(start..start + size)
    };
    memchr::memmem::find_iter(constants, &MAGIC).filter_map(extent).max_by_key(Range::len)
}

/// The bytes after a type's head: a fixed part, and a part for each item.
fn record_size(kind: u32, layouts: &[u8]) -> Option<(usize, usize)> {
    Some(match kind {
        INTEGER | 14 | 17 => (4, 0),
        POINTER | 7..=12 | 16 | 18 => (0, 0),
        3 => (12, 0),
        STRUCT | UNION | 15 | 19 => (0, 12),
        6 | 13 => (0, 8),
        _ => layouts
            .chunks_exact(4)
            .nth(kind as usize)
            .map(|sizes| (sizes[0].into(), sizes[1].into()))?,
    })
}
