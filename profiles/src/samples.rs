//! Small well-formed inputs, for tests and for the fuzzer to damage.

use xfilter_inspector::GuestVirt;

use crate::Region;

pub const TEXT: u64 = 0xffff_ffff_9100_0000;
pub const SYMBOLS: u32 = 1300;
pub const ARRANGEMENTS: u8 = 6;
pub const EXPORTS: u32 = 300;
pub const EXPORT_FORMATS: [(usize, usize); 4] = [(8, 2), (8, 3), (4, 2), (4, 3)];

fn pad(bytes: &mut Vec<u8>, alignment: usize) {
    bytes.resize(bytes.len().next_multiple_of(alignment), 0);
}

fn size(bytes: &[u8]) -> u32 {
    bytes.len().try_into().expect("samples are small")
}

/// Symbol `n` is `sN` at `TEXT + n`, except that the first two are `_text` and `_etext`.
///
/// The arrangements are those of Linux 5.10, 6.1, 6.12, 6.15 and 7.0, and of RHEL 8.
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
                0..=2 | 5 => !n,
                3 => n,
                _ => n.wrapping_sub(size(bytes)),
            };
            bytes.extend(entry.to_le_bytes());
        }
        if arrangement != 4 {
            append(bytes, &TEXT.to_le_bytes());
        }
    };
    let (mut names, mut markers) = (Vec::new(), Vec::new());
    for n in 0..SYMBOLS {
        if n % 256 == 0 {
            markers.extend(size(&names).to_le_bytes());
            pad(&mut markers, if arrangement == 5 { 8 } else { 4 });
        }
        let name =
            ["T_text", "T_etext"].get(n as usize).map_or(format!("Ds{n}"), ToString::to_string);
        names.push(size(name.as_bytes()).to_le_bytes()[0]);
        names.extend(name.bytes());
    }

    let offsets_come_first = matches!(arrangement, 0 | 1 | 5);
    if offsets_come_first {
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
    if !offsets_come_first {
        offsets(&mut bytes);
    }
    Region { start: GuestVirt(TEXT), bytes }
}

/// Export `n` is `eN` at `TEXT + n`, except that one in the middle is `net_namespace_list`.
pub fn exports((member_bytes, members): (usize, usize)) -> Region {
    let (mut bytes, mut names) = (vec![0], Vec::new());
    for n in 0..EXPORTS {
        names.push(size(&bytes));
        bytes.extend(
            if n == 150 { "net_namespace_list\0".into() } else { format!("e{n}\0") }.bytes(),
        );
    }
    bytes.extend([0xff; 64]);
    pad(&mut bytes, 8);
    for (n, name) in (0..).zip(names) {
        for target in &[n, name, 0][..members] {
            match member_bytes {
                8 => bytes.extend((TEXT + u64::from(*target)).to_le_bytes()),
                _ => bytes.extend(target.wrapping_sub(size(&bytes)).to_le_bytes()),
            }
        }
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
    use crate::{Btf, Error, Profile, unlisted};
    use xfilter_inspector::sys::{XF_ABSENT, XF_NET_HASH_MIX, XF_SOCK_WIDE_PROTOCOL};

    fn offsets<const N: usize>(btf: &Btf<'_>, paths: [&str; N]) -> [Option<u64>; N] {
        paths.map(|path| Some(btf.member(path)?.offset))
    }

    fn stored() -> Profile {
        serde_json::from_str(include_str!("../../tests/fixtures/profile-1.json")).unwrap()
    }

    #[test]
    fn every_format_of_the_export_table_is_read() {
        for format in EXPORT_FORMATS {
            let region = exports(format);
            let found = region.exports();
            assert_eq!(found.len(), EXPORTS as usize, "{format:?}");
            for n in [0, 299] {
                assert!(found.contains(&(format!("e{n}").as_bytes(), GuestVirt(TEXT + n))));
            }
        }
        assert_eq!(kallsyms(0).exports(), []);
    }

    #[test]
    fn what_no_symbol_names_is_found_by_its_shape() {
        let header =
            |length: u32| [0x0001_eb9f, 24, 0, 8, 8, length].map(u32::to_le_bytes).concat();
        let banners = b"Linux version 6.1 #\0Linux version 6.1 #1\0Linux version %s\0".to_vec();
        let bytes =
            [banners, header(100), header(1 << 20), header(200_000), vec![0; 200_100]].concat();
        assert_eq!(crate::btf::find(&bytes), Some(106..106 + 200_032));
        let region = Region { start: GuestVirt(TEXT), bytes };
        assert_eq!(unlisted::banner(&region), Some(GuestVirt(TEXT + 20)));

        // mov rbx, [rip + 0x100]; cmp rbx, 0xffffffff92000000
        let bytes = vec![0x48, 0x8b, 0x1d, 0, 1, 0, 0, 0x48, 0x81, 0xfb, 0, 0, 0, 0x92];
        let code = Region { start: GuestVirt(TEXT), bytes };
        for target in [TEXT + 0x107, 0xffff_ffff_9200_0000] {
            assert!(unlisted::operands(&code).any(|it| it.0 == target));
        }
    }

    #[test]
    fn a_bit_field_has_its_width_in_either_encoding() {
        let width = |bytes: &[u8], path| Btf::parse(bytes).unwrap().member(path).unwrap().width;
        let mut bytes = btf();
        let widths = ["outer.a", "outer.b", "outer.b.b"].map(|path| width(&bytes, path));
        assert_eq!(widths, [Some(32), Some(64), Some(1)]);
        // The integer has 8 bits, after 4 that it skips.
        bytes[24 + 12..][..4].copy_from_slice(&[8, 0, 4, 0]);
        assert_eq!(width(&bytes, "outer.a"), Some(8));
        assert_eq!(offsets(&Btf::parse(&bytes).unwrap(), ["outer.a"]), [Some(4)]);
    }

    #[test]
    fn a_protocol_of_one_byte_is_never_read_as_two_even_in_a_profile_without_widths() {
        let is_wide =
            |it: &Profile| it.fields().unwrap()[XF_SOCK_WIDE_PROTOCOL as usize] != XF_ABSENT;
        let (mut with_widths, mut without) = (stored(), stored());
        assert!(is_wide(&without));
        with_widths.widths.insert("sock.sk_protocol".into(), 8);
        without.layout.insert("sock.sk_protocol".into(), without.layout["sock.sk_type"] - 8);
        assert!(!is_wide(&with_widths) && !is_wide(&without));
        with_widths.widths.insert("sock.sk_uid".into(), 16);
        assert_eq!(with_widths.fields(), Err(Error::Narrow("sock.sk_uid")));
    }

    #[test]
    fn a_table_needs_a_symbol_only_where_no_namespace_points_at_it() {
        let mut profile = stored();
        profile.layout.remove("net.hash_mix");
        profile.symbols.remove("tcp_hashinfo");
        let resolved = profile.resolve(GuestVirt(TEXT)).unwrap();
        assert_eq!(resolved.field[XF_NET_HASH_MIX as usize], XF_ABSENT);
        profile.layout.remove("net.ipv4.tcp_death_row.hashinfo");
        assert_eq!(profile.resolve(GuestVirt(TEXT)).err(), Some(Error::Lacks("tcp_hashinfo")));
    }

    #[test]
    fn every_arrangement_of_kallsyms_is_read() {
        for arrangement in 0..ARRANGEMENTS {
            let mut found = Vec::new();
            assert!(
                kallsyms(arrangement)
                    .symbols(GuestVirt(TEXT), |_, name, at| found.push((name.to_vec(), at.0))),
                "{arrangement}"
            );
            assert!(!kallsyms(arrangement).symbols(GuestVirt(TEXT - 4096), |_, _, _| {}));
            assert_eq!(found.len(), SYMBOLS as usize);
            assert_eq!(found[1234], (b"s1234".to_vec(), TEXT + 1234));
        }
    }

    #[test]
    fn members_are_found_through_unions_and_typedefs() {
        let bytes = btf();
        let btf = Btf::parse(&bytes).unwrap();
        let offsets = offsets(&btf, ["outer.a", "outer.b", "outer.b.b", "outer.c", "outer.a.a"]);
        assert_eq!(offsets, [Some(0), Some(64), Some(99), None, None]);
        assert_eq!(
            (btf.size("inner"), btf.size("ring"), btf.member("ring")),
            (Some(8), None, None)
        );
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
        let offsets = offsets(&btf, ["ring.a", "ring.last.b", "outer.b"]);
        assert_eq!(offsets, [Some(0), Some(67), Some(64)]);
    }

    #[test]
    fn a_union_that_contains_itself_ends_the_search() {
        let mut bytes = btf();
        let member = 24 + 4 * 19;
        bytes[member..member + 8].copy_from_slice(&[0, 0, 0, 0, 4, 0, 0, 0]);
        assert_eq!(Btf::parse(&bytes).unwrap().member("outer.b"), None);
    }
}
