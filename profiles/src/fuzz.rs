//! The libFuzzer entry point for the readers of kallsyms, exports, BTF and notes. `make fuzz` builds it.

use std::sync::LazyLock;

use crate::{Btf, Region, btf, profile, samples, unlisted};

static KALLSYMS: LazyLock<Vec<Region>> =
    LazyLock::new(|| (0..samples::ARRANGEMENTS).map(samples::kallsyms).collect());

/// Each four bytes of `edits` overwrite two of the sample's, or cut it short.
fn damaged(mut sample: Vec<u8>, edits: &[u8]) -> Vec<u8> {
    for &[low, high, first, second] in edits.as_chunks().0 {
        let at = usize::from(u16::from_le_bytes([low, high])) % (sample.len() - 1);
        if [first, second] == [0xde, 0xad] {
            sample.truncate(at + 2);
        }
        sample[at..at + 2].copy_from_slice(&[first, second]);
    }
    sample
}

fn read_btf(bytes: &[u8]) {
    let kernel = samples::btf();
    let as_module = Btf::parse(&kernel).and_then(|kernel| kernel.and_module(bytes));
    for btf in [Btf::parse(bytes), as_module].into_iter().flatten() {
        std::hint::black_box((
            btf.member("outer.b.b"),
            btf.member("inner.none"),
            btf.size("outer"),
        ));
    }
}

/// # Safety
///
/// `data` must point at `size` readable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn LLVMFuzzerTestOneInput(data: *const u8, size: usize) -> i32 {
    // SAFETY: the caller promises it.
    let Some((choice, rest)) = unsafe { std::slice::from_raw_parts(data, size) }.split_first()
    else {
        return 0;
    };
    match choice % 16 {
        arrangement @ ..samples::ARRANGEMENTS => {
            let Region { start, bytes } = &KALLSYMS[usize::from(arrangement)];
            Region { start: *start, bytes: damaged(bytes.clone(), rest) }
                .symbols(*start, |_, name, _| assert!(name.len() < 128));
        }
        format @ 6..10 => {
            let Region { start, bytes } =
                samples::exports(samples::EXPORT_FORMATS[usize::from(format - 6)]);
            let region = Region { start, bytes: damaged(bytes, rest) };
            assert!(region.exports().iter().all(|(name, _)| name.is_ascii()));
        }
        10 | 11 => read_btf(&damaged(samples::btf(), rest)),
        12 | 13 => read_btf(rest),
        _ => {
            let region = Region { start: KALLSYMS[0].start, bytes: rest.into() };
            std::hint::black_box((profile::build_id(rest), profile::banner(rest), btf::find(rest)));
            std::hint::black_box((unlisted::banner(&region), unlisted::operands(&region).count()));
        }
    }
    0
}
