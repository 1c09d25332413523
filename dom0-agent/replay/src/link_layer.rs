//! Makes an Ethernet frame of a packet from any link that can be read.

const ETHERNET: u32 = 1;
const COOKED: u32 = 113;
const COOKED_2: u32 = 276;
const LOOPBACK: [u32; 2] = [0, 108];
const RAW: [u32; 5] = [12, 14, 101, 228, 229];

/// `None` for a link of another type. Its addresses are zero unless the capture has them.
pub fn ethernet<'a>(link_type: u32, data: &'a [u8], buffer: &'a mut Vec<u8>) -> Option<&'a [u8]> {
    let part = |range| data.get(range).unwrap_or_default();
    let after = |size| data.get(size..).unwrap_or_default();
    let by_version = |packet: &[u8]| match packet.first().map(|first| first >> 4) {
        Some(6) => &[0x86, 0xdd][..],
        _ => &[0x08, 0x00],
    };
    let (source, ethertype, packet) = match link_type {
        ETHERNET => return Some(data),
        COOKED => (part(6..12), part(14..16), after(16)),
        COOKED_2 => (part(12..18), part(0..2), after(20)),
        _ if LOOPBACK.contains(&link_type) => (&[0; 6][..], by_version(after(4)), after(4)),
        _ if RAW.contains(&link_type) => (&[0; 6][..], by_version(data), data),
        _ => return None,
    };
    buffer.clear();
    [&[0; 6], source, ethertype, packet].iter().for_each(|part| buffer.extend(*part));
    Some(buffer)
}
