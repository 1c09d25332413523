//! The libFuzzer entry point for cells. `make fuzz` builds it.

use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::StdRng;
use zerocopy::{FromBytes, IntoBytes};

use crate::cell::{self, HEADER_BYTES, Header};
use crate::{Inbound, MAX_PACKET_BYTES};

/// Each cell has before it its length, the time since the last, and whether to mend its header.
///
/// # Safety
///
/// `data` must point at `size` readable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn LLVMFuzzerTestOneInput(data: *const u8, size: usize) -> i32 {
    // SAFETY: the caller promises it.
    let mut data = unsafe { std::slice::from_raw_parts(data, size) };
    let mut inbound = Inbound::new(Duration::from_millis(20), StdRng::seed_from_u64(0));
    let (mut now, mut offered, mut delivered) = (Duration::ZERO, 0, 0);
    while let Some(([length, pause, mend], rest)) = data.split_first_chunk() {
        let bytes;
        (bytes, data) = rest.split_at(rest.len().min((*length).into()));
        let mut bytes = bytes.to_vec();
        // Mutation alone would not find a sequence number, or a packet long enough to refuse.
        if let (1, Ok((mut header, _))) = (mend & 1, Header::read_from_prefix(&bytes)) {
            (header.version, header.session) = (cell::VERSION, u32::from(mend >> 1 & 1).into());
            (header.echo, header.sequence) =
                (inbound.greeting().challenge.into(), u64::from(mend >> 3).into());
            bytes[..HEADER_BYTES].copy_from_slice(header.as_bytes());
            bytes.resize(if mend & 4 == 0 { bytes.len() } else { 8000 }, 0);
        }
        (now, offered) =
            (now + Duration::from_millis(u64::from(*pause) * 5), offered + bytes.len());
        inbound.receive(&bytes, now, |packet| {
            assert!((1..=MAX_PACKET_BYTES).contains(&packet.len()));
            delivered += packet.len();
        });
        assert!(delivered <= offered);
    }
    0
}
