//! Small well-formed inputs, for tests and for the fuzzer to damage.

use xfilter_inspector::GuestVirt;

use crate::Region;

pub const TEXT: u64 = 0xffff_ffff_9100_0000;
pub const SYMBOLS: u32 = 1300;
pub const ARRANGEMENTS: u8 = 5;

fn pad(bytes: &mut Vec<u8>, alignment: usize) {
    bytes.resize(bytes.len().next_multiple_of(alignment), 0);
}

fn size(bytes: &[u8]) -> u32 {
    bytes.len().try_into().expect("samples are small")
}

/// Symbol `n` is `sN` at `TEXT + n`, except that the first is the banner.
///
/// The arrangements are those of Linux 5.10, 6.1, 6.12, 6.15 and 7.0.
pub fn kallsyms(arrangement: u8) -> Region {
    let mut bytes = b"Linux version 0 (sample)\n\0".to_vec();
    let alignment = if arrangement == 4 { 4 } else { 8 };
    let append = |bytes: &mut Vec<u8>, part: &[u8]| {
        pad(bytes, alignment);
        bytes.extend(part);
    };
    let offsets = |bytes: &mut Vec<u8>| {
        pad(bytes, alignment);
        for n in 0..SYMBOLS {
            let entry = match arrangement {
                0..=2 => !n,
                3 => n,
                _ => n.wrapping_sub(size(bytes)),
            };
            bytes.extend(entry.to_le_bytes());
        }
        if arrangement < 4 {
            append(bytes, &TEXT.to_le_bytes());
        }
    };
    let (mut names, mut markers) = (Vec::new(), Vec::new());
    for n in 0..SYMBOLS {
        if n % 256 == 0 {
            markers.extend(size(&names).to_le_bytes());
        }
        let name = if n == 0 { "Dlinux_banner".into() } else { format!("Ds{n}") };
        names.push(size(name.as_bytes()).to_le_bytes()[0]);
        names.extend(name.bytes());
    }

    if arrangement < 2 {
        offsets(&mut bytes);
    }
    append(&mut bytes, &SYMBOLS.to_le_bytes());
    append(&mut bytes, &names);
    append(&mut bytes, &markers);
    if arrangement == 1 {
        append(&mut bytes, &[7; 3 * SYMBOLS as usize]);
    }
    append(&mut bytes, &(0..=255).flat_map(|token: u8| [token.max(1), 0]).collect::<Vec<_>>());
    append(
        &mut bytes,
        &(0..256).flat_map(|token: u16| (2 * token).to_le_bytes()).collect::<Vec<_>>(),
    );
    if arrangement >= 2 {
        offsets(&mut bytes);
    }
    Region { start: GuestVirt(TEXT), bytes }
}

/// `struct outer { int a; union { alias b; }; }`, where `alias` is `struct inner { int a; int b:1; }`.
pub fn btf() -> Vec<u8> {
    let strings = b"\0outer\0inner\0a\0b\0";
    let (outer, inner, a, b) = (1, 7, 13, 15);
    #[rustfmt::skip]
    let types: [u32; 31] = [
        0, 1 << 24, 4, 32,
        inner, 1 << 31 | 4 << 24 | 2, 8, a, 1, 0, b, 1, 1 << 24 | 35,
        0, 8 << 24, 2,
        0, 5 << 24 | 1, 8, b, 3, 0,
        outer, 4 << 24 | 2, 16, a, 1, 0, 0, 4, 64,
    ];
    let types = types.map(u32::to_le_bytes);
    let length = size(types.as_flattened());
    let header = [0x0001_eb9f, 24, 0, length, length, size(strings)].map(u32::to_le_bytes);
    [header.as_flattened(), types.as_flattened(), strings].concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Btf;

    #[test]
    fn every_arrangement_of_kallsyms_is_read() {
        for arrangement in 0..ARRANGEMENTS {
            let mut found = Vec::new();
            assert!(
                kallsyms(arrangement).symbols(|_, name, at| found.push((name.to_vec(), at.0))),
                "{arrangement}"
            );
            assert_eq!(found.len(), SYMBOLS as usize);
            assert_eq!(found[1234], (b"s1234".to_vec(), TEXT + 1234));
        }
    }

    #[test]
    fn members_are_found_through_unions_and_typedefs() {
        let bytes = btf();
        let btf = Btf::parse(&bytes).unwrap();
        let offsets = ["outer.a", "outer.b", "outer.b.b", "outer.c", "outer.a.a"]
            .map(|path| btf.bit_offset(path));
        assert_eq!(offsets, [Some(0), Some(64), Some(99), None, None]);
        assert_eq!(btf.size("inner"), Some(8));
    }

    #[test]
    fn a_modules_types_and_names_count_on_from_the_kernels() {
        // `struct ring { int a; struct inner last; }`. The kernel has 17 bytes of names.
        let strings = b"ring\0last\0";
        let types = [17, 4 << 24 | 2, 12, 13, 1, 0, 22, 2, 32].map(u32::to_le_bytes);
        let header = [0x0001_eb9f, 24, 0, 36, 36, size(strings)].map(u32::to_le_bytes);
        let (kernel, module) =
            (btf(), [header.as_flattened(), types.as_flattened(), strings].concat());
        let btf = Btf::parse(&kernel).unwrap().and_module(&module).unwrap();
        let offsets = ["ring.a", "ring.last.b", "outer.b"].map(|path| btf.bit_offset(path));
        assert_eq!(offsets, [Some(0), Some(67), Some(64)]);
    }

    #[test]
    fn a_union_that_contains_itself_ends_the_search() {
        let mut bytes = btf();
        let member = 24 + 4 * 19;
        bytes[member..member + 8].copy_from_slice(&[0, 0, 0, 0, 4, 0, 0, 0]);
        assert_eq!(Btf::parse(&bytes).unwrap().bit_offset("outer.b"), None);
    }
}
