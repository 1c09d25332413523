//! Offsets and sizes of structs, from BTF.
//!
//! The agent runs as root and the BTF is the guest's, so it is read by safe code that does only this.

use std::collections::HashMap;

use crate::{Error, u32_at};

pub(crate) const MAX_BTF_BYTES: usize = 64 << 20;
const MAGIC: [u8; 3] = [0x9f, 0xeb, 1];
/// Bounds one query, whatever cycles the types form.
const MAX_STEPS: u32 = 100_000;
const MAX_DEPTH: u32 = 16;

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
            return Err(Error::BadBtf("it is not little-endian BTF of at most 64 MiB"));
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

    /// The struct or union behind a type id, through typedefs and qualifiers.
    fn aggregate(&self, mut id: u32) -> Option<Type<'a>> {
        for _ in 0..MAX_DEPTH {
            let found = *self.types.get((id as usize).checked_sub(1)?)?;
            match found.kind() {
                STRUCT | UNION => return Some(found),
                8..=11 | 18 => id = found.size_or_target,
                _ => return None,
            }
        }
        None
    }

    /// A member's offset in bits and its type id. Anonymous structs and unions are looked into.
    fn member(&self, of: Type<'a>, name: &str, depth: u32, steps: &mut u32) -> Option<(u64, u32)> {
        for member in of.rest.chunks_exact(MEMBER_BYTES) {
            *steps = steps.checked_sub(1)?;
            let [its_name, id, place] = [0, 4, 8].map(|at| u32_at(member, at).unwrap_or(0));
            let has_bitfields = of.info >> 31 != 0;
            let bits = u64::from(if has_bitfields { place & 0xff_ffff } else { place });
            if self.text(its_name) == name.as_bytes() {
                return Some((bits, id));
            }
            if its_name == 0
                && depth < MAX_DEPTH
                && let Some((inner, id)) =
                    self.aggregate(id).and_then(|inner| self.member(inner, name, depth + 1, steps))
            {
                return Some((bits + inner, id));
            }
        }
        None
    }

    fn named(&self, name: &str) -> Option<Type<'a>> {
        self.structs.get(name.as_bytes()).map(|index| self.types[*index])
    }

    /// The offset of `struct.member.member`, in bits. Pointers are not followed.
    pub fn bit_offset(&self, path: &str) -> Option<u64> {
        let mut names = path.split('.');
        let mut within = self.named(names.next()?);
        let (mut total, mut steps) = (0, MAX_STEPS);
        for name in names {
            let (bits, id) = self.member(within?, name, 0, &mut steps)?;
            total += bits;
            within = self.aggregate(id);
        }
        Some(total)
    }

    pub fn size(&self, name: &str) -> Option<u32> {
        self.named(name).map(|found| found.size_or_target)
    }
}

/// The bytes after a type's head: a fixed part, and a part for each item.
fn record_size(kind: u32, layouts: &[u8]) -> Option<(usize, usize)> {
    Some(match kind {
        1 | 14 | 17 => (4, 0),
        2 | 7..=12 | 16 | 18 => (0, 0),
        3 => (12, 0),
        STRUCT | UNION | 15 | 19 => (0, 12),
        6 | 13 => (0, 8),
        _ => layouts
            .chunks_exact(4)
            .nth(kind as usize)
            .map(|sizes| (sizes[0].into(), sizes[1].into()))?,
    })
}
