//! Finds and decodes the kernel's symbol table in its read-only data.
//!
//! No version number says how the tables are arranged, since distributions backport the changes. So
//! each part is found by its shape, and each known arrangement is tried until one checks out.

use xfilter_inspector::GuestVirt;

use crate::{Region, u32_at};

/// Every digit is a token of its own, at the index of its character.
const DIGIT_TOKENS: &[u8] = b"0\x001\x002\x003\x004\x005\x006\x007\x008\x009\0";
const TOKENS: usize = 256;
const NAMES_PER_MARKER: usize = 256;
const MARKER_GAP: std::ops::RangeInclusive<u32> = 512..=32_768;
const MIN_MARKERS: usize = 4;
const MAX_SYMBOLS: usize = 1 << 20;
const MAX_NAMES_BYTES: u32 = 16 << 20;
const MAX_NAME_BYTES: usize = 128;
/// How many look-alikes of each part are tried. A real kernel has one or two, and the limits multiply.
const MAX_CANDIDATES: usize = 4;

impl Region {
    /// Calls `visit` with each symbol's type letter, name and address. Returns whether there is a table
    /// for an image that starts at `text`.
    pub fn symbols(&self, text: GuestVirt, mut visit: impl FnMut(u8, &[u8], GuestVirt)) -> bool {
        let found = memchr::memmem::find_iter(&self.bytes, DIGIT_TOKENS)
            .take(MAX_CANDIDATES)
            .find_map(|digits| {
                let tokens = Tokens::around(&self.bytes, digits)?;
                // Markers were as wide as pointers until Linux 4.20, and are in RHEL 8.
                let names = Names::before(&self.bytes, tokens.start, 4)
                    .or_else(|| Names::before(&self.bytes, tokens.start, 8))?;
                let (start, end) =
                    (names.position(&tokens, b"_text")?, names.position(&tokens, b"_etext")?);
                let addresses = arrangements(&self.bytes, &names, &tokens).find(|addresses| {
                    addresses.get(self, start) == Some(text)
                        && addresses
                            .get(self, end)
                            .is_some_and(|end| text < end && end <= self.address(self.bytes.len()))
                })?;
                Some((tokens, names, addresses))
            });
        let Some((tokens, names, addresses)) = found else { return false };
        let mut name = Vec::new();
        for (index, packed) in names.iter().enumerate() {
            tokens.expand(packed, &mut name);
            if let (Some((letter, name)), Some(address)) =
                (name.split_first(), addresses.get(self, index))
            {
                visit(*letter, name, address);
            }
        }
        true
    }
}

/// The pieces that names are compressed into. An index of their offsets follows them.
struct Tokens<'a> {
    texts: Vec<&'a [u8]>,
    start: usize,
    index_end: usize,
}

impl<'a> Tokens<'a> {
    fn around(bytes: &'a [u8], digits: usize) -> Option<Self> {
        let ends = memchr::memchr_iter(0, &bytes[digits..]);
        let end = digits + ends.take(TOKENS - usize::from(b'0')).last()? + 1;
        [4, 8].into_iter().find_map(|alignment| {
            let index_start = end.next_multiple_of(alignment);
            let index = bytes.get(index_start..)?.get(..2 * TOKENS)?;
            let offsets: Vec<usize> =
                index.as_chunks().0.iter().map(|pair| u16::from_le_bytes(*pair).into()).collect();
            let start = digits.checked_sub(offsets[usize::from(b'0')])?;
            let next = offsets[1..].iter().copied().chain([end - start]);
            let texts = offsets
                .iter()
                .zip(next)
                .map(|(from, to)| bytes[start..].get(*from..to)?.strip_suffix(&[0]));
            Some(Self {
                texts: texts.collect::<Option<_>>().filter(|_| offsets[0] == 0)?,
                start,
                index_end: index_start + index.len(),
            })
        })
    }

    /// A name that is too long to be one of ours is cut short.
    fn expand(&self, packed: &[u8], name: &mut Vec<u8>) {
        name.clear();
        for token in packed.iter().take(MAX_NAME_BYTES) {
            let text = self.texts[usize::from(*token)];
            name.extend_from_slice(&text[..text.len().min(MAX_NAME_BYTES - name.len())]);
        }
    }
}

/// The compressed names. Their count precedes them, and markers that index every 256th follow.
struct Names<'a> {
    bytes: &'a [u8],
    count: usize,
    count_at: usize,
}

impl<'a> Names<'a> {
    fn before(bytes: &'a [u8], tokens_start: usize, marker_bytes: usize) -> Option<Self> {
        // Some kernels keep three bytes for each symbol between the markers and the tokens.
        let positions = (0..tokens_start / 4).rev().take(MAX_SYMBOLS).map(|word| 4 * word);
        let runs = positions
            .filter(|at| u32_at(bytes, *at) == Some(0))
            .map(|at| (at, markers(&bytes[at..], marker_bytes)));
        runs.filter(|(_, markers)| markers.len() >= MIN_MARKERS).take(MAX_CANDIDATES).find_map(
            |(at, markers)| {
                // What follows the markers may pass for one more.
                let latest = at.checked_sub(markers[markers.len() - 2] as usize)?;
                let counts =
                    (0..latest / 4).rev().take(*MARKER_GAP.end() as usize).filter_map(|word| {
                        let count = u32_at(bytes, 4 * word)? as usize;
                        (markers.len() - 1..=markers.len())
                            .contains(&count.div_ceil(NAMES_PER_MARKER))
                            .then_some((4 * word, count))
                    });
                let mut tables = counts.take(MAX_CANDIDATES).flat_map(|(count_at, count)| {
                    [4, 8].map(|gap| Self {
                        bytes: bytes.get(count_at + gap..at).unwrap_or_default(),
                        count,
                        count_at,
                    })
                });
                tables.find(|names| names.agree_with(&markers))
            },
        )
    }

    fn iter(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let mut rest = self.bytes;
        std::iter::from_fn(move || split_name(&mut rest)).take(self.count)
    }

    fn agree_with(&self, markers: &[u32]) -> bool {
        let mut rest = self.bytes;
        let fits = |index: usize| {
            let offset = self.bytes.len() - rest.len();
            let at_marker = !index.is_multiple_of(NAMES_PER_MARKER)
                || markers[index / NAMES_PER_MARKER] as usize == offset;
            at_marker && split_name(&mut rest).is_some()
        };
        (0..self.count).all(fits) && rest.len() < 8
    }

    fn position(&self, tokens: &Tokens<'_>, wanted: &[u8]) -> Option<usize> {
        let mut name = Vec::new();
        self.iter().position(|packed| {
            tokens.expand(packed, &mut name);
            name.get(1..) == Some(wanted)
        })
    }
}

fn markers(bytes: &[u8], width: usize) -> Vec<u32> {
    let mut markers = vec![0];
    while let Some(next) = u32_at(bytes, width * markers.len())
        && MARKER_GAP.contains(&next.wrapping_sub(markers[markers.len() - 1]))
        && next < MAX_NAMES_BYTES
        && markers.len() < MAX_SYMBOLS / NAMES_PER_MARKER
    {
        markers.push(next);
    }
    markers
}

fn split_name<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, tail) = match *rest {
        // From Linux 6.1 a length may take two bytes.
        [low @ 0x80..=0xff, high, tail @ ..] => {
            (usize::from(low & 0x7f) | usize::from(*high) << 7, tail)
        }
        [length @ 1..=0x7f, tail @ ..] => (usize::from(*length), tail),
        _ => return None,
    };
    let name;
    (name, *rest) = tail.split_at_checked(length)?;
    Some(name)
}

#[derive(Clone, Copy)]
enum Encoding {
    /// Until Linux 6.15: negative for all but per-CPU symbols.
    BelowZero {
        base: u64,
    },
    FromBase {
        base: u64,
    },
    /// From Linux 7.0: relative to the entry's own address.
    FromEntry,
}

struct Addresses {
    start: usize,
    encoding: Encoding,
}

impl Addresses {
    fn get(&self, region: &Region, index: usize) -> Option<GuestVirt> {
        let at = self.start + 4 * index;
        let entry = u32_at(&region.bytes, at)?;
        let signed = i64::from(entry.cast_signed());
        Some(GuestVirt(match self.encoding {
            Encoding::BelowZero { .. } if signed >= 0 => entry.into(),
            Encoding::BelowZero { base } => base.wrapping_add_signed(-1 - signed),
            Encoding::FromBase { base } => base.wrapping_add(entry.into()),
            Encoding::FromEntry => region.relative(at)?.0,
        }))
    }
}

/// The offsets and their base precede the count of names until Linux 6.4, and then follow the tokens.
fn arrangements<'a>(
    bytes: &'a [u8],
    names: &Names<'_>,
    tokens: &Tokens<'_>,
) -> impl Iterator<Item = Addresses> + use<'a> {
    let size = 4 * names.count;
    let before = names.count_at.checked_sub(8 + size.next_multiple_of(8));
    before.into_iter().chain([tokens.index_end]).flat_map(move |start| {
        let base =
            bytes.get((start + size).next_multiple_of(8)..).and_then(|rest| rest.first_chunk());
        let base = base.copied().map_or(0, u64::from_le_bytes);
        [Encoding::BelowZero { base }, Encoding::FromBase { base }, Encoding::FromEntry]
            .map(|encoding| Addresses { start, encoding })
    })
}
