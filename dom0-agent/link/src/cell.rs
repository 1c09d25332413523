//! A cell: a header, pieces of packets, and zeroes up to its size. A dummy has no pieces.

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub const VERSION: u8 = 1;
pub const HEADER_BYTES: usize = size_of::<Header>();
/// A jumbo frame with its tags fits.
pub const MAX_PACKET_BYTES: usize = 9300;
pub const MAX_WINDOW_CELLS: u16 = 4096;
/// Flags: the cell is the last of its window; its sender hears a peer.
pub const CLOSES: u8 = 1;
pub const HEARS: u8 = 2;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    pub version: u8,
    /// Unknown ones are ignored.
    pub flags: u8,
    /// Its place in a window of cells, which is delivered whole or not at all.
    pub place: U16,
    pub session: U32,
    pub challenge: U32,
    pub echo: U32,
    pub sequence: U64,
}

pub struct Piece<'a> {
    pub starts: bool,
    pub ends: bool,
    pub bytes: &'a [u8],
}

/// A piece starts with two flags and 14 bits of length. A length of zero starts the padding.
pub const TAG_BYTES: usize = 2;
const STARTS: u16 = 1 << 15;
const ENDS: u16 = 1 << 14;
const LENGTH: u16 = ENDS - 1;

pub fn tag(starts: bool, ends: bool, length: u16) -> [u8; TAG_BYTES] {
    (length | if starts { STARTS } else { 0 } | if ends { ENDS } else { 0 }).to_be_bytes()
}

/// Takes pieces off its front, until the padding or a piece that overruns it.
pub struct Pieces<'a>(pub &'a [u8]);

impl<'a> Iterator for Pieces<'a> {
    type Item = Piece<'a>;

    fn next(&mut self) -> Option<Piece<'a>> {
        let (tag, rest) = self.0.split_first_chunk()?;
        let tag = u16::from_be_bytes(*tag);
        let (bytes, rest) = rest.split_at_checked((tag & LENGTH).into())?;
        if bytes.is_empty() {
            return None;
        }
        self.0 = rest;
        Some(Piece { starts: tag & STARTS != 0, ends: tag & ENDS != 0, bytes })
    }
}

/// Its header and its pieces without the padding, if it is sound.
pub fn parse(cell: &[u8]) -> Option<(Header, &[u8])> {
    let (header, body) = Header::read_from_prefix(cell).ok()?;
    let mut pieces = Pieces(body);
    pieces.by_ref().for_each(drop);
    let is_sound = header.version == VERSION
        && header.place.get() < MAX_WINDOW_CELLS
        && header.sequence.get() < 1 << 63
        && pieces.0.iter().take(TAG_BYTES).all(|byte| *byte == 0);
    is_sound.then(|| (header, &body[..body.len() - pieces.0.len()]))
}
